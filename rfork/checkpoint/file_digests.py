"""A digest for each file that lies beside a model's weights, so that two sides can name the one that differs."""

import hashlib
import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rfork.checkpoint.content import Content, Selection
from rfork.checkpoint.files import File
from rfork.checkpoint.locations import HubCommit, LocalFolder, Location
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.stamps import READERS, open_regular, unreadable_named
from rfork.protocol.configs import as_json, without_origin
from rfork.settings import Settings
from rfork.util import threads

SMALL_BYTES = 64 << 20
MAX_FILES = 10_000

# Every file counts, except these. No model class is expected to read the first kind.
_NEVER_COUNT = re.compile(
    # The engine's parsed configuration and the checkpoint's content stand for these.
    r"config\.json|[^/]*\.index\.json"
    # The weights themselves, and copies of them for other runtimes.
    r"|((pytorch|tf|flax|rust|openvino)_)?model([-._][^/]*)?\.(safetensors|bin|pt|h5|msgpack|ot|xml|nemo)"
    r"|consolidated[^/]*|.*\.(gguf|onnx|onnx_data|tflite|mlmodel)|(original|onnx|openvino|coreml|metal)/.*"
    # What a training run leaves behind.
    r"|(checkpoint-|global_step)\d+/.*|(runs|wandb)/.*|(optimizer|scheduler|scaler|rng_state)[^/]*\.(pth?|bin)"
    r"|training_args\.bin|(trainer_state|\w+_results)\.json"
    r"|(.*/)?__pycache__/.*|.*\.md"
)
# The engine's own classes do not read these either.
_ONLY_OTHER_CODE_READS = re.compile(
    r"[^/]*\.safetensors|chat_template\.(jinja|json)|additional_chat_templates/.*"
    r"|(.*/)?(LICEN[CS]E|NOTICE|COPYING|README)[^/]*|.*\.(log|out|pdf|ipynb|png|jpe?g|gif|svg|webp|mp3|mp4|wav|flac)",
    re.IGNORECASE,
)
# Parsing a tokenizer of many megabytes would cost more than a miss over its formatting does.
_LARGEST_PARSED_BYTES = 2 << 20
_DIGEST_DIGITS = 16


def file_digests(
    location: Location, settings: Settings, *, every_file: bool = False, weights: Collection[str] = ()
) -> dict[str, str]:
    """Return the digest of each small file of a model, by name. A file that cannot be had is left out.

    Args:
        every_file: Whether the model's code may read any file, however large.
        weights: The names of the files that the loader reads, which have an identity of their own.

    Raises:
        CheckpointError: The directory cannot be listed, or holds more files than one model has.
    """
    with unreadable_named("the model's directory"):
        names = [
            name
            for name in location.names()
            if not (name in weights or "/." in f"/{name}" or _NEVER_COUNT.fullmatch(name))
            and (every_file or not _ONLY_OTHER_CODE_READS.fullmatch(name))
        ]
    if len(names) > MAX_FILES:
        raise CheckpointError(
            f"over {MAX_FILES} files lie beside the weights, such as {names[-1]}: "
            "give the model a directory of its own"
        )

    def digest(name: str) -> str | None:
        with suppress(CheckpointError):
            return _digest(location, name, settings, every_file)
        return None

    digests = threads.map_parallel("small files", digest, names, READERS)
    return {name: found for name, found in zip(names, digests, strict=True) if found}


def digest_of_file(path: Path, settings: Settings) -> str | None:
    """Return the digest of one file of any size. It raises CheckpointError."""
    return _digest(LocalFolder(path.parent), path.name, settings, every_file=True)


def _digest(location: Location, name: str, settings: Settings, every_file: bool) -> str | None:
    is_remote = isinstance(location, HubCommit) and not (location.snapshot / name).exists()
    listed = location.listing[name] if is_remote and isinstance(location, HubCommit) else File()
    with unreadable_named(name):
        size = location.locate(name).stat().st_size if listed.size is None else listed.size
        if size > SMALL_BYTES:
            return _digest_of_large_file(location, name, settings) if every_file else None
        is_parsed = name.endswith(".json") and size <= _LARGEST_PARSED_BYTES
        if listed.sha256 and not is_parsed:
            return listed.sha256[:_DIGEST_DIGITS]
        with open_regular(location.locate(name)) as file:
            content = file.read()
    return hashlib.sha256(_meaning(content) if is_parsed else content).hexdigest()[:_DIGEST_DIGITS]


def _digest_of_large_file(location: Location, name: str, settings: Settings) -> str | None:
    """As for weights, the Hub's hash or a remembered one spares reading it."""
    content = Content(lambda: Selection((), {"": location.describe([name])[name]}), settings)
    content.hash()
    return content.names.sha256 or content.name


def _meaning(text: bytes) -> bytes:
    """JSON without its formatting, the order of its keys, or a note of who saved it."""
    with suppress(ValueError, RecursionError):
        value = without_origin(json.loads(text))
        if isinstance(value, dict):
            value.pop("chat_template", None)
        return as_json(value).encode()
    return text
