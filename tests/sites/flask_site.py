import contextlib
import inspect

import sqlalchemy as sa
from flask import Flask, stream_with_context
from flask_sqlalchemy import SQLAlchemy

from pool_integrations.flask import DatabasePool

from . import Site, run_view

db = SQLAlchemy()


class Shelf(db.Model):
    id = db.Column(sa.Integer, primary_key=True)
    name = db.Column(sa.Text)
    items = db.relationship("Item", back_populates="shelf", cascade="all, delete", order_by="Item.id")


class Item(db.Model):
    id = db.Column(sa.Integer, primary_key=True)
    name = db.Column(sa.Text)
    stock = db.Column(sa.Integer, default=0)
    shelf_id = db.Column(sa.ForeignKey("shelf.id"))
    shelf = db.relationship(Shelf, back_populates="items")


class Store:
    """As in django_site."""

    Item, Shelf = Item, Shelf

    def read(self, expression):
        return db.session.scalar(sa.select(sa.literal_column(expression)))

    def names(self):
        return db.session.scalars(sa.select(Item.name).order_by(Item.id)).all()

    def iterate_names(self):
        return iter(db.session.scalars(sa.select(Item.name).order_by(Item.id).execution_options(yield_per=2)))

    def add(self, name):
        db.session.add(item := Item(name=name))
        db.session.flush()
        number = item.id
        self._commit()
        return number

    def sql(self, text):
        result = db.session.execute(sa.text(text.replace(":", r"\:")))
        rows = [tuple(row) for row in result] if result.returns_rows else None
        self._commit()
        return rows

    def _commit(self):
        if not db.session.info.get("depth"):
            db.session.commit()

    @contextlib.contextmanager
    def transaction(self):
        session, depth = db.session, db.session.info.get("depth", 0)
        self._commit()
        with session.begin_nested() if depth else session.begin():
            session.info["depth"] = depth + 1
            try:
                yield
            finally:
                session.info["depth"] = depth

    def close(self):
        db.session.close()

    def driver(self):
        return db.session.connection().connection.driver_connection


store = Store()


class FlaskSite(Site):
    OperationalError = sa.exc.OperationalError
    store = store

    def __init__(self, host, port, dbname, pool, user="postgres", password=None, connect=None, engine=None):
        app = self.wsgi = self.app = Flask("site")
        app.config.update(
            SECRET_KEY="tests",
            SQLALCHEMY_DATABASE_URI=sa.URL.create("postgresql+psycopg", user, password, host, port, dbname),
            SQLALCHEMY_ENGINE_OPTIONS={"connect_args": dict(connect or {})} | (engine or {}),
            DATABASE_POOL=pool,
        )
        DatabasePool(app, db)

        @app.route("/run/<int:number>", methods=["GET", "POST", "PUT", "DELETE"])
        def view(number):
            value = run_view(number, store)
            return stream_with_context(value) if inspect.isgenerator(value) else "ok"

        with app.app_context():
            self.engine = db.engine
            [self.database] = app.extensions["database_pool"].databases

    @contextlib.contextmanager
    def background(self):
        with self.app.app_context():
            yield store
