import os

from flask import Flask
from sqlalchemy import make_url

from pool_integrations.flask import DatabasePool
from shop.models import db, init_db
from shop.views import shop


def create_app():
    app = Flask(__name__)
    app.config.update(
        SECRET_KEY=os.environ["SECRET_KEY"],
        SQLALCHEMY_DATABASE_URI=make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg"),
        DATABASE_POOL={
            "NAME": "flask-shop",
            "MAX_OPEN": 4,
            "READER": os.environ.get("DATABASE_READER"),
            "HEALTH_TOKEN": os.environ.get("HEALTH_TOKEN"),
            # A slow report waits for its own pool, and leaves the shop's connections alone.
            "POOLS": {"reports": {"MAX_OPEN": 1}},
            "SERVICES": {"web": {"TASKS": 3, "PROCESSES": 2, "THREADS": 8}},
        },
    )
    db.init_app(app)
    DatabasePool(app, db)
    app.register_blueprint(shop)
    app.cli.command("init-db")(init_db)
    return app
