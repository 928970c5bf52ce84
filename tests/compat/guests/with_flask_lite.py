"""Flask-SQLAlchemy-Lite."""

from flask_sqlalchemy_lite import SQLAlchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import flask_rig
import rig


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "item"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


db = SQLAlchemy()
app = flask_rig.create_app(db, SQLALCHEMY_ENGINES={"default": flask_rig.URL})
flask_rig.add_items(app, db, Item)
with rig.recording():
    rig.exercise(app)
