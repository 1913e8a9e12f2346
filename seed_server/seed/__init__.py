"""rfork-seed: weights kept in host memory, with no vLLM and no accelerator."""
