"""A checkpoint's tensors, one after another, out of a window that is filled ahead and shared with other readers."""

import ctypes
from collections.abc import Callable, Generator

import numpy as np
import torch

from rfork.loading.checkpoint_reading import CheckpointReading
from rfork.swarm.fetching.shared_reading import SharedReading
from rfork.util import threads
from rfork.util.memory import fault_in, prefer_huge_pages
from rfork.weights.extent import Extent
from rfork.weights.manifest import DTYPES, View

NamedTensors = Generator[tuple[str, torch.Tensor], None, None]


def stream_tensors(
    checkpoint: CheckpointReading,
    wants: Callable[[str], bool] = lambda _: True,
    linger_seconds: float | None = None,
) -> NamedTensors:
    """Each tensor is a copy, since `load_weights` may keep or change what it is given.

    At the end it waits until other readers have taken what they need. With `linger_seconds` it does so in the
    background, and stays on offer for that long. Raises ForkError or CheckpointError, after the verified tensors.
    """
    chunks = checkpoint.manifest.chunks
    views = [view for view in checkpoint.manifest.views if wants(view.name)]
    reading = checkpoint.start(np.isin(chunks.storage, [v.storage for v in views if v.storage is not None]))
    try:
        for view in views:
            yield view.name, _take(reading, view)
    finally:
        if linger_seconds is None or reading.window.missing.any():
            reading.close()
        else:
            threads.start("linger", reading.close, linger_seconds)


def _take(reading: SharedReading, view: View) -> torch.Tensor:
    if view.storage is None:
        return torch.empty(view.shape, dtype=DTYPES[view.dtype], device="cpu")
    window, manifest = reading.window, reading.window.manifest
    extent = Extent.allocate(manifest.storages[view.storage].nbytes)
    target = extent.address
    prefer_huge_pages([(target, target + extent.nbytes)])
    for chunk in range(*manifest.chunks.first[view.storage : view.storage + 2]):
        address, nbytes, _ = window.ranges[chunk]
        fault_in([(target, target + nbytes)])
        reading.wait_for(chunk)
        ctypes.memmove(target, address, nbytes)
        target, reading.cursor = target + nbytes, chunk + 1
    return extent.as_tensor(DTYPES[view.dtype], 0, view.shape, view.stride)
