"""What SGLang's identity leaves out, and that all else counts."""

import pytest

from rfork.sglang import harmless


@pytest.mark.parametrize(
    "name",
    [
        "EXPERT_PACK_PATH",
        "QWEN4_PLE_FILE_DIR",
        "OPT_USE_INKLING_FUSED_LOG_TAU",
        "SCALES_URL",
        "REBUILD_WEIGHTS",
        "QUANT_PROFILE",
        "WEIGHTS_ON_HOST",
        "USE_TRACED_LOADER",
    ],
)
def test_a_variable_counts_whatever_its_name_ends_in(name):
    assert not harmless.VARIABLES.fullmatch(f"SGLANG_{name}")


@pytest.mark.parametrize(
    "name",
    [
        *("CACHE_DIR", "DG_CACHE_DIR", "HOST_IP", "PORT", "RUN_ID", "BUILD_COMMIT", "WARMUP_TIMEOUT"),
        *(
            "SERVICE_HOST",
            "GEMMA_SERVICE_HOST",
            "GEMMA_SERVICE_PORT",
            "GEMMA_SERVICE_PORT_HTTP",
            "GEMMA_PORT",
        ),
        *(f"GEMMA_PORT_80_TCP{end}" for end in ("", "_PROTO", "_PORT", "_ADDR")),
    ],
)
def test_places_deadlines_and_kubernetes_services_do_not_count(name):
    assert harmless.VARIABLES.fullmatch(f"SGLANG_{name}")


@pytest.mark.parametrize(
    "section", ["device", "lora", "memory", "observability", "schedule", "serving", "spec", "exec.graph"]
)
def test_an_option_of_a_later_release_counts_in_any_section(section):
    assert not harmless.OPTIONS.fullmatch(f"{section}.fold_scales_into_weights")
