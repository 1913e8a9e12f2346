"""A safetensors checkpoint that is named by a folder, a hub id or a URL, for a reader that has no vLLM to ask."""
