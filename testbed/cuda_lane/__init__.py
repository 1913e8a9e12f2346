"""vLLM's real CUDA quant methods, kernels and attention back ends, loaded with no GPU."""
