"""The manual's links, and the README's own lines."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
    assert {page.name for page in pages[1:]} <= {Path(link).name for page, link in links if page == pages[0]}


BEFORE = {
    "django": """
INSTALLED_APPS, SECRET_KEY, ROOT_URLCONF = [], "readme", "shop"
DATABASES = {"default": dict(ENGINE="django.db.backends.postgresql", HOST=HOST, PORT=PORT, NAME=NAME, USER="postgres")}
""",
    "flask": """
import flask, flask_sqlalchemy
app = flask.Flask("readme")
app.config["SQLALCHEMY_DATABASE_URI"] = f"postgresql+psycopg://postgres@{HOST}:{PORT}/{NAME}"
db = flask_sqlalchemy.SQLAlchemy(app)
""",
}
USE = """
from pool_integrations import pool_stats
from werkzeug.test import Client
{}
print(Client(app).get("/health/pool").json["status"], [(stats.max_open, stats.open) for stats in pool_stats()])
"""
APP = {
    "django": "from django.core.wsgi import get_wsgi_application as get; app = get()",
    "flask": "from shop import app",
}


@pytest.mark.parametrize(("framework", "snippet"), [("django", 0), ("flask", 1)])
def test_the_readmes_lines_are_enough(cluster, dbname, tmp_path, framework, snippet):
    lines = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[snippet]
    where = f"HOST, PORT, NAME = {cluster.writer.host!r}, {cluster.writer.port}, {dbname!r}"
    (tmp_path / "shop.py").write_text(where + BEFORE[framework] + lines)
    env = os.environ | {"DJANGO_SETTINGS_MODULE": "shop"}
    argv = [sys.executable, "-c", USE.format(APP[framework])]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout == "ok [(20, 1)]\n", done.stderr
