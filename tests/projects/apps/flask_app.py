import json
import os

import sqlalchemy as sa
from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy

from pool_integrations.flask import DatabasePool

app = Flask(__name__)
app.config.update(
    SECRET_KEY="tests",
    SQLALCHEMY_DATABASE_URI="postgresql+psycopg://postgres@127.0.0.1:{DB_PORT}/{DB_NAME}".format_map(os.environ),
    DATABASE_POOL=json.loads(os.environ["POOL"]),
)
db = SQLAlchemy()
DatabasePool(app, db)


@app.get("/sleep")
def sleep():
    db.session.execute(sa.select(sa.func.pg_sleep(float(request.args.get("for", 0)))))
    return str(os.getpid())
