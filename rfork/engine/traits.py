"""The fields of an identity that come from a built model, and from an engine's options."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from importlib.metadata import entry_points
from typing import Any

from torch import nn

from rfork.protocol.configs import as_json, config_field
from rfork.protocol.identity import digest_of
from rfork.weights.attribute_digests import attribute_digests
from rfork.weights.code_digests import code_digests, package_digest, source_digest
from rfork.weights.layouts.state import weight_names
from rfork.weights.model_code import classes_of, is_outside, outside_code
from rfork.weights.walk import Contents

_KERNEL_HOLDERS = re.compile(r"(^|\.)(quant_method|scheme|impl)(\.\w+)?$")
_SECRET = re.compile("(key|token|secret|password)$", re.IGNORECASE)
_LONGEST_FIELD = 4096
_WORD = re.compile(r"[\w.,+-]{0,48}")


def code_traits(model: nn.Module, contents: Contents, places: set[str]) -> dict[str, str]:
    """Return the code from outside the engine in a model that has just been built, and the values that its constructor
    set.
    """
    return {
        "code": config_field(code_digests(outside_code(model))),
        "attributes": config_field(attribute_digests(contents, places, for_graphs=False)),
    }


def structure_digest(contents: Contents) -> str:
    """Return a digest of a built model's tensors, its classes with their source files, and its choice of kernels."""
    tensors = [
        (n, str(contents.tensors[n].dtype), list(contents.tensors[n].shape)) for n in weight_names(contents)
    ]
    model = contents.owners[""]
    names = dict(model.named_modules(remove_duplicate=False))
    named = set(map(id, names.values()))
    classes = {
        path: type(owner).__qualname__
        # Under every path: which objects are shared differs in a model that was built a second time.
        for path, owner in (contents.owners | contents.objects).items()
        # But not each way back to a module, since compiling adds and removes bound methods.
        if (isinstance(owner, nn.Module) and (path in names or id(owner) not in named))
        or (_KERNEL_HOLDERS.search(path) and not callable(owner))
    }
    choices = {path: token for path, token in contents.tokens.items() if _KERNEL_HOLDERS.search(path)}
    # An image may patch the engine's files and keep its version.
    sources = sorted({source_digest(kind.__module__) for kind in classes_of(model)})
    return digest_of([tensors, classes, choices, sources])


def outside_plugins(groups: Iterable[str], allowed: Collection[str] | None) -> dict[str, str]:
    """Return the module of each plugin that an engine loads, by name. The engine's own and rfork are left out."""
    return {
        plugin.name: plugin.module
        for group in groups
        for plugin in entry_points(group=group)
        if is_outside(plugin.module) and (allowed is None or plugin.name in allowed)
    }


def plugins_field(modules: Mapping[str, str]) -> str:
    """Return plugins as a field of an identity. One can change anything, so every file of its package counts."""
    return config_field({name: package_digest(module) for name, module in modules.items()})


def as_fields(traits: Mapping[str, object]) -> dict[str, str]:
    """Return values as texts that fit into an identity. Those that differ still do, however late that comes."""
    texts = {name: str(value) for name, value in traits.items()}
    return {
        name: t if len(t) <= _LONGEST_FIELD else f"{t[:200]}... {digest_of(t)}" for name, t in texts.items()
    }


def option_pattern(**by_section: str) -> re.Pattern[str]:
    """Return a pattern for `section.option`. Each section has patterns with spaces between them.

    The section `engine` is the top level.
    """
    groups = (
        ("" if section == "engine" else rf"{section}\.") + f"({'|'.join(patterns.split())})"
        for section, patterns in by_section.items()
    )
    return re.compile("|".join(groups))


def changed_options(
    section: Any, prefix: str, ignored: list[re.Pattern[str]]
) -> Iterator[tuple[str, object]]:
    """Return each field that is neither empty nor at its default, by its dotted name."""
    for field in dataclasses.fields(section):
        name, value = prefix + field.name, getattr(section, field.name, None)
        if any(pattern.fullmatch(name) for pattern in ignored):
            continue
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            yield from changed_options(value, f"{name}.", ignored)
        elif _as_data(value) not in ([], {}, _as_data(getattr(field.default, "default", field.default))):
            yield name, safe_to_show(name, value)


def safe_to_show(name: str, value: object) -> object:
    """Return a value as an identity may hold it.

    That is logged and shown to peers, so a possible secret becomes a digest.
    """
    value = _as_data(value)
    if value is None or (isinstance(value, bool | int | float) and not _SECRET.search(name)):
        return value
    is_word = isinstance(value, str) and _WORD.fullmatch(value) and not _SECRET.search(name)
    return value if is_word else digest_of(value)[:16]


def _as_data(value: Any) -> object:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, dict):
        return {str(key): _as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_data, value))
    if isinstance(value, set | frozenset):
        return sorted(as_json(_as_data(item)) for item in value)
    return re.sub(" at 0x[0-9a-f]+", "", str(value))
