import os

import dj_database_url

SECRET_KEY = os.environ["SECRET_KEY"]
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "config.urls"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = ["shop", "health_check", "pool_integrations"]
MIDDLEWARE = ["django.middleware.security.SecurityMiddleware", "django.middleware.common.CommonMiddleware"]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]

DATABASES = {"default": dj_database_url.parse(os.environ["DATABASE_URL"])}
DATABASE_POOL = {
    "NAME": "django-shop",
    "MAX_OPEN": 4,
    "READER": os.environ.get("DATABASE_READER"),
    "HEALTH_TOKEN": os.environ.get("HEALTH_TOKEN"),
    # A slow report waits for its own pool, and leaves the shop's connections alone.
    "POOLS": {"reports": {"MAX_OPEN": 1}},
    "SERVICES": {"web": {"TASKS": 3, "PROCESSES": 2, "THREADS": 8}},
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "INFO"},
}
