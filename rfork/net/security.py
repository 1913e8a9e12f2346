"""What guards HTTP and `stream`: the shared token, or else the Unix user, and TLS."""

import hmac
import socket
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rfork.errors import SettingsError
from rfork.net import resolver
from rfork.net.addresses import is_loopback
from rfork.net.local_users import check_own_server
from rfork.net.rotation import Reloaded, SecretFile


@dataclass(frozen=True)
class Security:
    """`Security` holds the token and the TLS files that a process uses, as a server and as a client."""

    token: str | None = field(default=None, repr=False)
    """As it was at the start."""
    insecure: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    token_file: SecretFile | None = field(default=None, repr=False, compare=False)
    """Where `token` came from, if it can change."""

    @property
    def scheme(self) -> str:
        """Return the scheme of this process's own listeners."""
        return "https" if self.tls_cert else "http"

    @property
    def requires_same_user(self) -> bool:
        """Return whether there is no token, so that a peer on this host has to be a process of the same user."""
        return self.token is None and not self.insecure

    def connect(self, host: str, port: int, timeout: float) -> socket.socket:
        """Return a connection to a peer. It raises OSError, or OtherUser if that peer is not to be believed."""
        connection = resolver.connect(host, port, timeout)
        try:
            if self.requires_same_user:
                check_own_server(connection)
        except OSError:
            connection.close()
            raise
        return connection

    def tokens(self) -> list[str]:
        """Return the tokens that a server accepts now, in the order in which a client tries them."""
        if self.token_file:
            return self.token_file.valid()
        return [] if self.token is None else [self.token]

    def accepts(self, authorization: str | None) -> bool:
        """Return whether the value of an Authorization header carries a token."""
        given = (authorization or "").encode()
        return self.token is None or any(
            hmac.compare_digest(given, f"Bearer {token}".encode()) for token in self.tokens()
        )

    def check_may_listen(self, host: str) -> None:
        """Raise SettingsError if listening there would expose the weights."""
        if not (is_loopback(host) or self.token or self.insecure):
            raise SettingsError(
                f"rfork will not listen on {host} without a token: set `token_file` or RFORK_TOKEN, "
                "or `insecure` if everyone on this network may read the weights"
            )

    @property
    def server_tls(self) -> ssl.SSLContext | None:
        """Return the context to serve the next connection with, if there is a certificate."""
        return self._server_tls.get()

    @property
    def client_tls(self) -> ssl.SSLContext:
        """Return the context that verifies the next peer."""
        return self._client_tls.get()

    @cached_property
    def _server_tls(self) -> Reloaded[ssl.SSLContext | None]:
        return Reloaded(self._read_certificate, self.tls_cert, self.tls_key)

    @cached_property
    def _client_tls(self) -> Reloaded[ssl.SSLContext]:
        return Reloaded(self._read_authorities, self.tls_ca)

    def _read_certificate(self) -> ssl.SSLContext | None:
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

    def _read_authorities(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
        except OSError as error:
            raise SettingsError(f"`tls_ca` must be a file of PEM certificates: {error}") from error
        # Pods are reached by addresses that no certificate lists, so a private CA's signature is the proof.
        context.check_hostname = self.tls_ca is None
        return context
