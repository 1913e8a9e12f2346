"""What vLLM reads before a worker exists: a Hub model's small files, and its own notes on model classes."""
