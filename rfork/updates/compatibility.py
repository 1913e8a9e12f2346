"""Whether a version fits a running model: the same tensors, and the same configuration."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from rfork.checkpoint.locations import Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.side_files import side_files_digest
from rfork.checkpoint.stamps import unreadable_named
from rfork.errors import ForkError, Reason
from rfork.weights.manifest import TensorManifest, View

Outline = dict[str, tuple[str, tuple[int, ...]]]
"""Each tensor's dtype and shape."""

_CONFIGS = ("config.json", "params.json")
_SIDE_FILES = "quantization settings and Dense layers"
# They change whenever a model is saved, and nothing that a running model computes depends on them.
_INCIDENTAL = {
    "_name_or_path",
    "_commit_hash",
    "transformers_version",
    "use_cache",
    "dtype",
    "torch_dtype",
    "pad_token_id",
    "bos_token_id",
    "initializer_range",
}
_CAST_ON_LOADING = {"float16", "bfloat16", "float32", "float64"}
_HEAD = "lm_head.weight"
_NEVER_LOADED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_MOST_NAMED = 5


def outline_of(manifest: TensorManifest) -> Outline:
    """Of the tensors that a model loads."""
    return {v.name: (v.dtype, v.shape) for v in manifest.views if not v.name.endswith(_NEVER_LOADED)}


def check_tensors(ours: Outline, manifest: TensorManifest, *, ties_head: bool) -> None:
    """Raises ForkError, naming them, if tensors are missing, extra or misshapen."""
    theirs = outline_of(manifest)
    if ties_head:
        _check_head_is_a_copy(manifest)
        ours, theirs = ({n: t for n, t in each.items() if not n.endswith(_HEAD)} for each in (ours, theirs))
    misshapen = [
        f"{name} ({theirs[name][0]}{list(theirs[name][1])}, not {dtype}{list(shape)})"
        for name, (dtype, shape) in ours.items()
        if name in theirs
        if shape != theirs[name][1]
        or not (dtype == theirs[name][0] or {dtype, theirs[name][0]} <= _CAST_ON_LOADING)
    ]
    problems = {
        "missing": ours.keys() - theirs.keys(),
        "extra": theirs.keys() - ours.keys(),
        "misshapen": misshapen,
    }
    if found := [f"{kind} tensors: {_some(names)}" for kind, names in problems.items() if names]:
        raise ForkError(Reason.VERSION_MISMATCH, "; ".join(found))


def configuration_at(location: Location) -> dict[str, str]:
    """The JSON that says what model a checkpoint is for, by file. Raises CheckpointError."""
    names, found = location.names(), {_SIDE_FILES: json.dumps({"digest": side_files_digest(location)})}
    for name in filter(names.__contains__, _CONFIGS):
        try:
            with unreadable_named(name):
                found[name] = json.dumps(json.loads(location.locate(name).read_bytes()))
        except ValueError as error:
            raise CheckpointError(f"{location.locate(name)} is not JSON ({error})") from None
    return found


def settings_in(configuration: Mapping[str, str], complete: Callable[[Any], Any]) -> dict[str, str]:
    """Each value that matters, by its path. `complete` gives a config.json the engine's defaults and spelling."""
    parsed = {name: json.loads(text) for name, text in configuration.items()}
    if _CONFIGS[0] in parsed:
        parsed[_CONFIGS[0]] = complete(parsed[_CONFIGS[0]])
    return {f"{path} in {name}": value for name, config in parsed.items() for path, value in _leaves(config)}


def check_configuration(
    ours: Mapping[str, str], theirs: Mapping[str, str], complete: Callable[[Any], Any]
) -> None:
    """Raises ForkError, naming the keys, if a fresh load would build another model. Bare weights pass."""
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
        raise ForkError(Reason.VERSION_MISMATCH, f"its configuration differs: {_some(differing)}")


def _check_head_is_a_copy(manifest: TensorManifest) -> None:
    """The model has one tensor for its head and its embedding, where a fresh load of such a version has two."""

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


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more
