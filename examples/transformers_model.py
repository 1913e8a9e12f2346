"""Load a transformers model through rfork: from a checkpoint seed if there is one, else from storage.

    python examples/transformers_model.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

Start `rfork-seed MODEL` first, and no weights are downloaded. Start several of these at once, and they share
the download.
"""

import sys

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

import rfork

name, prompt = sys.argv[1:]
config = AutoConfig.from_pretrained(name)
tensors = rfork.read_checkpoint(name)
# Without a name, transformers reads no files. It still renames, converts and ties the tensors as it would its own.
model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
    None, config=config, state_dict=dict(tensors)
)
print("weights from", tensors.report.source)

tokenizer = AutoTokenizer.from_pretrained(name)
tokens = model.generate(tokenizer(prompt, return_tensors="pt").input_ids, max_new_tokens=8, do_sample=False)
print(tokenizer.decode(tokens[0]))
