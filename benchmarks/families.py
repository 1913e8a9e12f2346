"""Update a tiny model of each family on real vLLM, and compare its answers with a fresh start's.

The exit status is 1 if a family is neither equal nor refused.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from testbed.real_vllm import families


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help="by default, all")
    by_verdict = defaultdict(list)
    for architecture in parser.parse_args().architectures or families.architectures():
        with tempfile.TemporaryDirectory() as folder:
            verdict, why = families.try_an_update(architecture, Path(folder))
        print(f"{architecture}: {verdict}. {why}", flush=True)
        by_verdict[verdict].append(architecture.removesuffix("ForCausalLM"))
    for verdict, names in by_verdict.items():
        print(f"\n{verdict} ({len(names)}): {', '.join(names)}")
    sys.exit(families.WRONG in by_verdict)


if __name__ == "__main__":
    main()
