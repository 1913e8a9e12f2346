"""Checkpoints as files: which of them count, and how two sides tell that they hold the same bytes."""
