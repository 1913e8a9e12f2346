"""Exported names, documented import paths and entry points."""

import re
import sys

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# Only rfork makes one, from private parts.
NO_PUBLIC_CONSTRUCTOR = {"rfork:Seed"}


def entry_points(tree):
    groups = {"scripts": tree.project["scripts"], **tree.project["entry-points"]}
    return {(group, name): path for group, named in groups.items() for name, path in named.items()}


def manual(tree):
    files = [tree.root / "README.md", *tree.root.glob("docs/*.md"), *tree.root.glob("examples/**/*.*")]
    return "\n".join(file.read_text() for file in files if file.is_file())


def exported(old):
    """Each module that has an `__all__`, and those names."""
    files = [file for file in old.root.glob("rfork/**/*.py") if re.search("^__all__", file.read_text(), re.M)]
    modules = [".".join(file.relative_to(old.root).with_suffix("").parts) for file in files]
    modules = [module.removesuffix(".__init__") for module in modules]
    assert "rfork" in modules
    return {module: old.call("surface:describe", module)["exports"] for module in modules}


def broken_calls(old, new):
    """Why a call that the `old` parameters took might fail, or mean something else, with the `new`."""
    by_name = {parameter["name"]: parameter for parameter in new}
    for place, was in enumerate(old):
        now = by_name.get(was["name"])
        if was["kind"].startswith("VAR_"):
            if was["kind"] not in [parameter["kind"] for parameter in new]:
                yield f"*{was['name']} is gone"
        elif now is None:
            yield f"{was['name']} is gone"
        elif now["kind"] not in (was["kind"], "POSITIONAL_OR_KEYWORD"):
            yield f"{was['name']} is now {now['kind']}"
        elif was["kind"] in POSITIONAL and new.index(now) != place:
            yield f"{was['name']} has moved"
        elif was["default"] not in (None, now["default"]):
            yield f"the default of {was['name']} was {was['default']}, and is {now['default']}"
    for name in by_name.keys() - {parameter["name"] for parameter in old}:
        if by_name[name]["default"] is None and not by_name[name]["kind"].startswith("VAR_"):
            yield f"{name} is new and required"


def breaks(path, was, now):
    if was["kind"] != now["kind"] or was.get("value") != now.get("value"):
        yield f"was {was}, and is {now}"
        return
    if "parameters" in was and path not in NO_PUBLIC_CONSTRUCTOR:
        yield from broken_calls(was["parameters"], now["parameters"])
    for part in ("exports", "bases", "fields", "methods"):
        yield from (f"{name} is gone from its {part}" for name in was.get(part, ()) if name not in now[part])
    if was["kind"] == "class":
        for name in was["methods"].keys() & now["methods"].keys():
            yield from (
                f"{name}(): {why}" for why in broken_calls(was["methods"][name], now["methods"][name])
            )
        yield from (f"subclasses must now define {name}" for name in {*now["abstract"]} - {*was["abstract"]})
        yield from (f"member {item} is gone" for item in was["members"].items() - now["members"].items())


def assert_kept(old, new, paths):
    assert paths
    found = [
        f"{path}: {why}"
        for path in sorted(paths)
        for why in breaks(path, old.call("surface:describe", path), new.call("surface:describe", path))
    ]
    assert not found, "\n".join(found)


def test_exported_names_keep_their_calls_members_and_reason_codes(old, new):
    modules = exported(old)
    assert_kept(old, new, [*modules, *(f"{m}:{name}" for m, names in modules.items() for name in names)])


def test_documented_import_paths_are_kept(old, new):
    paths = re.findall(r"(?<![\w./-])(?:rfork|seed_server)(?:\.[A-Za-z_]+)+\b(?![/-])", manual(old))
    assert_kept(old, new, set(paths))


def test_entry_points_are_kept_under_their_names_and_at_their_old_paths(old, new):
    """An editable install made at the release still has the old paths."""
    assert entry_points(old).keys() <= entry_points(new).keys()
    assert_kept(old, new, {path.partition(":")[0] for path in entry_points(old).values()})
    for key, path in entry_points(old).items():
        for kept in (path, entry_points(new)[key]):
            now = new.call("surface:describe", kept)
            assert now["kind"] == "function" and not list(broken_calls([], now["parameters"])), kept


def test_extras_are_kept(old, new):
    assert old.project["optional-dependencies"].keys() <= new.project["optional-dependencies"].keys()


def test_commands_still_run_as_modules(old, new):
    for name, path in old.project["scripts"].items():
        assert f"usage: {name} " in new.run(sys.executable, "-m", path.partition(":")[0], "--help")
