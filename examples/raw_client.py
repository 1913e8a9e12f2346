"""Read one weight from a seed with only `requests` and stock Mooncake. Nothing is verified.

    python raw_client.py SEED_URL SEED_KEY WEIGHT_NAME OUTPUT_FILE

The seed must run with transport=mooncake. Its key is `seed.key`. If it has a token, set RFORK_TOKEN.
"""

import ctypes
import os
import sys
from pathlib import Path

import requests
from mooncake.engine import TransferEngine

url, key, name, output = sys.argv[1:]

http = requests.Session()
http.trust_env = False  # A proxy has no business between peers.
if token := os.environ.get("RFORK_TOKEN"):
    http.headers["Authorization"] = f"Bearer {token}"
answer = http.get(f"{url}/get_rfork_transfer_engine_info", params={"seed_key": key}, timeout=10)
answer.raise_for_status()
session_id, weights = answer.json()["rfork_transfer_engine_info"]
address, numel, element_size, shape = weights[name]

buffer = ctypes.create_string_buffer(numel * element_size)
engine = TransferEngine()
if (
    engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    or engine.register_memory(ctypes.addressof(buffer), len(buffer))
    or engine.transfer_sync_read(session_id, ctypes.addressof(buffer), address, len(buffer))
):
    sys.exit(f"Mooncake could not read {name} from {session_id}")

Path(output).write_bytes(buffer.raw)
print(f"{name}: shape {shape}, {len(buffer)} bytes")
