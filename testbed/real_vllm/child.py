"""Inside an instance's process: build the engine, then call its methods as the test asks."""

import faulthandler
import os
import pkgutil
import signal
import tempfile
import traceback
from multiprocessing.connection import Connection

import cloudpickle


def run(engine_class, descriptor):
    """Every reply is a pair: a traceback or None, and a result."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    connection = Connection(descriptor)
    # Workers must not hold it open, or the test would not notice this process die.
    os.register_at_fork(after_in_child=connection.close)

    os.environ.update(connection.recv())
    tempfile.tempdir = None
    try:
        prepare, options = connection.recv()
        if prepare is not None:
            (pkgutil.resolve_name(prepare) if isinstance(prepare, str) else prepare)()
        engine = engine_class(**options)
    except Exception:  # noqa: BLE001 - raised again in the test
        connection.send((traceback.format_exc(), None))
        return
    connection.send((None, None))

    while True:
        request = connection.recv_bytes()
        try:
            method, args = cloudpickle.loads(request)
            reply = cloudpickle.dumps((None, getattr(engine, method)(*args)))
        except Exception:  # noqa: BLE001 - raised again in the test
            reply = cloudpickle.dumps((traceback.format_exc(), None))
        connection.send_bytes(reply)
