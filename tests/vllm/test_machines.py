"""An instance on several machines. Here each is a process group with a TMPDIR of its own."""

from testbed.planner.processes import running_planner
from testbed.planner.samples import http_to
from testbed.processes import eventually, free_port
from testbed.real_vllm import options
from testbed.real_vllm.forks import assert_forked, status
from testbed.real_vllm.servers import ForkedServer

# An address of the documentation range, which no machine has.
HEAD = "192.0.2.1"


def with_workers_on_another_machine():
    """As under Ray, which vLLM does not run on a CPU: the workers get the front end's settings."""
    import os

    from rfork.engine import addresses

    front_end = os.getpid()
    addresses._this_machine = lambda: "head" if os.getpid() == front_end else "worker"
    addresses.detect_host = lambda peers, _: "127.0.0.2" if HEAD in peers[0] else None


def test_workers_do_not_inherit_the_heads_address(checkpoint, forks, expected):
    model, settings = checkpoint("llama"), {"host": HEAD, "insecure": True}
    seed = forks.seed(model, settings, prepare=with_workers_on_another_machine, **options.TP2)
    assert [rank["url"].rpartition(":")[0] for rank in seed.rpc(status)] == ["http://127.0.0.2"] * 2
    replica = forks(model, **options.TP2)
    assert_forked(replica, count=2)
    assert replica.answers() == expected.answers(model, **options.TP2)


def test_sigterm_to_the_head_withdraws_the_ranks_of_every_node(checkpoint, _launch, tmp_path_factory):
    with running_planner() as planner, http_to(planner.url) as http:
        shared = options.TP2 | {
            "nnodes": 2,
            "master_port": free_port(),
            "load_format": "rfork",
            "model_loader_extra_config": {"planner": planner.url, "heartbeat_interval": 600},
        }
        head, _ = (
            _launch(
                ForkedServer,
                checkpoint("llama"),
                env={"TMPDIR": tmp_path_factory.mktemp("n")},
                **shared | own,
            )
            for own in ({"node_rank": 0}, {"node_rank": 1, "headless": True})
        )

        def seeds():
            return http.get("/rfork/v1/planner/seeds").json()["seeds"]

        head.complete()
        assert len(seeds()) == 2
        head.stop()
        eventually(lambda: not seeds())
        assert "may be cut off" not in head.output
