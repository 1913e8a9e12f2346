"""vLLM's own start-up plan and autotuning code use what another home made, and only where it is right."""

import contextlib
import shutil

import pytest

from testbed.cuda_lane.cases import CASES
from testbed.cuda_lane.instances import CudaInstance
from testbed.kernels.vllm_roles import offer, planned_kv_bytes, take, tuned_tactic
from testbed.real_vllm.official_wheel import NEWEST, OLDEST

pytestmark = [pytest.mark.vllm, pytest.mark.full]

CASE = CASES["fp8_tensor"]


@pytest.fixture(params=[OLDEST, NEWEST])
def start(request, tmp_path):
    """`start(home, **options)`: the same model, with every cache under that folder."""
    model = CASE.write(tmp_path / "model")
    with contextlib.ExitStack() as stack:

        def start(home, **options):
            env = {
                "HOME": tmp_path / home,
                "VLLM_CACHE_ROOT": tmp_path / home / "vllm",
                "VLLM_ENABLE_STARTUP_PLAN": "1",
            }
            card = {"version": request.param, "capability": CASE.capability, "kv_cache_memory_bytes": None}
            return stack.enter_context(CudaInstance(model, env=env, **card, **options))

        yield start


def test_the_startup_plan_and_autotuning_results_are_forked(start, tmp_path):
    first = start("first", gpu_memory_utilization=0.9)
    assert first.call(planned_kv_bytes, 900) == 900
    assert first.call(tuned_tactic, 3) == 3
    files = first.call(offer)
    shutil.rmtree(tmp_path / "first")

    same = start("same", gpu_memory_utilization=0.9)
    same.call(take, *files)
    assert same.call(planned_kv_bytes, 901) == 900
    assert same.call(tuned_tactic, 4) == 3

    # vLLM's key for the plan is the same, so it would take 90% of the card.
    modest = start("modest", gpu_memory_utilization=0.4)
    modest.call(take, *files)
    assert modest.call(planned_kv_bytes, 400) == 400
    assert modest.call(tuned_tactic, 4) == 3
