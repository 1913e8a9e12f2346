"""Whether a version fits a running model: the same tensors, and the same configuration."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from rfork.checkpoint.locations import Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.side_files import side_files_digest
from rfork.checkpoint.stamps import unreadable_named
from rfork.errors import ForkError, Reason
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import DTYPES, View

Outline = dict[str, tuple[str, tuple[int, ...]]]
"""Each tensor's dtype and shape."""

_CONFIGS = ("config.json", "params.json")
_SIDE_FILES = "quantization settings and Dense layers"
SMALL_FILES = "small files"
"""The entry of a pin's configuration that has a digest for the meaning of each other small file."""
TOKENIZER, CHAT_TEMPLATE, GENERATION_CONFIG, PROCESSOR = (
    "tokenizer",
    "chat template",
    "generation config",
    "processor",
)
OPTIONAL = "?"
"""Begins the name of a file that the engine does not look for, so that only two copies of it can differ."""
# Who saved the model and from where, and what only transformers' own training and generation read.
_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "use_cache", "initializer_range"}
_HEAD = "lm_head.weight"
_NEVER_LOADED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_MOST_NAMED = 5


def outline_of(manifest: TensorManifest) -> Outline:
    """Return the names, shapes and types of the tensors that a model loads."""
    return {v.name: (v.dtype, v.shape) for v in manifest.views if not v.name.endswith(_NEVER_LOADED)}


def misshapen(ours: Outline, theirs: Outline) -> str | None:
    """Name the tensors of the same name whose shapes or types differ. Floats are cast as they are loaded."""
    found = [
        f"{name} ({theirs[name][0]}{list(theirs[name][1])}, not {dtype}{list(shape)})"
        for name, (dtype, shape) in ours.items()
        if name in theirs
        if shape != theirs[name][1]
        or not (
            dtype == theirs[name][0]
            or all(DTYPES[each].is_floating_point for each in (dtype, theirs[name][0]))
        )
    ]
    return f"misshapen tensors: {some_of(found)}" if found else None


def missing_and_extra(ours: Outline, theirs: Outline, *, ties_head: bool) -> str | None:
    """Name the tensors that only one side has."""
    here, there = ({n for n in each if not (ties_head and n.endswith(_HEAD))} for each in (ours, theirs))
    problems = {"missing": here - there, "extra": there - here}
    return "; ".join(f"{kind} tensors: {some_of(names)}" for kind, names in problems.items() if names) or None


def configuration_at(location: Location) -> dict[str, str]:
    """Return the JSON that says what model a checkpoint is for, by file. It raises CheckpointError."""
    names, found = location.names(), {_SIDE_FILES: json.dumps({"digest": side_files_digest(location)})}
    for name in filter(names.__contains__, _CONFIGS):
        try:
            with unreadable_named(name):
                found[name] = json.dumps(json.loads(location.locate(name).read_bytes()))
        except ValueError as error:
            raise CheckpointError(f"{location.locate(name)} is not JSON ({error})") from None
    return found


def settings_in(configuration: Mapping[str, str], complete: Callable[[Any], Any]) -> dict[str, str]:
    """Return each value that matters, by its path. `complete` gives a config.json the engine's defaults
    and spelling.
    """
    parsed = {name: json.loads(text) for name, text in configuration.items() if name != SMALL_FILES}
    if _CONFIGS[0] in parsed:
        parsed[_CONFIGS[0]] = complete(parsed[_CONFIGS[0]])
    return {f"{path} in {name}": value for name, config in parsed.items() for path, value in _leaves(config)}


def check_configuration(
    ours: Mapping[str, str], theirs: Mapping[str, str], complete: Callable[[Any], Any]
) -> None:
    """Raise ForkError, naming the keys, if a fresh load would build another model. Bare weights pass."""
    if not (shared := [name for name in _CONFIGS if name in ours and name in theirs]):
        return
    here, there = (
        settings_in({name: side[name] for name in (*shared, _SIDE_FILES) if name in side}, complete)
        for side in (ours, theirs)
    )
    differing = [
        f"{path} is {there.get(path, 'null')[:80]}, not {here.get(path, 'null')[:80]}"
        for path in here | there
        if here.get(path, "null") != there.get(path, "null")
    ]
    if differing:
        raise ForkError(Reason.VERSION_MISMATCH, f"its configuration differs: {some_of(differing)}")


def check_small_files(ours: Mapping[str, str], theirs: Mapping[str, str], *, weights_only: bool) -> None:
    """Raise ForkError, naming them, if the small files mean something else. Bare weights pass."""
    if SMALL_FILES not in theirs or not any(name in theirs for name in _CONFIGS):
        return
    here, there = (json.loads(side.get(SMALL_FILES, "{}")) for side in (ours, theirs))
    # A model that was saved without its tokenizer or processor goes with the running ones.
    left_out = {TOKENIZER, PROCESSOR} - there.keys() | ({CHAT_TEMPLATE} if TOKENIZER not in there else set())
    differing = {
        name
        for name in here | there
        if here.get(name) != there.get(name)
        if name in there or name not in left_out
        if not name.startswith(OPTIONAL) or (name in here and name in there)
    }
    may_stay = {TOKENIZER, CHAT_TEMPLATE, GENERATION_CONFIG}
    if differing := differing - may_stay if weights_only else differing:
        names = some_of([name.removeprefix(OPTIONAL) for name in differing])
        way_out = ". To keep the running ones, add --weights-only" if differing <= may_stay else ""
        raise ForkError(Reason.VERSION_MISMATCH, f"its small files differ: {names}{way_out}")


def check_head_is_a_copy(manifest: TensorManifest) -> None:
    """Raise ForkError unless the head equals the embedding.

    This model has one tensor for both, where a fresh load would have two.
    """

    def values(view: View) -> tuple[object, ...]:
        return view.shape, view.storage is not None and manifest.storages[view.storage].digests

    others = {values(view) for view in manifest.views if not view.name.endswith(_HEAD)}
    for view in manifest.views:
        if view.name.endswith(_HEAD) and values(view) not in others:
            detail = f"{view.name} differs from the embedding, to which this model ties it"
            raise ForkError(Reason.VERSION_MISMATCH, detail)


def _leaves(config: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if not isinstance(config, dict):
        whole = int(config) if isinstance(config, float) and config.is_integer() else config
        yield path, json.dumps(whole, sort_keys=True, default=str)
        return
    for key, value in config.items():
        if key not in _INCIDENTAL:
            yield from _leaves(value, f"{path}.{key}" if path else str(key))


def some_of(names: Collection[str]) -> str:
    """List the first few items, for a message."""
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more
