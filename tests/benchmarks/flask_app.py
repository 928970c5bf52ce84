"""The Flask app that every Flask contender runs. Its views do what the Django app's do."""

import time

from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import insert, select, text
from sqlalchemy.orm import Mapped, mapped_column

from tests.benchmarks import answers
from tests.benchmarks.answers import keys
from tests.benchmarks.contenders import set_up_flask

db = SQLAlchemy()


class Item(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


class LocatedItem(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


class Note(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int]


def build(contender, url, options):
    app = Flask(__name__)
    app.config["PROPAGATE_EXCEPTIONS"] = True
    set_up_flask(app, db, contender, url, options)
    for name, function in VIEWS.items():
        app.add_url_rule(f"/{name}", name, _as_view(function), methods=["GET", "POST"])
    return app


def _as_view(function):
    return lambda: function(int(request.query_string))


def _value(sql, **params):
    return db.session.scalar(text(sql), params)


def read(number, count=1, model=Item):
    return " ".join(db.session.get(model, key).name for key in keys(number, count))


def wait_between(number, count):
    before = read(number, count)
    time.sleep(answers.PAUSE)
    return f"{before} {read(number + count)}"


def one_write(number):
    db.session.add(Note(number=number))
    db.session.commit()
    return "done"


def bulk(number):
    # With RETURNING, as in bulk_create, the rows travel in batches.
    db.session.execute(insert(Note).returning(Note.id), [{"number": each} for each in range(answers.BULK_ROWS)])
    db.session.commit()
    return "done"


def pinned(number):
    db.session.execute(text(f"SET shop.tenant = '{number}'"))
    return _value(
        "SELECT name || ' ' || current_setting('shop.tenant') FROM item WHERE id = :id", id=keys(number, 1)[0]
    )


def health(number):
    """For the peers. pool-integrations answers this URL itself."""
    _value("SELECT 1")
    return '{"status": "ok"}'


ALL_ITEMS = select(Item.id, Item.name)
VIEWS = {
    "one_read": read,
    "ten_reads": lambda number: read(number, 10),
    "read_wait_read": lambda number: wait_between(number, 1),
    "reads_wait_read": lambda number: wait_between(number, 10),
    "one_write": one_write,
    "routed": lambda number: read(number, model=LocatedItem),
    "raw": lambda number: _value("SELECT name FROM item WHERE id = :id", id=keys(number, 1)[0]),
    "pinned": pinned,
    "fetch": lambda number: answers.digest(db.session.execute(ALL_ITEMS).all()),
    "iterate": lambda number: answers.digest(db.session.execute(ALL_ITEMS.execution_options(yield_per=2000))),
    "bulk": bulk,
    "megabyte": lambda number: _value(answers.megabyte_statement(number)),
    "distinct": lambda number: " ".join(map(_value, answers.distinct_statements(number))),
    "no_database": lambda number: "done",
    "health/pool": health,
}
