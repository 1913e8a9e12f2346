"""What guards HTTP and `stream`: the shared token, and TLS."""

import hmac
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rfork.errors import SettingsError
from rfork.net.addresses import is_loopback

_MAX_TOKEN_BYTES = 4096


@dataclass(frozen=True)
class Security:
    """The token and the TLS files that a process uses, as a server and as a client."""

    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None

    @property
    def scheme(self) -> str:
        """The scheme of this process's own listeners."""
        return "https" if self.tls_cert else "http"

    def accepts(self, authorization: str | None) -> bool:
        """Whether the value of an Authorization header carries the token."""
        if self.token is None:
            return True
        return hmac.compare_digest((authorization or "").encode(), f"Bearer {self.token}".encode())

    def check_may_listen(self, host: str) -> None:
        """Raises SettingsError if listening there would expose the weights."""
        if not (is_loopback(host) or self.token or self.insecure):
            raise SettingsError(
                f"rfork will not listen on {host} without a token: set `token_file` or RFORK_TOKEN, "
                "or `insecure` if everyone on this network may read the weights"
            )

    @cached_property
    def server_tls(self) -> ssl.SSLContext | None:
        """The context to serve with, if there is a certificate."""
        if self.tls_cert is None:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # An empty password, or OpenSSL would wait at a prompt for an encrypted key.
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise SettingsError(
                f"`tls_cert` and `tls_key` must be a PEM certificate and its unencrypted key: {error}"
            ) from error
        return context

    @cached_property
    def client_tls(self) -> ssl.SSLContext:
        """The context that verifies peers."""
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
        except OSError as error:
            raise SettingsError(f"`tls_ca` must be a file of PEM certificates: {error}") from error
        # Pods are reached by addresses that no certificate lists, so a private CA's signature is the proof.
        context.check_hostname = self.tls_ca is None
        return context


def read_token(path: Path, setting: str = "token_file") -> str:
    """The token, or another secret, in a file. Raises SettingsError."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_TOKEN_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"cannot read `{setting}` {path}: {error.strerror}") from error
    # PowerShell writes UTF-16, and Notepad a byte-order mark.
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    if len(raw) > _MAX_TOKEN_BYTES:
        raise SettingsError(
            f"`{setting}` {path} is longer than {_MAX_TOKEN_BYTES} bytes: is it the right file?"
        )
    return clean_token(raw.decode(encoding, "replace"), f"`{setting}` {path}")


def clean_token(text: str, origin: str) -> str:
    """The token in this text. Raises SettingsError."""
    token = text.strip()
    if not token or not (token.isascii() and token.isprintable()) or len(token) > _MAX_TOKEN_BYTES:
        raise SettingsError(f"{origin} must hold one line of printable ASCII, as from `openssl rand -hex 32`")
    return token
