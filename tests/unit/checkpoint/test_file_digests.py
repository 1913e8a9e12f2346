"""Which files beside the weights count, and which changes to them do."""

import pytest

from rfork.checkpoint import file_digests as module
from rfork.checkpoint.file_digests import file_digests
from rfork.checkpoint.locations import LocalFolder
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.settings import Settings


@pytest.fixture
def digests(tmp_path, monkeypatch):
    """`digests({name: content})` of a directory that has those files, and those of earlier calls."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))

    def write_and_digest(files, **options):
        for name, content in files.items():
            (path := tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return file_digests(LocalFolder(tmp_path / "model"), Settings(), **options)

    return write_and_digest


@pytest.mark.parametrize("name", ["preprocessor_config.json", "never/heard.of", "vocab.txt", "head.pt"])
def test_a_file_counts_unless_it_is_known_not_to(digests, name):
    assert digests({name: b"1"})[name] != digests({name: b"2"})[name]


def test_what_no_model_reads_does_not_count(digests):
    names = ["README.md", ".gitattributes", "optimizer.pt", "checkpoint-500/head.pt", "onnx/model.onnx"]
    assert digests(dict.fromkeys(names, b"1"), every_file=True) == {}


def test_outside_code_may_read_any_other_file_however_large(digests, monkeypatch):
    monkeypatch.setattr(module, "SMALL_BYTES", 4)
    assert digests({"prompt.wav": b"1", "table.npy": b"large 1"}) == {}
    before = digests({}, every_file=True)
    after = digests({"prompt.wav": b"2", "table.npy": b"large 2"}, every_file=True)
    assert before.keys() == after.keys() == {"prompt.wav", "table.npy"}
    assert before.items().isdisjoint(after.items())


def test_json_counts_by_its_meaning(digests):
    clean = digests({"a.json": '{"x": 1, "y": "é"}'.encode()})
    saved_again = b'\xef\xbb\xbf{\r\n "y": "\\u00e9",\r\n "transformers_version": "5",\r\n "x": 1}\r\n'
    assert digests({"a.json": saved_again}) == clean
    assert digests({"a.json": '{"x": true, "y": "é"}'.encode()}) != clean


def test_a_directory_with_too_many_files_has_no_identity(digests, monkeypatch):
    monkeypatch.setattr(module, "MAX_FILES", 2)
    with pytest.raises(CheckpointError, match="a directory of its own"):
        digests(dict.fromkeys("abc", b"1"))
