import numpy as np
import pytest

from rfork.updates.difference import decode, encode


@pytest.mark.parametrize("share", [1e-5, 0.02, 0.15])
def test_a_patch_rebuilds_its_chunk(share):
    random = np.random.default_rng(0)
    old = random.integers(0, 256, 1 << 20, np.uint8)
    new, changed = old.copy(), random.random(1 << 19) < share
    changed[[0, -1]] = True
    new.view("<u2")[changed] ^= random.integers(1, 1 << 16, changed.sum(), np.uint16)
    patch = encode(old, new)
    decode(patch, old)
    assert (old == new).all() and len(patch) < 100 + 2 * share * len(old)


def test_there_is_no_patch_where_it_would_not_pay():
    old = np.zeros(1000, np.uint8)
    assert encode(old, old + 1) == encode(old[1:], old[1:]) == b""


def test_a_damaged_patch_stays_inside_its_chunk():
    random, memory = np.random.default_rng(0), np.zeros(3000, np.uint8)
    new = np.zeros(2000, np.uint8)
    new[::100] = 1
    patch = encode(np.zeros(2000, np.uint8), new)
    for damaged in [patch, patch[:-9], b"", *(random.bytes(40) for _ in range(50))]:
        decode(damaged, memory[1000:2000])
    assert not memory[:1000].any() and not memory[2000:].any()
