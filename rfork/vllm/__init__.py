"""The vLLM plugin. Only this package imports vLLM."""

import functools
import logging

from rfork.log import logger

LOAD_FORMAT = "rfork"


@functools.cache
def register() -> None:
    """vLLM calls this in each of its processes, whatever the load format, so it imports no more than it must."""
    from rfork.vllm import hooks

    logger.parent = logging.getLogger("vllm")  # In workers, only loggers under vLLM's own print.
    hooks.install()
