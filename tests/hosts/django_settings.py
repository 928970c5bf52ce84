import json
import os

import dj_database_url

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "tests.hosts.django_app"
INSTALLED_APPS = ["pool_integrations"]
# Left over from Django's own pool. Celery closes a whole pool around each task when it sees this key.
DATABASES = {"default": dj_database_url.config() | {"OPTIONS": {"pool": True}}}
DATABASE_POOL = json.loads(os.environ["DATABASE_POOL"])
