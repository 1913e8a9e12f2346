"""The addresses of a front end, which are wrong for workers on other machines."""

import socket

from pydantic import BaseModel

from rfork.net.addresses import detect_host, is_wildcard, join_host_port
from rfork.settings import Settings
from rfork.transfer.hardware import machine_id


class FrontEndAddresses(BaseModel):
    """`FrontEndAddresses` holds the settings that are true of the front end's machine alone.

    Ray hands them to every worker.
    """

    machine: str
    addresses: dict[str, str]

    @classmethod
    def of(cls, settings: Settings) -> "FrontEndAddresses":
        """Note the addresses in the front end's settings."""
        named = {"host": settings.host, "bind_host": settings.bind_host}
        addresses = {key: value for key, value in named.items() if value and not is_wildcard(value)}
        return cls(machine=_this_machine(), addresses=addresses)

    def replacements(self, settings: Settings) -> dict[str, str]:
        """On another machine, return this one's own address for each that it has inherited, on the same network."""
        return {
            key: detect_host([f"http://{join_host_port(address, 1)}"], settings.stall_timeout)
            for key, address in self.addresses.items()
            if self.machine != _this_machine() and getattr(settings, key) == address
        }


def _this_machine() -> str:
    """Two pods of one node count as two."""
    return f"{machine_id()} {socket.gethostname()}"
