"""Settings as people type them."""

import re
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pool_integrations import ConfigurationError
from pool_integrations.config import KEYS, Limits, Options, settings_in

CLUSTER = "shop.cluster-abc123.eu-west-1.rds.amazonaws.com"


def database(settings, name="default", host="db", **options):
    return Options.read(settings, project="shop").database(name, host=host, **options)


def test_defaults(monkeypatch):
    assert database(None).limits == Limits(10, None, 1800, 300, 10, 120, 60)
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "shop")
    assert database({}).limits.max_open == 2
    monkeypatch.setenv("VERCEL", "1")
    assert database({}).limits.max_open == 10


def test_environment_strings_work_like_clean_values():
    typed = {
        "max_open": " 20\n",
        "MAX_IDLE": "",
        "TIMEOUT": "500ms",
        "MAX_LIFETIME": timedelta(minutes=5),
        "READER": "",
    }
    typed |= {"PROXY": "False", "CONSISTENCY": "Strong ", "MAX_LAG": "2.5", "MAX_IDLE_TIME": "-1", "RESERVED": 3.0}
    clean = {"MAX_OPEN": 20, "TIMEOUT": 0.5, "MAX_LIFETIME": 300, "CONSISTENCY": "strong", "MAX_LAG": 2.5}
    assert database(typed) == database(clean | {"MAX_IDLE_TIME": 0, "RESERVED": 3})


@pytest.mark.parametrize(
    ("given", "path"), [(None, None), ("none", None), (False, None), ("", "/health/pool"), ("up/", "/up")]
)
def test_health_path(given, path):
    assert Options.read({"HEALTH_PATH": given}, project="shop").health_path == path


@pytest.mark.parametrize(
    ("given", "params"),
    [
        ("replica", {"host": "replica"}),
        (" replica:6432 ", {"host": "replica", "port": "6432"}),
        ("[::1]:5433", {"host": "::1", "port": "5433"}),
        ("postgresql+psycopg://ro:p%40ss@r/shop", {"host": "r", "user": "ro", "password": "p@ss", "dbname": "shop"}),
        ("postgres://r:5433?sslmode=require", {"host": "r", "port": "5433", "sslmode": "require"}),
        ("postgres://r/a%40b?user=me@there", {"host": "r", "dbname": "a@b", "user": "me@there"}),
        ("AUTO", {"host": CLUSTER.replace("cluster-", "cluster-ro-")}),
    ],
)
def test_reader_forms(given, params):
    assert database({"READER": given}, host=CLUSTER).reader == params


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"MAX_OPN": 20}, """["MAX_OPN"] = 20 is not a setting here: did you mean 'MAX_OPEN'"""),
        ({"max_size": 20}, "did you mean 'MAX_OPEN'"),
        ({"POOL_SIZE": 20}, "did you mean 'MAX_OPEN'"),
        ({"MAX_AGE": 60}, "did you mean 'MAX_LIFETIME'"),
        ({"REPLICA": "r"}, "did you mean 'READER'"),
        ({"HEALTH_TOKEN": 1e5}, "in quotes"),
        ({"MAX_OPEN": 0}, "= 0 cannot be used: give a whole number, 1 or more; the cap cannot be turned off"),
        ({"MAX_OPEN": True}, "give a whole number"),
        ({"MAX_OPEN": "2.5"}, "'2.5' cannot be used"),
        ({"TIMEOUT": "soon"}, "give seconds"),
        ({"TIMEOUT": float("nan")}, "give seconds"),
        ({"CONSISTENCY": "sesion"}, "did you mean 'session'"),
        ({"METRICS": "otel, promethus"}, "did you mean 'prometheus'"),
        ({"SERVICES": {"web": {"TASK": 3}}}, """["SERVICES"]["web"]["TASK"] = 3 is not a setting here"""),
        ({"POOLS": {"reports": {"READER": "r"}}}, "is not a setting here"),
        ({"POOLS": ["reports"]}, "give a dict"),
        ({"SESSION": {"a; DROP": 1}}, "is not the name of a PostgreSQL setting"),
        ({"READER": "replica:port"}, "not 'replica:port'"),
        ({"READER": "auto"}, "needs an Aurora cluster endpoint"),
        ({"PROXY": True, "SESSION": {"lock_timeout": "1s"}}, "ALTER ROLE"),
        ("MAX_OPEN=3", "give a dict"),
    ],
)
def test_a_bad_setting_names_the_cause_and_the_remedy(settings, words):
    with pytest.raises(ConfigurationError, match=re.escape(words)):
        database(settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"READER": "postgres://u:hunter2@x@r/db"},
        {"READER": "postgres://u:hunter2/x@r/db"},
        {"READER": "postgres://u:12/hunter2@r/db"},
        {"READER": "postgres://u:x@y/hunter2@r/db"},
        {"READER": "u:hunter2@r"},
        {"READR": "postgres://u:hunter2@r/db"},
        {"HEALTH_TOKN": "hunter2"},
        {"HEALTH_TOKEN": "hunter2\0"},
        {"CREDENTIALS": "hunter2"},
    ],
)
def test_an_error_never_shows_a_secret(settings):
    with pytest.raises(ConfigurationError) as caught:
        database(settings)
    assert "hunter2" not in str(caught.value)


@given(st.text("12ab/@:?#[], ", min_size=1, max_size=8))
def test_a_password_that_is_not_percent_encoded_is_read_whole_or_refused(password):
    try:
        reader = database({"READER": f"postgres://u:{password}@r/db"}).reader
    except ConfigurationError:
        return
    assert (reader.keys(), reader["host"], reader["dbname"]) == ({"user", "password", "host", "dbname"}, "r", "db")


@pytest.mark.parametrize(
    "typed", ["item, sale", "item sale", '["item", "sale"]', "['item', 'sale']", '(public."item"; public.sale,)']
)
def test_a_list_may_be_one_string(typed):
    assert database({"WRITER_TABLES": typed}).writer_tables == {"item", "sale"}


def test_the_settings_are_not_ignored_under_a_near_name():
    with pytest.raises(ConfigurationError, match="rename it to DATABASE_POOL"):
        settings_in({"DATABASE_POOLS": {"MAX_OPEN": 2}}.get)
    assert settings_in({"DATABASE_POOLS": {"of another package": 2}}.get) is None


def test_a_repr_never_shows_a_secret():
    options = Options.read({"READER": "postgres://u:hunter2@r/db", "HEALTH_TOKEN": "hunter2"}, project="shop")
    assert "hunter2" not in repr([options, options.database("default", host="db")])


def test_overrides_and_existing_caps():
    settings = {"READER": "r", "TIMEOUT": 3, "POOLS": {"reports": {"MAX_OPEN": 2}}}
    settings["DATABASES"] = {"other": {"MAX_OPEN": 4}, "legacy": False}
    default, other = database(settings, existing_cap=7), database(settings, "other", existing_cap=7)
    assert (default.limits.max_open, default.reader) == (7, {"host": "r"})
    assert (other.limits.max_open, other.reader) == (4, None)
    assert (other.pools["reports"].max_open, other.pools["reports"].timeout) == (2, 3)
    options = Options.read(settings, project="shop")
    assert options.leaves_alone("legacy") and not options.leaves_alone("other")
    with pytest.raises(ConfigurationError, match="did you mean 'others'"):
        options.check_database_names(["default", "others", "legacy"])


def test_a_proxy_is_known_by_its_host_name():
    assert database({}, host="shop.proxy-abc123.eu-west-1.rds.amazonaws.com").proxy
    assert not database({}, host=CLUSTER).proxy


def test_every_setting_is_documented():
    manual = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    assert [key for key in KEYS if f"| `{key}`" not in manual] == []
