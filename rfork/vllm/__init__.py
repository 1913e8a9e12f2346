"""The vLLM plugin. Only this package imports vLLM."""

import functools
import logging

from rfork.util.log import logger

LOAD_FORMAT = "rfork"


@functools.cache
def register() -> None:
    """Register the plugin. vLLM calls this in each of its processes, whatever the load format, so it never raises."""
    logger.parent = logging.getLogger("vllm")  # In workers, only loggers under vLLM's own print.
    try:
        from rfork.vllm import hooks

        hooks.install()
    except Exception as error:  # noqa: BLE001 - this server may not use rfork at all
        logger.warning("rfork: the plugin did not load, which matters only if rfork is chosen: %r", error)
