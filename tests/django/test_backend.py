"""What is particular to Django."""

import asyncio
import ctypes.util
import gc
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import pytest
from asgiref.sync import sync_to_async
from psycopg.sql import Identifier

from tests import sites
from tests.servers import wait_until
from tests.sites import django_site

# isort: split
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, OperationalError, close_old_connections, connection, connections, transaction
from django.db.backends.postgresql.base import DatabaseWrapper as StockWrapper
from django.db.backends.signals import connection_created
from django.http import FileResponse
from django.test import override_settings

from pool_integrations import use_pool
from pool_integrations.django import install

pytestmark = pytest.mark.parametrize("framework", ["django"])


def over_asgi(site, view, times=1):
    async def run():
        transport = httpx.ASGITransport(site.asgi, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await asyncio.gather(*(client.get(f"/run-async/{number}") for number in numbers))

    numbers = range(10**9, 10**9 + times)
    sites.calls.update({number: sites.Call(view) for number in numbers})
    statuses = [reply.status_code for reply in asyncio.run(run())]
    return statuses, [sites.calls.pop(number).value for number in numbers]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def handlers():
    added = []
    yield lambda handler, **options: (connection_created.connect(handler, **options), added.append((handler, options)))
    for handler, options in added:
        connection_created.disconnect(handler, **options)


def test_asgi_requests_share_the_pool_and_leave_nothing_out(make_site, cluster, no_collector):
    site = make_site(MAX_OPEN=2, alias={"CONN_MAX_AGE": 600})

    async def view(store):
        await store.Item.objects.acount()
        await asyncio.sleep(0.1)
        await sync_to_async(store.sql)("SET lock_timeout = '9s'")
        return await sync_to_async(store.read)("current_setting('lock_timeout')")

    assert over_asgi(site, view, 100) == ([200] * 100, ["9s"] * 100)
    assert (site.stats().in_use, cluster.writer.peak_connections) == (0, 2)


def test_a_pin_in_an_executor_thread_ends_with_its_request(make_site, no_collector):
    site = make_site(MAX_OPEN=1, TIMEOUT=2)

    async def view(store):
        def work():
            before = store.read("current_setting('lock_timeout')")
            store.sql("SET lock_timeout = '9s'")
            return before

        first = await sync_to_async(work, thread_sensitive=False)()
        return first, site.stats().in_use

    assert over_asgi(site, view, 3) == ([200] * 3, [("0", 1)] * 3)
    assert site.stats().in_use == 0


def test_a_streamed_body_that_raises_gives_its_connection_back(make_site, no_collector):
    site = make_site(MAX_OPEN=1)

    async def view(store):
        async def body():
            await sync_to_async(store.sql)("SET lock_timeout = '9s'")
            yield b"a"
            raise RuntimeError

        return body()

    over_asgi(site, view)
    assert site.stats().pins == {"set": 1}
    wait_until(lambda: site.stats().in_use == 0)


def test_time_zone_and_role_hold_after_a_reset(make_site, admin):
    admin(f"ALTER DATABASE {admin('SELECT current_database()')[0][0]} SET TimeZone = 'Asia/Tokyo'")
    site = make_site(MAX_OPEN=1, connect={"assume_role": "pg_read_all_data"})

    def look(store):
        return (
            store.read("pg_backend_pid()"),
            store.read("current_user"),
            store.read("'2020-01-01 00:00Z'::timestamptz"),
        )

    before = site.get(look)
    site.get(lambda store: store.sql("RESET ROLE; SET TimeZone = 'America/Lima'"))
    assert site.get(look) == before == (before[0], "pg_read_all_data", datetime(2020, 1, 1, tzinfo=UTC))


def test_connection_created_fires_once_a_request_and_its_state_pins(make_site, handlers):
    site = make_site(MAX_OPEN=1)
    fired = []

    def for_the_stock_class(connection, **_):
        fired.append("stock")
        connection.cursor().execute("SET lock_timeout = '9s'")

    handlers(for_the_stock_class, sender=StockWrapper)
    handlers(lambda **_: fired.append("any"))
    for _ in range(2):
        assert site.get(lambda store: (store.names(), store.read("current_setting('lock_timeout')"))) == ([], "9s")
    assert (fired, site.stats().pins) == (["any", "stock"] * 2, {"connection_created": 2})


def test_an_execute_wrappers_set_is_seen(make_site):
    site = make_site(MAX_OPEN=1)

    def sneaky(execute, sql, params, many, context):
        context["cursor"].cursor.execute("SET lock_timeout = '9s'")
        return execute(sql, params, many, context)

    def view(store):
        with connection.execute_wrapper(sneaky):
            return store.read("current_setting('lock_timeout')")

    assert (site.get(view), site.get(lambda store: store.read("current_setting('lock_timeout')"))) == ("9s", "0")


def test_djangos_own_raw_cursors_do_not_pin(make_site):
    site = make_site()

    def view(store):
        with transaction.atomic(), transaction.atomic():
            store.names()
            transaction.on_commit(lambda: held.append(site.stats().in_use))
        raw = list(store.Item.objects.raw("SELECT * FROM item"))
        return raw, connection.pg_version > 100000, connection.ops.compose_sql("SELECT %s", ["a'b"])

    held = []
    assert site.get(view) == ([], True, "SELECT 'a''b'")
    assert (site.stats().pins, held) == ({}, [0])


def test_a_long_statement_that_a_cursor_repeats_has_its_own_values_each_time(make_site):
    padding = " " * 5000

    def view(store):
        with connection.cursor() as cursor:
            for sign, params in (("-", [5, 2]), ("-", [1.5, 1]), ("+", [1.5, 1]), ("+", [None, 1])):
                cursor.execute(f"SELECT %s::float {sign} %s{padding}", params)
                yield cursor.fetchone()[0]
            with pytest.raises(DatabaseError, match="2 placeholders but 1 param"):
                cursor.execute(f"SELECT %s::float + %s{padding}", [1])

    assert make_site().get(lambda store: list(view(store))) == [3, 0.5, 2.5, None]


def test_a_test_suite_may_replace_the_cursor_wrapper(make_site, monkeypatch):
    def forbid(cursor, db):
        raise PermissionError("no queries in this test")

    site = make_site()
    monkeypatch.setattr("django.db.backends.utils.CursorWrapper", forbid)
    assert isinstance(site.request(lambda store: store.names()).error, PermissionError)


def test_an_old_raw_cursor_cannot_run_on_a_later_loan(make_site):
    site = make_site(MAX_OPEN=1)
    cursor = site.get(lambda store: connection.cursor())
    with pytest.raises(DatabaseError, match="closed"):
        cursor.execute("SELECT 1")


def test_waiting_for_the_database_really_connects(make_site, cluster):
    site = make_site(connect={"assume_role": "nobody_at_all"})
    for attempt in (connection.ensure_connection, connection.cursor) * 2:
        with pytest.raises(DatabaseError, match="nobody_at_all"):
            attempt()
    assert site.stats().open == 0


def test_a_refused_login_is_raised_at_once(make_site):
    site = make_site(user="nobody", password="hunter2", TIMEOUT=60)
    reply = site.request(lambda store: store.names())
    assert reply.status == 500 and isinstance(reply.error, OperationalError)
    assert "hunter2" not in f"{reply.error} {site.stats()}"


def test_the_native_pools_cap_carries_over(make_site):
    site = make_site(connect={"pool": {"max_size": 3}}, alias={"CONN_HEALTH_CHECKS": True})
    assert site.get(lambda store: store.names()) == []
    assert site.stats().max_open == 3 and "pool" not in connection.settings_dict["OPTIONS"]
    assert connection.settings_dict["ENGINE"] == "django.db.backends.postgresql"


def test_a_bad_setting_stops_start_up(make_site):
    with pytest.raises(ImproperlyConfigured, match="did you mean 'MAX_OPEN'"):
        make_site(MAX_OPNE=3)


def test_an_error_page_hides_the_readers_password(make_site, cluster):
    from django.views.debug import SafeExceptionReporterFilter

    make_site(READER=f"postgresql://postgres:hunter2@{cluster.reader.address}")
    assert "hunter2" not in str(SafeExceptionReporterFilter().get_safe_settings()["DATABASE_POOL"])


def touching_middleware(get_response):
    return lambda request: django_site.store.names() or get_response(request)


def test_a_timeout_in_a_middleware_is_a_503_too(make_site):
    with override_settings(MIDDLEWARE=[f"{__name__}.touching_middleware"]):
        site = make_site(MAX_OPEN=1, TIMEOUT=0.2)
    with site.background() as store, store.transaction(), ThreadPoolExecutor() as threads:
        store.names()
        assert threads.submit(site.request, lambda _: None).result().status == 503


def test_a_copy_of_a_connection_is_another_session(make_site):
    make_site()
    other = connections["default"].copy()
    try:
        for each, granted in ((connection, True), (other, False)):
            with each.cursor() as cursor:
                cursor.execute("SELECT pg_try_advisory_lock(5)")
                assert cursor.fetchone() == (granted,)
    finally:
        other.close()


def test_a_view_keeps_its_pin_when_its_client_hangs_up(make_site):
    site = make_site()
    has_begun, is_cancelled = threading.Event(), threading.Event()

    def view(store):
        store.sql("SET lock_timeout = '9s'")
        has_begun.set()
        is_cancelled.wait(10)
        return store.read("current_setting('lock_timeout')")

    async def hang_up():
        messages = [{"type": "http.request"}]

        async def receive():
            if messages:
                return messages.pop()
            await asyncio.to_thread(has_begun.wait, 10)
            asyncio.get_running_loop().call_later(0.2, is_cancelled.set)
            return {"type": "http.disconnect"}

        scope = {"type": "http", "method": "GET", "path": "/run/999999", "headers": [(b"host", b"localhost")]}
        await site.asgi(scope, receive, lambda message: asyncio.sleep(0))

    call = sites.calls[999999] = sites.Call(view)
    asyncio.run(hang_up())
    wait_until(lambda: (call.value or call.error) and site.stats().in_use == 0)
    assert (call.value, call.error) == ("9s", None)


def test_a_file_that_is_read_from_the_database_as_it_is_sent_has_the_requests_state(make_site, monkeypatch):
    site = make_site()

    class Lazy:
        reads = [django_site.store.read, lambda _: ""]

        def read(self, size):
            return self.reads.pop(0)("current_setting('lock_timeout')").encode()

    monkeypatch.setattr(django_site, "respond", lambda _: FileResponse(Lazy()))
    assert site.request(lambda store: store.sql("SET lock_timeout = '9s'")).body == b"9s"
    assert site.stats().in_use == 0


def test_an_alias_with_no_name_fails_only_when_it_is_used(make_site):
    make_site()
    connection.settings_dict["NAME"] = ""
    install.check_settings()
    with pytest.raises(ImproperlyConfigured, match="supply the NAME"):
        connection.cursor()


def test_a_cache_url_is_refused_without_showing_it(make_site):
    with pytest.raises(ImproperlyConfigured, match="not in CACHES") as caught:
        make_site(CACHE="redis://:hunter2@127.0.0.1:1/0")
    assert "hunter2" not in str(caught.value)


PROJECT = {
    "settings.py": """
        import os
        SECRET_KEY = "tests"
        INSTALLED_APPS = ["django.contrib.contenttypes", "shop", "pool_integrations"]
        DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
        ROOT_URLCONF = "shop.urls"
        real = dict(ENGINE="django.db.backends.postgresql", HOST="127.0.0.1", PORT=os.environ["PORT"], USER="postgres")
        real["NAME"] = os.environ["REAL"]
        DATABASES = {"default": real, "mirror": real | {"TEST": {"MIRROR": "default"}}}
        DATABASE_POOL = {"READER": os.environ["READER"]}
    """,
    "shop/__init__.py": "",
    "shop/apps.py": """
        import warnings
        from django.apps import AppConfig
        from django.db import connections

        class Shop(AppConfig):
            name = "shop"

            def ready(self):
                warnings.simplefilter("ignore")
                for alias in connections:  # Fills the pools on the real database, before the runner renames it.
                    with connections[alias].cursor() as cursor:
                        cursor.execute("SELECT 1")
                    connections[alias].close()
    """,
    "shop/models.py": """
        from django.db import models

        class Thing(models.Model):
            pass
    """,
    "shop/urls.py": """
        from django.http import HttpResponse
        from django.urls import path
        from .models import Thing

        urlpatterns = [path("", lambda request: HttpResponse(Thing.objects.count()))]
    """,
    "shop/test_shop.py": """
        from django.db import connections
        from django.test import TestCase, TransactionTestCase
        from .models import Thing

        class Plain(TestCase):
            def test_rows_are_seen(self):
                Thing.objects.create()
                self.assertEqual(self.client.get("/").content, b"1")

        class Committing(TransactionTestCase):
            databases = {"default", "mirror"}

            def test_only_the_test_database_is_used(self):
                Thing.objects.create()
                self.assertEqual((self.client.get("/").content, Thing.objects.using("mirror").count()), (b"1", 1))
                for alias in self.databases:
                    with connections[alias].cursor() as cursor:
                        cursor.execute("SELECT current_database()")
                        self.assertTrue(cursor.fetchone()[0].startswith("test_"))
                    connections[alias].close()
    """,
}


@pytest.mark.parametrize("runner", ["django test", "django test --parallel 2", "pytest -q", "pytest -q -n 2"])
def test_test_runners_need_no_change(framework, cluster, dbname, tmp_path, runner):
    (tmp_path / "shop").mkdir()
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    env |= {"DJANGO_SETTINGS_MODULE": "settings", "PORT": str(cluster.writer.port), "REAL": dbname}
    env["READER"] = cluster.reader.address
    if runner.startswith("pytest"):  # pytest-django forbids queries at import, with or without us.
        (tmp_path / "shop/apps.py").unlink()
    cluster.standby.pause_replay()
    done = subprocess.run(
        [sys.executable, "-m", *runner.split()], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and ("Ran 2 tests" in done.stderr or "2 passed" in done.stdout), done
    assert "Error when trying to teardown" not in done.stdout
    assert cluster.primary.execute("SELECT datname FROM pg_database WHERE datname ~ %s", [dbname]) == [(dbname,)]
    assert cluster.primary.execute("SELECT to_regclass('shop_thing')", dbname=dbname) == [(None,)]


@pytest.mark.skipif(not ctypes.util.find_library("gdal"), reason="needs GDAL")
def test_a_backend_that_defines_models_can_be_taken_over(framework):
    program = """
        import django
        django.conf.settings.configure(
            INSTALLED_APPS=["pool_integrations", "django.contrib.gis"],
            DATABASES={"default": {"ENGINE": "django.contrib.gis.db.backends.postgis", "NAME": "maps"}},
        )
        django.setup()
        print(django.db.connection.is_pooled, django.db.connection.ops.postgis)
    """
    done = subprocess.run([sys.executable, "-c", "import django.conf" + textwrap.dedent(program)], capture_output=True)
    assert done.stdout == b"True True\n", done.stderr


def test_use_pool_is_honoured_inside_an_iterators_loop(make_site, admin):
    admin("INSERT INTO item (name) SELECT generate_series(1, 3)")
    site = make_site(POOLS={"reports": {}})
    name = use_pool("reports")(lambda store: store.read("split_part(current_setting('application_name'), ':', 4)"))
    assert site.get(lambda store: [name(store) for _ in store.iterate_names()]) == ["reports"] * 3


HOLDS_LOCK = "EXISTS (SELECT FROM pg_locks WHERE objid = 51 AND pid = pg_backend_pid())"


@pytest.mark.parametrize(("max_age", "is_kept"), [(None, True), (600, True), (0, False)])
def test_a_workers_session_lasts_as_long_as_conn_max_age_says(make_site, max_age, is_kept):
    with make_site(alias={"CONN_MAX_AGE": max_age}).background() as store:
        store.sql("SELECT pg_advisory_lock(51); LISTEN jobs")
        for _ in range(2):
            close_old_connections()
            assert store.read(f"{HOLDS_LOCK} AND EXISTS (SELECT pg_listening_channels())") is is_kept


def test_conn_max_age_passes_no_session_to_a_request(make_site):
    site = make_site(alias={"CONN_MAX_AGE": None})

    def view(store):
        had_it = store.read(HOLDS_LOCK)
        store.sql("SELECT pg_advisory_lock(51)")
        close_old_connections()
        return had_it, store.read(HOLDS_LOCK)

    site.store.sql("SELECT pg_advisory_lock(51)")
    assert [site.get(view), site.get(view)] == [(False, True)] * 2
    assert site.stats().in_use == 0


def test_reading_the_transaction_status_pins_nothing(make_site, handlers):
    site, seen = make_site(), []
    handlers(lambda connection, **_: seen.append(connection.connection.pgconn.transaction_status))

    def view(store):
        with store.transaction():
            store.names()
            seen.append(getattr(connection.connection.pgconn, "transaction_status", None))

    for _ in range(2):
        site.get(view)
    assert (seen, site.stats().pins, site.stats().connects) == ([0, 2] * 2, {}, 1)
    assert site.get(lambda store: Identifier("é").as_string(store.driver())) == '"é"'
