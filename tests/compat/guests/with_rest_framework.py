"""Django REST framework with token login, for a client that keeps no cookies."""

import django_rig
import rig

django_rig.configure([*django_rig.CONTRIB, "rest_framework", "rest_framework.authtoken"])

from django.contrib.auth.models import User
from django.db import models
from django.urls import path
from rest_framework import authentication, permissions, routers, serializers, viewsets
from rest_framework.authtoken.views import obtain_auth_token


class Book(models.Model):
    title = models.TextField(unique=True)


class BookSerializer(serializers.ModelSerializer):
    class Meta:
        model = Book
        fields = ["id", "title"]


class Books(viewsets.ModelViewSet):
    authentication_classes = [authentication.TokenAuthentication]
    permission_classes = [permissions.IsAuthenticated]
    queryset = Book.objects.order_by("id")
    serializer_class = BookSerializer


router = routers.SimpleRouter()
router.register("books", Books)
django_rig.migrate()
django_rig.create_tables(Book)
User.objects.create_user("ann", password="secret")
wsgi = django_rig.serve(path("login", obtain_auth_token), *router.urls)


def call(method, url, token=None, **body):
    headers = {"Authorization": f"Token {token}"} if token else {}
    return rig.browser(wsgi).request(method, url, json=body or None, headers=headers)


with rig.recording():
    with rig.stale_reader():
        rig.note("anonymous", call("GET", "/books/").status_code, 401)
        token = call("POST", "/login", username="ann", password="secret").json()["token"]
        rig.note("created", call("POST", "/books/", token, title="Emma").status_code, 201)
        rig.note("duplicate", call("POST", "/books/", token, title="Emma").status_code, 400)
        rig.note("changed", call("PATCH", "/books/1/", token, title="Persuasion").status_code, 200)
        rig.note("own write", call("GET", "/books/1/", token).json(), {"id": 1, "title": "Persuasion"})
    rig.note("listed", call("GET", "/books/", token).json(), [{"id": 1, "title": "Persuasion"}])
    with rig.stale_reader():
        rig.sql("DELETE FROM authtoken_token")
        rig.note("revoked at once", call("GET", "/books/", token).status_code, 401)
