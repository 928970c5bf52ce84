"""DatabasePool: the one line of set-up."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from flask import Flask, current_app
from sqlalchemy.pool import StaticPool

from .. import metrics
from ..cluster.database import Database
from ..config import DEFAULT, Options, settings_in
from ..errors import ConfigurationError
from ..sqlalchemy.engine import take_over, wrong_driver
from ..sqlalchemy.session import instrument_session
from ..upstream.flask import default_engine_options
from ..web.celery import follow_celery
from ..web.health import HealthUrls
from ..web.sticky import StickyStore, check_cache
from .command import poolcheck
from .wsgi import Wrapper

_URL_KEYS = ("SQLALCHEMY_DATABASE_URI", "SQLALCHEMY_BINDS", "SQLALCHEMY_ENGINES")
_STATE = "database_pool.state"


@dataclass
class _State:
    wrapper: Wrapper
    options: Options
    databases: list[Database] = field(default_factory=list)
    unpooled: dict[str, str] = field(default_factory=dict)
    started_db_with: dict[str, Any] | None = None
    """The config, if we called `db.init_app` and the app has yet to."""


class DatabasePool:
    """Pools every PostgreSQL bind of `db`. Call it before, after or instead of `db.init_app`."""

    def __init__(self, app: Flask | None = None, db: Any = None) -> None:
        if app is not None and not isinstance(app, Flask):
            raise TypeError(
                "the first argument of DatabasePool is the app: use DatabasePool(db=db), then init_app(app)"
            )
        self.db = db
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask, db: Any = None) -> None:
        db = db or self.db or app.extensions.get("sqlalchemy")
        if db is None:
            raise ConfigurationError("DatabasePool needs the SQLAlchemy extension: use DatabasePool(app, db)")
        if _STATE in app.extensions:
            return
        options = _read_options(app)
        state = app.extensions[_STATE] = _State(Wrapper(app), options)
        app.extensions["database_pool"] = self
        app.cli.add_command(poolcheck)
        follow_celery()
        _follow_init_app(db)
        if "sqlalchemy" in app.extensions:
            _pool_binds(app, db, state)
        elif any(app.config.get(key) for key in _URL_KEYS):
            db.init_app(app)
            state.started_db_with = _database_config(app)

    @property
    def options(self) -> Options:
        return _state().options

    @property
    def databases(self) -> list[Database]:
        return _state().databases

    @property
    def unpooled(self) -> dict[str, str]:
        return _state().unpooled


def _state() -> _State:
    return current_app.extensions[_STATE]  # type: ignore[no-any-return]


def _read_options(app: Flask) -> Options:
    return Options.read(settings_in(app.config.get), project=app.name.partition(".")[0])


def _database_config(app: Flask) -> dict[str, Any]:
    return {
        key: _copied(value) for key, value in app.config.items() if key.startswith(("SQLALCHEMY_", "DATABASE_POOL"))
    }


def _copied(value: Any) -> Any:
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else value


_followed: weakref.WeakSet[Any] = weakref.WeakSet()


def _follow_init_app(db: Any) -> None:
    """ "Before" cannot be told from "instead", and the extensions refuse a second `init_app`."""
    if db in _followed:
        return
    _followed.add(db)
    stock = db.init_app

    def init_app(app: Flask) -> None:
        state: _State | None = app.extensions.get(_STATE)
        if state is None:
            return stock(app)  # type: ignore[no-any-return]
        earlier, state.started_db_with = state.started_db_with, None
        if earlier == _database_config(app):
            return
        if earlier is not None:
            del app.extensions["sqlalchemy"]
        try:
            stock(app)
        except ModuleNotFoundError as error:
            if error.name != "psycopg2":
                raise
            raise wrong_driver("a database URL asks for psycopg2") from None
        _pool_binds(app, db, state)

    db.init_app = init_app


def _pool_binds(app: Flask, db: Any, state: _State) -> None:
    options = state.options = _read_options(app)
    with app.app_context():
        binds = dict(db.engines)
        async_binds = getattr(db, "async_engines", {})
        sessionmaker = db.sessionmaker if hasattr(type(db), "get_session") else db.session.session_factory
    options.check_database_names(name or DEFAULT for name in (*binds, *async_binds))
    for replaced in state.databases:
        replaced.close()
    state.databases = []
    state.unpooled = {
        f"{name} (async)": "async engines are not pooled"
        for name, engine in async_binds.items()
        if engine.dialect.name == "postgresql"
    }
    for bind, engine in binds.items():
        name = bind or DEFAULT
        if engine.dialect.name != "postgresql":
            continue
        if options.leaves_alone(name):
            state.unpooled[name] = 'DATABASE_POOL["DATABASES"] leaves it alone'
        elif isinstance(engine.pool, StaticPool):
            state.unpooled[name] = "its StaticPool shares one connection on purpose"
        else:
            state.databases.append(take_over(name, engine, _engine_options(app, db, bind), options))
    instrument_session(sessionmaker.class_, has_reader=options.has_reader)
    metrics.start(options)
    state.wrapper.urls = HealthUrls(options, lambda: state.databases)
    state.wrapper.remember_with(_sticky_store(app, options))


def _engine_options(app: Flask, db: Any, bind: str | None) -> dict[str, Any]:
    """As both extensions merge them. An engine does not keep its arguments."""
    config = app.config
    layers = [
        default_engine_options(db),
        (config.get("SQLALCHEMY_BINDS") or config.get("SQLALCHEMY_ENGINES") or {}).get(bind),
        config.get("SQLALCHEMY_ENGINE_OPTIONS") if bind is None else None,
    ]
    return {key: value for layer in layers if isinstance(layer, dict) for key, value in layer.items()}


def _sticky_store(app: Flask, options: Options) -> StickyStore | None:
    cache = options.cache
    if cache is not None:
        # Flask-Caching's extension fronts a backend that exists only once it has met the app.
        check_cache(app.extensions.get("cache", {}).get(cache, cache) if type(cache).__name__ == "Cache" else cache)
    if not options.has_reader:
        return None
    # Without a secret key anyone can sign the cookie, which can only ask for fresher reads.
    return StickyStore(options, lambda: app.secret_key or options.name, None if cache is None else lambda: cache)
