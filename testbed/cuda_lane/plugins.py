"""`prepare` hooks that change vLLM as a plugin would."""


def with_its_own_fp8_method():
    """A subclass that claims the processed layout, under a name that rfork lists."""
    from vllm.model_executor.layers.quantization import fp8

    class Fp8LinearMethod(fp8.Fp8LinearMethod):
        supports_pre_processed_weights = True

    fp8.Fp8LinearMethod = Fp8LinearMethod
