"""Secrets and certificates that follow their files, so that rotating them needs no restart."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from rfork.errors import SettingsError
from rfork.util.log import logger

OVERLAP_SECONDS = 600
"""For which a replaced secret still counts. Kubernetes takes a minute or two to update every pod."""
MAX_SECRETS = 4
_MAX_FILE_BYTES = 4096
# A file this new may be half written, or may change again within one tick of its clock.
_SETTLING_SECONDS = 0.1

_Value = TypeVar("_Value")
_Stamp = tuple[float, int, int]


class Reloaded(Generic[_Value]):
    """`Reloaded` holds what `read` makes of some files, and makes it again whenever they have changed."""

    def __init__(self, read: Callable[[], _Value], *paths: Path | None) -> None:
        """Raises the SettingsError of `read`. Later ones are logged, and the last good value stays."""
        self._read = read
        self._paths = [Path(path) for path in paths if path]
        self._stamps: list[_Stamp] | None = None
        self._reported: list[_Stamp] | None = None
        self._reload(self._take_stamps())

    def get(self) -> _Value:
        """Return the value for the files as they are now."""
        if (stamps := self._take_stamps()) != self._stamps:
            try:
                self._reload(stamps)
            except SettingsError as error:
                if stamps != self._reported and _have_settled(stamps):
                    self._reported = stamps
                    logger.warning("rfork: going on with what was read before: %s", error)
        return self._value

    def _reload(self, stamps: list[_Stamp]) -> None:
        settled = _have_settled(stamps)
        self._value = self._read()
        self._stamps = stamps if settled else None

    def _take_stamps(self) -> list[_Stamp]:
        return [_stamp_of(path) for path in self._paths]


def _stamp_of(path: Path) -> _Stamp:
    try:
        info = path.stat()  # Through links, which is how Kubernetes swaps a Secret.
    except OSError:
        return 0, 0, 0
    return info.st_ctime, info.st_ino, info.st_size


def _have_settled(stamps: list[_Stamp]) -> bool:
    return all(abs(time.time() - changed_at) > _SETTLING_SECONDS for changed_at, _, _ in stamps)


class SecretFile:
    """`SecretFile` is a file of tokens or cache keys, the newest first, and the file beside it that ends in
    `.previous`.
    """

    def __init__(self, path: Path, setting: str) -> None:
        """Raises SettingsError."""
        self._path, self._previous = path, Path(f"{path}.previous")
        self._setting = setting
        self._file = Reloaded(self._read, self._path, self._previous)
        self._newest = self._file.get()[0]
        self._replaced: dict[str, float] = {}

    def listed(self) -> list[str]:
        """Return what the files hold now."""
        secrets, replaced = self._file.get(), self._newest
        if secrets[0] != replaced:
            logger.info("rfork: `%s` has changed", self._setting)
            if replaced not in secrets:
                ends_at = time.monotonic() + OVERLAP_SECONDS
                self._replaced = dict([(replaced, ends_at), *self._replaced.items()][:MAX_SECRETS])
            self._newest = secrets[0]
        return secrets

    def valid(self) -> list[str]:
        """Return the listed secrets, and any that was replaced so lately that other pods may have no other yet."""
        listed = self.listed()
        lately = (secret for secret, ends_at in self._replaced.items() if time.monotonic() < ends_at)
        return list(dict.fromkeys([*listed, *lately]))

    def _read(self) -> list[str]:
        secrets = self._secrets_in(self._path)
        if not secrets:
            raise SettingsError(
                f"`{self._setting}` {self._path} is empty: fill it with `openssl rand -hex 32`"
            )
        secrets = list(dict.fromkeys(secrets + self._secrets_in(self._previous)))
        if len(secrets) > MAX_SECRETS:
            raise SettingsError(
                f"`{self._setting}` {self._path} has more than {MAX_SECRETS} lines: is it the right file?"
            )
        return secrets

    def _secrets_in(self, path: Path) -> list[str]:
        origin = f"`{self._setting}` {path}"
        try:
            with path.open("rb") as file:
                raw = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            if path == self._previous and isinstance(error, FileNotFoundError):
                return []
            raise SettingsError(f"cannot read {origin}: {error.strerror}") from error
        if len(raw) > _MAX_FILE_BYTES:
            raise SettingsError(f"{origin} is longer than {_MAX_FILE_BYTES} bytes: is it the right file?")
        text = raw.decode("utf-8-sig", "replace")
        secrets = [clean_secret(line, origin) for line in text.splitlines() if line.strip()]
        # Or a comment, which anyone could guess, would be a secret.
        if len(secrets) > 1 and any(" " in secret or secret.startswith("#") for secret in secrets):
            raise SettingsError(f"{origin} must hold one secret on each line, with no comments or spaces")
        return secrets


def clean_secret(text: str, origin: str) -> str:
    """Return the token or the cache key in this line. It raises SettingsError."""
    secret = text.strip()
    if not secret or not (secret.isascii() and secret.isprintable()) or len(secret) > _MAX_FILE_BYTES:
        raise SettingsError(
            f"{origin} must hold one line of printable ASCII (not UTF-16), as from `openssl rand -hex 32`"
        )
    return secret
