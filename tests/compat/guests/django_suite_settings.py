"""Settings for Django's runtests.py. MODE is "stock", "app" or "engine"."""

import os
import sys

import django

MODE = os.environ["MODE"]
ENGINE = "django.contrib.gis.db.backends.postgis" if os.environ["GIS"] else "django.db.backends.postgresql"
if MODE == "engine":
    ENGINE = "pool_integrations.django.backend"
if MODE == "app":
    # runtests.py replaces INSTALLED_APPS with this list. Its subprocesses have another __main__.
    getattr(sys.modules["__main__"], "ALWAYS_INSTALLED_APPS", []).append("pool_integrations")

DATABASES = {
    alias: {"ENGINE": ENGINE, "NAME": alias, "USER": "postgres", "HOST": "127.0.0.1", "PORT": os.environ["PORT"]}
    for alias in ("default", "other")
}
SECRET_KEY = "django_tests_secret_key"  # Some tests expect this one.
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
USE_TZ = False
if django.VERSION < (6,):
    DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
TEST_RUNNER = "django_suite_runner.Runner"
