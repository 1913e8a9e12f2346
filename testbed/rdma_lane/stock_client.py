"""Roles for a peer that uses Mooncake's own API, and nothing of rfork's."""

import os
import socket
from pathlib import Path

import numpy


def engine_info(url, key, token):
    """The session and the tensors that RFork's route gives to a holder of the token."""
    import httpx

    answer = httpx.get(
        f"{url}/get_rfork_transfer_engine_info",
        params={"seed_key": key},
        headers={"Authorization": f"Bearer {token}"},
        trust_env=False,
    )
    return answer.raise_for_status().json()["rfork_transfer_engine_info"]


def transfer(operation, session, address, length):
    """`read` gives the bytes, and `write` overwrites them with 0xEE. None if it fails."""
    from mooncake.engine import TransferEngine

    engine, buffer = TransferEngine(), numpy.full(length, 0xEE, numpy.uint8)
    assert engine.initialize(os.environ["RFORK_HOST"], "P2PHANDSHAKE", "rdma", "") == 0
    assert engine.register_memory(buffer.ctypes.data, length) == 0
    failed = getattr(engine, f"transfer_sync_{operation}")(session, buffer.ctypes.data, address, length)
    return None if failed else buffer.tobytes()


def import_before_rfork():
    """Mooncake reads its variables once, so it keeps its own defaults."""
    from mooncake.engine import TransferEngine

    assert TransferEngine().initialize(os.environ["RFORK_HOST"], "P2PHANDSHAKE", "rdma", "") == 0


def version():
    """Of the wheel that this process imports."""
    import mooncake.engine

    [found] = Path(mooncake.engine.__file__).parents[1].glob("mooncake_transfer_engine*.dist-info")
    return found.name.split("-")[1]


def can_connect(host, port):
    with socket.socket() as connection:
        connection.settimeout(0.5)
        return connection.connect_ex((host, port)) == 0
