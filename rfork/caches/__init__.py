"""Signed sets of files as a payload: compile caches and a model's small files. No torch, and no network."""
