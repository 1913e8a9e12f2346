"""Digests of code that are equal wherever it is installed, and differ once it has been changed."""

import functools
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType

from torch import Tensor

from rfork.protocol.identity import digest_of
from rfork.weights import plain
from rfork.weights.layouts.state import values_of
from rfork.weights.model_code import closure_of, functions_from, module_of, names_in, package_of
from rfork.weights.walk import digest_array

_DIGEST_DIGITS = 16
# These say where code lies, or which process runs it.
_PLACES = {"__file__", "__name__", "__module__", "__package__", "__path__"}
_PER_PROCESS_VARIABLES = {"HOME", "HOSTNAME", "TMPDIR", "RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES"}


def code_digests(code: Iterable[type | FunctionType]) -> dict[str, str]:
    """Return, for each class or function by name, a digest of its source and of the constants that it uses."""
    found = defaultdict(list)
    for each in code:
        # Not by module: that of remote code is named after the model's directory.
        found[each.__qualname__.partition(".")[0]].append(_digest(each))
    return {name: digest_of(sorted(digests))[:_DIGEST_DIGITS] for name, digests in found.items()}


@functools.cache
def source_digest(module: str) -> str:
    """Return a digest of the file that a module was imported from, or `none`."""
    with suppress(OSError, TypeError):
        return _file_digest(Path(getattr(sys.modules.get(module), "__file__", None)))  # type: ignore[arg-type]
    return "none"


def package_digest(module: str) -> str:
    """Return a digest of every file in the package that holds this module, or of the module if it is in none."""
    parts = module.split(".")
    for name in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
        # A namespace package has no file, and is shared with other distributions.
        if file := getattr(sys.modules.get(name), "__file__", None):
            if not hasattr(sys.modules[name], "__path__"):
                return source_digest(name)
            root = Path(file).parent
            paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
            kept = (p for p in paths if not any(part.startswith((".", "__pycache__")) for part in p.parts))
            return digest_of({str(path): _file_digest(root / path) for path in kept})[:_DIGEST_DIGITS]
    return "not imported"


def _digest(code: type | FunctionType) -> str:
    package = package_of(module_of(code))
    if isinstance(code, type):
        constants = {name: _value(value) for name, value in vars(code).items() if not name.startswith("__")}
        return digest_of([source_digest(code.__module__), constants])
    functions = functions_from([code], follows=lambda module: package_of(module) == package)
    return digest_of(sorted(_function_digest(f) for f in functions if package_of(module_of(f)) == package))


def _function_digest(function: FunctionType) -> str:
    constants = list(_constants(function.__code__))
    named = sorted(names_in(function.__code__) - _PLACES)
    given = [*closure_of(function), *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    variables = {text for text in constants if text in os.environ} - _PER_PROCESS_VARIABLES
    return digest_of(
        [
            constants,
            {name: _value(function.__globals__.get(name)) for name in named},
            list(map(_value, given)),
            {name: os.environ[name] for name in variables},
        ]
    )


def _constants(code: CodeType) -> Iterator[str]:
    yield code.co_code.hex()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _constants(constant)
        else:
            yield constant if isinstance(constant, str) and constant.isidentifier() else _value(constant)


def _value(value: object) -> str:
    if plain.is_plain(value):
        return plain.encode(value)
    return values_of(value) if isinstance(value, Tensor) else digest_array(value) or ""


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_DIGITS]
