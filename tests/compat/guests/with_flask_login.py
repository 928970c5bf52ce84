"""Flask-Migrate makes the tables, then Flask-Login signs up, logs in and logs out behind a stale reader."""

from flask import redirect, request
from flask_login import LoginManager, UserMixin, current_user, login_required, login_user, logout_user
from flask_migrate import Migrate
from flask_sqlalchemy import SQLAlchemy

import flask_rig
import rig

db = SQLAlchemy()
app = flask_rig.create_app(db)
Migrate(app, db)


class Member(UserMixin, db.Model):
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.Text, unique=True)


LoginManager(app).user_loader(lambda number: db.session.get(Member, int(number)))


@app.post("/sign-up")
def sign_up():
    db.session.add(member := Member(name=request.form["name"]))
    db.session.commit()
    login_user(member)
    return redirect("/me")


@app.get("/me")
@login_required
def me():
    return current_user.name


@app.post("/log-out")
def log_out():
    logout_user()
    return redirect("/me")


def tables_after(command):
    with app.app_context():
        result = app.test_cli_runner().invoke(args=["db", *command.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [name for (name,) in rig.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")]


for step, command in enumerate(["init", "migrate -m members", "upgrade", "downgrade", "upgrade", "current"]):
    rig.note(f"{step} {command}", tables_after(command))

client = rig.browser(app)
with rig.recording():
    with rig.stale_reader():
        rig.note("anonymous", client.get("/me").status_code, 401)
        rig.note("signed up", client.post("/sign-up", data={"name": "ann"}).text, "ann")
    rig.note("still logged in", client.get("/me").text, "ann")
    rig.note("logged out", client.post("/log-out").status_code, 401)
