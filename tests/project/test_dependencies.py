"""pyproject.toml declares all that the source imports."""

import ast
import re
import sys
import tomllib

from testbed import ROOT

OURS = ("rfork", "seed_server")


def imported_modules():
    for path in (path for package in OURS for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def dotted(name):
    """`google-cloud-storage` provides `google.cloud.storage`, and `huggingface-hub` `huggingface_hub`."""
    return re.sub("[-_]", ".", name) + "."


def test_every_third_party_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = tuple(dotted(re.match(r"[\w-]+", line)[0]) for group in groups for line in group)
    foreign = {
        name for name in imported_modules() if name.split(".")[0] not in {*OURS, *sys.stdlib_module_names}
    }
    assert "torch" in foreign
    assert {name for name in foreign if not dotted(name).startswith(declared)} == set()
