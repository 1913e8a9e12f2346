"""rfork and the safetensors library accept the same files, and find the same tensors in them."""

import json
import math
import random
import re
from collections import Counter

import pytest
from safetensors import SafetensorError, deserialize, safe_open

from rfork.checkpoint.safetensors_file import CheckpointError, read_entries
from rfork.checkpoint.stored import list_local_tensors
from testbed.warm_seed.checkpoints import stored

NAMES = ["a", "b", "c", "", "ü", "a\n", "\U0001f600", "__metadata__", "dtype"]
VALUES = [
    *["null", "true", "0", "-0", "-1", "1", "1.0", "1e0", "01", "+1", "1e-999", "1e999", "NaN", "-Infinity"],
    *[str(number) for number in (1 << 32, 1 << 63, (1 << 64) - 1, 1 << 64, 10**308, 10**309)],
    *["{}", "[]", "[0]", "[0,0]", "[0,0,0]", '{"k":"v"}', '{"k":1}', '{"k":null}', '{"k":1,"k":"v"}'],
    *['""', '"U8"', '"u8"', '"\\u00558"', '{"U8":null}', '{"U8":{}}', '{"U8":[]}', '{"U8":null,"U8":null}'],
    *[
        '"\\ud800"',
        '"\\udc00\\ud800"',
        '"\\ud83d\\ude00"',
        '"\\\\ud800"',
        '"\\u0000"',
        '"\t"',
        '"\\x"',
        '"-0[{"',
    ],
    *["[" * depth + "]" * depth for depth in (124, 125, 126, 127)],
    f"[{1 << 40},{1 << 40},0]",
    f"[0,{1 << 40},{1 << 40}]",
]
PADDING = [b" ", b"\t\r\n", b"\0", b"\x0c", b"\xef\xbb\xbf", b"\xc2\xa0", b"{}", b","]
TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\d+|\[[\d,]*\]')


def library_dtypes():
    """It lists them when it meets an unknown one."""
    with pytest.raises(SafetensorError) as caught:
        deserialize(framed(b'{"a":{"dtype":"?","shape":[],"data_offsets":[0,0]}}'))
    return re.findall(r"`(\w+)`", str(caught.value))


def framed(header, data=b""):
    return len(header).to_bytes(8, "little") + header + data


def as_object(pairs):
    return "{" + ",".join(f"{key}:{value}" for key, value in pairs) + "}"


def random_file(chance, dtypes):
    """A sound file, with a few oddities that may or may not be damage."""

    def sometimes(odds=0.04):
        return chance.random() < odds

    pairs, end = [], 0
    for _ in range(chance.randrange(4)):
        dtype, shape = chance.choice(dtypes), chance.choices([0, 1, 2, 3, 4], k=chance.randrange(3))
        nbytes = math.prod(shape) * int([*re.findall(r"\d+", dtype), 8][0]) // 8
        end += chance.choice([-1, 1, 4096]) if sometimes() else 0
        values = [json.dumps(value, separators=",:") for value in (dtype, shape, [end, end + nbytes])]
        fields = list(zip(['"dtype"', '"shape"', '"data_offsets"'], values, strict=True))
        end += nbytes
        if sometimes(0.3):
            fields.append(chance.choice(fields) if sometimes(0.1) else ('"other"', chance.choice(VALUES)))
        if sometimes():
            fields.pop(0)
        chance.shuffle(fields)
        tensor = f"[{','.join(values + ['0'] * sometimes(0.2))}]" if sometimes() else as_object(fields)
        pairs.append((json.dumps(chance.choice(NAMES), ensure_ascii=sometimes(0.5)), tensor))
    while sometimes(0.25):
        pairs.append(('"__metadata__"', chance.choice(VALUES) if sometimes(0.5) else '{"format":"pt"}'))
    chance.shuffle(pairs)
    text = chance.choice(VALUES) if sometimes(0.01) else as_object(pairs)
    if sometimes(0.25) and (tokens := list(TOKEN.finditer(text))):
        start, stop = chance.choice(tokens).span()
        text = text[:start] + chance.choice(VALUES) + text[stop:]
    header = text.encode(
        chance.choice(["utf-16", "utf-16-le", "utf-32", "latin-1"]) if sometimes() else "utf-8", "replace"
    )
    header = chance.choice(PADDING) * sometimes(0.1) + header + chance.choice(PADDING) * sometimes(0.1)
    content = bytearray(framed(header, chance.randbytes(max(end, 0) + sometimes())))
    if sometimes():
        content[chance.randrange(len(content))] = chance.randrange(256)
    return bytes(content[: chance.randrange(len(content))] if sometimes() else content)


def by_library(path):
    try:
        with safe_open(path, "np"):
            tensors = deserialize(path.read_bytes())
    except SafetensorError:
        return None
    return {name: (tensor["dtype"], tuple(tensor["shape"]), tensor["data"]) for name, tensor in tensors}


def by_rfork(path):
    try:
        with path.open("rb") as file:
            entries = read_entries(file, path)
    except CheckpointError as error:
        assert str(path) in str(error)
        return None
    content = path.read_bytes()
    return {e.name: (e.dtype, e.shape, content[e.start : e.start + e.nbytes]) for e in entries}


def test_random_files_get_the_librarys_verdict_and_tensors(tmp_path):
    chance, dtypes, verdicts = random.Random(0), library_dtypes(), Counter()
    path = tmp_path / "model.safetensors"
    for _ in range(8000):
        path.unlink(missing_ok=True)
        path.write_bytes(content := random_file(chance, dtypes))
        expected = by_library(path)
        assert by_rfork(path) == expected, content
        verdicts[expected is None] += 1
    assert min(verdicts[True], verdicts[False]) > 2000


@pytest.mark.parametrize(
    "template",
    [
        '{"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0],"other":?}}',
        '{"a":{"dtype":?,"shape":[0],"data_offsets":[0,0]}}',
        '{"a":{"dtype":"U8","shape":?,"data_offsets":[0,0]}}',
        '{"a":{"dtype":"U8","shape":[0,?],"data_offsets":[0,0]}}',
        '{"a":{"dtype":"U8","shape":[0],"data_offsets":[?,0]}}',
        '{"a":["U8",[0],[?,9]],"a":["U8",[0],[0,0]]}',
        '{"__metadata__":?}',
        '{"__metadata__":{?:"v"}}',
    ],
)
def test_each_odd_value_in_each_place_gets_the_librarys_verdict(tmp_path, template):
    path = tmp_path / "model.safetensors"
    for value in VALUES:
        path.write_bytes(framed(template.replace("?", value).encode()))
        assert by_rfork(path) == by_library(path), value


@pytest.mark.parametrize(("length", "is_accepted"), [(100_000_000, True), (100_000_001, False)])
def test_the_longest_header_is_the_librarys(tmp_path, length, is_accepted):
    path = tmp_path / "model.safetensors"
    path.write_bytes(framed(b"{}".ljust(length)))
    assert by_rfork(path) == by_library(path) == ({} if is_accepted else None)
    path.unlink()


@pytest.mark.parametrize("shape", [[4, 4], [8, 1]])
def test_a_dtype_is_read_if_the_library_can_give_it_to_torch(tmp_path, shape):
    path = tmp_path / "model.safetensors"
    for dtype in library_dtypes():
        nbytes = math.prod(shape) * int([*re.findall(r"\d+", dtype), 8][0]) // 8
        header = {"odd\nname": {"dtype": dtype, "shape": shape, "data_offsets": [0, nbytes]}}
        path.write_bytes(framed(json.dumps(header).encode().ljust(256), bytes(nbytes)))
        try:
            [(name, torch_dtype, torch_shape, _)] = stored(tmp_path)
        except SafetensorError:
            with pytest.raises(CheckpointError, match="torch cannot hold"):
                list_local_tensors([path])
        else:
            [ours] = list_local_tensors([path])
            assert (ours.name, f"torch.{ours.dtype}", ours.shape) == (name, str(torch_dtype), torch_shape)
