import argparse
import sys

from . import django_suite, install, scenarios, sqlalchemy_suite, versions
from .environments import CACHE

PARTS = {
    "django-5": django_suite.django_5,
    "django-6": django_suite.django_6,
    "sqlalchemy": sqlalchemy_suite.run,
    "apps": scenarios.apps,
    "neighbours": scenarios.neighbours,
    "oldest": versions.oldest,
    "newest": versions.newest,
    "install": install.run,
}

parser = argparse.ArgumentParser(prog="./dev compat", epilog=f"Environments, downloads and logs are kept in {CACHE}.")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: each)")
parser.add_argument("--all", action="store_true", help="all of Django's suite, not only its database-heavy labels")
parser.add_argument(
    "--only", nargs="+", metavar="NAME", help="only these Django labels, apps, neighbours or test files"
)
options = parser.parse_args()
if unknown := [part for part in options.parts if part not in PARTS]:
    parser.error(f"no such part: {', '.join(unknown)}. Choose from {', '.join(PARTS)}")

results = []
for part in options.parts or PARTS:
    print(f"\n== {part}", flush=True)
    results += PARTS[part](options)
print(f"\n{results.count(True)} of {len(results)} checks passed")
sys.exit(not results or not all(results))
