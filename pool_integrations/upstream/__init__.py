"""Every use of another project's private names: one module for each project. tests/test_upstream.py pins them all."""
