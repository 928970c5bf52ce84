"""A one-file Flask app."""

from flask import Flask, request
from pool_integrations.flask import DatabasePool
from sqlalchemy import select

import rig

URL = rig.cluster.writer.url("app").replace("postgresql:", "postgresql+psycopg:")


def create_app(db, **config):
    app = Flask("compat")
    app.config.update(SECRET_KEY="compat", PROPAGATE_EXCEPTIONS=True, **(config or {"SQLALCHEMY_DATABASE_URI": URL}))
    db.init_app(app)
    if rig.IS_POOLED:
        app.config["DATABASE_POOL"] = rig.POOL
        DatabasePool(app, db)
    return app


def add_items(app, db, model, show=lambda item: {}):
    with app.app_context():
        model.metadata.create_all(db.engine)

    @app.route("/items", methods=["GET", "POST"])
    def items():
        if request.method == "POST":
            db.session.add(model(**request.json))
            db.session.commit()
        streaming = {"yield_per": 1} if "stream" in request.args else {}
        found = db.session.scalars(select(model).order_by(model.id).execution_options(**streaming))
        return [{"name": item.name, **show(item)} for item in found]
