"""What the program that a seed lives in may do to it. These are roles for a peer."""

import os
import resource
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from testbed.swarm import models, roles


def large(variant):
    """So large that the allocator unmaps it when it is freed."""
    return models.holding(w=torch.full((40 * models.MIB,), variant, dtype=torch.uint8))


def share_memory():
    roles.here.module.share_memory()


def free_memory():
    roles.here.module.w.untyped_storage().resize_(0)


def sent_bytes():
    return roles.here.seed._node.seeder.sent_bytes


def close_in_a_child():
    """As leaving `with rfork.serve(...)` does there. Gives the child's exit status."""
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    status = 1
    try:
        roles.close()
        status = 0
    finally:
        os._exit(status)


def start_a_child():
    """Gives its id. It ends by itself after a few minutes."""
    if child := os.fork():
        return child
    time.sleep(200)
    os._exit(0)


def load_with_spare_descriptors(spare):
    """Its storage needs one of them."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    roles.build(models.weights, 2, 0)
    with ExitStack() as stack:
        files = []
        with suppress(OSError):
            while True:
                files.append(stack.enter_context(Path(os.devnull).open()))
        for file in files[-spare:]:
            file.close()
        return roles.load(origin=lambda *_: Path(os.devnull).read_bytes())


def open_files(count):
    with ExitStack() as stack:
        return len([stack.enter_context(Path(os.devnull).open()) for _ in range(count)])
