"""A checkpoint by its name: a directory, a model of the Hub or an object store, checked and ready to be read."""

import math
import posixpath
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path
from random import SystemRandom

from rfork.checkpoint.content import Content, Selection
from rfork.checkpoint.locations import LocalFolder, Location
from rfork.checkpoint.object_stores import OBJECT_STORE_SCHEMES, ObjectFolder, is_object_uri
from rfork.checkpoint.ranges import DiskFile, StoredFile
from rfork.checkpoint.safetensors_file import DTYPES, CheckpointError, HeaderEntry, parse_header
from rfork.checkpoint.selection import (
    INDEX,
    alike_formats,
    choose_files,
    complete_shards,
    has_weights,
    natural_order,
)
from rfork.checkpoint.side_files import config_traits
from rfork.checkpoint.stamps import READERS, Stamp, open_regular, unreadable_named
from rfork.errors import SettingsError
from rfork.protocol.messages import MAX_STORAGES
from rfork.settings import Settings
from rfork.util import threads

_FORMATS = ("auto", "hf", "safetensors", "mistral", "fastsafetensors", "instanttensor")
# What a manifest can describe.
_MAX_DIMENSIONS = 64
_MAX_ELEMENTS = 1 << 44
_MAX_NAME_LENGTH = 4096


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """`StoredTensor` is one tensor, and where in which file it lies."""

    name: str
    dtype: str
    """As torch spells it."""
    shape: tuple[int, ...]
    file: StoredFile
    start: int
    nbytes: int


def check_storage_format(storage_format: str) -> None:
    """Raise SettingsError unless the format reads safetensors as the default loader does."""
    if storage_format not in _FORMATS:
        raise SettingsError(
            f"rfork-seed cannot read `storage_format` {storage_format}: use one of {', '.join(_FORMATS)}"
        )


def list_tensors(files: Mapping[str, StoredFile]) -> list[StoredTensor]:
    """File by file, and by name within a file. Only the headers are read."""
    ordered = [files[name] for name in sorted(files, key=natural_order)]
    tensors: dict[str, StoredTensor] = {}
    for file, entries in zip(
        ordered, threads.map_parallel("header", _entries, ordered, READERS), strict=True
    ):
        for entry in sorted(entries, key=lambda entry: entry.name):
            tensors.pop(entry.name, None)  # vLLM would load both, the later over the earlier.
            tensors[entry.name] = _checked(entry, file)
    if not 0 < sum(tensor.nbytes > 0 for tensor in tensors.values()) <= MAX_STORAGES:
        where = posixpath.dirname(ordered[0].name)
        raise CheckpointError(
            f"{where} has {len(tensors)} tensors, and a seed holds 1 to {MAX_STORAGES} that are not empty"
        )
    return list(tensors.values())


def list_local_tensors(paths: list[Path]) -> list[StoredTensor]:
    """List the tensors of files that are at hand, as they are now."""
    files = {}
    for path in paths:
        if path.is_symlink() and not path.exists():
            raise CheckpointError(
                f"{path} is a link to {path.readlink()}, which is missing: mount that too, or download it again"
            )
        with open_regular(path) as file:
            files[path.name] = DiskFile(path, Stamp.of(file))
    return list_tensors(files)


def _entries(file: StoredFile) -> list[HeaderEntry]:
    return parse_header(file.read, file.size, file.name)


def _checked(entry: HeaderEntry, file: StoredFile) -> StoredTensor:
    (dtype, bits), shape = DTYPES[entry.dtype], entry.shape
    if not dtype or (bits == 4 and shape[-1] % 2):
        raise CheckpointError(f"{file.name}: torch cannot hold {entry}: convert the checkpoint")
    if (
        len(shape) > _MAX_DIMENSIONS
        or math.prod(size or 1 for size in shape) >= _MAX_ELEMENTS
        or len(entry.name) > _MAX_NAME_LENGTH
    ):
        raise CheckpointError(
            f"{file.name}: {entry} is past the limits of {_MAX_DIMENSIONS} dimensions, 2^44 elements and "
            f"a name of {_MAX_NAME_LENGTH} characters: download it again, or save it without that tensor"
        )
    if bits == 4:
        shape = (*shape[:-1], shape[-1] // 2)  # Torch counts pairs.
    return StoredTensor(entry.name, dtype, shape, file, entry.start, entry.nbytes)


class Checkpoint:
    """A checkpoint is a model's weights in storage.

    Making one checks all that can be checked quickly. Failures are CheckpointErrors.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.location: Location
        self.content: Content
        self.nbytes: int | None = None
        """No less than the size of the tensors, if that is known."""
        self.tensors: list[StoredTensor] | None = None
        """Known if the files are at hand."""
        self.unreadable: str | None = None
        """Why only a peer can supply the weights."""


class Folder(Checkpoint):
    """`Folder` is a MODEL that is a directory.

    With a `weights_version` it may lack the weights, which a peer then supplies.
    """

    def __init__(self, name: str, path: Path, settings: Settings) -> None:
        super().__init__(name)
        self.location = LocalFolder(path)
        self._path = path
        self._format = settings.storage_format
        with unreadable_named(path):
            try:
                self.tensors = list_local_tensors([path / file for file in self._choose()])
                self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
            except CheckpointError as error:
                if settings.weights_version is None or not config_traits(self.location) or has_weights(path):
                    raise
                self.unreadable = str(error)
        self.content = Content(self._select, settings)

    def _choose(self) -> list[str]:
        # A directory that is named like a weight file is chosen, as by vLLM, and then refused.
        names = {*self.location.names(), *(child.name for child in self._path.iterdir())}
        return choose_files(self.name, names, self._format, self.location.locate)

    def _select(self) -> Selection:
        if self.unreadable:
            return Selection(alike_formats(self._format, None))
        with unreadable_named(self.name):
            formats = alike_formats(self._format, self.location.names())
            return Selection(formats, self.location.describe(self._choose()))


class BucketModel(Checkpoint):
    """`BucketModel` is a MODEL that is a URI. Its files are those that vLLM reads of a bucket."""

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name)
        self.location = folder = ObjectFolder(name, settings.stall_timeout)
        if not (weights := folder.weight_files()):
            raise CheckpointError(f"{name} has no *.safetensors: name the folder that holds the weights")
        complete_shards(name, set(weights), INDEX if INDEX in folder.names() else None, folder.locate)
        files = folder.describe(weights)
        self.nbytes = sum(file.size or 0 for file in files.values())
        selection = Selection(alike_formats(settings.storage_format, folder.names()), files)
        self.content = Content(lambda: selection, settings)


_PROBES = 3
_PROBE_BYTES = 1 << 20
_FAST_SECONDS = 0.002


def is_slow(files: Collection[StoredFile]) -> bool:
    """Return whether sharing the reading pays.

    It does unless a volume gives 500 MB/s to one read, as the page cache does. It raises StorageError.
    """
    if not all(isinstance(file, DiskFile) for file in files):
        return True
    random, buffer = SystemRandom(), memoryview(bytearray(b"\1") * _PROBE_BYTES)
    for file in random.choices(list(files), [file.size + 1 for file in files], k=_PROBES):
        piece, started = buffer[: file.size], time.perf_counter()
        file.read_into(random.randint(0, file.size - len(piece)), piece)
        if time.perf_counter() - started < _FAST_SECONDS:
            return False
    return True


_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def open_checkpoint(name: str, settings: Settings, *, waits: bool = True) -> Checkpoint:
    """Open a checkpoint by its name, and check all that can be checked quickly.

    If it `waits`, it outlasts an outage of the Hub. It raises RforkError.
    """
    check_storage_format(settings.storage_format)
    if is_object_uri(name):
        return BucketModel(name, settings)
    path = Path(expanduser(name))  # noqa: PTH111 - Path.expanduser raises for an unknown user.
    with unreadable_named(name):
        if name and path.is_dir():
            return Folder(name, path, settings)
        if path.is_file():
            raise CheckpointError(f"{name} is a file: name the folder that holds it")
    if "://" in name:
        raise CheckpointError(
            f"a MODEL is a folder, a hub id, or a URI that begins with {', '.join(OBJECT_STORE_SCHEMES)}"
        )
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"there is no folder {name}: check the path, and that its volume is mounted")
    if find_spec("huggingface_hub") is None:
        raise CheckpointError(f"there is no folder {name}. If it is a hub id: pip install 'rfork[hub]'")
    from rfork.checkpoint.hub.model import HubModel

    return HubModel(name, settings, waits)
