"""A manifest's tables, as they are sent and checked."""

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
TABLES = {
    "storages": {"nbytes": [16, 16], "on_accelerator": [False, True], "digests": ["0123456789abcdef"] * 2},
    "views": {
        "names": ["embedding", "empty", "row", "head"],
        "forms": [
            ["parameter", "float16", [4, 2], [2, 1]],
            ["buffer", "float32", [0, 3], [3, 1]],
            ["tensor", "float16", [2], [1]],
        ],
        "form_numbers": [0, 1, 2, 0],
        "storages": [0, None, 0, 1],
        "offsets": [0, 0, 4, 0],
    },
}


def sent():
    fields = {"identity": {"content": "a"}, "layout": "module", "algorithm": "xxh3", "chunk_size": 1 << 20}
    return json.loads(json.dumps({"version": 3} | fields | TABLES))


def parse(fields):
    body = json.dumps(fields).encode()
    return TensorManifest.parse(body, fingerprint_of(body))


def test_the_tables_come_back_as_they_were_sent():
    manifest = parse(sent())
    assert (list(manifest.views), manifest.views) == (VIEWS, Views.of(VIEWS))
    assert manifest.storages[1] == (16, True, "0123456789abcdef")
    assert TABLES.items() <= json.loads(manifest.replaced().body).items()


def test_a_manifest_may_have_no_tensors():
    empty = {table: {name: [] for name in columns} for table, columns in TABLES.items()}
    assert parse(sent() | empty).views == Views.of([])


def test_a_manifest_of_the_last_release_is_refused_for_its_version():
    with pytest.raises(ForkError, match="version: Input should be 3"):
        parse(sent() | {"version": 1, "storages": [], "views": []})


@pytest.mark.parametrize(
    ("column", "last", "problem"),
    [
        ("views.names", "row", "listed twice"),
        ("views.names", 7, "valid string"),
        ("views.forms", ["code", "float16", [2], [1]], "should be 'parameter'"),
        ("views.forms", ["tensor", "qint8", [2], [1]], "row has an unknown dtype"),
        ("views.forms", ["tensor", "float16", [2], []], "row has an unknown dtype, or strides"),
        ("views.forms", ["tensor", "float16", [-2], [1]], "greater than or equal to 0"),
        ("views.forms", ["tensor", "float16", [1 << 43] * 2, [0, 0]], "row has too many elements"),
        ("views.forms", ["tensor", "float16", [1 << 43], [1 << 43]], "row reaches outside"),
        ("views.forms", ["tensor", "float16", [0], [1]], "row has no storage"),
        ("views.form_numbers", 3, "not those of the tensors"),
        ("views.form_numbers", -1, "greater than or equal to 0"),
        ("views.offsets", 2, "head reaches outside"),
        ("views.offsets", -2, "greater than or equal to 0"),
        ("views.offsets", 1 << 64, "less than"),
        ("views.storages", 2, "head reaches outside"),
        ("views.storages", 1 << 40, "head reaches outside"),
        ("views.storages", -1, "greater than or equal to 0"),
        ("views.storages", None, "head has no storage"),
        ("views.storages", 0, "longer than the tensors"),
        ("storages.nbytes", 17, "longer than the tensors"),
        ("storages.nbytes", 0, "greater than 0"),
        ("storages.nbytes", (1 << 44) - 1, "more than 2097152 chunks"),
        ("storages.digests", "01", "16 hex digits"),
        ("storages.digests", "0123456789abcde ", "16 hex digits"),
        ("storages.on_accelerator", None, "valid boolean"),
    ],
)
def test_a_wrong_item_is_refused_with_its_cause(column, last, problem):
    fields, (table, name) = sent(), column.split(".")
    fields[table][name][-1] = last
    with pytest.raises(ForkError, match=problem) as caught:
        parse(fields)
    assert caught.value.reason is Reason.BAD_MANIFEST


@pytest.mark.parametrize(("table", "name"), [(table, name) for table in TABLES for name in TABLES[table]])
def test_a_column_that_is_too_short_is_refused(table, name):
    fields = sent()
    fields[table][name].pop()
    with pytest.raises(ForkError, match=r"differ in length|not those of the tensors"):
        parse(fields)
