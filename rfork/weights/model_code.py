"""Looking through a model's code for calls that read something past its loader."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

from torch import nn

# Outside its models, vLLM reads compile caches and tuning tables, or what is covered by name: Dense modules,
# heads made from tokens and encoder scales.
_ACCOUNTED_FOR = re.compile(
    r"(torch|numpy|transformers|rfork)\b|vllm\.(?!(model_executor\.)?models\.(?!(adapters|registry)$))"
)
_READERS = {
    *("get_hf_file_bytes", "hf_hub_download", "snapshot_download", "download_weights_from_hf"),
    *("load_file", "safe_open", "read_bytes", "read_text", "fromfile"),
}
# These names mean other things too, so the call itself is looked at.
_MAYBE_READERS = {"load", "open", "from_pretrained"}
_READING_CALL = re.compile(
    r"(\b(torch|np|numpy|json|pickle)\.load|Model\w*\.from_pretrained|(?<![.\w])open)"
    r"""\((?!["']/proc/|[^()]*, ["'](w|a|r\+)b?["'])"""
)


def opens_its_own_files(model: nn.Module) -> bool:
    """Whether the model may read files itself. Which ones cannot be asked."""
    return any(map(_reads, _functions(model)))


def consults_its_tokenizer(model: nn.Module) -> bool:
    """Whether the model may build values from its vocabulary."""
    return any("cached_tokenizer_from_config" in _names(f.__code__) for f in _functions(model))


def _reads(function: FunctionType) -> bool:
    names = _names(function.__code__)
    if names & _READERS:
        return True
    try:
        return bool(names & _MAYBE_READERS and _READING_CALL.search(inspect.getsource(function.__code__)))
    except OSError:
        return True


def _functions(model: nn.Module) -> Iterator[FunctionType]:
    """The methods of its modules' classes, and the functions that those refer to."""
    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    waiting = [member for kind in classes if _counts(kind.__module__) for member in vars(kind).values()]
    seen: set[FunctionType] = set()
    while waiting:
        member = waiting.pop()
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        waiting.append(getattr(function, "__wrapped__", None))
        waiting += _contents(function)
        if _counts(function.__globals__.get("__name__", "")):
            yield function
            waiting += _referred_to(function)


def _contents(function: FunctionType) -> Iterator[object]:
    """A wrapper keeps what it wraps in its closure."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue


def _referred_to(function: FunctionType) -> Iterable[object]:
    names = _names(function.__code__)
    # An import within the function has the module's full name.
    found = [table.get(name) for table in (function.__globals__, sys.modules) for name in names]
    holders = [holder for holder in found if isinstance(holder, ModuleType | type)]
    return found + [vars(holder).get(name) for holder in holders for name in names]


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def _counts(module: str) -> bool:
    return not _ACCOUNTED_FOR.match(module) and module.partition(".")[0] not in sys.stdlib_module_names
