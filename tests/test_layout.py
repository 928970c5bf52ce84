"""The rules of docs/architecture.md: which way imports point, and who may touch what."""

import ast
import graphlib
from pathlib import Path

import mypy.build
import mypy.find_sources
import mypy.nodes
import mypy.options
import mypy.types
import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "pool_integrations"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}

BOTTOM_FIRST = """testing errors aws values config process upstream pg pool sql context cluster connection metrics
    poolcheck web sqlalchemy flask django apps management""".split()  # noqa: SIM905
FRAMEWORKS = dict.fromkeys(["django", "asgiref", "health_check"], "django")
FRAMEWORKS |= dict.fromkeys(["flask", "werkzeug", "click", "flask_sqlalchemy"], "flask")
POOLS_INSIDES = {f"pool_integrations.pool.{name}" for name in ("pool", "registry", "silence", "timeouts")}


def imports(module):
    """Those inside functions and those for type checking too."""
    package = MODULES[module].relative_to(ROOT).parts[:-1]
    for node in ast.walk(TREES[module]):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            level, name = getattr(node, "level", 0), getattr(node, "module", None)
            base = [*(package[: len(package) - level + 1] if level else ()), *(name.split(".") if name else ())]
            full = ".".join([*base, alias.name])
            yield full if full in MODULES or not base else ".".join(base)


def part(module):
    return module.split(".")[1] if "." in module else None


def test_no_module_is_on_an_import_cycle():
    # A package's __init__ may import its own modules, which name it only as `from . import sibling`.
    graphlib.TopologicalSorter({module: set(imports(module)) & MODULES.keys() for module in MODULES}).prepare()


def test_imports_point_down():
    upward = [
        (module, other)
        for module in MODULES
        for other in set(imports(module)) & MODULES.keys()
        if part(module) and BOTTOM_FIRST.index(part(other)) > BOTTOM_FIRST.index(part(module))
    ]
    assert upward == []


def test_only_an_adapter_imports_its_framework():
    def framework(module):
        words = module.split(".")
        return FRAMEWORKS.get(words[0]) or next((word for word in words[1:3] if word in ("django", "flask")), None)

    wrong = [
        (module, other)
        for module in MODULES
        for other in imports(module)
        if framework(other) not in (None, "django" if part(module) in ("apps", "management") else framework(module))
    ]
    assert wrong == []


def test_the_pool_is_used_through_boundedpool_alone():
    assert [module for module in MODULES if part(module) != "pool" and POOLS_INSIDES & set(imports(module))] == []


@pytest.mark.timeout(600)
def test_nothing_of_ours_is_reached_through_any():
    """Or a misspelt attribute would pass mypy."""
    options = mypy.options.Options()
    options.export_types = options.preserve_asts = options.ignore_missing_imports = True
    options.incremental = False
    built = mypy.build.build(mypy.find_sources.create_source_list([str(SOURCE)], options), options)
    ours, theirs = set(), {"init_app", "engines"}  # Flask-SQLAlchemy's, which the source does not import.
    for name, module in built.files.items():
        members = set()
        for symbol in module.names.values():
            if isinstance(symbol.node, mypy.nodes.TypeInfo) and symbol.node.module_name == name:
                members |= symbol.node.names.keys()
        (ours if name in MODULES else theirs).update(members)
    places = {
        (node.lineno, node.col_offset, node.attr): module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and part(module) != "upstream"
    }
    untyped = [
        (places[key], expression.line, expression.name)
        for expression in built.types
        if isinstance(expression, mypy.nodes.MemberExpr)
        and (key := (expression.line, expression.column, expression.name)) in places
        and expression.name in ours
        and expression.name not in theirs
        and isinstance(mypy.types.get_proper_type(built.types.get(expression.expr)), mypy.types.AnyType)
    ]
    assert not untyped, str(untyped)
