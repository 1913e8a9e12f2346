"""What rfork checks in the vLLM around it: its patches, the other ranks, and the environment."""

import os

from testbed.real_vllm import options
from testbed.real_vllm.forks import as_on_a_gpu, assert_forked, assert_read_storage


def without_an_update_method():
    from vllm.v1.worker.gpu_worker import Worker

    del Worker.update_weights


def with_a_new_sleep_method():
    from vllm.v1.worker.gpu_worker import Worker

    Worker.deep_sleep = Worker.sleep


def with_an_executor_that_skips_the_wrapper():
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    original = WorkerWrapperBase.init_device
    load_general_plugins()
    WorkerWrapperBase.init_device = original


class Trainable:
    def update_weights_from_ipc(self, handles):
        raise NotImplementedError


def test_an_unguarded_worker_forks_but_does_not_seed(checkpoint, forks, expected):
    model = checkpoint("llama")
    seed = forks.seed(model)
    for kwargs, named in [
        ({"prepare": without_an_update_method}, "lacks update_weights"),
        ({"prepare": with_a_new_sleep_method}, "has deep_sleep"),
        ({"prepare": with_an_executor_that_skips_the_wrapper}, "outside the methods that rfork wraps"),
        ({"worker_extension_cls": f"{__name__}.Trainable"}, "has update_weights_from_ipc"),
    ]:
        replica = forks(model, **kwargs)
        assert_forked(replica)
        why = replica.reports()[0]["not_seeding"]
        assert why and why["reason"] == "unsupported_vllm" and named in why["detail"]
    assert replica.answers() == expected.answers(model)
    seed.close()
    assert_read_storage(forks(model), "no_seed")


def gather(worker, steps):
    from rfork.vllm.ranks import loading_ranks

    if (step := steps[worker.rank]) is None:
        return None
    draft, tag = step
    try:
        return loading_ranks(worker.parallel_config, is_draft=draft).gather(tag, worker.rank)
    except Exception as error:  # noqa: BLE001 - vLLM would end the worker
        return f"{type(error).__name__}: {error}"


def test_ranks_that_are_out_of_step_say_so(checkpoint, forks):
    ranks = forks(checkpoint("llama"), **options.TP2)
    assert ranks.rpc(gather, [(False, "found")] * 2) == [[0, 1]] * 2
    for other, named in [((False, "forked"), "'forked' of the target"), ((True, "found"), "of the draft")]:
        for error in ranks.rpc(gather, [(False, "found"), other]):
            assert "RanksOutOfStep" in error and named in error and "'found' of the target" in error

    ranks.rpc(shorten_the_deadline)
    error, _ = ranks.rpc(gather, [(False, "found"), None])
    assert "gave up waiting for the other ranks at 'found' of the target" in error


def shorten_the_deadline(worker):
    from datetime import timedelta

    from torch.distributed.distributed_c10d import _set_pg_timeout
    from vllm.distributed import get_world_group

    _set_pg_timeout(timedelta(seconds=1), get_world_group().cpu_group)


def switches_under(worker, environments):
    from unittest import mock

    from rfork.vllm.options import variables

    found = []
    for environment in environments:
        with mock.patch.dict(os.environ, environment):
            found.append(variables())
    return found


def service(name):
    """What Kubernetes injects for a Service with one named port."""
    link = {"": "tcp://10.0.0.7:8000", "_PROTO": "tcp", "_PORT": "8000", "_ADDR": "10.0.0.7"}
    variables = {"SERVICE_HOST": "10.0.0.7", "SERVICE_PORT": "8000", "SERVICE_PORT_HTTP": "8000"}
    variables |= {"PORT": link[""]} | {f"PORT_8000_TCP{end}": value for end, value in link.items()}
    return {f"{name}_{end}": value for end, value in variables.items()}


def test_only_vllms_own_switches_enter_the_identity(checkpoint, forks):
    seed = forks.seed(checkpoint("llama"), prepare=as_on_a_gpu)
    services = service("VLLM_GEMMA") | service("VLLM_QWEN_MOE_FP8") | service("VLLM_USE_DEEP_GEMM")
    assert_forked(forks(checkpoint("llama"), prepare=as_on_a_gpu, env=services), "processed")

    long = {"VLLM_DISABLED_KERNELS": "Kernel," * 1000}
    different = [
        {},
        {"VLLM_USE_DEEP_GEMM": "0"},
        long,
        long | {"VLLM_USE_DEEP_GEMM": "0"},
        {"VLLM_DISABLED_KERNELS": "Kernel," * 1001},
    ]
    switches = seed.rpc(switches_under, different)[0]
    assert len(set(switches)) == len(different) and max(map(len, switches)) <= 4096
