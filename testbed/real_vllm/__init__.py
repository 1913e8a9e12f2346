"""Real vLLM, as a library and as a server, with tiny checkpoints."""
