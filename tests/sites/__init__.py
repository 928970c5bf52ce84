"""The same small app on Django and on Flask, driven in-process through each one's real WSGI handler.

A test passes a function as the view. It gets a `store`, which does the same things on both ORMs.
"""

import itertools
from dataclasses import dataclass
from http.cookies import SimpleCookie

from werkzeug.test import EnvironBuilder, run_wsgi_app

from pool_integrations import pool_stats

from ..servers import wait_until

SCHEMA = """
CREATE TABLE shelf (id serial PRIMARY KEY, name text NOT NULL);
CREATE TABLE item (
    id serial PRIMARY KEY, name text NOT NULL, stock int NOT NULL DEFAULT 0, shelf_id int REFERENCES shelf
);
CREATE VIEW one AS SELECT 1 AS id;
"""

calls = {}
_numbers = itertools.count()


@dataclass
class Call:
    view: object
    value: object = None
    error: BaseException | None = None


def run_view(number, store):
    call = calls[number]
    try:
        call.value = call.view(store)
    except BaseException as error:
        call.error = error
        raise
    return call.value


@dataclass
class Reply:
    status: int
    headers: object
    body: bytes
    value: object
    error: BaseException | None


class Site:
    """Subclasses give `wsgi`, `store`, `background()`, `OperationalError` and `close()`."""

    def request(self, view=None, method="GET", *, path=None, jar=None, headers=None, **environ):
        """`jar` is a dict that keeps cookies between calls. The reply has the view's value or error."""
        number = next(_numbers)
        call = calls[number] = Call(view)
        headers = dict(headers or {})
        if jar:
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in jar.items())
        builder = EnvironBuilder(path or f"/run/{number}", method=method, headers=headers, **environ)
        chunks, status, reply_headers = run_wsgi_app(self.wsgi, builder.get_environ(), buffered=True)
        del calls[number]
        for line in reply_headers.getlist("Set-Cookie") if jar is not None else ():
            jar.update({name: morsel.value for name, morsel in SimpleCookie(line).items()})
        return Reply(int(status[:3]), reply_headers, b"".join(chunks), call.value, call.error)

    def get(self, view, method="GET", **options):
        """The view's value, from a request that must succeed."""
        reply = self.request(view, method, **options)
        if reply.error is not None:
            raise reply.error
        assert reply.status == 200
        return reply.value

    def post(self, view, **options):
        return self.get(view, "POST", **options)

    def stats(self, role="writer", name="default"):
        return self.pool(role, name).snapshot()

    def pool(self, role="writer", name="default"):
        return (self.database.replicas.endpoint if role == "reader" else self.database.writer).pools[name]

    def close(self):
        self.database.close()
        wait_until(lambda: not any(each.in_use for each in pool_stats() if each.address.endswith(f"/{self.dbname}")))


def build(framework, host, port, dbname, pool, **options):
    if framework == "django":
        from .django_site import DjangoSite as kind
    else:
        from .flask_site import FlaskSite as kind
    site = kind(host, port, dbname, pool, **options)
    site.framework, site.dbname = framework, dbname
    return site
