"""Describes rfork's public surface, in the form in which tests/saved/public-surface.json has the last release's."""

import dis
import enum
import inspect
import io
import os
import pkgutil
import re
import sys
from contextlib import redirect_stdout, suppress
from unittest import mock

import rfork

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__len__", "__getitem__", "__call__"}


def describe(path):
    thing = pkgutil.resolve_name(path)
    if inspect.ismodule(thing):
        return {"kind": "module", "exports": list(getattr(thing, "__all__", ()))}
    if inspect.isclass(thing):
        return _class(thing)
    if callable(thing):
        return {"kind": "function", "parameters": _parameters(thing)}
    return {"kind": "value", "value": repr(thing)}


def _parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in constructor.
        return []
    return [
        {
            "name": parameter.name,
            "kind": parameter.kind.name,
            "default": None if parameter.default is parameter.empty else repr(parameter.default),
        }
        for parameter in parameters
    ]


def _class(cls):
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "rfork"]
    names = set()
    for base in ours:
        names |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            names |= {
                step.argval for step in dis.get_instructions(constructor) if step.opname == "STORE_ATTR"
            }
    names = {name for name in names if not name.startswith("_") or name in _PROTOCOLS} - {"model_post_init"}
    methods = {name for name in names if callable(getattr(cls, name, None))}
    return {
        "kind": "class",
        "parameters": [] if issubclass(cls, enum.Enum) else _parameters(cls),
        "bases": [base.__name__ for base in cls.__mro__],
        "fields": sorted(names - methods),
        "methods": {name: _parameters(getattr(cls, name)) for name in methods},
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        "members": {name: repr(member.value) for name, member in getattr(cls, "__members__", {}).items()},
    }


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
        elif was["kind"] in _POSITIONAL and new.index(now) != place:
            yield f"{was['name']} has moved"
        elif was["default"] not in (None, now["default"]):
            yield f"the default of {was['name']} was {was['default']}, and is {now['default']}"
    for name in by_name.keys() - {parameter["name"] for parameter in old}:
        if by_name[name]["default"] is None and not by_name[name]["kind"].startswith("VAR_"):
            yield f"{name} is new and required"


def breaks(was, now, *, has_constructor):
    """How what `describe` gives `now` would break a program that was written for what it `was`."""
    if was["kind"] != now["kind"] or was.get("value") != now.get("value"):
        yield f"was {was}, and is {now}"
        return
    if "parameters" in was and has_constructor:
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


def resolve(given, variables):
    """The settings that these keys and variables give."""
    with mock.patch.dict(os.environ, variables):
        return rfork.Settings.resolve(given).model_dump(mode="json")


def flags(entry_point, *words):
    """The flags that a command's `--help` lists, each with whether it takes a value."""
    with (
        mock.patch.object(sys, "argv", ["command", *words, "--help"]),
        redirect_stdout(io.StringIO()) as output,
        suppress(SystemExit),
    ):
        pkgutil.resolve_name(entry_point)()
    lines = re.findall(r"^  (-.*?)(?:  |$)", output.getvalue(), re.M)
    forms = [form for line in lines for form in line.split(", ")]
    return {form.split()[0]: " " in form for form in forms if form.startswith("--")}
