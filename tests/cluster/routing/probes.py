"""Ways to see where a read ran."""

from collections import Counter
from contextlib import contextmanager

from tests.servers import wait_until


def browser():
    """The jar of a client that keeps cookies and has not written."""
    return {"theme": "dark"}


def names(store):
    return store.names()


def on_standby(store):
    return store.read("pg_is_in_recovery()")


def node_name(store):
    return store.read("current_setting('cluster_name')")


def adding(name):
    return lambda store: store.add(name)


def wait_for_reader(site, **options):
    """Until a GET reads from a standby: by default, that of a browser that has not written.

    Each miss commits something, as the primary may sit on uncommitted WAL for a while.
    """
    options = options or {"jar": browser()}

    def is_there():
        if site.get(on_standby, **options):
            return True
        site.post(lambda store: store.sql("SELECT setval('shelf_id_seq', nextval('shelf_id_seq'), false)"))
        return False

    wait_until(is_there)


def pause(site, node):
    """Stop replay once the site has found the standby fresh, so that nothing but the rule under test keeps it off."""
    wait_for_reader(site)
    node.pause_replay()


@contextmanager
def counted(site):
    """Gives a dict that ends up with the block's reads: "reader", and each reason for the writer."""

    def totals():
        return Counter(site.stats().writer_reads, reader=site.stats("reader").reads)

    before, reads = totals(), {}
    yield reads
    reads.update(totals() - before)


def reads_of(site, view, method="GET", **options):
    with counted(site) as reads:
        site.get(view, method, **{"jar": browser()} | options)
    return reads
