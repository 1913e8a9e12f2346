"""vLLM plugins, installed as pip would install them, and `prepare` hooks that put them on an instance's path."""

import sys
import textwrap
from functools import partial

# Replaces the activation of every gated MLP through vLLM's public registry.
ACTIVATION = """
import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import SiluAndMul

GAIN = 1.5


class LouderSiluAndMul(SiluAndMul):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up * GAIN


def register():
    CustomOp.register_oot(LouderSiluAndMul, name="SiluAndMul")
"""

# Takes a number from each place that a plugin has. They reach the graph as constants, and no attribute holds them.
STEERING = """
import json
import os
from pathlib import Path

from vllm.config import get_current_vllm_config

GAIN = 1.5


def register():
    from vllm.model_executor.models.llama import LlamaMLP

    build, forward = LlamaMLP.__init__, LlamaMLP.forward

    def build_and_steer(self, *args, **kwargs):
        global GAINS
        build(self, *args, **kwargs)
        config = get_current_vllm_config()
        GAINS = (
            float(Path(__file__).with_name("gain.txt").read_text()),
            json.loads(Path(config.model_config.model, "steering.json").read_text())["gain"],
            float(os.environ.get("STEERING_GAIN", 1)),
            config.additional_config.get("gain", 1),
        )

    def steered(self, x):
        return forward(self, x) * (GAIN * GAINS[0] * GAINS[1] * GAINS[2] * GAINS[3])

    LlamaMLP.__init__, LlamaMLP.forward = build_and_steer, steered
"""


def install(site, name, source, data=None):
    """Write a distribution whose package has `source`, with a function `register`, and the files in `data`."""
    for path, text in {
        f"{name}/__init__.py": textwrap.dedent(source),
        f"{name}-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{name}-1.0.dist-info/entry_points.txt": f"[vllm.general_plugins]\n{name} = {name}:register\n",
        **{f"{name}/{file}": text for file, text in (data or {}).items()},
    }.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)
    return site


def with_site(site, prepare=None):
    """A `prepare` hook: what is installed in `site` is found, and then `prepare` runs."""
    return partial(_add_site, str(site), prepare)


def _add_site(site, prepare):
    sys.path.append(site)
    # Python would take the old bytecode of a file that was edited within a second.
    sys.dont_write_bytecode = True
    if prepare:
        prepare()
