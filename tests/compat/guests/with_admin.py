"""The Django admin: log in, then add, change, search and delete behind a stale reader."""

import django_rig
import rig
from django_rig import submit

django_rig.configure(["django.contrib.admin", *django_rig.CONTRIB], MIDDLEWARE=django_rig.LOGIN_MIDDLEWARE)

from django.contrib import admin
from django.contrib.auth.models import User
from django.db import models
from django.urls import path


class Book(models.Model):
    title = models.TextField()
    added = models.DateTimeField(auto_now_add=True)

    class Meta:
        app_label = "admin"

    def __str__(self):
        return self.title


admin.site.register(Book, search_fields=["title"], date_hierarchy="added")
django_rig.migrate()
django_rig.create_tables(Book)
User.objects.create_superuser("ann", password="secret")
client = rig.browser(django_rig.serve(path("admin/", admin.site.urls)))
BOOKS = "/admin/admin/book/"

with rig.recording():
    with rig.stale_reader():
        home = submit(client, "/admin/login/?next=/admin/", username="ann", password="secret")
        rig.note("logged in", home.url.path, "/admin/")
        rig.note("added", "1 book" in submit(client, f"{BOOKS}add/", title="Emma").text, True)
        submit(client, f"{BOOKS}1/change/", title="Persuasion")
        rig.note("history", "Persuasion" in client.get(f"{BOOKS}1/history/").text, True)
    rig.note("found", "/book/1/change/" in client.get(f"{BOOKS}?q=Pers").text, True)
    rig.note("users", "1 user" in client.get("/admin/auth/user/").text, True)
    with rig.stale_reader():
        rig.note("deleted", "0 books" in submit(client, f"{BOOKS}1/delete/", post="yes").text, True)
        rig.sql("DELETE FROM django_session")
        rig.note("revoked at once", client.get("/admin/").url.path, "/admin/login/")
