"""What a newly set-up connection is like, for logical connections that hold none."""

from dataclasses import dataclass
from typing import Any, Self

import psycopg
from psycopg import ConnectionInfo, pq

from .connection import Modes, PgConnection

_FACTS = "vendor host hostaddr port dbname user options server_version encoding timezone dsn"
_REPORTED = """server_version server_encoding client_encoding application_name is_superuser DateStyle
    session_authorization IntervalStyle TimeZone integer_datetimes standard_conforming_strings
    default_transaction_read_only in_hot_standby search_path"""


class IdleInfo:
    """A copy of `connection.info`. It has no password and no backend pid."""

    status = pq.ConnStatus.OK
    transaction_status = pq.TransactionStatus.IDLE
    pipeline_status = pq.PipelineStatus.OFF
    error_message = ""
    server_version: int

    def __init__(self, info: ConnectionInfo) -> None:
        vars(self).update({name: getattr(info, name) for name in _FACTS.split()})
        self._parameters = info.get_parameters()
        self._reported = {name: info.parameter_status(name) for name in _REPORTED.split()}

    def get_parameters(self) -> dict[str, str]:
        return dict(self._parameters)

    def parameter_status(self, param_name: str) -> str | None:
        return self._reported.get(param_name)


@dataclass(frozen=True)
class ConnectionDefaults:
    info: IdleInfo | None = None
    autocommit: bool = False
    modes: Modes = (None, None, None)
    cursor_factory: Any = psycopg.Cursor
    can_reset: bool = True

    @classmethod
    def of(cls, connection: PgConnection) -> Self:
        driver = connection.driver
        modes = driver.isolation_level, driver.read_only, driver.deferrable
        return cls(IdleInfo(driver.info), driver.autocommit, modes, driver.cursor_factory, connection.can_reset)
