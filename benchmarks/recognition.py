"""How much of a 10 GiB folder on a shared volume another host reads in order to recognise it."""

import ctypes
import json
import mmap
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from rfork.checkpoint.stored import Folder
from rfork.settings import Settings

GIB, MIB = 1 << 30, 1 << 20
TOTAL = 10 * GIB
LIMIT = 0.01
# The number of files, and of tensors in each.
SHAPES = {"dense": (4, 80), "MoE": (20, 2048), "many small files": (640, 8)}


def write(folder, files, tensors):
    """The tensors are holes, which are read like any other bytes but take no room."""
    folder.mkdir()
    size = TOTAL // files // tensors
    for number in range(files):
        header = {
            f"model.layers.{number}.mlp.experts.{index}.weight": {
                "dtype": "U8",
                "shape": [size],
                "data_offsets": [index * size, (index + 1) * size],
            }
            for index in range(tensors)
        }
        text = json.dumps(header).encode()
        with (folder / f"model-{number}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + tensors * size)
    return folder


def drop_pages(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(folder):
    """What the kernel fetched, with its rounding to pages and its read-ahead."""
    pages = 0
    for path in folder.iterdir():
        data = np.memmap(path, mode="r")
        present = np.zeros(-(-data.size // mmap.PAGESIZE), np.uint8)
        if ctypes.CDLL(None).mincore(data.ctypes, ctypes.c_size_t(data.size), present.ctypes):
            raise OSError(f"mincore failed on {path}")
        pages += int((present & 1).sum())
    return pages * mmap.PAGESIZE


def asked_bytes():
    return int(Path("/proc/self/io").read_text().split()[1])


def look(folder, content_check, seeds_names):
    """What a replica does with a seed's offer. Gives its own names, whether they match, and the bytes read."""
    before = asked_bytes()
    content = Folder(str(folder), folder, Settings(content_check=content_check)).content
    if seeds_names and not content.matches(seeds_names):
        content.hash()
    return content.names, seeds_names and content.matches(seeds_names), asked_bytes() - before


def on_another_host(folder, *arguments):
    """In a new process, with no remembered hashes and nothing in the page cache."""
    drop_pages(folder)
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, get_context("spawn")) as host:
        os.environ["XDG_CACHE_HOME"] = cache
        return host.submit(look, folder, *arguments).result()


def main():
    print("| 10 GiB | files | tensors | `content_check` | read, MiB | fetched by the kernel, MiB | share |")
    print("|---" * 7 + "|")
    worst = 0
    with tempfile.TemporaryDirectory() as scratch:
        for title, (files, tensors) in SHAPES.items():
            folder = write(Path(scratch, title), files, tensors)
            for check in ("exact", "sampled"):
                names, _, _ = on_another_host(folder, check, None)
                _, matched, asked = on_another_host(folder, check, names)
                if not matched:
                    sys.exit(f"the {title} folder was not recognised")
                fetched = cached_bytes(folder)
                share = max(asked, fetched) / TOTAL
                worst = max(worst, share) if check == "exact" else worst
                print(
                    f"| {title} | {files} | {files * tensors:,} | `{check}` | {asked / MIB:.1f} "
                    f"| {fetched / MIB:.1f} | {share:.2%} |"
                )
            drop_pages(folder)
    print(f"\nexact, at worst: {worst:.2%}, under {LIMIT:.0%}: {'met' if worst < LIMIT else 'MISSED'}")


if __name__ == "__main__":
    main()
