"""A manifest is held as columns, and is sent and checked as lists of objects."""

import json

import pytest

from rfork.errors import ForkError, Reason
from rfork.payload.manifest import fingerprint_of
from rfork.weights.manifest import TensorManifest
from rfork.weights.views import View, Views

VIEWS = [
    View("embedding", "parameter", "float16", (4, 2), (2, 1), 0, 0),
    View("empty", "buffer", "float32", (0, 3), (3, 1), None, 0),
    View("row", "tensor", "float16", (2,), (1,), 0, 4),
    View("head", "parameter", "float16", (4, 2), (2, 1), 1, 0),
]
STORAGES = [{"nbytes": 16, "on_accelerator": on, "digests": "0123456789abcdef"} for on in (False, True)]


def sent():
    fields = {"identity": {"content": "a"}, "layout": "module", "algorithm": "xxh3", "chunk_size": 1 << 20}
    return json.loads(
        json.dumps(fields | {"storages": STORAGES, "views": [view._asdict() for view in VIEWS]})
    )


def parse(fields):
    body = json.dumps(fields).encode()
    return TensorManifest.parse(body, fingerprint_of(body))


def test_the_lists_come_back_as_they_were_sent():
    manifest = parse(sent())
    assert (list(manifest.views), manifest.views) == (VIEWS, Views.of(VIEWS))
    assert [storage._asdict() for storage in manifest.storages] == STORAGES
    again = json.loads(manifest.replaced().body)
    for name in ("storages", "views"):
        assert json.dumps(again[name]) == json.dumps(sent()[name])


def test_a_manifest_may_have_no_tensors():
    assert parse(sent() | {"storages": [], "views": []}).views == Views.of([])


@pytest.mark.parametrize(
    ("table", "changes", "problem"),
    [
        ("views", {"name": "row"}, "listed twice"),
        ("views", {"name": 7}, "valid string"),
        ("views", {"kind": "code"}, "should be 'parameter'"),
        ("views", {"kind": []}, "right fields"),
        ("views", {"dtype": "qint8"}, "head has an unknown dtype"),
        ("views", {"stride": [1]}, "head has an unknown dtype, or strides"),
        ("views", {"shape": "42"}, "right fields"),
        ("views", {"shape": [[4], 2]}, "right fields"),
        ("views", {"shape": [-4, 2]}, "greater than or equal to 0"),
        ("views", {"shape": [1 << 43, 1 << 43], "stride": [0, 0]}, "head has too many elements"),
        ("views", {"shape": [1 << 43, 2], "stride": [1 << 43, 1]}, "head reaches outside"),
        ("views", {"offset": 2}, "head reaches outside"),
        ("views", {"offset": -2}, "greater than or equal to 0"),
        ("views", {"offset": 1 << 64}, "less than"),
        ("views", {"storage": 2}, "head reaches outside"),
        ("views", {"storage": 1 << 40}, "head reaches outside"),
        ("views", {"storage": -1}, "greater than or equal to 0"),
        ("views", {"storage": None}, "head has no storage"),
        ("views", {"shape": [0, 2]}, "head has no storage"),
        ("views", {"storage": 0}, "longer than the tensors"),
        ("storages", {"nbytes": 17}, "longer than the tensors"),
        ("storages", {"nbytes": 0}, "greater than 0"),
        ("storages", {"nbytes": (1 << 44) - 1}, "more than 2097152 chunks"),
        ("storages", {"digests": "01"}, "16 hex digits"),
        ("storages", {"digests": "0123456789abcde "}, "16 hex digits"),
        ("storages", {"on_accelerator": None}, "valid boolean"),
    ],
)
def test_a_wrong_item_is_refused_with_its_cause(table, changes, problem):
    fields = sent()
    fields[table][-1] |= changes
    with pytest.raises(ForkError, match=problem) as caught:
        parse(fields)
    assert caught.value.reason is Reason.BAD_MANIFEST


@pytest.mark.parametrize("table", ["views", "storages"])
@pytest.mark.parametrize("value", [None, {"names": []}, [{}], [[]], [1], ["name"]])
def test_a_list_of_anything_else_is_refused(table, value):
    with pytest.raises(ForkError, match=f"malformed manifest: {table}"):
        parse(sent() | {table: value})
