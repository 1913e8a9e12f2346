"""Describes the public surface of whichever rfork this process has, so that two can be compared."""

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


def resolve(given, variables):
    """The settings that these keys and variables give, or the error's text."""
    with mock.patch.dict(os.environ, variables):
        try:
            return rfork.Settings.resolve(given).model_dump(mode="json")
        except rfork.SettingsError as error:
            return str(error)


def usage(entry_point, *words):
    """The sub-commands that `--help` lists, and its flags, each with whether it takes a value."""
    with (
        mock.patch.object(sys, "argv", ["command", *words, "--help"]),
        redirect_stdout(io.StringIO()) as output,
        suppress(SystemExit),
    ):
        pkgutil.resolve_name(entry_point)()
    text = output.getvalue()
    forms = [form for line in re.findall(r"^  (-.*?)(?:  |$)", text, re.M) for form in line.split(", ")]
    return {
        "commands": re.findall(r"^    ([a-z][\w-]*)(?:  |$)", text, re.M),
        "flags": {form.split()[0]: " " in form for form in forms if form.startswith("--")},
    }
