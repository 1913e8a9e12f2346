"""Timing a replica's whole start, and sparing it work that has nothing to do with the model."""
