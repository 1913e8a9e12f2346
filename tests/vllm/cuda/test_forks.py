"""Each case forks and wakes, and the seed and the replica hold exactly what vLLM's default loader gives.

`RFORK_LAYOUT=loaded pytest tests/vllm/cuda` is the control: vLLM then post-processes each replica itself.
"""

import collections
import contextlib
import functools
import importlib
import os
import tempfile

import pytest
from safetensors.torch import load_file

from testbed.cuda_lane.cases import CASES
from testbed.cuda_lane.instances import CudaInstance
from testbed.cuda_lane.layouts import layout_of
from testbed.cuda_lane.state import BOOKKEEPING, differences, state_of
from testbed.cuda_lane.waking import sleep_and_wake
from testbed.real_vllm.forks import Forks
from testbed.real_vllm.official_wheel import NEWEST, OLDEST, WHEELS

pytestmark = pytest.mark.vllm

# Read on import, since each test starts with no RFORK_ variable.
FORCED_LAYOUT = os.environ.get("RFORK_LAYOUT")
SETTINGS = {"transport": "stream"} | ({"layout": FORCED_LAYOUT} if FORCED_LAYOUT else {})
# These are not in the identity, so such instances share seeds. They size scratch buffers.
SEED_BATCH = {"max_num_batched_tokens": 512, "max_num_seqs": 8}
REPLICA_BATCH = {"max_num_batched_tokens": 320, "max_num_seqs": 5}
MAX_LISTED = 20
# One in each layout. They share a fork server.
SMOKE = {(NEWEST, "fp8_tensor"), (NEWEST, "gptq")}
# What the releases between the oldest and the newest run.
SAMPLE = ("fp8_block_moe", "gptq")


@pytest.fixture
def start(name, version, tmp_path):
    """`start(model, **options)`: the case in a new process, which is killed when the test ends."""
    case = CASES[name]
    with contextlib.ExitStack() as stack:
        # Not under tmp_path, which is too long for a socket's name.
        host = stack.enter_context(tempfile.TemporaryDirectory(prefix="host-"))

        def start(model, env=None, **options):
            instance = CudaInstance(
                model,
                version=version,
                capability=case.capability,
                env={"TMPDIR": host} | (env or {}),
                prepare=case.prepare,
                **case.options | options,
            )
            return stack.enter_context(instance)

        yield start


def state(instance):
    return instance.call(lambda engine: state_of(engine.get_model()))


def reload(engine, folder):
    """As a trainer's update does, with none of rfork's code. Gives the failure, if any."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import inplace
    from vllm.utils.torch_utils import set_default_torch_dtype

    config, weights = engine.vllm_config, load_file(folder / "model.safetensors")
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        try:
            inplace.reload_weights(config, engine.get_model(), iter(weights.items()), None, True)
        except (AssertionError, RuntimeError, ValueError) as error:
            return f"{error!r:.100}"


def listed(role, expected, found, ignored=()):
    """A line for each name that differs, with the first path to it."""
    by_name = collections.defaultdict(list)
    for path, right, wrong in differences(expected, found):
        if any(word in path for word in ignored):
            continue
        name = ".".join(path.split(".")[-2 if path.endswith(">") else -1 :])
        by_name[name].append(f"{role}: {path} is {wrong:.80}, not {right:.80}")
    lines = [first + (f" (and {len(rest)} like it)" if rest else "") for first, *rest in by_name.values()]
    return lines[:MAX_LISTED] + (
        [f"{role}: and {len(lines) - MAX_LISTED} more"] if lines[MAX_LISTED:] else []
    )


def expected_layout(name, version):
    """None means that the case cannot fork."""
    if FORCED_LAYOUT == "loaded" and "quantization" in CASES[name].options:
        return None  # Weights that are quantized as they load never exist in that layout.
    return FORCED_LAYOUT or layout_of(name, version)


def faults_of(seed, replica, layout):
    """What the two reports show that they should not."""
    if layout is None:
        if (replica["source"], replica["reason"], replica["wasted_bytes"]) != (
            "storage",
            "unsupported_model",
            0,
        ):
            yield f"source={replica['source']} reason={replica['reason']}, where no fork should be tried"
        return
    if replica["source"] != "peer" or replica["layout"] != layout:
        yield f"source={replica['source']} layout={replica['layout']}, not a fork in {layout}"
    for attempt in replica["attempts"]:
        yield f"passed over: {attempt['reason']} ({attempt['detail']})"
    for role, report in (("seed", seed), ("replica", replica)):
        if report["not_seeding"]:
            yield f"the {role} does not seed: {report['not_seeding']['detail']}"


@pytest.mark.parametrize(
    ("version", "name"),
    [
        pytest.param(version, name, marks=[] if (version, name) in SMOKE else pytest.mark.full)
        for version in WHEELS
        for name in (CASES if version in (OLDEST, NEWEST) else SAMPLE)
    ],
)
def test_a_fork_equals_the_default_load(version, name, start, tmp_path):
    assert_forks(version, name, start, tmp_path, reloads=version == NEWEST)


@pytest.mark.full
@pytest.mark.parametrize("name", ["fp8_tensor"])
@pytest.mark.parametrize(("version", "mode"), [("0.34", "direct"), ("0.35", "direct"), (NEWEST, "layerwise")])
def test_a_fork_equals_the_default_load_in_the_other_reload_mode(version, name, mode, start, tmp_path):
    start = functools.partial(start, env={"VLLM_RELOAD_MODE": mode})
    assert_forks(version, name, start, tmp_path, reloads=True)


def faults_of_waking(sleeper, like_sleeper, layout):
    """In the processed layout it wakes from its peer. In any other, it may have to reload from storage."""
    moved = sleeper.call(sleep_and_wake)
    (report,) = sleeper.reports("wake")
    if layout == "processed" and report["source"] != "peer":
        yield f"it woke from storage: {report['detail']}"
    if layout and report["not_seeding"]:
        yield f"once woken, it does not seed: {report['not_seeding']['detail']}"
    if moved:
        yield f"waking has moved {moved[:3]}"
    # Where a direct reload would fail, rfork drops vLLM's notes for it.
    ignored = (*BOOKKEEPING, "_ckpt", "_direct_reload") if report["source"] == "storage" else ()
    yield from listed("woken seed", state(like_sleeper), state(sleeper), ignored)


def assert_forks(version, name, start, tmp_path, *, reloads):
    model, forks = CASES[name].write(tmp_path / "model"), Forks(start, tmp_path)
    seed, like_seed = forks(model, SETTINGS, **SEED_BATCH), start(model, **SEED_BATCH)
    (seeds_report,) = seed.reports()
    assert seeds_report["source"] == "storage"
    assert seed.call(lambda _: importlib.import_module("vllm").__version__) == f"{version}.0"
    replica, like_replica = forks(model, SETTINGS, **REPLICA_BATCH), start(model, **REPLICA_BATCH)
    (report,) = replica.reports()

    faults = [
        *faults_of(seeds_report, report, expected_layout(name, version)),
        *listed("seed", state(like_seed), state(seed)),
        *listed("replica", state(like_replica), state(replica)),
    ]
    faults += faults_of_waking(seed, like_seed, report["layout"] if report["source"] == "peer" else None)
    if reloads:
        other = CASES[name].write(tmp_path / "other", seed=1)
        # vLLM itself cannot reload every case.
        if (failure := replica.call(reload, other)) != like_replica.call(reload, other):
            faults.append(f"the replica reloads unlike the default load: {failure}")
        faults += listed("reloaded replica", state(like_replica), state(replica))
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
