"""What the benchmarks under real vLLM share."""

import functools
import json
import re
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from benchmarks.weights import reclaim_from_hypervisor
from testbed.real_vllm.instances import Instance

# As stored, so that storage and a peer move the same bytes.
OPTIONS = {"dtype": "bfloat16"}


def download(model):
    disable_progress_bars()
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def through_rfork(**settings):
    return {"load_format": "rfork", "model_loader_extra_config": settings}


def source_of(process):
    """`peer` or `storage`, as rfork's log line has it. None for another loader."""
    return (re.findall(r"rfork: .* source=(\w+)", process.output) or [None])[0]


def load_seconds(instance):
    return json.loads(re.findall(r"^load_model took (.*)", instance.wait_ready(600).output, re.MULTILINE)[0])


@contextmanager
def instances():
    """Gives a function that starts a vLLM whose `load_seconds` can be asked. All are killed on the way out."""
    with ExitStack() as stack:

        def start(model, *, host=None, touch=0, env=None, also=(), **options):
            """The functions in `also` run there before vLLM does anything."""
            options["prepare"] = functools.partial(_prepare, host, touch, also)
            own_folder = {"TMPDIR": stack.enter_context(tempfile.TemporaryDirectory())}
            return stack.enter_context(
                Instance(str(model), env=own_folder | (env or {}), **OPTIONS | options)
            )

        yield start


def _prepare(host, touch, also):
    """The stopwatch goes around the worker's `load_model`, and so around rfork's publishing too."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def load_model(self, *args, **kwargs):
        if touch:
            reclaim_from_hypervisor(touch)
        started = time.perf_counter()
        self.worker.load_model(*args, **kwargs)
        print(f"\nload_model took {time.perf_counter() - started}", flush=True)

    WorkerWrapperBase.load_model = load_model
    if host is not None:
        host.enter()
    for function in also:
        function()
