"""The vLLM plugin."""


def register() -> None:
    """Called by vLLM in each of its processes."""
