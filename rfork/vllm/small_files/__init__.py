"""What vLLM reads before a worker exists: a hub model's small files, and its own notes on model classes."""
