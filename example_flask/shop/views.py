from flask import Blueprint, request
from sqlalchemy import func, select

from pool_integrations import use_pool
from shop.models import Order, Product, db

PRODUCTS = select(Product.id, Product.name, Product.price, Product.stock).order_by(Product.name)

shop = Blueprint("shop", __name__)


def rows(query):
    return [row._asdict() for row in db.session.execute(query)]


@shop.get("/products")
def products():
    return {"products": rows(PRODUCTS)}


@shop.get("/search")
def search():
    matches = Product.name.icontains(request.args.get("q", ""), autoescape=True)
    return {"products": rows(PRODUCTS.where(matches))}


@shop.post("/orders")
def place_order():
    product_id, quantity = request.form.get("product", type=int), request.form.get("quantity", 0, type=int)
    if product_id is None or quantity < 1:
        return {"error": "Give a product's id and a quantity of 1 or more."}, 400
    with db.session.begin():
        product = db.first_or_404(select(Product).filter_by(id=product_id).with_for_update())
        if product.stock < quantity:
            return {"error": f"Only {product.stock} left."}, 409
        product.stock -= quantity
        placed = Order(product=product, quantity=quantity, total=product.price * quantity)
        db.session.add(placed)
    return {"id": placed.id}, 201


@shop.get("/orders/<int:order_id>")
def order(order_id):
    found = db.get_or_404(Order, order_id)
    return {"id": found.id, "quantity": found.quantity, "total": found.total}


@shop.get("/report")
@use_pool("reports")
def report():
    revenue = func.sum(Order.total).label("revenue")
    sales = rows(select(Product.name, revenue).outerjoin(Order).group_by(Product.name).order_by(Product.name))
    db.session.execute(select(func.pg_sleep(0.5)))  # As slow as it would be with years of orders.
    return {"sales": sales}
