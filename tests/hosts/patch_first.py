"""gunicorn's configuration for gevent with --preload: patch before the app is imported."""

from gevent import monkey

monkey.patch_all()
