"""The `rfork-planner` command."""

import argparse
import gc
import os
import signal
import socket
from importlib.util import find_spec

from rfork.errors import SettingsError, printable
from rfork.net.addresses import clean_host, join_host_port, listen
from rfork.net.connections import raise_descriptor_limit
from rfork.net.server import HttpServer
from rfork.settings import PLANNER_PORT
from rfork.settings.flags import DaemonParser, add_settings, add_version, log_to_stderr, resolve_settings
from rfork.util.log import logger
from seed_server.planner.app import create_app
from seed_server.planner.memory_store import MemoryStore
from seed_server.planner.store import Capacity, PlannerStore

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def _host(text: str) -> str:
    try:
        return clean_host(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("expected a number from 0 to 65535")
    return int(text)


def _parser() -> DaemonParser:
    parser = DaemonParser(
        prog="rfork-planner", description="Tell replicas where the seeds are, and elect one to read storage."
    )
    # Neither comes from the environment, where Kubernetes puts RFORK_PLANNER_PORT=tcp://...
    parser.add_argument(
        "--host", type=_host, default="127.0.0.1", help="address to bind (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=_port, default=PLANNER_PORT, help="0 picks a free one (default: %(default)s)"
    )
    parser.add_argument(
        "--store",
        default=os.environ.get("RFORK_PLANNER_STORE", "").strip() or "memory",
        help="`memory` (the default), or a redis:// or rediss:// URL (or set RFORK_PLANNER_STORE)",
    )
    add_settings(parser, "token_file", "insecure", "tls_cert", "tls_key")
    add_version(parser)
    return parser


def _open_store(url: str) -> tuple[PlannerStore, str]:
    """The store, and a name for it that may be logged."""
    if url == "memory":
        return MemoryStore(Capacity()), url
    if not url.startswith(("redis://", "rediss://")):
        raise SettingsError("`--store` must be `memory`, or a redis:// or rediss:// URL")
    if find_spec("redis") is None:
        raise SettingsError("this store needs the redis package: pip install 'rfork[redis]'")
    from seed_server.planner.redis_store import RedisStore

    store = RedisStore(url, Capacity())
    return store, store.address


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except OSError as error:
        why = str(error.strerror).partition(" (while")[0]
        raise SettingsError(
            f"cannot listen on {join_host_port(host, port)}: {why}. Choose another --host or --port"
        ) from error


def main() -> None:
    """Run a planner, as the command line says, until it is stopped."""
    parser = _parser()
    arguments = parser.parse_args()
    log_to_stderr("rfork-planner: ")
    raise_descriptor_limit()
    try:
        security = resolve_settings(arguments).security
        security.check_may_listen(arguments.host)
        store, store_name = _open_store(arguments.store)
        listener = _listen(arguments.host, arguments.port)
    except SettingsError as error:
        parser.exit(2, f"{parser.prog}: {printable(str(error))}\n")

    # Before any thread starts: each inherits the mask, which leaves the signals to `sigwait`.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    address = join_host_port(arguments.host, listener.getsockname()[1])
    server = HttpServer(create_app(store, security), listener, security)
    gc.freeze()  # Or each full collection walks every imported module, and stalls the look-ups.
    logger.info("listening on %s://%s with its state in %s", security.scheme, address, store_name)
    received = signal.sigwait(_STOP_SIGNALS)
    server.close()
    logger.info("stopped by %s", signal.Signals(received).name)


if __name__ == "__main__":
    main()
