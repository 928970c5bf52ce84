"""Ordinary pytest-django tests: the pool asks for no change to them."""

import pytest

from shop.models import Order, Product


@pytest.fixture
def kettle(db):
    return Product.objects.create(name="Kettle", price="30.00", stock=2)


def test_an_order_takes_its_stock_and_can_be_read_back(client, kettle):
    placed = client.post("/orders", {"product": kettle.pk, "quantity": 2})

    assert client.get(f"/orders/{placed.json()['id']}").json()["total"] == "60.00"
    assert client.get("/search?q=kettle").json()["products"][0]["stock"] == 0


@pytest.mark.django_db(transaction=True)
def test_an_order_beyond_the_stock_changes_nothing(client, kettle):
    assert client.post("/orders", {"product": kettle.pk, "quantity": 3}).status_code == 409

    kettle.refresh_from_db()
    assert kettle.stock == 2
    assert not Order.objects.exists()
