"""The arguments of `vllm.LLM` that each kind of test needs."""

from testbed.real_vllm.checkpoints import LORA_RANK

# Every instance starts from these. Eager mode with a stated cache size skips compiling and warming up.
DEFAULTS = {
    # In float32, oneDNN takes dense weights out of their parameters with AVX2; bfloat16 needs AVX-512.
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 32 * 2**20,
    # A cached prefix would make a second answer differ from the first, and hide changed weights.
    "enable_prefix_caching": False,
    "use_tqdm_on_load": False,
}

BFLOAT16 = {"dtype": "bfloat16"}

# The checkpoints that generate by themselves, each with its options.
KINDS = {
    "llama": {},
    "sharded": {},
    "tied": {},
    "tied_with_stored_head": {},
    "gptq": BFLOAT16,
    "w8a8": BFLOAT16,
    "moe": BFLOAT16,
    "mla": BFLOAT16,
}

# `vllm serve` spawns its engine, which must then be told of the stand-in for the GPTQ kernel.
INT4_KERNEL = {"worker_extension_cls": "testbed.real_vllm.int4_kernel.WorkerExtension"}

TP2 = {"tensor_parallel_size": 2}
# Loads, but the CPU's expert kernel crashes at the first step: compare digests.
EP2 = TP2 | BFLOAT16 | {"enable_expert_parallel": True}
# Loads, but vLLM's eager CPU runner fails at the first step: compare digests.
PP2 = {"pipeline_parallel_size": 2}
LORA = {"enable_lora": True, "max_lora_rank": LORA_RANK}

EMBEDDING = {"runner": "pooling"}


def speculate(draft, method="draft_model"):
    """Speculate with the checkpoint `draft`. The other method that runs on a CPU is "eagle"."""
    return {"speculative_config": {"method": method, "model": str(draft), "num_speculative_tokens": 2}}
