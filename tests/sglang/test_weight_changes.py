"""A seed withdraws before SGLang changes its weights or releases their memory, and when it is stopped."""

import json
import re

from testbed import cli
from testbed.processes import eventually
from testbed.real_vllm.forks import assert_forked, assert_read_storage

TOKEN = {"RFORK_TOKEN": "a-token-for-these-tests"}


def url_of(server):
    return server.wait_ready().wait_for(r"rfork: seeding .* at (\S+)")[1]


def offers(server):
    return len(cli.get(f"{url_of(server)}/rfork/v1/status").json()["offers"])


def test_an_update_from_disk_ends_the_offer_unless_the_weights_are_the_same(checkpoint, forks, expected):
    base, tuned = checkpoint("llama"), checkpoint("llama", seed=1)
    seed = forks.seed(base)
    seed.post("/update_weights_from_disk", model_path=str(base))
    assert offers(seed) == 1
    seed.post("/update_weights_from_disk", model_path=str(tuned))
    assert (offers(seed), seed.answers()) == (0, expected(tuned))
    assert_read_storage(replica := forks(base), "no_seed")
    assert replica.answers() == expected(base)


def test_nothing_is_offered_while_the_weights_are_released_or_open_to_a_trainer(checkpoint, forks):
    seed = forks.seed(checkpoint("llama"))
    for route, body, offered in [
        ("release_memory_occupation", {"tags": ["kv_cache"]}, 1),
        ("release_memory_occupation", {}, 0),
        ("resume_memory_occupation", {"tags": ["kv_cache"]}, 0),
        ("resume_memory_occupation", {}, 1),
        ("begin_weight_update", {}, 0),
        ("end_weight_update", {}, 1),
        ("weights_checker", {"action": "checksum"}, 1),
        ("weights_checker", {"action": "reset_tensors"}, 0),
    ]:
        seed.post(f"/{route}", **body)
        assert offers(seed) == offered, (route, body)


def with_a_memory_saver_that_keeps_the_memory():
    from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

    saver = TorchMemorySaverAdapter.create(enable=False)
    type(saver).enabled = True
    TorchMemorySaverAdapter.create = lambda enable: saver


def test_nothing_is_offered_while_the_process_is_prepared_for_a_checkpoint(checkpoint, forks):
    seed = forks.seed(
        checkpoint("llama"), enable_memory_saver=True, prepare=with_a_memory_saver_that_keeps_the_memory
    )
    seed.post("/checkpoint/prepare")
    eventually(lambda: offers(seed) == 0)
    seed.post("/checkpoint/restore")
    eventually(lambda: offers(seed) == 1)


def test_the_commands_work_and_an_update_skips_the_replica(checkpoint, forks, host_tmpdir, tmp_path):
    model, env = checkpoint("llama"), TOKEN | {"TMPDIR": str(host_tmpdir)}
    seed = forks.seed(model, env=TOKEN, tp_size=2)
    assert_forked(replica := forks(model, {"updates": True}, env=TOKEN, tp_size=2), count=2)
    assert len(cli.lines_with(cli.run("status", env=env), "127.0.0.1")) >= 4
    explained = cli.run("explain", tmp_path / "sglang" / "reports-1", env=env)
    assert (explained.returncode, "imports" in explained.stdout) == (0, True), explained.output
    samples = cli.scrape(url_of(replica), TOKEN["RFORK_TOKEN"])
    assert cli.value(samples, "rfork_loads_total", source="peer") == 1

    done = cli.run("update", checkpoint("llama", seed=1), "--json", env=env)
    results = json.loads(done.stdout)["replicas"]
    assert [(each["state"], "SGLang" in each["detail"]) for each in results] == [("skipped", True)] * 2
    assert done.returncode == 1

    urls = re.findall(r"rfork: seeding .* at (\S+)", seed.output)
    assert cli.run("drain", *urls, env=env).returncode == 0
    assert [cli.get(f"{url}/rfork/v1/status", TOKEN["RFORK_TOKEN"]).json()["offers"] for url in urls] == [
        [],
        [],
    ]


def test_sigterm_leaves_no_record_of_the_seed(checkpoint, forks, host_tmpdir):
    seed = forks.seed(checkpoint("llama"))
    url, _ = url_of(seed), seed.answers()  # SGLang handles the signal from its first request on.

    def records():
        return [
            path for path in host_tmpdir.glob("rfork-*/**/*") if path.is_file() and url in path.read_text()
        ]

    assert records()
    seed.stop(timeout=60)
    assert not records()
