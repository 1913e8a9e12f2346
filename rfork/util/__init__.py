"""Helpers that know nothing of weights or peers: threads, logging, memory, files and parsing."""
