"""A new Django site and a new Flask app, installed from a wheel and from a git URL, outside the checkout."""

import json
import tempfile
from pathlib import Path

import httpx

from pool_integrations.testing import LocalCluster

from ..servers import free_port, serve
from .environments import ROOT, Environment, output, uv
from .outcomes import report

DJANGO_SETTINGS = """
DATABASES = {{"default": {{
    "ENGINE": "django.db.backends.postgresql", "NAME": "django", "USER": "postgres", "HOST": "{host}", "PORT": {port},
}}}}
INSTALLED_APPS += ["pool_integrations"]
"""
DJANGO_URLS = """
from django.contrib.auth.models import User
from django.http import JsonResponse

urlpatterns += [path("", lambda request: JsonResponse({"users": User.objects.count()}))]
"""
FLASK_APP = """
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from pool_integrations.flask import DatabasePool

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = "postgresql+psycopg://postgres@{host}:{port}/flask"
db = SQLAlchemy(app)
DatabasePool(app, db)

class User(db.Model):
    id = db.Column(db.Integer, primary_key=True)

with app.app_context():
    db.create_all()

@app.get("/")
def home():
    return {{"users": User.query.count()}}
"""


def run(options):
    with tempfile.TemporaryDirectory() as dist:
        uv("build", "--out-dir", dist, ROOT)  # The wheel is built from the source distribution.
        [wheel] = Path(dist).glob("*.whl")
        for origin, url in (("a wheel", wheel.as_uri()), ("a git URL", f"git+{ROOT.as_uri()}")):
            with LocalCluster(standbys=0) as cluster:
                for framework, other in (("django", "flask"), ("flask", "django")):
                    requirements = [f"pool-integrations[{framework},binary] @ {url}"]
                    requirements += ["flask-sqlalchemy"] if framework == "flask" else []
                    environment = Environment("install", *requirements, project=False)
                    with tempfile.TemporaryDirectory() as site:
                        found = _try_site(framework, environment.python.parent, Path(site), cluster)
                    found[f"no {other}"] = other not in environment.versions
                    wrong = [check for check, is_good in found.items() if not is_good]
                    title = f"{environment.describe(framework)} from {origin}"
                    yield report(not wrong, f"{title}: {', '.join(wrong or found)}")


def _try_site(framework, programs, site, cluster):
    cluster.create_database(framework)
    port = free_port()
    command, server = (_new_django_site if framework == "django" else _new_flask_app)(programs, site, cluster.primary)
    sessions = f"SELECT 1 FROM pg_stat_activity WHERE datname = '{framework}' AND application_name LIKE 'pool:%'"
    with serve([*command, *server, port], port, cwd=site) as running:
        with httpx.Client(base_url=running.url, trust_env=False, timeout=60) as client:
            found = {
                "a page": client.get("/").json() == {"users": 0},
                "pooled sessions": bool(cluster.primary.execute(sessions)),
                "health": client.get("/health/pool").json() == {"status": "ok"},
            }
        checked = json.loads(output(*command, "poolcheck", "--json", cwd=site))
        found["poolcheck sees the worker"] = checked["ok"] and any(pool["open"] for pool in checked["pools"])
    script = output(programs / "poolcheck", cluster.primary.url(framework), "--json", cwd=site)
    return found | {"the console script": json.loads(script)["ok"]}


def _new_django_site(programs, site, node):
    output(programs / "django-admin", "startproject", "fresh", site)
    for name, lines in (("settings", DJANGO_SETTINGS.format(host=node.host, port=node.port)), ("urls", DJANGO_URLS)):
        with (site / f"fresh/{name}.py").open("a") as file:
            file.write(lines)
    manage = [programs / "python", "manage.py"]
    output(*manage, "check", "--fail-level=WARNING", cwd=site)
    output(*manage, "migrate", cwd=site)
    return manage, ["runserver", "--noreload"]


def _new_flask_app(programs, site, node):
    (site / "app.py").write_text(FLASK_APP.format(host=node.host, port=node.port))
    return [programs / "flask"], ["run", "--port"]
