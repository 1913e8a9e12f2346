"""Functions that tests run inside vLLM's processes, as `prepare` hooks or through `rpc`."""

import os
import sys
import time
import types

import torch
import xxhash


def without_onednn():
    """A `prepare` hook: dense weights stay in their parameters, as they do on a GPU."""
    from vllm import _custom_ops
    from vllm.model_executor.layers import utils

    _custom_ops._supports_onednn = False
    # On CPUs with AMX, another kernel hides small 16-bit weights in the same way.
    utils.check_cpu_sgl_kernel = lambda *_: False


def without_pixtrals_image_processor():
    """A `prepare` hook. vLLM's vision models import one helper from that module, which needs torchvision."""
    module = types.ModuleType("transformers.models.pixtral.image_processing_pixtral")
    module._num_image_tokens = None
    sys.modules[module.__name__] = module


def piecewise():
    """A `prepare` hook: vLLM compiles as it does for a GPU, piece by piece between the attention calls."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.platforms.cpu import CpuPlatform

    def check_and_update_config(cls, config, original=CpuPlatform.check_and_update_config):
        original(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.compile_sizes = []

    CpuPlatform.check_and_update_config = classmethod(check_and_update_config)
    FixFunctionalizationPass.__call__ = lambda *_: None  # It names CUDA ops.


def traced_only():
    """A `prepare` hook: as `piecewise`, but the pieces run as they were traced, which spares building kernels.

    The graph is saved and loaded as any other, with its constants and without its guards.
    """
    from vllm.compilation import backends, compiler_interface

    piecewise()
    os.environ["VLLM_USE_MEGA_AOT_ARTIFACT"] = "0"
    backends.make_compiler = lambda _: compiler_interface.EagerAdaptor()


def piecewise_with_a_scale(scale):
    """A `prepare` hook: as `piecewise`, and each MLP has a number that a trace turns into a constant."""
    from vllm.model_executor.models.llama import LlamaMLP

    def __init__(self, *args, original=LlamaMLP.__init__, **kwargs):
        original(self, *args, **kwargs)
        self.scale = scale

    LlamaMLP.__init__, LlamaMLP.forward = __init__, _scaled_mlp
    piecewise()


def _scaled_mlp(self, hidden):
    return self.down_proj(self.act_fn(self.gate_up_proj(hidden)[0]))[0] * self.scale


def compilations(worker):
    """How many graphs it has compiled, and how many it has loaded."""
    from vllm.compilation.counter import compilation_counter

    return compilation_counter.num_aot_compiles, compilation_counter.num_aot_artifacts_loaded


def never_finish_compiling():
    """A `prepare` hook."""
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

    def aot_compile(*_, **__):
        print("compiling for ever", flush=True)
        time.sleep(600)

    TorchCompileWithNoGuardsWrapper.aot_compile = aot_compile


def pid(worker):
    return os.getpid()


def digests(worker, draft):
    """Name to (dtype, shape, digest) for every parameter and buffer, under each of its names."""
    model = worker.model_runner.drafter.model if draft else worker.get_model()
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: (str(tensor.dtype), tuple(tensor.shape), _digest(tensor)) for name, tensor in tensors}


def _digest(tensor):
    if tensor.is_meta:
        return "meta"
    values = torch.empty(tensor.numel(), dtype=tensor.dtype)
    values.view(tensor.shape).copy_(tensor.detach())
    return xxhash.xxh3_64_hexdigest(values.view(torch.uint8).numpy())


def overwrite_what_is_offered(worker):
    """Everything, so that a fallback which kept anything of the failed fork would show it."""
    from rfork.vllm import agents

    for publication in agents.of(worker.get_model()).node.seeder.offered():
        for extent in publication.segments:
            extent.as_bytes().fill_(0x55)


def model_for_updates(worker):
    """The loaded model of a worker that has no engine, as rfork's updates see it."""
    from rfork.engine.agent import WorkerAgent
    from rfork.settings import Settings
    from rfork.util.ranks import Ranks
    from rfork.vllm.updates.model import VllmModel

    worker._weight_update_active, worker.synchronize_device = True, lambda: None
    model = VllmModel(worker, WorkerAgent(), Settings())
    model.note_loaded(Ranks())
    return model


def wipe(worker):
    """Overwrite what a level-2 sleep discards on a GPU. A CPU worker keeps its memory through a sleep."""
    for model in filter(None, (worker.get_model(), worker.get_draft_model())):
        for tensor in (*model.parameters(), *model.buffers()):
            if not tensor.is_meta:
                tensor.untyped_storage().fill_(0x55)


def addresses(worker):
    return {name: parameter.data_ptr() for name, parameter in worker.get_model().named_parameters()}
