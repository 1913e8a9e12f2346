"""Modules that were built on the meta device."""

import pytest
import torch
from torch import nn

import rfork

TOKENS = torch.tensor([[1, 5, 9, 2]])


class Scaled(nn.Parameter):
    pass


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 8)
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight = self.embed.weight
        self.scale = Scaled(torch.rand(8), requires_grad=False)
        self.scale.unit = "kept"
        self.register_buffer("steps", torch.tensor(165, dtype=torch.uint8))
        self.register_buffer("nothing", torch.empty(0, 3))
        self.register_buffer("positions", torch.arange(8.0), persistent=False)
        self.hidden = {"columns": self.embed.weight.detach()[2:].t()}

    def forward(self, tokens):
        x = self.embed(tokens) * self.scale + self.positions + self.hidden["columns"].sum(1)
        return self.head(x) + self.steps


def on_meta(build=Awkward):
    with torch.device("meta"):
        return build()


def copying(original):
    def from_storage(module):
        module.load_state_dict(original.state_dict())
        module.positions.copy_(torch.arange(8.0))

    return from_storage


def assert_like(replica, original):
    assert torch.equal(replica(TOKENS), original(TOKENS))
    assert replica.head.weight is replica.embed.weight
    assert replica.hidden["columns"].data_ptr() == replica.embed.weight[2:].data_ptr()
    assert (type(replica.scale), replica.scale.unit) == (Scaled, "kept")
    assert [p.requires_grad for p in replica.parameters()] == [False, True]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_fork_fills_it_and_keeps_its_ties(serve, mode):
    original = Awkward()
    with mode():
        replica = on_meta()
        weight = replica.embed.weight
        rfork.fork(replica, "m", seeds=serve(original).url, device="cpu")
        assert_like(replica, original)
    assert replica.embed.weight is weight


def test_a_meta_module_reads_storage_and_then_seeds_the_next():
    original, first, second = Awkward(), on_meta(), on_meta()
    with rfork.load(first, "m", copying(original)), rfork.load(second, "m", None) as seed:
        assert seed.report.source == "peer"
    assert_like(first, original)
    assert_like(second, original)
    second(TOKENS).sum().backward()
    assert second.embed.weight.grad is not None


def test_after_a_failed_fork_it_is_on_the_meta_device_again(serve):
    original, replica = Awkward(), on_meta()
    url = serve(original).url
    original.positions[0] = -1
    with pytest.raises(rfork.ForkError, match="digest_mismatch"):
        rfork.fork(replica, "m", seeds=url)
    assert all(tensor.is_meta for tensor in (*replica.parameters(), *replica.buffers()))
    rfork.fork(replica, "m", seeds=serve(original).url)
    assert_like(replica, original)


@pytest.mark.parametrize("fork_failed", [False, True])
def test_what_storage_leaves_out_is_never_taken_for_weights(serve, fork_failed):
    original = Awkward()
    if fork_failed:
        serve(original)
        original.scale.data[0] = -1
    state = original.state_dict()

    replica, partial = on_meta(), {name: state[name] for name in state if name != "scale"}
    with pytest.raises(rfork.ForkError, match=r"not_filled: .* no values to scale\."):
        rfork.load(replica, "m", lambda module: module.load_state_dict(partial, strict=False))
    assert replica.embed.weight.is_meta

    with rfork.load(replica, "m", lambda module: module.load_state_dict(state)) as seed:
        assert seed.url is None
        assert "positions has no values" in seed.report.not_seeding.detail
    assert replica.positions.is_meta
    assert torch.equal(replica.scale, original.scale)


@pytest.mark.parametrize("how", ["assign", "assign one name", "data", "to_empty"])
def test_the_usual_ways_to_load_keep_the_ties(how):
    def tied():
        module = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16, bias=False))
        module[1].weight = module[0].weight
        return module

    def from_storage(module):
        state = {name: tensor.clone() for name, tensor in original.state_dict().items()}
        if how == "data":
            module[0].weight.data.copy_(state["0.weight"])
        elif how == "to_empty":
            module.to_empty(device="cpu").load_state_dict(state)
        else:
            state = state if how == "assign" else {"1.weight": state["1.weight"]}
            module.load_state_dict(state, assign=True, strict=False)

    original, replica = tied(), on_meta(tied)
    with rfork.load(replica, "m", from_storage):
        rfork.fork(last := on_meta(tied), "m")
    assert replica[0].weight is replica[1].weight
    assert torch.equal(last(TOKENS), original(TOKENS))


@pytest.mark.parametrize("device", ["meta", "gpu", "cuda:99", 1.5])
def test_a_bad_device_is_a_settings_error(device):
    with pytest.raises(rfork.SettingsError, match="`device`"):
        rfork.fork(on_meta(), "m", device=device)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_transformers_model_gives_equal_outputs(kind, serve, tmp_path):
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=64, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    original = AutoModelForCausalLM.from_pretrained(tmp_path)
    read, forked, relayed = (
        on_meta(lambda: AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))).eval()
        for _ in range(3)
    )
    rfork.fork(forked, "m", seeds=serve(original).url)
    state = load_file(tmp_path / "model.safetensors")
    with rfork.load(read, "other", lambda model: model.load_state_dict(state, strict=False)) as seed:
        rfork.fork(relayed, "other", seeds=seed.url)
    for replica in (read, forked, relayed):
        assert torch.equal(replica(TOKENS).logits, original(TOKENS).logits)
        assert replica.lm_head.weight is replica.model.embed_tokens.weight
