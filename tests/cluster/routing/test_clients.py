"""Your own writes: the cookie, CACHE, and clients that have neither."""

import contextlib
import contextvars
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.cookies import SimpleCookie

import pytest
from redis import Redis

from pool_integrations.web.sticky import COOKIE
from tests.servers import wait_until

from .probes import adding, browser, counted, names, on_standby, pause, reads_of, wait_for_reader

ALICE, BOB = ({"Authorization": f"Bearer secret-of-{name}"} for name in ("alice", "bob"))


class Undo(Exception):
    pass


@pytest.fixture
def site(routed, cluster):
    pause(site := routed(MAX_LAG=60), cluster.standby)
    return site


def cookie_of(reply):
    return SimpleCookie(reply.headers.get("Set-Cookie", "")).get(COOKIE)


@contextlib.contextmanager
def configured(site, **settings):
    if site.framework == "django":
        from django.test import override_settings

        with override_settings(**settings):
            yield
    else:
        site.app.config.update(settings)
        yield


def test_a_browser_sees_its_write_while_others_stay_on_the_reader(site, cluster):
    jar = browser()
    site.post(adding("mine"), jar=jar)
    with counted(site) as reads:
        assert site.get(names, jar=jar) == ["mine"]
        assert site.get(names, jar=browser()) == []
    assert reads == {"own_write": 1, "reader": 1}
    cluster.standby.resume_replay()
    wait_for_reader(site, jar=jar)  # Long before MAX_LAG is over.
    assert site.get(names, jar=jar) == ["mine"]


def test_a_client_with_no_cookies_sees_all_that_came_before_its_request(site, cluster):
    site.post(adding("mine"))
    with counted(site) as reads:
        assert site.get(names) == site.get(names, headers=ALICE) == ["mine"]
    assert reads == {"request_start": 2}
    cluster.standby.resume_replay()
    wait_for_reader(site, jar={})


def test_the_cookie_is_http_only_and_secure_on_https(site):
    plain = cookie_of(site.request(adding("a"), "POST"))
    assert (plain["httponly"], plain["samesite"], plain["path"], plain["secure"]) == (True, "Lax", "/", "")
    assert int(plain["max-age"]) > 60
    assert cookie_of(site.request(adding("a"), "POST", base_url="https://localhost"))["secure"]


def test_the_cookie_goes_wherever_the_session_cookie_goes(site):
    """Else a cross-site front end would send a cookie, so seem to keep ours, and yet never send ours."""
    settings = {"SESSION_COOKIE_SAMESITE": "None", "SESSION_COOKIE_SECURE": True, "SESSION_COOKIE_DOMAIN": "shop.test"}
    with configured(site, **settings):
        cookie = cookie_of(site.request(adding("a"), "POST"))
    assert (cookie["samesite"], cookie["secure"], cookie["domain"]) == ("None", True, "shop.test")


def test_a_response_that_wrote_nothing_sets_no_cookie(site):
    def locking(store):
        with store.transaction():
            store.sql("SELECT id FROM item FOR UPDATE")

    for view in (names, locking, lambda store: store.sql("SET work_mem = '5MB'"), lambda store: None):
        for method in ("GET", "POST"):
            reply = site.request(view, method, jar=browser())
            assert (reply.status, cookie_of(reply)) == (200, None)


def test_a_write_that_was_rolled_back_sets_no_cookie(site):
    def view(store):
        with contextlib.suppress(Undo), store.transaction():
            store.add("undone")
            raise Undo

    assert cookie_of(site.request(view, "POST")) is None


def test_every_kind_of_write_sets_the_cookie(site):
    def in_transaction(store):
        with store.transaction():
            store.add("a")

    def before_an_error(store):
        store.add("a")
        raise Undo

    def through_the_driver(store):
        store.driver().execute("INSERT INTO item (name) VALUES ('a')")
        store.sql("SELECT 1")

    for view in (
        in_transaction,
        before_an_error,
        through_the_driver,
        lambda store: store.sql("WITH new AS (INSERT INTO item (name) VALUES ('a') RETURNING id) SELECT id FROM new"),
        lambda store: store.sql("DO $$ BEGIN INSERT INTO item (name) VALUES ('a'); END $$"),
        lambda store: store.sql("BEGIN; INSERT INTO item (name) VALUES ('a'); COMMIT"),
        lambda store: store.sql("TRUNCATE item"),
    ):
        assert cookie_of(site.request(view, "GET", jar=browser())) is not None, view


def test_a_forged_or_broken_cookie_means_the_writer(site):
    jar = {}
    site.post(adding("mine"), jar=jar)
    backdated = "1" + jar[COOKIE][jar[COOKIE].index("-") :]
    for value in (backdated, jar[COOKIE][:-3], "", ".", "é", "9" * 5000):
        assert site.get(names, jar={COOKIE: value}) == ["mine"]


def test_a_write_in_a_streamed_body_is_seen_once_the_stream_has_ended(routed, cluster):
    pause(site := routed(MAX_LAG=0.4), cluster.standby)

    def view(store):
        yield b"the headers are gone"
        store.add("late")

    jar = browser()
    site.post(view, jar=jar)
    assert site.get(names, jar=jar) == ["late"]


def write_in_a_thread(site, run):
    def work():
        with site.background() as store:
            store.add("threaded")

    thread = threading.Thread(target=run, args=[work])
    thread.start()
    thread.join()


def test_a_write_in_a_thread_that_was_given_the_context_is_the_clients_own(site):
    jar = browser()
    site.post(lambda store: write_in_a_thread(site, contextvars.copy_context().run), jar=jar)
    assert site.get(names, jar=jar) == ["threaded"]


def test_a_write_in_a_plain_thread_that_the_view_waits_for_is_the_clients_own(site):
    def view(store):
        write_in_a_thread(site, lambda work: work())
        return store.names()

    jar = browser()
    assert site.get(view, jar=browser()) == ["threaded"]
    site.post(view, jar=jar)
    assert site.get(names, jar=jar) == ["threaded"] * 2


def test_requests_that_start_together_share_a_position_probe(routed, cluster):
    wait_for_reader(site := routed(MAX_LAG=60), jar={})
    together = threading.Barrier(8)

    def view(store):
        together.wait(10)
        return on_standby(store)

    before = site.stats()
    with ThreadPoolExecutor(8) as threads:
        places = list(threads.map(site.get, [view] * 8))
    after = site.stats()
    assert any(places)
    assert (after.loans - after.reads) - (before.loans - before.reads) == 1


def test_a_browser_that_has_not_written_costs_the_writer_nothing(site, cluster):
    before = cluster.writer.round_trips
    assert all(site.get(on_standby, jar=browser()) for _ in range(20))
    assert cluster.writer.round_trips == before


@pytest.fixture
def cache(redis):
    with Redis(redis.host, redis.port) as client:
        client.flushall()
        yield client
        client.execute_command("ACL SETUSER default +@all")


@pytest.fixture
def cached(routed, framework, redis, cache):
    """Builds a site with CACHE as each framework names it: Django's alias, or a client object."""
    if framework == "flask":
        yield lambda **options: routed(CACHE=cache, **{"MAX_LAG": 60} | options)
        return
    from django.test import override_settings

    from tests.sites import django_site  # noqa: F401  It configures the settings.

    shared = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": redis.url}
    with override_settings(CACHES={"default": shared}):
        yield lambda **options: routed(CACHE="default", **{"MAX_LAG": 60} | options)


def known(site, *clients):
    for headers in clients:
        site.get(names, headers=headers)
        wait_for_reader(site, headers=headers)


def test_cache_keeps_a_token_on_the_writer_after_its_own_write_only(cached, cluster, cache):
    known(site := cached(), ALICE, BOB)
    cluster.standby.pause_replay()
    site.post(adding("alice's"), headers=ALICE)
    with counted(site) as reads:
        assert site.get(names, headers=ALICE) == ["alice's"]
        assert site.get(names, headers=BOB) == []
    assert reads == {"own_write": 1, "reader": 1}
    assert [b"secret" in key + cache.get(key) or cache.ttl(key) < 0 for key in cache.scan_iter()] == [False, False]
    cluster.standby.resume_replay()
    wait_for_reader(site, headers=ALICE)


def test_a_token_that_the_cache_has_not_seen_or_has_lost_counts_as_having_just_written(cached, cluster, cache):
    known(site := cached(), BOB)
    cluster.standby.pause_replay()
    site.post(adding("login"))
    assert [site.get(names, headers=ALICE, jar=browser()) for _ in range(2)] == [["login"]] * 2
    site.post(adding("bob's"), headers=BOB)
    cache.flushall()
    assert site.get(names, headers=BOB) == ["login", "bob's"]


def test_client_key_joins_a_users_devices(cached, cluster):
    phone, laptop, stranger = ({"X-User": user, "Authorization": device} for user, device in ("1a", "1b", "2c"))
    known(site := cached(CLIENT_KEY=lambda request: request.headers.get("X-User")), laptop, stranger)
    cluster.standby.pause_replay()
    site.post(adding("from the phone"), headers=phone)
    assert site.get(names, headers=laptop, jar=browser()) == ["from the phone"]
    assert site.get(names, headers=stranger) == []


def test_a_client_key_that_reads_from_the_database_does_not_recurse(cached):
    site = cached(CLIENT_KEY=lambda request: site.store.read("'user'"))
    site.post(adding("mine"))
    assert site.get(names) == ["mine"]


def test_a_client_key_that_raises_means_the_writer(cached):
    site = cached(CLIENT_KEY=lambda request: request.headers["X-Missing"])
    site.post(adding("mine"))
    assert site.get(on_standby, jar=browser()) is False


def test_a_cache_outage_means_the_writer_and_loses_no_mark(cached, cluster, cache, caplog):
    known(site := cached(), ALICE, BOB)
    cluster.standby.pause_replay()
    marks = cache.mget(keys := cache.keys())
    cache.execute_command("ACL SETUSER default -get -set")
    with caplog.at_level(logging.WARNING, "pool_integrations"):
        site.post(adding("mine"), headers=ALICE)
        assert site.get(names, headers=ALICE) == site.get(names, headers=BOB) == ["mine"]
    assert "CACHE" in caplog.text and "secret" not in caplog.text
    cache.execute_command("ACL SETUSER default +@all")
    assert site.get(names, headers=ALICE) == ["mine"]
    wait_until(lambda: cache.mget(keys) != marks)
    assert site.get(names, headers=ALICE) == ["mine"]


def test_a_cache_that_takes_no_writes_holds_the_response_until_its_old_mark_is_harmless(cached, cluster, cache):
    known(site := cached(MAX_LAG=0.4), ALICE)
    cluster.standby.pause_replay()
    cache.execute_command("ACL SETUSER default -set")
    began = time.monotonic()
    site.post(adding("mine"), headers=ALICE)
    assert time.monotonic() - began >= 0.4
    assert site.get(names, headers=ALICE) == ["mine"]


def test_a_cache_outage_and_a_bad_cookie_are_not_counted_as_own_writes(cached, cache):
    known(site := cached(), ALICE)
    cache.execute_command("ACL SETUSER default -get")
    assert reads_of(site, names, headers=ALICE) == {"client_unknown": 1}
    assert reads_of(site, names, jar={COOKIE: "broken"}) == {"client_unknown": 1}


@pytest.mark.parametrize("framework", ["django"])
@pytest.mark.parametrize("backend", ["locmem.LocMemCache", "dummy.DummyCache", "db.DatabaseCache"])
def test_a_cache_that_cannot_serve_every_process_is_refused(routed, backend):
    from django.core.exceptions import ImproperlyConfigured
    from django.test import override_settings

    routed()
    caches = {"default": {"BACKEND": f"django.core.cache.backends.{backend}", "LOCATION": "cache"}}
    with override_settings(CACHES=caches), pytest.raises(ImproperlyConfigured, match=r"CACHE.*use Redis"):
        routed(CACHE="default")
