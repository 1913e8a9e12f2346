"""What the tests and the benchmarks share. It is not installed with rfork."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
