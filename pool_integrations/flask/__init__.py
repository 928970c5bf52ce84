"""The Flask adapter, for Flask-SQLAlchemy and Flask-SQLAlchemy-Lite."""

from .extension import DatabasePool

__all__ = ["DatabasePool"]
