"""Replicas that share the reading of storage, or of a checkpoint seed."""

import json
import threading

import pytest
import torch
from safetensors.torch import load_file

from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.processes import eventually, free_port
from testbed.real_vllm import checkpoints, options, workers
from testbed.real_vllm.forks import assert_forked, assert_read_storage
from testbed.stores import running_store
from testbed.warm_seed.processes import running_seed
from testbed.xet import running_xet


def size_of(folder):
    return sum(tensor.nbytes for path in folder.glob("*.safetensors") for tensor in load_file(path).values())


def test_replicas_of_different_sizes_read_an_object_store_once_between_them(
    checkpoint, forks, expected, tmp_path
):
    folder, go_on = checkpoint("sharded"), threading.Event()
    with running_store() as store:
        env = store.env | {"VLLM_ASSETS_CACHE": tmp_path / "assets"}
        store.before_answer = lambda _reader, key, start, _nbytes: start > 8 and not go_on.wait(240)
        uri, settings = store.upload(folder), {"stall_timeout": 120}
        first = forks(uri, settings, env=env)
        eventually(lambda: any("bytes=8-" in (span or "") for _, span in store.requests), 120)
        second = forks(uri, settings, env=env, **options.TP2)
        eventually(lambda: second.output.count("rfork: joining") == 2, 120)
        go_on.set()
        assert_read_storage(first, "no_seed")
        assert_forked(second, "checkpoint", count=2)
    assert sum(report["storage_bytes"] for report in first.reports() + second.reports()) == size_of(folder)
    assert first.answers() == expected.answers(folder)
    assert second.answers() == expected.answers(folder, **options.TP2)


def note_what_load_weights_sees():
    from vllm.model_executor.models.llama import LlamaForCausalLM

    load_weights = LlamaForCausalLM.load_weights

    def noting(self, weights):
        weights = list(weights)  # A model may keep them.
        seen = [(name, str(t.dtype), t.shape, t.stride(), t.double().sum().item()) for name, t in weights]
        print("load_weights saw", json.dumps(seen), flush=True)
        return load_weights(self, weights)

    LlamaForCausalLM.load_weights = noting


def test_load_weights_sees_what_vllms_own_iterator_gives(checkpoint, forks):
    seen = []
    for mode in ("never", "always"):
        with forks(
            checkpoint("sharded"), {"shared_reading": mode}, prepare=note_what_load_weights_sees
        ) as one:
            [report] = one.reports()
            assert (report["source"], report["reason"], report["not_seeding"]) == ("storage", "no_seed", None)
            assert (report["storage_bytes"] == size_of(checkpoint("sharded"))) == (mode == "always")
            seen.append(one.output.split("load_weights saw")[1].splitlines()[0])
    assert seen[0] == seen[1]


def replace_a_shard_after_the_first_tensor(new, old):
    def prepare():
        from rfork.loading.stored_chunks import StoredChunks

        read, lock = StoredChunks.read, threading.Lock()

        def read_then_replace(*arguments):
            with lock:
                read(*arguments)
                for path in new.glob("*.safetensors"):
                    path.replace(old / path.name)

        StoredChunks.read = read_then_replace

    return prepare


def test_files_that_are_replaced_midway_are_read_again_whole(checkpoint, forks, expected, tmp_path):
    old, new = checkpoints.sharded(tmp_path / "old"), checkpoints.sharded(tmp_path / "new", seed=1)
    replica = forks(
        old, {"shared_reading": "always"}, prepare=replace_a_shard_after_the_first_tensor(new, old)
    )
    [report] = replica.reports()
    assert [attempt["reason"] for attempt in report["attempts"]] == ["storage_changed"]
    assert report["not_seeding"]["reason"] == "weights_changed"
    assert replica.answers() == expected.answers(checkpoint("llama", seed=1))


def with_an_mtp_layer(source, folder):
    """As MiMo stores it: beside the target's layers, in the same file."""
    tensors = load_file(source / "model.safetensors")
    hidden = checkpoints.HIDDEN
    for name in [
        name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    ]:
        tensors[name.replace("weight", "bias")] = tensors[name][:, 0].clone()
    layer = {n.removeprefix("model.layers.0."): t * 2 for n, t in tensors.items() if "layers.0." in n}
    layer |= {f"{norm}_layernorm.weight": torch.ones(hidden) for norm in ("token", "hidden", "final")}
    layer["input_proj.weight"] = torch.eye(hidden, 2 * hidden)
    tensors |= {f"model.mtp_layers.0.{name}": tensor for name, tensor in layer.items()}
    config = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}
    return checkpoints.write(folder, checkpoints.LLAMA_CONFIG | config, tensors)


@pytest.fixture
def warm_seed(host_tmpdir):
    return lambda *arguments: running_seed(*arguments, env={"TMPDIR": str(host_tmpdir)})


def test_an_mtp_draft_takes_only_its_own_tensors(checkpoint, forks, expected, warm_seed, tmp_path):
    folder = with_an_mtp_layer(checkpoint("llama"), tmp_path / "mimo")
    speculation = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    kwargs = speculation | {"prepare": workers.without_onednn}
    with warm_seed(folder):
        replica = forks(folder, **kwargs)
        assert_forked(replica, "checkpoint", count=2)
    draft, target = replica.reports()
    own = [t for name, t in load_file(folder / "model.safetensors").items() if "model.layers." not in name]
    assert (draft["bytes"], target["bytes"]) == (sum(tensor.nbytes for tensor in own), size_of(folder))
    assert sum(draft["seeds"].values()) == draft["bytes"]
    assert replica.digests(draft=True) == expected.digests(folder, draft=True, **kwargs)


def test_mistrals_format_is_taken_from_a_seed_of_a_folder_with_both_forms(
    checkpoint, forks, expected, warm_seed
):
    folder = checkpoint("both_forms")
    with warm_seed(folder, "--storage-format=mistral"):
        replica = forks(folder, {"storage_format": "mistral"})
        assert_forked(replica, "checkpoint")
    assert replica.answers() == expected.answers(folder, load_format="mistral")


def test_a_lone_replica_downloads_with_xet_and_one_with_a_peer_in_sight_reads_ranges(
    checkpoint, forks, expected, tmp_path
):
    folder = checkpoint("llama")
    with running_hub(folder) as hub, running_xet() as xet:
        hub.in_xet = {"model.safetensors": xet.add(folder / "model.safetensors")}
        for home, settings in [("alone", {}), ("beside", {"seeds": f"127.0.0.1:{free_port()}"})]:
            xet.sent = 0
            with forks(MODEL, settings, **at_the_hub(hub.env(tmp_path / home), xet=True)) as replica:
                assert replica.answers() == expected.answers(folder)
                assert replica.reports()[0]["not_seeding"] is None
            assert (xet.sent > size_of(folder)) == (home == "alone")
