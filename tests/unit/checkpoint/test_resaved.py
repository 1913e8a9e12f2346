"""A config.json that transformers saved again, against the file that it was."""

import json

import pytest

from rfork.checkpoint.resaved import real_differences
from rfork.protocol.configs import by_key, config_field

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

OLD = {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.40.0",
    "_name_or_path": "/somewhere",
}
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "llama": OLD | {"model_type": "llama", "rope_scaling": None, "pretraining_tp": 1},
    "scaled": OLD
    | {"model_type": "llama", "rope_scaling": SCALING | {"original_max_position_embeddings": 512}},
    "qwen": OLD | {"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 32768},
    "long": OLD
    | {"model_type": "llama", "quantization_config": {"ignore": [f"layer {n}" for n in range(999)]}},
    "nested": {"model_type": "llava", "text_config": OLD | {"model_type": "llama"}},
}


def saved_again(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", CONFIGS)
def test_saving_again_changes_nothing_on_either_side(name, tmp_path):
    old, new = config_field(CONFIGS[name]), config_field(saved_again(CONFIGS[name], tmp_path))
    assert old != new and len(new) <= 4096
    assert real_differences(old, new) == real_differences(new, old) == {}


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"num_hidden_layers": 4}, "num_hidden_layers"),
        ({"rope_theta": 10.0}, "rope_theta"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"quantization_config": {"ignore": [f"layer {n}" for n in range(998)]}}, "quantization_config"),
    ],
)
def test_a_real_difference_names_its_keys(change, key, tmp_path):
    old, new = config_field(CONFIGS["long"]), config_field(saved_again(CONFIGS["long"] | change, tmp_path))
    for pair in ((old, new), (new, old)):
        assert [name.rpartition(".")[2] for name in real_differences(*pair)] == [key]


def test_a_peers_own_values_never_reach_transformers():
    ours = config_field(CONFIGS["llama"])
    assert list(real_differences(ours, config_field(CONFIGS["llama"] | {"num_labels": 10**12}))) == [
        "config.num_labels"
    ]
    for odd in ("[" * 4000, "[]", "a digest", None, '{"a":' * 600 + "1" + "}" * 600):
        assert real_differences(ours, odd) and by_key({"config": (ours, odd)})


def test_a_model_that_transformers_lacks_still_has_its_keys_named():
    ours, theirs = (config_field({"model_type": "our own", "depth": depth}) for depth in (1, 2))
    assert by_key(real_differences(ours, theirs)) == {"config.depth": ("1", "2")}
