"""`prepare` hooks that make vLLM's Llama behave as the models that broke other loaders do."""

from types import SimpleNamespace

import torch

from testbed.real_vllm import workers
from testbed.real_vllm.forks import as_on_a_gpu


def with_quirk(quirk, layout):
    def prepare():
        (as_on_a_gpu if layout == "processed" else workers.without_onednn)()
        quirk()

    prepare.__qualname__ = f"{quirk.__name__}-{layout}"
    return prepare


READ = "a read of storage"


def counting_reads(prepare):
    def count():
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        prepare()
        load_weights = DefaultModelLoader.load_weights
        DefaultModelLoader.load_weights = lambda *args: (print(READ), load_weights(*args))[1]

    return count


def _max_num_seqs():
    from vllm.config import get_current_vllm_config

    return get_current_vllm_config().scheduler_config.max_num_seqs


def _llama():
    from vllm.model_executor.models import llama

    return llama


def _scale_mlp_output(factor):
    mlp = _llama().LlamaMLP
    forward = mlp.forward
    mlp.forward = lambda self, x: forward(self, x) * factor(self)


def _mlps(model):
    return [layer.mlp for layer in model.model.layers]


def _gain(mlp):
    return 1 + mlp.down_proj.weight.detach().abs().sum(1)


def _after_loading(change):
    model_class = _llama().LlamaForCausalLM
    load_weights = model_class.load_weights

    def load_and_change(self, weights):
        loaded = load_weights(self, weights)
        for mlp in _mlps(self):
            change(mlp)
        return loaded

    model_class.load_weights = load_and_change


def _after_building(change):
    mlp = _llama().LlamaMLP
    build = mlp.__init__

    def build_and_change(self, *args, **kwargs):
        build(self, *args, **kwargs)
        change(self)

    mlp.__init__ = build_and_change


def _in_post_processing(change, *, also_when_preprocessed):
    from vllm.model_executor.utils import is_weights_pre_processed

    def process(model):
        if also_when_preprocessed or not is_weights_pre_processed():
            for mlp in _mlps(model):
                change(mlp)

    _llama().LlamaForCausalLM.process_weights_after_loading = process


def post_processing_caches_in_a_dict():
    _in_post_processing(lambda mlp: setattr(mlp, "cache", {"gain": _gain(mlp)}), also_when_preprocessed=True)
    _scale_mlp_output(lambda mlp: mlp.cache["gain"])


def post_processing_hides_in_a_closure_once():
    def hide(mlp, gain):
        mlp.gain = lambda: gain

    _after_building(lambda mlp: hide(mlp, torch.ones(mlp.down_proj.output_size)))
    _in_post_processing(lambda mlp: hide(mlp, _gain(mlp)), also_when_preprocessed=False)
    _scale_mlp_output(lambda mlp: mlp.gain())


def post_processing_keeps_a_float_once():
    _after_building(lambda mlp: setattr(mlp, "scale", 1.0))
    _in_post_processing(lambda mlp: setattr(mlp, "scale", _gain(mlp)[0].item()), also_when_preprocessed=False)
    _scale_mlp_output(lambda mlp: mlp.scale)


def post_processing_rewrites_in_place_every_time():
    _in_post_processing(lambda mlp: mlp.down_proj.weight.data.mul_(2), also_when_preprocessed=True)


def rank_1_rewrites_in_place_every_time():
    _in_post_processing(
        lambda mlp: mlp.down_proj.weight.data.mul_(1 + mlp.down_proj.tp_rank), also_when_preprocessed=True
    )


def post_processing_sets_a_flag_and_a_reference_once():
    def choose(mlp):
        mlp.doubles, mlp.helpers["chosen"] = True, mlp.down_proj.quant_method
        del mlp.pending

    _after_building(lambda mlp: vars(mlp).update(helpers={"own": mlp.act_fn}, pending="yes"))
    _in_post_processing(choose, also_when_preprocessed=False)
    _scale_mlp_output(
        lambda mlp: (
            1
            + (
                mlp.doubles
                and mlp.helpers["chosen"] is mlp.down_proj.quant_method
                and not hasattr(mlp, "pending")
            )
        )
    )


def post_processing_marks_a_tensor_once():
    _in_post_processing(
        lambda mlp: setattr(mlp.down_proj.weight, "is_shuffled", True), also_when_preprocessed=False
    )
    _scale_mlp_output(lambda mlp: 1 + getattr(mlp.down_proj.weight, "is_shuffled", False))


def post_processing_makes_an_object_once():
    _in_post_processing(
        lambda mlp: setattr(mlp, "kernel", SimpleNamespace(gain=_gain(mlp))), also_when_preprocessed=False
    )
    _scale_mlp_output(lambda mlp: mlp.kernel.gain)


def post_processing_counts_the_batch_once():
    """The seed's number would be wrong for a replica with another batch size."""
    _after_building(lambda mlp: setattr(mlp, "batch", _max_num_seqs()))
    _in_post_processing(lambda mlp: setattr(mlp, "rows", 2 * mlp.batch), also_when_preprocessed=False)
    _scale_mlp_output(lambda mlp: mlp.rows)


def post_processing_derives_from_the_batch():
    """No rehearsal on a seed can tell that a replica with another batch size will differ."""
    _after_building(lambda mlp: setattr(mlp, "batch", _max_num_seqs()))
    _in_post_processing(lambda mlp: setattr(mlp, "gain", _gain(mlp) / mlp.batch), also_when_preprocessed=True)
    _scale_mlp_output(lambda mlp: mlp.gain)


def post_processing_refuses_preprocessed_weights():
    def process(mlp):
        from vllm.model_executor.utils import is_weights_pre_processed

        if is_weights_pre_processed():
            raise RuntimeError("this back end does not take pre-processed weights")
        mlp.down_proj.weight.data.mul_(2)

    _in_post_processing(process, also_when_preprocessed=True)


def building_draws_random_values():
    _after_building(lambda mlp: setattr(mlp, "gain", 1 + torch.rand(mlp.down_proj.output_size)))
    _scale_mlp_output(lambda mlp: mlp.gain)


def post_processing_repacks():
    """As FP8 kernels do: another dtype, transposed, with a scale beside it."""

    def repack(mlp):
        weight = mlp.down_proj.weight.data
        scale = weight.abs().max() / 448
        mlp.down_proj.weight = torch.nn.Parameter(
            (weight / scale).to(torch.float8_e4m3fn).t(), requires_grad=False
        )
        mlp.down_proj.weight_scale = torch.nn.Parameter(scale, requires_grad=False)

    def forward(mlp, x):
        hidden = mlp.act_fn(mlp.gate_up_proj(x)[0])
        return hidden @ mlp.down_proj.weight.float() * mlp.down_proj.weight_scale

    _in_post_processing(repack, also_when_preprocessed=False)
    _llama().LlamaMLP.forward = forward


def repacking_leaves_a_view_of_the_old_weight():
    post_processing_repacks()
    _after_building(lambda mlp: setattr(mlp, "old_column", mlp.down_proj.weight.data[:, 0]))
    _scale_mlp_output(lambda mlp: 1 + mlp.old_column)


def loading_sets_a_float():
    _after_loading(lambda mlp: setattr(mlp, "scale", _gain(mlp)[0].item()))
    _scale_mlp_output(lambda mlp: mlp.scale)


def loading_fills_a_hidden_tensor():
    _after_building(lambda mlp: setattr(mlp, "cache", {"gain": torch.ones(mlp.down_proj.output_size)}))
    _after_loading(lambda mlp: mlp.cache["gain"].copy_(_gain(mlp)))
    _scale_mlp_output(lambda mlp: mlp.cache["gain"])


def loading_adds_a_tensor():
    _after_loading(lambda mlp: setattr(mlp, "gain", _gain(mlp)))
    _scale_mlp_output(lambda mlp: mlp.gain)


def has_batch_sized_scratch():
    def add(mlp):
        from vllm.config import get_current_vllm_config

        tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        mlp.register_buffer("last_rows", torch.zeros(tokens), persistent=False)

    _after_building(add)
    _scale_mlp_output(lambda mlp: mlp.last_rows.add_(1)[0].clamp(max=1))
