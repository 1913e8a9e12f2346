"""Three steps of RL, each pushed to running vLLM servers. The reward is for not repeating a token.

export RFORK_TOKEN=$(openssl rand -hex 32) RFORK_UPDATES=true MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
vllm serve $MODEL --load-format rfork --port 8001 &
vllm serve $MODEL --load-format rfork --port 8002 &
python examples/training_loop.py $MODEL http://127.0.0.1:8001 http://127.0.0.1:8002
"""

import sys

import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rfork

PROMPT = "Once upon a time"
SAMPLES, TOKENS = 4, 24


def roll_out(server, prompt, seed):
    """Samples, and the log-probability that the server gave each token."""
    request = {"prompt": prompt, "n": SAMPLES, "max_tokens": TOKENS, "ignore_eos": True, "seed": seed}
    extras = {"temperature": 1, "logprobs": 0, "return_token_ids": True}
    answer = requests.post(f"{server}/v1/completions", json=request | extras, timeout=300)
    answer.raise_for_status()
    return [
        (choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in answer.json()["choices"]
    ]


def main(model, *servers):
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    prompt = AutoTokenizer.from_pretrained(model).encode(PROMPT)

    for step in range(1, 4):
        rollouts = [
            each for n, server in enumerate(servers) for each in roll_out(server, prompt, 100 * step + 10 * n)
        ]
        samples, served = (torch.tensor(column) for column in zip(*rollouts, strict=True))
        logits = policy(torch.cat([torch.tensor([prompt] * len(samples)), samples], 1)).logits
        logprobs = logits[:, len(prompt) - 1 : -1].log_softmax(-1).gather(2, samples[..., None])[..., 0]
        rewards = torch.tensor([len(set(sample)) / TOKENS for sample in samples.tolist()])
        # Near zero only if the servers sampled from these very weights.
        gap = (logprobs - served).abs().max().item()

        optimizer.zero_grad()
        (-(rewards - rewards.mean()) * logprobs.sum(1)).mean().backward()
        optimizer.step()

        with rfork.publish(policy.state_dict(), name="policy", version=f"step-{step}") as version:
            results = rfork.update(version)
        states = ", ".join(result.state for result in results)
        print(f"step {step}: reward {rewards.mean():.3f}, gap to the servers {gap:.5f}; {states}", flush=True)
        if failures := [f"{result.url}: {result.detail}" for result in results if not result.ok]:
            sys.exit("\n".join(failures))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
