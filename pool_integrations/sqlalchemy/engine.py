"""Takes an Engine over."""

from typing import Any

from sqlalchemy import Engine, event

from ..cluster.database import Database
from ..cluster.spec import ConnectionFactory, DatabaseSpec
from ..config import Options
from ..errors import ConfigurationError
from ..pool.bounded import BoundedPool, queue_pool_cap
from ..upstream.sqlalchemy import has_own_creator
from .events import PoolEvents
from .pool import EnginePool
from .session import note_origin


def take_over(name: str, engine: Engine, engine_options: dict[str, Any], options: Options) -> Database:
    if engine.dialect.driver != "psycopg":
        raise wrong_driver(f"bind {name!r} uses {engine.dialect.driver}")
    stock = engine.pool.stock_pool if isinstance(engine.pool, EnginePool) else engine.pool
    params = {**engine.dialect.create_connect_args(engine.url)[1], **engine_options.get("connect_args", {})}
    cap = queue_pool_cap(engine_options.get("pool_size"), engine_options.get("max_overflow"))
    own = options.database(
        name, host=params.get("host"), existing_cap=stock.size() if isinstance(stock, BoundedPool) else cap
    )
    if has_own_creator(stock) and (own.reader is not None or own.credentials is not None):
        raise ConfigurationError(
            f"bind {name!r} has its own creator, which READER and CREDENTIALS cannot steer: "
            "give it a URL and use a do_connect listener instead"
        )
    key = repr(sorted((key, str(value)) for key, value in params.items() if key not in ("context", "password")))
    events = PoolEvents(stock)
    database = Database(DatabaseSpec(name, own, params, key, ConnectionFactory(stock, events)))
    engine.pool.dispose()
    engine.pool = EnginePool(database, stock, events)
    if not event.contains(engine.dialect, "do_execute", note_origin):
        event.listen(engine.dialect, "do_execute", note_origin)
    return database


def wrong_driver(problem: str) -> ConfigurationError:
    return ConfigurationError(
        f"{problem}, but DatabasePool needs psycopg 3: pip install 'psycopg[binary]', "
        "and start the URL with postgresql+psycopg://"
    )
