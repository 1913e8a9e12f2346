"""The code that a model runs: which of it comes from outside the engine."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import nn

# Their versions, or the source files of their classes, are in the identity.
_ENGINE_PACKAGES = {"vllm", "sglang", "transformers", "torch", "numpy", "typing_extensions", "rfork"}
# Outside its models, vLLM reads compile caches and tuning tables, or what is covered by name: Dense modules,
# heads made from tokens and encoder scales.
_ENGINE_MODELS = re.compile(
    r"vllm\.(model_executor\.)?models\.(?!(adapters|registry)$)|sglang\.srt\.models\."
)
_HELPERS = ("quant_method", "scheme", "impl")


def package_of(module: str | None) -> str:
    """Return the top-level package in a module's dotted name."""
    return str(module).partition(".")[0]


def is_outside(module: str | None) -> bool:
    """Return whether a module belongs to neither the engine, the libraries that it is built on, nor Python."""
    return (package := package_of(module)) not in _ENGINE_PACKAGES and package not in sys.stdlib_module_names


def is_engine_model_code(module: str) -> bool:
    """Return whether a module holds one of the engine's own models."""
    return bool(_ENGINE_MODELS.match(module))


def module_of(code: type | FunctionType) -> str:
    """Return the module in which it was defined. A wrapper's `__module__` names the function that it wraps instead."""
    return str(code.__module__ if isinstance(code, type) else code.__globals__.get("__name__"))


def classes_of(model: nn.Module) -> set[type]:
    """Return the classes of its modules and of their quant methods and attention backends, with their bases."""
    parts = [part for module in model.modules() for part in (module, *map(vars(module).get, _HELPERS))]
    return {base for kind in set(map(type, parts)) for base in kind.__mro__}


def outside_code(model: nn.Module) -> set[type | FunctionType]:
    """Return its classes from outside the engine, and what others have patched into a class or hooked onto a module."""
    added = [
        member
        for module in model.modules()
        for table in (vars(module), module._forward_pre_hooks, module._forward_hooks)
        for member in table.values()
        if isinstance(member, FunctionType | MethodType)
    ]
    return outside_code_in(classes_of(model), added)


def outside_code_in(classes: Iterable[type], members: Iterable[object] = ()) -> set[type | FunctionType]:
    """Return those of the classes, their methods and the further `members` that come from outside the engine."""
    classes = {base for kind in classes for base in kind.__mro__}
    members = [*members, *(member for kind in classes for member in vars(kind).values())]
    found: list[type | FunctionType] = [*classes, *functions_from(members, follows=lambda _: False)]
    return {code for code in found if is_outside(module_of(code))}


def consults_its_tokenizer(model: nn.Module) -> bool:
    """Return whether the model may build values from its vocabulary."""
    return any("cached_tokenizer_from_config" in names_in(f.__code__) for f in _model_functions(model))


def functions_from(members: Iterable[object], follows: Callable[[str], bool]) -> Iterator[FunctionType]:
    """Return the functions among `members`, and what they wrap.

    If it `follows` their module, also those that they name.
    """
    waiting, seen = list(members), set[FunctionType]()
    while waiting:
        member = waiting.pop()
        if isinstance(member, property):
            member = member.fget
        function = member.__func__ if isinstance(member, staticmethod | classmethod | MethodType) else member
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        yield function
        waiting += (getattr(function, "__wrapped__", None), *closure_of(function))
        if follows(module_of(function)):
            waiting += referred_to(function)


def closure_of(function: FunctionType) -> Iterator[object]:
    """Return the values in its closure, which is where a wrapper keeps what it wraps."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue


def referred_to(function: FunctionType) -> list[object]:
    """Return the globals that it names, and the attributes of modules and classes among them that it may name."""
    names = sorted(names_in(function.__code__))
    # An import within the function has the module's full name.
    found = [table.get(name) for table in (function.__globals__, sys.modules) for name in names]
    holders = [holder for holder in found if isinstance(holder, ModuleType | type)]
    return found + [vars(holder).get(name) for holder in holders for name in names]


def names_in(code: CodeType) -> set[str]:
    """Return every global and attribute that the code names, in nested functions too."""
    return set(code.co_names).union(
        *(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def _model_functions(model: nn.Module) -> Iterator[FunctionType]:
    """The methods of its modules' classes and the functions that those name, less the engine's shared layers."""

    def counts(module: str) -> bool:
        return is_engine_model_code(module) or is_outside(module)

    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    members = [member for kind in classes if counts(kind.__module__) for member in vars(kind).values()]
    return (function for function in functions_from(members, counts) if counts(module_of(function)))
