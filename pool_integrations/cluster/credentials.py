"""CREDENTIALS: a user and password for each new connection."""

import functools
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any

import psycopg

from ..aws import rds_host
from ..errors import ConfigurationError
from ..process import per_process

_TLS_MODES = ("require", "verify-ca", "verify-full")


class CredentialsError(psycopg.OperationalError):
    """CREDENTIALS raised. Its own message is left out, as it may quote a secret."""


def check(credentials: object, params: Mapping[str, Any]) -> None:
    if credentials != "iam":
        return
    if importlib.util.find_spec("boto3") is None:
        raise ConfigurationError('CREDENTIALS "iam" needs boto3: install pool-integrations[aws]')
    if params.get("sslmode") == "disable":
        raise ConfigurationError('CREDENTIALS "iam" needs TLS, but sslmode is "disable": use "verify-full"')


def apply(credentials: str | Callable[[], Any], params: dict[str, Any]) -> None:
    if isinstance(credentials, str):
        if (params.get("sslmode") or os.environ.get("PGSSLMODE")) not in _TLS_MODES:
            params["sslmode"] = "require"
        if not params.get("host") or not params.get("user"):
            raise ConfigurationError('CREDENTIALS "iam" signs for a host and a user: set both for this database')
        credentials = functools.partial(_iam_login, params["host"], int(params.get("port") or 5432), params["user"])
    try:
        answer = credentials()
    except Exception as error:
        raise CredentialsError(f"CREDENTIALS raised {type(error).__name__}: call it yourself to see why") from None
    if isinstance(answer, Mapping):
        answer = answer.get("user") or answer.get("username"), answer.get("password")
    if not (isinstance(answer, tuple | list) and len(answer) == 2 and isinstance(answer[1], str)):
        raise ConfigurationError(
            f"CREDENTIALS returned a {type(answer).__name__} of the wrong shape: return (user, password), "
            'or a dict with "user" and "password"'
        )
    params["password"] = answer[1]
    if answer[0]:
        params["user"] = answer[0]


@per_process
def _rds_client(region: str | None) -> Any:
    import boto3

    return boto3.session.Session().client("rds", region_name=region)


def _iam_login(host: str, port: int, user: str) -> tuple[str, str]:
    rds = rds_host(host)
    region = rds.region if rds and rds.region != "global" else os.environ.get("AWS_REGION")
    return user, _rds_client(region).generate_db_auth_token(DBHostname=host, Port=port, DBUsername=user)
