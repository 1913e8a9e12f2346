"""After a live update, each case holds what vLLM's default loader gives for the new version. Or it is refused."""

import pytest
from safetensors.torch import load_file

from rfork.errors import ForkError
from rfork.protocol.identity import Identity
from rfork.updates.fit import is_structure
from rfork.updates.version import capture
from rfork.weights.views import DTYPE_NAMES
from testbed.cuda_lane.cases import CASES
from testbed.cuda_lane.instances import CudaInstance
from testbed.cuda_lane.state import BOOKKEEPING, differences, state_of
from testbed.real_vllm.official_wheel import NEWEST, OLDEST
from testbed.real_vllm.workers import model_for_updates

pytestmark = [pytest.mark.vllm, pytest.mark.full]

REFUSED = {
    ("0.32", "gpt_oss"): "vLLM's reload would lose model.layers.0.attn.sinks",
    ("0.32", "fp8_kv_scales"): "_k_scale_float would change",
    (NEWEST, "fp8_kv_scales"): "_k_scale_float would change",
}
# vLLM's direct reload would fail halfway, so rfork drops its notes and reloads layerwise.
NOT_DIRECTLY = {(NEWEST, "gptq"): ("_ckpt",)}


def published(folder):
    """Its tensors as a replica gets them from a trainer that lists them in any order."""
    version = capture(
        load_file(folder / "model.safetensors").items(), lambda digest: Identity(content=digest)
    )
    return {name: tensor.clone() for name, tensor in version.share().tensors()}


def update(worker, old, new, checks):
    """Gives the refusal, if any. The lane's memory counts as captured by CUDA graphs."""
    from rfork.vllm.updates.model import VllmModel

    VllmModel._is_captured = lambda *_: True
    model, weights = model_for_updates(worker), published(old)
    outline = {name: (DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in weights.items()}
    try:
        if checks:
            model.rehearse(outline, {name: weights[name] for name in outline if is_structure(*outline[name])})
            model.check_fills(outline, outline)
    except ForkError as error:
        return error.detail
    try:
        model.load(published(new).items())
    except ForkError as error:
        model.restore(weights.items())
        return error.detail


def assert_updates(version, name, folder, refusal, checks=True):
    case = CASES[name]
    old, new = (case.write(folder / str(seed), seed) for seed in (0, 1))
    options = {"version": version, "capability": case.capability, "prepare": case.prepare} | case.options
    with CudaInstance(old, **options) as updated, CudaInstance(old if refusal else new, **options) as fresh:
        outcome = updated.call(update, old, new, checks)
        states = (each.call(lambda engine: state_of(engine.get_model())) for each in (fresh, updated))
        ignored = BOOKKEEPING + NOT_DIRECTLY.get((version, name), ())
        found = [path for path, *_ in differences(*states) if not any(word in path for word in ignored)]
    assert refusal in outcome if refusal else outcome is None, outcome
    assert found == []


# Cases for other cards differ in their kernels alone, and would each need another fork server.
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.capability == 90])
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_an_update_equals_the_default_load(version, name, tmp_path):
    assert_updates(version, name, tmp_path, REFUSED.get((version, name)))


def test_a_weight_that_the_reload_would_lose_is_noticed_without_a_rehearsal(tmp_path):
    assert_updates("0.32", "gpt_oss", tmp_path, "would lose model.layers.0.attn.sinks", checks=False)
