"""Digests of the plain Python values that a model holds: numbers, flags, text, and containers of them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from torch import nn
from torch.utils.hooks import RemovableHandle

from rfork.protocol.identity import digest_of
from rfork.weights import plain
from rfork.weights.walk import Contents

# Every attribute counts, except these. They describe the process that holds the model.
_OF_THE_PROCESS = re.compile(
    r"(^|_)(time|handler?|ptrs?|pointer|address|pid|device(_index|_id)?|local_rank|(dp|data_parallel)_rank)$"
    r"|(^|_)counter_(before|after)_|name_or_path|^_torchdynamo_|^_isolate_recompiles_id$"
)
# These shape a compiled graph, but not the weights.
_ONLY_GRAPHS = re.compile(
    r"batch|capture|capacity|chunked_prefill|prefix_cach|max_(num_|seq|(\w+_)?(len|tokens)$)"
    r"|max_(reqs|requests|rows|keys|regions)|workspace|scratch|counter_bytes|compil|cuda_?graph|_graphs"
    # What vLLM's compile decorator sets, and a choice of kernel that follows from the compilation mode.
    r"|^(_dynamic_arg_dims|_is_encoder|evaluate_guards|layerwise_nvtx_tracing_enabled|use_aiter)$"
)
# Where the heap, the stack and a GPU's memory lie.
_ADDRESSES = range(1 << 44, 1 << 48)
_DIGEST_DIGITS = 16


def attribute_digests(contents: Contents, places: Collection[str], *, for_graphs: bool) -> dict[str, str]:
    """Return, for each class in a model, a digest of the plain attributes of its instances.

    Args:
        places: Texts that say where the model came from, such as its path. They do not count.
        for_graphs: Whether batch sizes count too, as they do for code that was compiled from the model.
    """
    by_class = defaultdict(set)
    for kind, path, value in _attributes(contents, for_graphs):
        tail = path.split(".")[-2:] if path.rpartition(".")[2].isdigit() else path.split(".")[-1:]
        if any(_OF_THE_PROCESS.search(name.strip("<>")) for name in tail):
            continue
        if for_graphs or not any(map(_ONLY_GRAPHS.search, tail)):
            by_class[kind].add((path, _text(value, places)))
    return {kind: digest_of(sorted(found))[:_DIGEST_DIGITS] for kind, found in by_class.items()}


def _attributes(contents: Contents, for_graphs: bool) -> Iterator[tuple[str, str, object]]:
    """Each with its class and its name. Which helper objects are shared, and so their paths, can differ by build.

    So only a module's attributes go by path, and the floats in a graph, which may be a layer's scales.
    """
    for path, slot in contents.plain.items():
        if isinstance(slot.owner, RemovableHandle):
            continue  # It counts the hooks of the whole process.
        if isinstance(slot.owner, nn.Module) or (for_graphs and plain.holds(float, slot.value)):
            yield type(slot.owner).__name__, path, slot.value
        else:
            name = path.split(".")[-2:] if isinstance(slot.key, int) else path.split(".")[-1:]
            yield type(slot.owner).__name__, ".".join(name), slot.value
    for path, token in (contents.tokens | contents.arrays).items():
        yield "enums and arrays", path.rpartition(".")[2], token


def _text(value: object, places: Collection[str]) -> str:
    if type(value) is int and value in _ADDRESSES:
        return "an address"
    if isinstance(value, str):
        for place in sorted(places, key=len, reverse=True):
            if value == place or value.startswith(f"{place}/"):
                return f"the model's{value.removeprefix(place)}"
    return plain.encode(value)
