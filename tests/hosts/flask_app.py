"""As django_app, on Flask."""

import json
import os

import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from pool_integrations.flask import DatabasePool

db = SQLAlchemy()
wsgi = Flask("hosted")
wsgi.config["SQLALCHEMY_DATABASE_URI"] = os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+psycopg:")
wsgi.config["DATABASE_POOL"] = json.loads(os.environ["DATABASE_POOL"])
DatabasePool(wsgi, db)


def backend(echo=""):
    return db.session.execute(sa.text("SELECT pg_backend_pid(), :echo, pg_sleep(0.01)"), {"echo": echo}).one()[:2]


@wsgi.get("/who/<echo>")
def who(echo):
    pid, echoed = backend(echo)
    return {"process": os.getpid(), "backend": pid, "echo": echoed, "at_import": AT_IMPORT}


@wsgi.post("/write/<name>")
def write(name):
    db.session.execute(sa.text("INSERT INTO item (name) VALUES (:name)"), {"name": name})
    reply = who(name)
    db.session.commit()
    return reply


with wsgi.app_context():
    AT_IMPORT = {"process": os.getpid(), "backend": backend()[0]}
