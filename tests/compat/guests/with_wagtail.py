"""A site fresh from `wagtail start`: migrate, log in, publish a page and view it."""

import importlib
import subprocess
import sys

import django_rig
import rig
from django_rig import submit

subprocess.run(["wagtail", "start", "fresh", "."], check=True)
sys.path.insert(0, ".")
generated = vars(importlib.import_module("fresh.settings.dev"))
offline = {"WAGTAIL_ENABLE_UPDATE_CHECK": False, "WAGTAIL_GRAVATAR_PROVIDER_URL": None}
django_rig.start({name: value for name, value in generated.items() if name.isupper()} | offline)

from django.contrib.auth.models import User
from home.models import HomePage

django_rig.migrate()
User.objects.create_superuser("ann", password="secret")
home = HomePage.objects.get().pk
wsgi = django_rig.serve()
editor, visitor = rig.browser(wsgi), rig.browser(wsgi)
NO_COMMENTS = {"comments-TOTAL_FORMS": 0, "comments-INITIAL_FORMS": 0}

with rig.recording():
    with rig.stale_reader():
        dashboard = submit(editor, "/admin/login/", username="ann", password="secret")
        rig.note("logged in", dashboard.url.path, "/admin/")
        page = {"title": "Harbour news", "slug": "news", "action-publish": "1", **NO_COMMENTS}
        listing = submit(editor, f"/admin/pages/add/home/homepage/{home}/", **page)
        rig.note("published", "created and published" in listing.text, True)
        rig.note("the editor sees it", "Harbour news" in editor.get("/news/").text, True)
    rig.note("a visitor sees it", "Harbour news" in visitor.get("/news/").text, True)
    rig.note("search finds it", 'href="/news/"' in visitor.get("/search/?query=harbour").text, True)
    for url in ("", f"pages/{home}/", f"pages/{home + 1}/edit/", f"pages/{home + 1}/history/", "reports/site-history/"):
        rig.note(f"/admin/{url}", editor.get(f"/admin/{url}").status_code, 200)
