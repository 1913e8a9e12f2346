"""The layout in which each case forks, or None if it cannot. Every case is listed.

A row gives the releases at which the layout changes, so a new release must do as well as the one before it.
"""

from testbed.real_vllm.official_wheel import WHEELS

PROCESSED = {"0.32": "processed"}
PROCESSED_SINCE_0_35 = {"0.32": "loaded", "0.35": "processed"}
LOADED = {"0.32": "loaded"}

LAYOUTS = {
    "llama": PROCESSED,
    "moe": PROCESSED,
    "fp8_tensor": PROCESSED,
    "fp8_block": PROCESSED,
    "fp8_tensor_moe": PROCESSED,
    "fp8_block_moe": PROCESSED,
    "fp8_kv_scales": PROCESSED,
    "nvfp4": PROCESSED,
    "deepseek_v32": PROCESSED,
    "vision": PROCESSED,
    "mamba_hybrid": PROCESSED,
    "delta_net_hybrid": PROCESSED,
    "fp8_tensor_sm80": PROCESSED,
    "fp8_block_moe_sm80": PROCESSED,
    "fp8_block_moe_sm100": PROCESSED,
    "nvfp4_sm100": PROCESSED,
    "fp8_channel": PROCESSED_SINCE_0_35,
    "compressed_fp8": PROCESSED_SINCE_0_35,
    "compressed_int8": PROCESSED_SINCE_0_35,
    "modelopt_fp8": PROCESSED_SINCE_0_35,
    "gptq_sm80": PROCESSED_SINCE_0_35,
    "awq_sm80": PROCESSED_SINCE_0_35,
    "nvfp4_moe_sm100": PROCESSED_SINCE_0_35,
    "compressed_w4a16": LOADED,
    "compressed_fp8_moe": LOADED,
    "compressed_w4a16_moe": LOADED,
    "nvfp4_moe": LOADED,
    "mxfp4_moe": LOADED,
    "awq": LOADED,
    "gptq": LOADED,
    "gpt_oss": LOADED,
    "mxfp4_moe_sm100": LOADED,
    "unknown_method": LOADED,
    "fp8_online": {"0.32": None, "0.35": "processed"},
}


def layout_of(name, version):
    releases = list(WHEELS)
    return [
        layout for since, layout in LAYOUTS[name].items() if since in releases[: releases.index(version) + 1]
    ][-1]
