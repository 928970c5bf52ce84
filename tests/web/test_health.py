"""The health URLs and the django-health-check check."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pool_integrations.config import Options
from pool_integrations.web.health import HealthUrls
from tests.projects import TOKEN
from tests.servers import wait_until

HOSTS = pytest.mark.parametrize(("framework", "asgi"), [("django", False), ("django", True), ("flask", False)])


def urls(*statuses, **settings):
    options = Options.read(settings, project="shop")
    databases = [
        SimpleNamespace(name="db", params={}, options=options.database("db", host=None), health=status)
        for status in statuses
    ]
    return HealthUrls(options, lambda: databases)


def broken():
    raise RuntimeError("db.internal:5432 is on fire")


@pytest.mark.parametrize(
    ("statuses", "code", "word"),
    [((), 200, "ok"), (("ok", "degraded"), 200, "degraded"), (("down", "degraded", "ok"), 503, "down")],
)
def test_the_worst_database_gives_the_status(statuses, code, word):
    reply = urls(*(status.lower for status in statuses)).reply("GET", "/health/pool/", None)
    assert (reply.status, reply.body) == (code, b'{"status": "%s"}' % word.encode())
    assert ("Cache-Control", "no-store") in reply.headers


@pytest.mark.parametrize("token", [TOKEN, None])
@pytest.mark.parametrize("authorization", [None, "", "Bearer", "Bearer ", "Bearer None", "Bearer é☃", f"Basic {TOKEN}"])
def test_without_the_token_no_url_shows_a_host_a_number_or_an_error(token, authorization):
    for health in ("ok".lower, broken):
        for page in ("", "/live", "/metrics"):
            reply = urls(health, HEALTH_TOKEN=token).reply("GET", f"/health/pool{page}", authorization)
            assert re.fullmatch(rb'\{"status": "(ok|down|unauthorized)"\}', reply.body)


@pytest.mark.parametrize("token", [TOKEN, "sésame"])
def test_the_token_opens_the_details(token):
    header = f"bearer  {token} ".encode().decode("latin-1")
    assert b'"pools"' in urls(HEALTH_TOKEN=token).reply("GET", "/health/pool", header).body


def test_paths_and_methods():
    health = urls(broken, HEALTH_PATH="up")
    assert health.pages.keys() & {"/up", "/up/live/", "/upper", "/health/pool"} == {"/up", "/up/live/"}
    assert urls(HEALTH_PATH=None).pages == {}
    assert health.is_instant("/up/live") and not health.is_instant("/up")
    head = health.reply("HEAD", "/up/live", None)
    assert (head.status, head.body, health.reply("POST", "/up", None).status) == (200, b"", 405)


@HOSTS
def test_probes_are_cheap_hold_nothing_and_outlive_their_connections(project, cluster, dbname, framework, asgi):
    site = project(framework, MAX_OPEN=2).serve(asgi=asgi)
    paths = ["/health/pool", "/ht/?format=json" if framework == "django" else "/health/pool/"]
    assert site.http.get(paths[0], headers={"Host": "10.0.0.7"}).json() == {"status": "ok"}
    began, before = time.monotonic(), cluster.writer.round_trips
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda number: site.http.get(paths[number % 2]).status_code, range(200))) == {200}
    assert cluster.writer.round_trips - before <= 2 * (time.monotonic() - began) + 3
    [pool] = site.private(paths[0]).json()["pools"]
    assert pool["in_use"] == 0 and 1 <= pool["open"] <= 2

    cluster.primary.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [dbname])
    time.sleep(1.1)
    assert site.http.get(paths[0]).json() == {"status": "ok"}


@HOSTS
def test_a_full_pool_is_degraded_and_the_probe_does_not_queue(project, cluster, dbname, framework, asgi):
    site = project(framework, MAX_OPEN=1).serve(asgi=asgi)
    sleepers = "FROM pg_stat_activity WHERE datname = %s AND wait_event = 'PgSleep'"
    with ThreadPoolExecutor() as threads:
        holder = threads.submit(site.http.get, "/sleep?for=25")
        wait_until(lambda: cluster.primary.execute(f"SELECT 1 {sleepers}", [dbname]))
        reply = site.private("/health/pool")
        page = site.http.get("/ht/?format=json") if framework == "django" else reply
        still_held = not holder.done()
        cluster.primary.execute(f"SELECT pg_cancel_backend(pid) {sleepers}", [dbname])
    assert (reply.status_code, page.status_code, reply.json()["status"], still_held) == (200, 200, "degraded", True)
    assert (reply.json()["pools"][0]["open"], reply.json()["pools"][0]["wait_count"]) == (1, 0)


def test_a_thousand_checkouts_wrap_nothing_twice(make_site):
    def layers(store):
        driver = store.driver()
        return len(type(driver.cursor()).__mro__), len(driver.cursor_factory.__mro__)

    site = make_site(MAX_OPEN=1)
    first = site.get(layers)
    for _ in range(20):
        site.get(lambda store: [store.sql("SELECT 1") for _ in range(50)])
        site.request(path="/health/pool")
    assert site.stats().loans > 1000 and site.stats().connects <= 2  # Use of the driver costs the first.
    assert site.get(layers) == first


def test_a_lost_writer_is_down_everywhere_but_on_the_live_url(project, cluster):
    endpoint = cluster.endpoint(cluster.primary)
    site = project("django", at=endpoint, TIMEOUT=0.5).serve()
    assert site.http.get("/ht/?format=json").status_code == 200
    endpoint.close()
    wait_until(lambda: site.http.get("/health/pool").status_code == 503)
    assert site.http.get("/health/pool").json() == {"status": "down"}
    page = site.http.get("/ht/?format=json")
    assert (page.status_code, list(page.json().values())) == (500, ["Unavailable: the database is down"])
    assert site.http.get("/health/pool/live").status_code == 200
