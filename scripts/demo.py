"""Run both example shops on a private cluster, send them load, and fail over in the middle of it."""

import argparse
import re
import signal
import ssl
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Event

import httpx
from rich.console import Console
from rich.table import Table

from pool_integrations.testing import LocalCluster
from scripts.shops import FRAMEWORKS, Shop

CUSTOMERS = 12  # For each shop: more than its pools have connections.
STALE_FOR = 2
ORDER = {"product": 1, "quantity": 1}
TLS = ssl.create_default_context()  # Or each client spends its first moments loading certificates.

console = Console(highlight=False, markup=False)


def browser(shop):
    """A client that has a cookie, as a returning visitor does, which shows that it keeps them."""
    return httpx.Client(base_url=shop.server.url, cookies={"theme": "dark"}, timeout=15, trust_env=False, verify=TLS)


def show_table(heading, rows):
    table = Table(*heading, box=None, header_style="bold")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table)


def show_routing(cluster, shops):
    console.rule("Which endpoint served what (statements in PostgreSQL's logs)")
    nodes = (cluster.primary, cluster.standby)
    rows = []

    def logged():
        # The pool's catalog look-ups name the tables too.
        return [len(re.findall(r"LOG:(?!.*::name\[\]).*shop_", node.log.read_text())) for node in nodes]

    def send(shop, client, method, path, note="", **options):
        before = logged()
        reply = client.request(method, path, **options).raise_for_status()
        counts = [after - earlier or "" for earlier, after in zip(before, logged(), strict=True)]
        rows.append((shop.framework, f"{method} {path}", *counts, note))
        return reply.json()

    for node in nodes:
        node.set("log_statement", "all")
    for shop in shops:
        with browser(shop) as client:
            send(shop, client, "GET", "/products")
            send(shop, client, "GET", "/search?q=coffee")
            send(shop, client, "GET", "/report", "on a pool of its own")
            cluster.standby.pause_replay()
            path = f"/orders/{send(shop, client, 'POST', '/orders', data=ORDER)['id']}"
            send(shop, client, "GET", path, "the reader is behind")
            cluster.standby.resume_replay()
            cluster.wait_for_replay()
            time.sleep(1)
            send(shop, client, "GET", path, "the reader has caught up")
    for node in nodes:
        node.set("log_statement", None)
    show_table(("Shop", "Request", "Writer", "Reader", ""), rows)


@dataclass
class Outcomes:
    """What a shop's customers saw. Threads only append."""

    replies: list[tuple[str, bool]] = field(default_factory=list)
    orders: list[tuple[int, float]] = field(default_factory=list)  # Id, and when it was confirmed.


def keep_shopping(shop, outcomes, done):
    with browser(shop) as client:
        while not done.wait(0.05):
            outcomes.replies.append(("read", client.get("/products").is_success))
            placed = client.post("/orders", data=ORDER)
            outcomes.replies.append(("order", placed.is_success))
            if placed.is_success:
                outcomes.orders.append((placed.json()["id"], time.monotonic()))
                outcomes.replies.append(("read", client.get(f"/orders/{placed.json()['id']}").is_success))


def show_failover(cluster, shops):
    """Gives whether every read was served and every confirmed order kept."""
    console.rule(f"Failover under load: {CUSTOMERS} customers a shop, {STALE_FOR} s of stale DNS")
    outcomes, done = {shop: Outcomes() for shop in shops}, Event()
    with ThreadPoolExecutor(CUSTOMERS * len(shops)) as threads:
        customers = [threads.submit(keep_shopping, shop, outcomes[shop], done) for shop in shops * CUSTOMERS]
        try:
            time.sleep(3)
            moved = cluster.failover(stale_for=STALE_FOR)
            time.sleep(3)
        finally:
            done.set()
    for customer in customers:
        customer.result()

    columns, sound = [], True
    for shop, seen in outcomes.items():
        replies = Counter(seen.replies)
        stored = {row[0] for row in cluster.primary.execute("SELECT id FROM shop_order", dbname=shop.dbname)}
        lost = sum(order not in stored for order, _ in seen.orders)
        resumed = min((when - moved for _, when in seen.orders if when > moved), default=None)
        sound &= not lost and not replies["read", False] and resumed is not None
        columns.append(
            {
                "Reads served": replies["read", True],
                "Reads failed": replies["read", False],
                "Orders confirmed": replies["order", True],
                "Orders failed (those in flight at the cut do)": replies["order", False],
                "Confirmed orders lost": lost,
                "First order after the name moved": "none" if resumed is None else f"{resumed:.2f} s",
            }
        )
    rows = [(label, *(column[label] for column in columns)) for label in columns[0]]
    show_table(("", *(shop.framework for shop in shops)), rows)
    return sound


def show_health(shop):
    console.rule(f"{shop.framework}: GET /health/pool, then poolcheck")
    with browser(shop) as client:
        reply = client.get("/health/pool")
    console.print(reply.status_code, reply.text.strip())
    print(shop.command("poolcheck"))


def keep_up(shops):
    console.rule("Running until Ctrl-C")
    for shop in shops:
        url = shop.server.url
        print(f"{shop.framework}: {url}/products (log: {shop.server.log})")
        print(f"  curl -H 'Authorization: Bearer {shop.token}' {url}/health/pool", flush=True)
    signal.pause()


def main():
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    parser.add_argument("--keep", action="store_true", help="stay up for browsing, until Ctrl-C")
    keep = parser.parse_args().keep
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # So that the shops are stopped too.
    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster({"max_connections": 200}))
        console.print(f"PostgreSQL is up: writer {cluster.writer.address}, reader {cluster.reader.address}")
        shops = []
        for framework in FRAMEWORKS:
            cluster.create_database(framework)
            shops.append(stack.enter_context(Shop(framework, cluster, dbname=framework).serving()))
            console.print(f"The {framework} shop is up under gunicorn: {shops[-1].server.url}/products")
        show_routing(cluster, shops)
        sound = show_failover(cluster, shops)
        for shop in shops:
            show_health(shop)
        if keep:
            keep_up(shops)
    return 0 if sound else "The failover failed a read, lost an order or left a shop unable to write."


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
