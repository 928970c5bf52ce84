from tests.projects import own_host, project  # noqa: F401
