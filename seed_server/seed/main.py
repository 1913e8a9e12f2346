"""The `rfork-seed` command."""

import argparse
import os
import queue
import signal
import sys
import time
import traceback
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from rfork.errors import RforkError, SettingsError
from rfork.net.connections import raise_descriptor_limit
from rfork.settings.flags import (
    DaemonParser,
    add_settings,
    add_version,
    log_to_stderr,
    resolve_settings,
    seconds,
)
from rfork.util import threads
from rfork.util.log import logger, parse_bytes
from seed_server.seed.daemon import Daemon, Options
from seed_server.seed.models import explain

_PROGRAM = "rfork-seed"
_POLL_SECONDS = 0.05
_CLOSING_SECONDS = 10
_SETTINGS = (
    "seeds planner transport host bind_host listen_port token_file insecure tls_cert tls_key tls_ca "
    "weights_version content_check storage_format fallback max_readers max_rate stall_timeout wait_timeout "
    "heartbeat_interval report_dir model_url model_deploy_strategy_name caches cache_key_file"
)


def _size(text: str) -> int:
    with suppress(ValueError, OverflowError):
        if (size := int(parse_bytes(text))) > 0:
            return size
    raise argparse.ArgumentTypeError("expected a size, such as 500MB or 8GiB")


def _folder(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a directory")
    return Path(text).expanduser().absolute()


def _parser() -> DaemonParser:
    parser = DaemonParser(
        prog=_PROGRAM,
        description="Keep weights in host memory, for replicas to fork.",
        epilog="Every flag but --empty, --mirror and --model can be a variable instead: --max-rate is RFORK_MAX_RATE.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="a safetensors checkpoint: a folder, a hub id, id@revision, or an s3://, gs:// or az:// URI",
    )
    parser.add_argument(
        "--empty", action="store_true", help="start with no MODEL, and wait for `rfork models add`"
    )
    parser.add_argument("--mirror", action="store_true", help="copy what other seeds offer, and outlive them")
    parser.add_argument(
        "--model", action="append", default=[], metavar="NAME", help="mirror only this model; may be repeated"
    )
    for name, kind, metavar, default, meaning in (
        ("max_memory", _size, "SIZE", None, "the most weights to hold, such as 8GiB (default: what fits)"),
        ("max_file_memory", _size, "SIZE", "2GiB", "the most of replicas' caches to keep (default: 2GiB)"),
        ("cache_dir", _folder, "DIR", None, "keep those caches there too, so that they outlast a restart"),
        ("poll_interval", seconds, "SECONDS", "2", "between a mirror's looks at its peers (default: 2)"),
        ("drain_timeout", seconds, "SECONDS", "20", "for readers to finish after SIGTERM (default: 20)"),
    ):
        default = os.environ.get(f"RFORK_{name.upper()}", "").strip() or default
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=kind, metavar=metavar, default=default, help=meaning
        )
    add_settings(parser, *_SETTINGS.split())
    add_version(parser)
    return parser


def _supervise(daemon: Daemon, drain_seconds: float) -> int:
    """Run the daemon on another thread until it fails or a signal comes. Gives the exit status."""
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.put(received))
    pool = threads.pool("daemon", 2)
    running = pool.submit(daemon.run)
    while signals.empty() and not _failure(running):
        time.sleep(_POLL_SECONDS)
    failure = None
    if signals.empty():
        failure, drain_seconds = _failure(running), 0
    else:
        logger.info("rfork: %s: draining for up to %g s", signal.Signals(signals.get()).name, drain_seconds)
    closing = pool.submit(daemon.close, drain_seconds)
    deadline = time.monotonic() + drain_seconds + _CLOSING_SECONDS
    while not closing.done() and signals.empty() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return _report(failure) if (failure := failure or _failure(closing)) else 0


def _failure(future: Future[None]) -> BaseException | None:
    return future.exception() if future.done() else None


def _report(failure: BaseException) -> int:
    if not isinstance(failure, RforkError):
        traceback.print_exception(failure)
        return 1
    print(f"{_PROGRAM}: {explain(failure)}", file=sys.stderr)
    return 2 if isinstance(failure, SettingsError) else 1


def main() -> NoReturn:
    """Run a seed, as the command line says, until it is stopped."""
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    if arguments.model and not arguments.mirror:
        parser.error("--model limits --mirror. To hold a checkpoint, name it with no flag: rfork-seed MODEL")
    if not (arguments.models or arguments.mirror or arguments.empty):
        parser.error("name a MODEL to hold, or give --mirror or --empty")
    log_to_stderr()
    raise_descriptor_limit()
    try:
        settings = resolve_settings(arguments)
    except SettingsError as error:
        parser.error(str(error))
    options = Options(
        models=arguments.models,
        mirror=arguments.mirror,
        mirrored_models=arguments.model,
        max_memory=arguments.max_memory,
        max_file_memory=arguments.max_file_memory,
        cache_dir=arguments.cache_dir,
        poll_interval=max(arguments.poll_interval, _POLL_SECONDS),
    )
    status = _supervise(Daemon(options, settings), arguments.drain_timeout)
    sys.stderr.flush()
    # An ordinary exit would join the threads, and a download or a read from storage cannot be interrupted.
    os._exit(status)


if __name__ == "__main__":
    main()
