"""Which safetensors files vLLM's default loader reads, for a side that has no vLLM to ask."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from rfork.checkpoint.safetensors_file import CheckpointError, is_lfs_pointer
from rfork.checkpoint.stamps import open_regular, read_json
from rfork.errors import printable

INDEX = "model.safetensors.index.json"
_CONSOLIDATED = ("consolidated*.safetensors", "consolidated.safetensors.index.json")
_SHARDS = ("*.safetensors", INDEX)
_NUMBERED = re.compile(r"(?P<stem>.*\D)(?P<number>\d+)(?P<ending>-of-0*(?P<total>\d{1,4})\.safetensors)")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf")
WEIGHT_SUFFIXES = (".safetensors", *_OTHER_WEIGHTS)
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "training_args", "rng_state")
_PICK_THE_SHARDS = ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")


def choose_files(
    where: str, names: Collection[str], storage_format: str, locate: Callable[[str], Path]
) -> list[str]:
    """Return the names of the weight files that vLLM would read, in its order.

    `names` are the checkpoint's files, and `locate` gives the path of one that must be read.
    """
    consolidated = storage_format == "mistral" or (storage_format == "auto" and _has_consolidated(names))
    pattern, index = _CONSOLIDATED if consolidated else _SHARDS
    names = {name for name in names if "/" not in name and not name.startswith(".")}
    chosen = {name for name in names if fnmatchcase(name, pattern)}
    chosen = complete_shards(where, chosen, index if index in names else None, locate)
    if chosen:
        return sorted(chosen, key=natural_order)
    if pickles := sorted(name for name in names if name.endswith(_OTHER_WEIGHTS)):
        raise CheckpointError(
            f"{where} has {pickles[0]} but no {pattern}: convert the weights to safetensors, "
            "or start one replica and keep its weights with `rfork-seed --mirror`"
        )
    raise CheckpointError(f"{where} has no {pattern}: name the folder that holds the weights")


def complete_shards(
    where: str, found: set[str], index: str | None, locate: Callable[[str], Path]
) -> set[str]:
    """Return the files that the index names, or else all that were found. It raises CheckpointError if one
    is missing.
    """
    if index is None:
        needed, why = found | _absent_shards(found), "the other shards' numbering"
    else:
        needed, why = set(_weight_map(locate(index)).values()), index
    if missing := sorted(needed - found):
        more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise CheckpointError(
            f"{where} is missing {printable(missing[0])}{more}, which {why} calls for: download it again"
        )
    return needed


def _absent_shards(found: set[str]) -> set[str]:
    """What is missing from a set like model-00002-of-00003.safetensors. Some sets count from 0."""
    sets: dict[tuple[str, str, int], list[str]] = defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, found)):
        sets[match["stem"], match["ending"], int(match["total"])].append(match["number"])
    for (stem, ending, total), numbers in sets.items():
        present, width = set(map(int, numbers)), min(map(len, numbers))
        first = min(1, *present)
        if absent := set(range(first, first + total)) - present:
            return {f"{stem}{number:0{width}}{ending}" for number in absent}
    return set()


def alike_formats(storage_format: str, names: Collection[str] | None) -> tuple[str, ...]:
    """Return this format, and then `auto` or what `auto` stands for, if they pick the same family among `names`."""
    own = "hf" if storage_format in _PICK_THE_SHARDS else storage_format[:64]
    if names is None:
        return (own,)
    meant = "mistral" if _has_consolidated(names) else "hf"
    return tuple(dict.fromkeys((own, "auto", meant))) if own in ("auto", meant) else (own,)


def files_under(folder: Path) -> list[str]:
    """Return the relative names of all files, but for hidden ones and those in hidden directories."""
    names = []
    for child in sorted(folder.iterdir()):
        if child.name.startswith("."):
            continue
        if not child.is_dir():
            names.append(child.name)
        elif not folder.resolve().is_relative_to(child.resolve()):
            try:
                names += [f"{child.name}/{name}" for name in files_under(child)]
            except PermissionError:
                continue  # Such as lost+found. No loader could read it either.
    return names


def has_weights(folder: Path) -> bool:
    """Return whether the directory itself holds weights in any form, and not just Git LFS pointers."""
    return any(
        path.suffix in WEIGHT_SUFFIXES and not path.name.startswith((".", *_TRAINING_STATE)) and is_real(path)
        for path in folder.iterdir()
    )


def is_real(path: Path) -> bool:
    """Return whether this is a file, and no Git LFS pointer."""
    if not path.is_file():
        return False
    with open_regular(path) as file:
        return not is_lfs_pointer(file)


def _has_consolidated(names: Collection[str]) -> bool:
    return any(fnmatchcase(PurePath(name).name, _CONSOLIDATED[0]) for name in names)


def _weight_map(index: Path) -> dict[str, str]:
    try:
        return {str(name): str(file) for name, file in read_json(index)["weight_map"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is damaged ({error!r}): download it again") from None


def natural_order(name: str) -> list[int | str]:
    """Return the key by which vLLM sorts a checkpoint's files."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
