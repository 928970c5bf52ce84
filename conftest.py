pytest_plugins = ["tests.sites.fixtures"]
