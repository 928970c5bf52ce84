"""Puts the pools under a SQLAlchemy Engine and its sessions."""
