"""The layout in which each case forks, or None if it cannot. Every case is listed."""

PROCESSED = {"0.32": "processed", "0.35": "processed"}
PROCESSED_ON_0_35 = {"0.32": "loaded", "0.35": "processed"}
LOADED = {"0.32": "loaded", "0.35": "loaded"}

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
    "fp8_channel": PROCESSED_ON_0_35,
    "compressed_fp8": PROCESSED_ON_0_35,
    "compressed_int8": PROCESSED_ON_0_35,
    "modelopt_fp8": PROCESSED_ON_0_35,
    "gptq_sm80": PROCESSED_ON_0_35,
    "awq_sm80": PROCESSED_ON_0_35,
    "nvfp4_moe_sm100": PROCESSED_ON_0_35,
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
