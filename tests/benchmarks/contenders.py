"""Who takes part, and the settings of each. Contenders' processes import this, so it needs no framework."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from urllib.parse import urlsplit

CONNECTIONS = 4


@dataclass(frozen=True)
class Contender:
    kind: str
    label: str
    family: str
    """One of django, flask and pool. Only contenders of one family are compared."""
    module: str = "pool_integrations"
    checked: bool = True
    """Whether it makes sure that a connection is alive before using it."""
    capped: bool = True
    """One with no cap has a connection for each thread, so it gets only as many threads as connections."""
    only: str | None = None
    """The one workload that it is set up for."""

    @property
    def name(self):
        return self.kind if self.checked else f"{self.kind}-unchecked"

    @property
    def title(self):
        return self.label if self.checked else f"{self.label}, check off"

    @property
    def is_ours(self):
        return self.module == "pool_integrations"

    @property
    def is_installed(self):
        return find_spec(self.module) is not None


def _on_and_off(*fields, **more):
    contender = Contender(*fields, **more)
    return contender, replace(contender, checked=False)


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("django-ours", "pool-integrations (Django)", "django"),
        Contender("stock", "Stock Django", "django", "django", capped=False),  # A new connection needs no check.
        *_on_and_off("persistent", "Persistent connections", "django", "django", capped=False),
        *_on_and_off("django-pool", "Django's pool", "django", "psycopg_pool"),
        Contender("django-pool-reset", "Django's pool, with a reset", "django", "psycopg_pool", only="pinned"),
        *_on_and_off("db-connection-pool", "django-db-connection-pool", "django", "dj_db_conn_pool"),
        *_on_and_off("real-pool", "django-pg-real-pool", "django", "django_pg_real_pool"),
        Contender("flask-ours", "pool-integrations (Flask)", "flask"),
        *_on_and_off("flask-sqlalchemy", "Flask-SQLAlchemy", "flask", "flask_sqlalchemy"),
        Contender("bounded-pool", "BoundedPool", "pool"),
        *_on_and_off("queue-pool", "QueuePool", "pool", "sqlalchemy"),
        *_on_and_off("psycopg-pool", "psycopg_pool", "pool", "psycopg_pool"),
    )
}
OURS = {contender.family: name for name, contender in CONTENDERS.items() if contender.is_ours}


def _discard_all(connection):
    connection.execute("DISCARD ALL")


def django_database(contender, url):
    native = {"OPTIONS": {"pool": {"min_size": CONNECTIONS, "max_size": CONNECTIONS}}}
    check = {"CONN_HEALTH_CHECKS": contender.checked}
    own = {
        "persistent": {"CONN_MAX_AGE": None, **check},
        "django-pool": {**native, **check},
        "django-pool-reset": {"OPTIONS": {"pool": {**native["OPTIONS"]["pool"], "reset": _discard_all}}, **check},
        "real-pool": {"ENGINE": "django_pg_real_pool", **native, **check},
        "db-connection-pool": {
            "ENGINE": "dj_db_conn_pool.backends.postgresql",
            "POOL_OPTIONS": {"POOL_SIZE": CONNECTIONS, "MAX_OVERFLOW": 0, "PRE_PING": contender.checked},
        },
    }
    parts = urlsplit(url)
    where = {"HOST": parts.hostname, "PORT": parts.port, "USER": parts.username, "NAME": parts.path[1:]}
    return {"ENGINE": "django.db.backends.postgresql", **where, **own.get(contender.kind, {})}


def pool_settings(options):
    return {"NAME": "benchmark", "MAX_OPEN": CONNECTIONS, **options}


def queue_pool_settings(contender):
    return {"pool_size": CONNECTIONS, "max_overflow": 0, "pool_pre_ping": contender.checked}


def sqlalchemy_url(url):
    return url.replace("postgresql:", "postgresql+psycopg:")


def set_up_flask(app, db, contender, url, options):
    app.config.update(SECRET_KEY="benchmark", SQLALCHEMY_DATABASE_URI=sqlalchemy_url(url))
    if contender.is_ours:
        from pool_integrations.flask import DatabasePool

        app.config["DATABASE_POOL"] = pool_settings(options)
        DatabasePool(app, db)
    else:
        app.config["SQLALCHEMY_ENGINE_OPTIONS"] = queue_pool_settings(contender)
        db.init_app(app)
