"""Django's own ways to read for a write, and its ASGI handler."""

import asyncio
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from django.db import connection, connections, migrations, models, transaction
from django.db.migrations.state import ProjectState
from django.template import Context, Engine
from django.template.response import SimpleTemplateResponse
from django.test import override_settings

from pool_integrations import use_writer
from tests.sites import Call, calls
from tests.sites.django_site import Item, Shelf

from .probes import browser, counted, names, on_standby, reads_of, wait_for_reader


@pytest.fixture
def framework():
    return "django"


@pytest.fixture
def site(routed, admin):
    admin("INSERT INTO shelf (name) VALUES ('top'); INSERT INTO item (name, shelf_id) VALUES ('old', 1)")
    wait_for_reader(site := routed(MAX_LAG=60))
    return site


@pytest.fixture
def lagging(site, cluster, admin):
    """The reader lacks the shelf's second item, "new"."""
    cluster.standby.pause_replay()
    admin("INSERT INTO item (name, shelf_id) VALUES ('new', 1)")
    return site


def test_every_ordinary_orm_read_uses_the_reader(site):
    def view(_):
        Item.objects.count(), Item.objects.exists(), Item.objects.in_bulk([1])
        Item.objects.aggregate(models.Sum("stock")), Item.objects.distinct()[:5].aggregate(models.Max("id"))
        list(Item.objects.union(Item.objects.filter(shelf__in=Shelf.objects.all())))
        list(Shelf.objects.prefetch_related("items")), list(Item.objects.iterator())
        item = Item.objects.only("shelf").get()
        item.name, list(item.shelf.items.all()), item.refresh_from_db()

    assert reads_of(site, view) == {"reader": 14}


def test_using_stays_on_the_writer_with_its_prefetches(site):
    for view, count in (
        (lambda _: Item.objects.using("default").get(), 1),
        (lambda _: Item.objects.db_manager("default").count(), 1),
        (lambda _: list(Shelf.objects.using("default").prefetch_related("items")), 2),
        (lambda _: Item.objects.raw("SELECT * FROM item")[0].shelf, 2),
        (lambda _: Item.objects.only("id").explain(), 0),
    ):
        reads = reads_of(site, view)
        assert "reader" not in reads and sum(reads.values()) == count


def test_using_the_alias_of_a_row_from_the_reader_stays_on_the_writer(lagging):
    assert lagging.get(lambda _: Item.objects.using(Shelf.objects.get()._state.db).count(), jar=browser()) == 2


@pytest.mark.parametrize("manager", [lambda: Item.objects, lambda: Shelf.objects.get().items], ids=["own", "related"])
def test_get_or_create_finds_a_row_that_the_reader_lacks(lagging, manager):
    assert lagging.get(lambda _: manager().get_or_create(name="new")[1], jar=browser()) is False
    assert lagging.get(lambda _: manager().update_or_create(name="new")[1], jar=browser()) is False


@pytest.mark.parametrize("doomed", [lambda: Shelf.objects.get(), lambda: Shelf.objects.all()], ids=["row", "queryset"])
def test_a_deletes_cascade_finds_rows_that_the_reader_lacks(lagging, admin, doomed):
    admin("ALTER TABLE item ALTER CONSTRAINT item_shelf_id_fkey INITIALLY DEFERRED")  # As Django makes it.
    told = []

    def tell(instance, **_):  # With a receiver, Django reads the rows that it cascades to.
        told.append(instance.name)

    models.signals.pre_delete.connect(tell, Item)
    try:
        lagging.get(lambda _: doomed().delete(), jar=browser())
    finally:
        models.signals.pre_delete.disconnect(tell, Item)
    assert (sorted(told), admin("SELECT * FROM item")) == (["new", "old"], [])


def test_saving_a_partial_row_from_the_reader_writes_only_its_fields(lagging, admin):
    admin("UPDATE item SET stock = 9")

    def view(_):
        item = Item.objects.only("name").get()
        item.name = "renamed"
        item.save()
        Item.objects.create(name="sibling", shelf=item.shelf)
        return item.stock

    assert lagging.get(view, jar=browser()) == 9


def test_the_routing_mark_stays_out_of_pickles_copies_and_connections(site):
    item, items = site.get(lambda _: (Item.objects.get(), pickle.dumps(Item.objects.all())), jar=browser())
    assert b"pool_integrations.django" not in pickle.dumps(item) + items
    assert type(copy.deepcopy(item)._state.db) is str
    with ThreadPoolExecutor(1) as thread:
        assert type(thread.submit(lambda: connections[item._state.db].alias).result()) is str


def test_a_projects_own_router_does_not_turn_routing_off(site):
    class Router:
        def db_for_read(self, model, **hints):
            return "default"

    with override_settings(DATABASE_ROUTERS=[Router()]):
        assert reads_of(site, names) == {"reader": 1}


@pytest.mark.parametrize("way", ["prefix", "same cursor", "new cursor"])
def test_state_that_an_execute_wrapper_sets_is_there_for_the_read(site, way):
    setting = "SET application_name = 'wrapped'"

    def wrapper(execute, sql, params, many, context):
        if way == "prefix":
            result = execute(f"{setting}; {sql}", params, many, context)
            context["cursor"].nextset()
            return result
        if sql != setting:
            (context["cursor"].cursor if way == "same cursor" else connection.cursor()).execute(setting)
        return execute(sql, params, many, context)

    def read(store):
        return store.read("current_setting('application_name')")

    def view(store):
        with connection.execute_wrapper(wrapper):
            return read(store)

    assert site.get(view, jar=browser()) == "wrapped"
    assert "wrapped" not in (site.get(read, jar=browser()), site.post(read))


def test_an_options_request_may_use_the_reader(site):
    assert reads_of(site, names, "OPTIONS") == {"reader": 1}


def test_login_tables_are_read_from_the_writer_by_default(routed, admin):
    tables = ["django_session", "auth_user", "auth_user_groups", "auth_permission"]
    admin("".join(f"CREATE TABLE {table} (id int);" for table in tables))
    apps = ["pool_integrations", "django.contrib.auth", "django.contrib.contenttypes"]
    with override_settings(INSTALLED_APPS=apps):
        site = routed(WRITER_TABLES=["shelf"])
        for table in [*tables, "shelf"]:
            site.get(lambda _: Item.objects.extra(tables=[table]).exists())  # noqa: B023
    assert site.stats().writer_reads == {"writer_table": 5}


def test_atomic_requests_keep_reads_on_the_writer(routed):
    assert reads_of(routed(alias={"ATOMIC_REQUESTS": True}), names) == {"transaction": 1}


def test_an_on_commit_hook_reads_what_was_committed(lagging):
    def view(store):
        seen = []
        with transaction.atomic():
            transaction.on_commit(lambda: seen.extend(store.names()))
            store.add("mine")
        return seen

    assert lagging.get(view, jar=browser()) == ["old", "new", "mine"]


def test_a_data_migration_reads_the_column_that_it_added(site, cluster):
    seen = []

    def fill(apps, schema_editor):
        apps.get_model("app", "Note").objects.create()
        seen.extend(apps.get_model("app", "Note").objects.values_list("stars", flat=True))

    migration = migrations.Migration("0001", "app")
    migration.atomic = False
    migration.operations = [
        migrations.CreateModel("Note", [("id", models.AutoField(primary_key=True))]),
        migrations.AddField("Note", "stars", models.IntegerField(default=5)),
        migrations.RunPython(fill),
    ]
    cluster.standby.pause_replay()
    loans = site.stats("reader").loans
    with site.background(), connection.schema_editor(atomic=False) as editor:
        migration.apply(ProjectState(), editor)
    assert (seen, site.stats("reader").loans) == ([5], loans)


def test_an_override_on_a_view_covers_its_lazy_template(lagging, monkeypatch):
    class Template:
        def render(self, context, request):
            return Engine().from_string("{{ items.count }}").render(Context(context))

    monkeypatch.setattr("tests.sites.django_site.respond", lambda response: response)

    def view(_):
        return SimpleTemplateResponse(Template(), {"items": Item.objects.all()})

    assert lagging.request(view, jar=browser()).body == b"1"
    assert lagging.request(use_writer(view), jar=browser()).body == b"2"


def over_asgi(site, conversation):
    """Runs `conversation(send)`, where `await send(view, method)` is a request of one browser, giving its Call."""

    async def main():
        transport = httpx.ASGITransport(site.asgi)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost", cookies=browser()) as client:

            async def send(view, method="GET"):
                call = Call(view)
                calls[id(call)] = call
                kind = "run-async" if asyncio.iscoroutinefunction(view) else "run"
                call.body = (await client.request(method, f"/{kind}/{id(call)}")).raise_for_status().text
                return calls.pop(id(call))

            return await conversation(send)

    return asyncio.run(main())


async def count(_):
    return await Item.objects.acount()


def test_over_asgi_a_browser_sees_its_own_write(lagging):
    async def write(_):
        await Item.objects.acreate(name="mine")

    async def conversation(send):
        before = await send(count), await send(on_standby)
        await send(write, "POST")
        return [call.value for call in (*before, await send(count), await send(on_standby))]

    assert over_asgi(lagging, conversation) == [1, True, 3, False]


def test_over_asgi_concurrent_requests_keep_their_own_overrides(lagging):
    async def conversation(send):
        together = asyncio.Barrier(10)

        async def view(store):
            await together.wait()
            return await count(store)

        return [call.value for call in await asyncio.gather(*map(send, [view, use_writer(view)] * 5))]

    with counted(lagging) as reads:
        assert over_asgi(lagging, conversation) == [1, 2] * 5
    assert reads == {"reader": 5, "use_writer": 5}


def test_over_asgi_a_write_in_a_task_of_the_view_is_the_clients_own(lagging):
    async def view(store):
        await asyncio.create_task(Item.objects.acreate(name="mine"))
        return await count(store)

    async def conversation(send):
        return (await send(view)).value, (await send(count)).value

    assert over_asgi(lagging, conversation) == (3, 3)


def test_over_asgi_a_streamed_body_keeps_its_requests_routing(lagging):
    async def rows():
        async for item in Item.objects.order_by("id").aiterator():
            yield f"{item.name} "

    async def view(_):
        return rows()

    async def conversation(send):
        return (await send(view)).body, (await send(view, "POST")).body

    assert over_asgi(lagging, conversation) == ("old ", "old new ")
    assert lagging.stats("reader").in_use == lagging.stats().in_use == 0
