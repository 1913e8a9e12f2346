"""Whatever is wrong, the command says so in one line, before it listens or imports torch."""

import os
import shutil
import subprocess

import pytest

from rfork.util.memory import available_memory
from testbed.hub import MODEL, running_hub
from testbed.processes import clean_environment
from testbed.warm_seed import checkpoints
from testbed.warm_seed.processes import SEED_COMMAND

SHARD = "model-2.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


@pytest.fixture
def refusal(tmp_path):
    trap = tmp_path / "trap"
    trap.mkdir()
    (trap / "torch.py").write_text("raise ImportError('torch was imported before the checks had passed')")

    def run(*arguments, env=None):
        environment = clean_environment({"PYTHONPATH": str(trap), "HF_HUB_OFFLINE": "1"} | (env or {}))
        command = [*SEED_COMMAND, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode in (1, 2)
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        assert line.startswith("rfork-seed: ")
        return line

    return run


def only(folder, name, content):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / name).write_text(content)


def header(folder, nbytes, **tensors):
    shutil.rmtree(folder)
    fields = ("dtype", "shape", "data_offsets")
    checkpoints.with_header(
        folder, {n: dict(zip(fields, t, strict=True)) for n, t in tensors.items()}, nbytes
    )


def dangle(path):
    path.unlink()
    path.symlink_to("../../blobs/gone")


def repeat_a_block(path):
    """As a download does that resumes at the wrong place."""
    content = path.read_bytes()
    path.write_bytes(content[:12288] + content[8192:])


def shards_1_and_3(folder):
    (folder / checkpoints.INDEX).unlink()
    for old, new in ((1, 1), (2, 3)):
        (folder / f"model-{old}.safetensors").rename(folder / f"model-{new:05}-of-00003.safetensors")


def fifo(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "repeated block": (lambda f: repeat_a_block(f / SHARD), [SHARD, "4096", "download it again"]),
    "missing shard, no index": (shards_1_and_3, ["model-00002-of-00003.safetensors", "download it again"]),
    "FIFO": (lambda f: fifo(f / SHARD), [SHARD, "FIFO"]),
    "nested index": (
        lambda f: (f / checkpoints.INDEX).write_text('{"weight_map":' + "[" * 200_000),
        [checkpoints.INDEX, "damaged"],
    ),
    "many dimensions": (lambda f: header(f, 4, w=("U8", [1 << 62] * 200_000, [0, 4])), ["download it again"]),
    "truncated": (
        lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-1]),
        [SHARD, "truncated", "download it again"],
    ),
    "missing shard": (lambda f: (f / SHARD).unlink(), [SHARD, checkpoints.INDEX, "download it again"]),
    "dangling link": (lambda f: dangle(f / SHARD), [SHARD, "blobs/gone", "mount"]),
    "LFS pointer": (lambda f: (f / SHARD).write_text(POINTER), [SHARD, "git lfs pull"]),
    "bad index": (lambda f: (f / checkpoints.INDEX).write_text("{"), [checkpoints.INDEX, "damaged"]),
    "only .bin": (lambda f: only(f, "pytorch_model.bin", "x"), ["pytorch_model.bin", "convert"]),
    "no weights": (lambda f: only(f, "README.md", "x"), ["no *.safetensors"]),
    "no folder": (shutil.rmtree, ["there is no folder", "check the path"]),
    "unknown dtype": (lambda f: header(f, 4, w=("Q3", [4], [0, 4])), ["w has the unknown dtype Q3"]),
    "wrong size": (lambda f: header(f, 4, w=("F32", [4], [0, 4])), ["4 bytes of w", "F32[4]"]),
    "overlap": (lambda f: header(f, 6, a=("U8", [4], [0, 4]), b=("U8", [4], [2, 6])), ["b overlaps"]),
    "no tensors": (lambda f: header(f, 0), ["0 tensors"]),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_checkpoint_stops_the_start_even_as_the_last_model(refusal, folder, tmp_path, case):
    damage, words = DAMAGE[case]
    damage(folder)
    line = refusal(checkpoints.sharded(tmp_path / "sound", 2), folder)
    assert [word for word in [str(folder), *words] if word not in line] == [], line


def test_a_version_does_not_excuse_damaged_weights(refusal, folder):
    (folder / SHARD).unlink()
    assert SHARD in refusal(folder, "--weights-version", "v1")


def test_rfork_seed_refuses_a_model_too_large_for_the_machine(refusal, tmp_path):
    line = refusal(checkpoints.hollow(tmp_path / "huge", [2 * available_memory()]))
    assert "huge needs" in line
    assert "give the seed more memory" in line


def test_rfork_seed_refuses_models_that_together_exceed_max_memory(refusal, folder, tmp_path):
    line = refusal(folder, checkpoints.sharded(tmp_path / "other", 2), env={"RFORK_MAX_MEMORY": "6MiB"})
    assert "needs 8.00 MiB" in line
    assert "--max-memory leaves 6.00 MiB" in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a MODEL"),
        (["--model", "m"], "--model limits --mirror"),
        (["--mirror", "--max-memory", "lots"], "--max-memory"),
        (["--mirror", "--transport", "pigeon"], "transport"),
        (["--mirror", "--host", "192.0.2.1"], "without a token"),
        (["file:///model"], "a URI that begins with s3://"),
        ([__file__], "is a file"),
        (["/m", "--storage-format", "gguf"], "cannot read `storage_format` gguf"),
    ],
)
def test_rfork_seed_refuses_a_bad_command_line(refusal, arguments, words):
    assert words in refusal(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["acme/typo"], "neither a folder nor a model on the hub"),
        ([f"{MODEL}@v9"], "has no revision v9"),
        ([MODEL, "--max-memory", "1MiB"], "--max-memory leaves"),
    ],
)
def test_a_hub_id_is_checked_before_any_download(refusal, folder, tmp_path, arguments, words):
    with running_hub(folder) as hub:
        assert words in refusal(*arguments, env=hub.env(tmp_path / "home"))
    assert hub.downloads == hub.ranges == []
