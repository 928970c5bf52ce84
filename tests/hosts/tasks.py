"""Celery's tasks, on the framework that FRAMEWORK names."""

import contextlib
import importlib
import os

from celery import Celery

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
site = importlib.import_module(f"tests.hosts.{os.environ['FRAMEWORK']}_app")


@app.task(name="who")
def who(echo):
    with getattr(site.wsgi, "app_context", contextlib.nullcontext)():
        return site.who(echo)
