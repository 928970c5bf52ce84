"""The example shops and the demo, run as a user runs them."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from scripts.shops import FRAMEWORKS, ROOT, Shop


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_shop_sells_and_shows_its_own_order_while_the_reader_is_behind(framework, cluster, dbname):
    with (
        Shop(framework, cluster, dbname).serving() as shop,
        httpx.Client(base_url=shop.server.url, timeout=30, trust_env=False) as client,
    ):
        assert len(client.get("/products").json()["products"]) == 4, shop.server.output()
        [tea] = client.get("/search?q=TEA").json()["products"]
        cluster.standby.pause_replay()

        def order(quantity, product=tea["id"]):
            return client.post("/orders", data={"product": product, "quantity": quantity})

        assert client.get(f"/orders/{order(3).json()['id']}").json()["total"] == "18.60"
        refused = [order(tea["stock"]), order(0), order("many"), order(1, product=99)]
        assert [reply.status_code for reply in refused] == [409, 400, 400, 404]
        assert client.get("/search?q=tea").json()["products"][0]["stock"] == tea["stock"] - 3
        assert {"name": "Green tea", "revenue": "18.60"} in client.get("/report").json()["sales"]
        cluster.standby.resume_replay()

        assert client.get("/health/pool").status_code == 200
        assert json.loads(shop.command("poolcheck", "--json"))["ok"]
        if framework == "django":
            assert "DatabasePool" in client.get("/health/").raise_for_status().text


def test_the_django_shops_own_tests_pass_and_leave_the_real_database_alone(cluster, dbname):
    shop = Shop("django", cluster, dbname)
    assert "2 passed" in shop.python("-m", "pytest", "-p", "no:cacheprovider")
    assert cluster.primary.execute("SELECT to_regclass('shop_product')", dbname=dbname) == [(None,)]
    assert not cluster.primary.execute("SELECT FROM pg_database WHERE datname = %s", [f"test_{dbname}"])
    assert "No changes" in shop.command("makemigrations", "--check", "--dry-run")


def test_the_demo_reads_from_the_reader_and_survives_its_failover():
    demo = subprocess.run([sys.executable, "-m", "scripts.demo"], cwd=ROOT, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    reader_column = re.search(r"(?m)^.*Writer +(?=Reader)", demo.stdout)[0]
    listings = [line for line in demo.stdout.splitlines() if "GET /products" in line]
    assert [line.index("1") for line in listings] == [len(reader_column)] * 2, demo.stdout
