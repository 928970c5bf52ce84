pytest_plugins = ["tests.sites.fixtures"]


def pytest_addoption(parser):
    parser.addoption("--signals", type=int, default=300, help="how many real signals strike each framework")
