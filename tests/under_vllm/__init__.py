"""Tests that run real vLLM, and the harness that starts it."""
