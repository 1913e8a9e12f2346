"""The layout in which each case forks, or None if it cannot. One that is not listed may fork in either."""

LAYOUTS = {
    "llama": {"0.32": "processed", "0.35": "processed"},
    "fp8_online": {"0.32": None},
}
