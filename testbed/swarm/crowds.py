"""Connections to a server of the test's own that never finish a request."""

import select
import socket
from contextlib import ExitStack, contextmanager

HALF_A_REQUEST = b"GET /rfork/v1/status HTTP/1.1\r\nHost: seed\r\nX-Slow: "


@contextmanager
def idlers(port, count, openings=(b"", HALF_A_REQUEST)):
    """Each sends one of the `openings`, and then nothing."""
    with ExitStack() as stack:
        crowd = []
        for number in range(count):
            crowd.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), 30)))
            crowd[-1].sendall(openings[number % len(openings)])
        yield crowd


def hung_up_on(crowd):
    """How many of them the server has ended."""
    poller = select.poll()
    for connection in crowd:
        poller.register(connection, select.POLLRDHUP)
    return len(poller.poll(0))
