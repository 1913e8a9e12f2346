"""Python runs this first in every process of a `Tree`, which stops unless rfork comes from that tree."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

# An editable install supplies any module that the tree lacks.
sys.meta_path[:] = [f for f in sys.meta_path if not f.__module__.startswith("__editable___rfork")]

for package in ("rfork", "seed_server"):
    origin, expected = Path(find_spec(package).origin), Path(os.environ["TREE_UNDER_TEST"], package)
    if origin.parent != expected:
        print(f"{package} comes from {origin}, not from {expected}", file=sys.stderr, flush=True)
        os._exit(70)
