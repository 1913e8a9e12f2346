"""Seeds of the same user on this host, each with a locked file in a private directory: finding and draining them."""

import fcntl
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import BinaryIO, Literal

import psutil
from pydantic import ValidationError

from rfork.discovery.base import Discovery
from rfork.errors import ForkError, Reason
from rfork.net.client import Client
from rfork.net.security import Security
from rfork.protocol.messages import DRAIN_ROUTE, Drained, Key, Message, Url
from rfork.util import children
from rfork.util.files import private_folder
from rfork.util.log import logger
from rfork.util.threads import ask_each

# Past its readers' time, a seed still tells them and the planner, and stops its engines.
_CLOSING_SECONDS = 5


class SeedRecord(Message):
    """`SeedRecord` is the content of a seed's file."""

    version: Literal[1] = 1
    url: Url
    drain_secret: Key
    """Only this user can read it, so only this user can drain the seed."""


class Registration:
    """A registration is a seed's file on this host.

    The kernel drops its lock when the process dies, which marks the file as stale.
    """

    def __init__(self, record: SeedRecord) -> None:
        self._record = record
        self._written: tuple[Path, BinaryIO] | None = None

    def ensure(self) -> None:
        """Write the file, unless it is there: a cleaner of temporary files may remove it. It raises ForkError."""
        with suppress(OSError):
            if self._written and self._written[0].exists():
                return
        self.close()
        path = private_folder() / f"{uuid.uuid4().hex}.json"
        unfinished = path.with_suffix(".tmp")
        try:
            self._written = unfinished, (file := unfinished.open("wb", buffering=0))
            children.withhold(file.fileno())
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.write(self._record.model_dump_json().encode())
            self._written = unfinished.replace(path), file
        except OSError as error:
            self.close()
            raise ForkError(
                Reason.DISCOVERY_FAILED, f"cannot write {unfinished}: {error.strerror}"
            ) from error

    def close(self) -> None:
        """Remove the file."""
        if self._written:
            (path, file), self._written = self._written, None
            children.forget(file.fileno())
            with suppress(OSError), file:
                path.unlink()


def local_records(among: Collection[Path] | None = None) -> list[SeedRecord]:
    """Return the records of this user's living seeds. `among` limits them to those with one of these files."""
    records, folder = [], private_folder()
    try:
        paths = sorted(folder.resolve().glob("*.json"))
    except OSError as error:
        raise ForkError(Reason.DISCOVERY_FAILED, f"cannot list {folder}: {error.strerror}") from error
    for path in paths:
        if among is not None and path not in among:
            continue
        try:
            with path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    records.append(SeedRecord.model_validate_json(file.read(4096)))
                else:
                    path.unlink()
        except (OSError, ValidationError):
            continue  # Removed meanwhile, or written by another release.
    return records


def drain_seeds(
    records: list[SeedRecord], security: Security, seconds: float
) -> dict[SeedRecord, Drained | ForkError]:
    """Withdraw them for good, all at once. Their readers have `seconds` to finish."""
    client = Client(security, seconds + _CLOSING_SECONDS)

    def drain(record: SeedRecord) -> Drained:
        query, headers = {"timeout": seconds}, {"Drain-Secret": record.drain_secret}
        return client.request("POST", record.url, DRAIN_ROUTE, query=query, headers=headers).parsed(Drained)

    return ask_each(records, drain, client.timeout)


class SameHost(Discovery):
    """`SameHost` finds the seeds that have a file in the directory."""

    def everyone(self) -> list[str]:
        return [record.url for record in local_records()]


def drain_workers(engines: Iterable[BaseProcess], security: Security, seconds: float) -> None:
    """Withdraw the seeds of an instance's workers.

    On SIGTERM, vLLM gives them no time to do so themselves. `engines` are processes. A worker is known by the seed's
    file that it holds open.
    """
    held = set()
    for engine in engines:
        with suppress(psutil.Error):
            if engine.is_alive():
                root = psutil.Process(engine.pid)
                held |= {Path(f.path) for p in (root, *root.children(recursive=True)) for f in p.open_files()}
    with suppress(ForkError):
        for record, answer in drain_seeds(local_records(among=held), security, seconds).items():
            logger.info("rfork: %s: %s", record.url, answer if isinstance(answer, ForkError) else "withdrawn")
