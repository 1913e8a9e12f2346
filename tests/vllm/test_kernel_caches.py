"""Triton's cache between real vLLM workers, each with a home of its own."""

from testbed.kernels.homes import Home
from testbed.kernels.triton_roles import start_up, use_triton
from testbed.real_vllm.pods import Pods


def test_an_eager_replica_finds_its_peers_triton_kernels(checkpoint):
    model = checkpoint("llama")
    with Pods() as pods:
        home = Home(pods.new_home())
        results, _ = home.run(start_up, home.cache_root, best_block=128)
        pods(model, home=home.folder, enforce_eager=True).wait_ready()
        replica = pods(model, enforce_eager=True)
        assert replica.caches()[0]["entries"]["triton"] == 3
        assert replica.rpc(lambda _: use_triton(best_block=32)) == [(results, [])]
