"""Support code lives in testbed, so nothing imports a test."""

import ast
import re
from importlib.util import resolve_name

import pytest

from testbed import ROOT


def imports_under(folder):
    """Each file, with each name that it imports in full."""
    for path in (ROOT / folder).rglob("*.py"):
        file = path.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((str(file), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
                yield from ((str(file), f"{module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("rfork", r"(tests|testbed|benchmarks)\b"),
        ("seed_server", r"(tests|testbed|benchmarks)\b"),
        ("examples", r"(tests|testbed|benchmarks)\b"),
        ("testbed", r"(tests|benchmarks)\b"),
        ("benchmarks", r"tests\b"),
        ("tests", r"tests\b.*\.(test_|conftest)"),
    ],
)
def test_nothing_imports_a_test(folder, forbidden):
    imports = list(imports_under(folder))
    assert imports
    assert [(file, name) for file, name in imports if re.match(forbidden, name)] == []


def test_no_folder_of_tests_can_shadow_a_package():
    """One with no __init__.py loses to the real package, wherever each is on sys.path."""
    packages = {
        file.parent.name for top in ("tests", "testbed") for file in (ROOT / top).rglob("__init__.py")
    }
    assert packages & {"vllm", "rfork", "seed_server"} == set()
