"""use_pool, where the request already has a connection."""

from pool_integrations import use_pool


def pool_name(store):
    return store.read("split_part(current_setting('application_name'), ':', 4)")


def test_it_is_honoured_after_a_write_and_for_a_transaction_that_has_yet_to_begin(make_site):
    site = make_site(POOLS={"reports": {}})

    def view(store):
        store.add("a")
        with use_pool("reports"):
            after_a_write = pool_name(store)
        with store.transaction():
            return after_a_write, use_pool("reports")(pool_name)(store)

    # SQLAlchemy's explicit transaction checks out at its first statement too.
    assert site.post(view) == ("reports", "reports")
    assert site.stats().use_pool_ignored == {}


def test_it_is_counted_where_the_session_cannot_be_left(make_site):
    site = make_site(POOLS={"reports": {}})

    def view(store):
        with store.transaction():
            store.add("a")
            in_a_transaction = use_pool("reports")(pool_name)(store)
        store.sql("SET lock_timeout = '9s'")
        return in_a_transaction, use_pool("reports")(pool_name)(store)

    assert site.post(view) == ("default", "default")
    assert site.stats().use_pool_ignored == {"transaction": 1, "pin": 1}
