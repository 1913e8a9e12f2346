"""The `rfork` command as a process, and seeds to point it at."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families

import rfork
from testbed.planner.processes import Server

COMMAND = [sys.executable, "-m", "rfork.cli"]
TOKEN = "a-token-that-nothing-may-show"
HOSTILE_NAME = 'm\x1b[2J\x1b]0;title\x07\r\nforged line "}\\ \x9b\u202e 模型 é [/b][link=x]:x:'
MODEL_BYTES = 4 * 256 * 256

_SEED_SCRIPT = """
import time, torch, rfork
print("serving", rfork.serve(torch.nn.Linear(4, 4), "apart").url, flush=True)
time.sleep(300)
"""


def run(*arguments, env=None, input=None):
    """`output` is both streams, as a terminal shows them."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=input or b"",
        capture_output=True,
        timeout=200,
    )
    # Decoded here: text mode would turn a stray carriage return into a newline.
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    done.output = done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def lines_with(done, *words):
    """The lines that hold all of `words`, each with its spaces squeezed."""
    lines = (" ".join(line.split()) for line in done.output.splitlines())
    return [line for line in lines if all(str(word) in line for word in words)]


def model():
    return torch.nn.Linear(256, 256, bias=False)


def load(name, **settings):
    return rfork.load(model(), name, lambda module: module.reset_parameters(), **settings)


@contextmanager
def seed_process():
    """A seed that can be frozen or killed."""
    with Server([sys.executable, "-c", _SEED_SCRIPT], r"serving (\S+)\n") as seed:
        seed.url = seed.start()[1]
        yield seed


def get(url, token=None):
    return httpx.get(url, headers={"Authorization": f"Bearer {token}"} if token else {}, trust_env=False)


def scrape(url, token=None):
    """Every sample, as Prometheus' own client parses it."""
    text = get(f"{url}/metrics", token).raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value(samples, name, **labels):
    (found,) = (s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
    return found
