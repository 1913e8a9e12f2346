"""What the fork server imports once, which spares each SGLang server, and each of its processes, some 20 s."""

import importlib
import logging
import multiprocessing


def preload():
    logging.disable(logging.WARNING)  # For each model that needs kernels which are missing here.
    for module in (
        "launch_server",
        "srt.entrypoints.http_server",
        "srt.managers.scheduler",
        "srt.models.registry",
    ):
        importlib.import_module(f"sglang.{module}")
    logging.disable(logging.NOTSET)
    set_start_method = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda *_, **__: set_start_method("fork", force=True)


class Engine:
    """Never made: the `prepare` hook of a forked server runs it, and does not return."""
