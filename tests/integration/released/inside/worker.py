"""Calls "module:function" as the test asks. Every reply is a pair: a traceback or None, and JSON."""

import json
import os
import pkgutil
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

connection = Connection(int(sys.argv[1]))
with suppress(EOFError):
    while True:
        os.environ["TMPDIR"], name, args, keywords = connection.recv()
        tempfile.tempdir = None
        try:
            connection.send((None, json.dumps(pkgutil.resolve_name(name)(*args, **keywords))))
        except (Exception, SystemExit):  # noqa: BLE001 - raised again in the test
            connection.send((traceback.format_exc(), None))
os._exit(0)
