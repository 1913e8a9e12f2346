"""Run as a program: what `vllm serve`'s own parser makes of each command in a JSON list on standard input."""

import json
import sys
from pathlib import Path

from vllm import envs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
parsed = [parser.parse_args(command[1:]) for command in json.load(sys.stdin)]
for arguments in parsed:
    validate_parsed_serve_args(arguments)
answer = {
    "arguments": [vars(arguments) for arguments in parsed],
    "variables": list(envs.environment_variables),
}
Path(sys.argv[1]).write_text(json.dumps(answer, default=str))
