from decimal import Decimal

from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import ForeignKey, Numeric, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

PRICES = {"Coffee beans": "12.50", "Coffee grinder": "48.00", "Green tea": "6.20", "Mug": "9.00"}

db = SQLAlchemy()


class Product(db.Model):
    __tablename__ = "shop_product"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(100), unique=True)
    price: Mapped[Decimal] = mapped_column(Numeric(8, 2))
    stock: Mapped[int]


class Order(db.Model):
    __tablename__ = "shop_order"

    id: Mapped[int] = mapped_column(primary_key=True)
    product_id: Mapped[int] = mapped_column(ForeignKey(Product.id), index=True)
    product: Mapped[Product] = relationship()
    quantity: Mapped[int]
    total: Mapped[Decimal] = mapped_column(Numeric(12, 2))


def init_db():
    """Create the tables, and sample products if there are none."""
    db.create_all()
    if not db.session.scalar(db.select(Product).limit(1)):
        db.session.add_all(Product(name=name, price=Decimal(price), stock=100_000) for name, price in PRICES.items())
        db.session.commit()
