"""What a Hugging Face cache must hold, beside weights, for a model to start without the hub."""
