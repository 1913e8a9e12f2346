"""examples/transformers_model.py, as a user runs it."""

import subprocess
import sys

import pytest

from testbed import ROOT
from testbed.processes import PATIENCE
from testbed.real_vllm.checkpoints import tied

pytestmark = [pytest.mark.slow, pytest.mark.full]

PROMPT = "t17 t230 t45"


def test_the_example_generates_what_transformers_own_loader_does(seed, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tied(tmp_path / "model")
    seed(folder)
    command = [sys.executable, ROOT / "examples/transformers_model.py", folder, PROMPT]
    output = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE, check=True).stdout
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(
        tokenizer(PROMPT, return_tensors="pt").input_ids, max_new_tokens=8, do_sample=False
    )
    assert output.splitlines() == ["weights from peer", tokenizer.decode(tokens[0])]
