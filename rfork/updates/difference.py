"""What changed between two versions, small enough to send in place of the tensors.

A patch is for one chunk, taken as 16-bit words. It holds the gaps between the changed words and the XOR of each,
byte plane by byte plane, deflated. A difference is a version of two tensors: `index`, with each patch's chunk and
length, and `patches`. Nothing trusts it: each chunk that it rebuilds must match the later version's digest.
"""

import zlib
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt
import torch

from rfork.payload import Payload
from rfork.protocol.identity import Identity
from rfork.updates.version import Version, capture
from rfork.util.memory import fault_in, host_view
from rfork.util.threads import map_parallel, worker_count
from rfork.weights.manifest import TensorManifest

# Past this share of changed words, a patch saves little and takes longer than the chunk does to send.
_MOST_CHANGED = 1 / 6
_BYTES_A_CHANGE = 6

Bytes = npt.NDArray[np.uint8]


def difference_identity(base: Version, later: TensorManifest) -> Identity:
    """Return the identity of the patches that turn `base` into that very manifest."""
    return Identity(
        content=f"{base.digest}:{later.fingerprint}", traits={"layout": "difference", "format": "1"}
    )


def encode(old: Bytes, new: Bytes) -> bytes:
    """Return the patch from one chunk to another of the same length. Empty if it would not pay."""
    if len(new) % 2:
        return b""
    before, after = old.view("<u2"), new.view("<u2")
    differs = before != after
    if np.count_nonzero(differs) > _MOST_CHANGED * len(after):
        return b""
    changed = np.flatnonzero(differs)
    gaps, flips = np.diff(changed, prepend=0).astype("<u4"), before[changed] ^ after[changed]
    deflater = zlib.compressobj(1, strategy=zlib.Z_RLE)
    planes = (part.view(np.uint8).reshape(-1, part.itemsize).T.tobytes() for part in (gaps, flips))
    return b"".join(map(deflater.compress, planes)) + deflater.flush()


def decode(patch: bytes, chunk: Bytes) -> None:
    """Turn the old chunk into the new one. A damaged patch leaves it wrong, which its digest shows."""
    try:
        planes = np.frombuffer(zlib.decompressobj().decompress(patch, len(chunk)), np.uint8)
        planes = planes.reshape(_BYTES_A_CHANGE, -1)
        gaps, flips = planes[:4].T.copy().view("<u4").ravel(), planes[4:].T.copy().view("<u2").ravel()
        chunk.view("<u2")[np.cumsum(gaps, dtype=np.int64)] ^= flips
    except (zlib.error, ValueError, IndexError):
        return


def take_difference(base: Version, later: Version) -> Version | None:
    """Return the patches from `base` to `later`, or None if no chunk is worth one."""
    old, new, olds = base.payload(), later.payload(), base.counterparts(later.manifest)
    ids = np.flatnonzero((olds >= 0) & (base.manifest.digests.values[olds] != later.manifest.digests.values))
    patches = map_parallel(
        "difference", lambda chunk: encode(_bytes(old, olds[chunk]), _bytes(new, chunk)), ids, worker_count()
    )
    index = [(int(chunk), len(patch)) for chunk, patch in zip(ids, patches, strict=True) if patch]
    if not index:
        return None
    tensors = {
        "index": torch.tensor(index, dtype=torch.int64, device="cpu"),
        "patches": torch.frombuffer(bytearray().join(patches), dtype=torch.uint8),
    }
    return capture(tensors.items(), lambda _: difference_identity(base, later.manifest))


def rebuild(payload: Payload, later: TensorManifest, base: Version, difference: Version | None) -> None:
    """Fill and accept those chunks of `payload` that `base` has, or that `difference` makes of them."""
    old, olds, patches = base.payload(), base.counterparts(later), dict(_patches(difference))
    is_same = base.manifest.digests.values[olds] == later.digests.values
    ids = np.flatnonzero((olds >= 0) & (is_same | np.isin(np.arange(len(olds)), list(patches))))
    is_shared = [block is not None for block in base.unchanged_blocks(later)]

    def is_rebuilt(chunk: int) -> bool:
        if not is_shared[later.chunks.storage[chunk]]:
            target = _bytes(payload, chunk)
            fault_in([(target.ctypes.data, target.ctypes.data + len(target))])
            target[:] = _bytes(old, olds[chunk])
            if chunk in patches:
                decode(patches[chunk].tobytes(), target)
        return not len(payload.wrong_among(np.array([chunk])))

    payload.accept(ids[np.array(map_parallel("rebuild", is_rebuilt, ids.tolist(), worker_count()), bool)])


def _patches(difference: Version | None) -> Iterable[tuple[int, Bytes]]:
    if difference is None or len(difference.extents) != 2 or difference.extents[0].nbytes % 16:
        return ()
    index, patches = (_view(extent.address, extent.nbytes) for extent in difference.extents)
    chunks, lengths = index.view("<i8").reshape(-1, 2).T
    return zip(chunks.tolist(), np.split(patches, np.cumsum(lengths)[:-1]), strict=True)


def _bytes(payload: Payload, chunk: int) -> Bytes:
    return _view(int(payload.locations[0][chunk]), int(payload.manifest.chunks.length[chunk]))


def _view(address: int, nbytes: int) -> Bytes:
    return np.frombuffer(host_view(address, nbytes), np.uint8)
