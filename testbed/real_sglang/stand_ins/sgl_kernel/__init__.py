"""Stands in for SGLang's CUDA kernels, which it imports on every platform. Calling one fails."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise RuntimeError(f"sgl_kernel.{name} is not available on this machine")

    return kernel
