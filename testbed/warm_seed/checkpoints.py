"""Checkpoints on disk, and reading one back from a seed as a replica does."""

import hashlib
import json
import os
import shutil
from contextlib import closing, contextmanager

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from rfork.checkpoint.content import checkpoint_identity
from rfork.checkpoint.stored import Folder
from rfork.loading.checkpoint_reading import CheckpointReading, stream_tensors
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.finder import Finder
from rfork.swarm.node import SwarmNode

MIB = 1 << 20
INDEX = "model.safetensors.index.json"


def noise(nbytes, seed):
    generator = torch.Generator().manual_seed(seed)
    words = torch.randint(-(1 << 62), 1 << 62, (-(-nbytes // 8),), generator=generator)
    return words.view(torch.uint8)[:nbytes].clone()


def write(folder, files, index=False):
    """`files` has the tensors of each file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "test"}')
    for name, tensors in files.items():
        save_file(tensors, folder / name)
    if index:
        weight_map = {tensor: name for name, tensors in files.items() for tensor in tensors}
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def sharded(folder, seed=1, nbytes=MIB):
    """Two shards, each with two tensors of `nbytes`."""
    files = {
        f"model-{shard}.safetensors": {
            f"layers.{shard}.{part}": noise(nbytes, 10 * seed + 2 * shard + part) for part in (0, 1)
        }
        for shard in (1, 2)
    }
    return write(folder, files, index=True)


def hollow(folder, sizes):
    """Zeros that take no room on disk."""
    header, start = {}, 0
    for number, size in enumerate(sizes):
        header[f"w{number:04}"] = {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}
        start += size
    return with_header(folder, header, start)


def with_header(folder, header, nbytes):
    text = json.dumps(header).encode()
    with (write(folder, {}) / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + nbytes)
    return folder


def as_data(pairs):
    """Names and tensors in a form that == compares, order included."""
    return [
        (name, tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in pairs
    ]


def stored(folder, *files):
    """What the safetensors library reads from these files, by default from all."""
    pairs = []
    for path in [folder / file for file in files] or sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as opened:
            pairs += [(name, opened.get_tensor(name)) for name in opened.keys()]  # noqa: SIM118
    return as_data(pairs)


def identity_of(folder, **settings):
    resolved = Settings.resolve(settings)
    checkpoint = Folder(str(folder), folder, resolved)
    return checkpoint_identity(checkpoint.content.name, checkpoint.location, resolved)


def as_snapshot(folder, cache, commit):
    """Lay the files out in a model's cache, in the order in which huggingface_hub does."""
    snapshot, blobs = cache / "snapshots" / commit, cache / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir(exist_ok=True)
    for file in folder.iterdir():
        blob = blobs / hashlib.sha256(file.read_bytes()).hexdigest()
        if not blob.exists():
            shutil.copyfile(file, blob)
        (snapshot / file.name).symlink_to(f"../../blobs/{blob.name}")
    return snapshot


@contextmanager
def streaming(identity, **settings):
    """The stream from whichever seeds `settings` lead to, and the report that it fills."""
    resolved, journal = Settings.resolve(settings), Journal("test")
    with SwarmNode(resolved, listen=False) as node:
        finder = Finder(node, journal)
        survey = finder.survey(identity).wait(lambda survey: bool(finder.candidates(survey, identity)))
        with closing(stream_tensors(CheckpointReading(identity, finder, survey))) as stream:
            yield stream, journal.report


def served(identity, **settings):
    with streaming(identity, **settings) as (stream, _):
        return as_data(stream)


BETWEEN_SAMPLES = 50_000


def edit(path, offset=BETWEEN_SAMPLES):
    """One byte, in place, with the modification time put back."""
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextmanager
def mapped(path):
    """Gives a function that changes one byte through a writable mapping, which is all that holds the file open."""
    data = torch.from_file(str(path), shared=True, size=path.stat().st_size, dtype=torch.uint8)
    try:
        yield lambda: data[BETWEEN_SAMPLES].copy_(data[BETWEEN_SAMPLES] + 1).item()
    finally:
        data = None
