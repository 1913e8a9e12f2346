"""The cache key, which signs sets of files. Unlike the token, it never crosses the network."""

import hashlib
import hmac
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rfork.errors import ForkError, Reason
from rfork.settings import Settings
from rfork.util.files import private_folder


@dataclass(frozen=True)
class CacheKey:
    """`CacheKey` is the secret of those who may run each other's compiled code."""

    secret: str = field(repr=False)

    @classmethod
    def of(cls, settings: Settings) -> "CacheKey":
        """Return the key to seek and sign with. During a rotation it is the oldest, which every seed has."""
        return cls.all_of(settings)[-1]

    @classmethod
    def all_of(cls, settings: Settings) -> list["CacheKey"]:
        """Return the keys that are set now, or else this user's own key on this host. It raises ForkError."""
        keys = settings.cache_keys() or [_key_of_this_host()]
        if {*keys} & {*settings.security.tokens()}:
            raise ForkError(Reason.NO_CACHE_KEY, "the cache key equals the token, which crosses the network")
        return [cls(key) for key in keys]

    @property
    def id(self) -> str:
        """Return a name that tells keys apart, so that nobody fetches, or waits for, what it could not check."""
        return self.sign(b"rfork cache key id")[:16]

    def sign(self, message: bytes) -> str:
        """Return the message's HMAC-SHA-256, in hex."""
        return hmac.new(self.secret.encode(), message, hashlib.sha256).hexdigest()


def _key_of_this_host() -> str:
    path = private_folder() / "cache-key-v1"
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                path.hardlink_to(Path(draft.name))  # Of two first processes, one wins.
        return path.read_text(errors="replace").strip() or secrets.token_hex(32)
    except OSError as error:
        raise ForkError(Reason.NO_CACHE_KEY, f"cannot keep a key in {path}: {error.strerror}") from error
