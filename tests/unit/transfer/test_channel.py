import socket

import pytest

from rfork.transfer.channel import Channel


@pytest.mark.parametrize(("peer", "is_fixed"), [("127.0.0.1", True), ("127.0.0.2", False)])
def test_the_send_buffer_is_left_to_the_kernel_between_hosts(peer, is_fixed):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), source_address=(peer, 0)),
        server.accept()[0] as connection,
    ):
        before = connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        Channel(connection, timeout=1).keep_sends_in_cache()
        assert (connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) != before) == is_fixed
