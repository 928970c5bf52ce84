"""The example shops, with the database settings of the contender that the environment names."""

import os

from tests.benchmarks.contenders import CONTENDERS, django_database, pool_settings, set_up_flask


def _contender():
    return CONTENDERS[os.environ["CONTENDER"]]


def _configure_django():
    from config import settings

    os.environ["DJANGO_SETTINGS_MODULE"] = settings.__name__
    settings.DATABASES = {"default": django_database(_contender(), os.environ["DATABASE_URL"])}
    settings.DATABASE_POOL = pool_settings({"POOLS": settings.DATABASE_POOL["POOLS"]})
    if not _contender().is_ours:
        settings.INSTALLED_APPS.remove("pool_integrations")


def django_wsgi():
    from django.core.wsgi import get_wsgi_application

    _configure_django()
    return get_wsgi_application()


def django_asgi():
    from django.core.asgi import get_asgi_application

    _configure_django()
    return get_asgi_application()


def flask_wsgi():
    from flask import Flask
    from shop.models import db
    from shop.views import shop

    app = Flask("shop")
    set_up_flask(app, db, _contender(), os.environ["DATABASE_URL"], {"POOLS": {"reports": {"MAX_OPEN": 1}}})
    app.register_blueprint(shop)
    return app
