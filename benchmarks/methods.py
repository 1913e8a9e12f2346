"""The ways of filling a model that benchmarks.transfer compares. Each runs in a process of its own."""

import ctypes
import json
import logging
import socket
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import rfork
from benchmarks import weights
from rfork.util.memory import fault_in, is_resident, prefer_huge_pages
from rfork.util.threads import worker_count

_held = {}


def _nixl():
    try:
        return import_module("nixl_cu13")
    except ImportError:
        return import_module("nixl_cu12")


def start_seed(nbytes, tensors, transport):
    logging.getLogger("rfork").setLevel(logging.WARNING)
    model = _held["model"] = weights.fill(weights.empty_model(nbytes, tensors))
    seed = rfork.serve(model, name="bench", transport=transport)
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_send_on_request, args=(listener, weights.views(model)), daemon=True).start()
    return {
        "url": seed.url,
        "key": seed.key,
        "port": listener.getsockname()[1],
        "checksum": weights.checksum(model),
    }


def _send_on_request(listener, views):
    def send(connection):
        with connection:
            lane, lanes = connection.recv(2, socket.MSG_WAITALL)
            for view in views[lane::lanes]:
                connection.sendall(view)

    while True:
        threading.Thread(target=send, args=(listener.accept()[0],), daemon=True).start()


def start_plain_nixl():
    """Only for one run: by default its progress thread spins on a core."""
    agent = _held["nixl"] = _nixl().nixl_agent("seed")
    tensors = list(_held["model"].buffers())
    agent.register_memory(tensors)
    return {"metadata": agent.get_agent_metadata(), "ranges": [(t.data_ptr(), t.nbytes, 0) for t in tensors]}


def stop_plain_nixl():
    del _held["nixl"]


def measure(method, nbytes, tensors, seed, resident):
    """Seconds from the call to the last byte, and the peak memory beyond the weights."""
    logging.getLogger("rfork").setLevel(logging.WARNING)
    # Imports stay outside the stopwatch, for every method alike.
    import_module("rfork.transfer.stream")
    if method in ("published", "mooncake"):
        import_module("mooncake.engine")
        import_module("rfork.transfer.mooncake")
    if "nixl" in method:
        _nixl()
        import_module("rfork.transfer.nixl")
    if method == "memcpy":
        _held["source"] = weights.fill(weights.empty_model(nbytes, tensors))
    if not resident:
        weights.reclaim_from_hypervisor(nbytes)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = weights.process_memory("VmRSS")
    model = weights.empty_model(nbytes, tensors)
    if resident:
        weights.make_resident(model)

    started = time.perf_counter()
    if method in _OTHERS:
        _OTHERS[method](model, seed)
    else:
        rfork.fork(model, name="bench", seeds=[seed["url"]], transport=method)
    seconds = time.perf_counter() - started

    extra = weights.process_memory("VmHWM") - before - nbytes
    if weights.checksum(model) != seed["checksum"]:
        raise AssertionError(f"{method} delivered wrong bytes")
    return seconds, extra


def _published_method(model, seed):
    """RFork as published: register each tensor, then one synchronous batch read, with no verification."""
    engine = _held["engine"] = import_module("mooncake.engine").TransferEngine()
    engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    tensors = dict(model.named_buffers())
    for tensor in tensors.values():
        engine.register_memory(tensor.data_ptr(), tensor.nbytes)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(
        f"{seed['url']}/get_rfork_transfer_engine_info?seed_key={seed['key']}", timeout=30
    ) as answer:
        session, theirs = json.load(answer)["rfork_transfer_engine_info"]
    ours, sizes = [t.data_ptr() for t in tensors.values()], [t.nbytes for t in tensors.values()]
    if engine.batch_transfer_sync_read(session, ours, [theirs[name][0] for name in tensors], sizes):
        raise RuntimeError("the read failed")


def _plain_nixl(model, seed):
    agent = _held["engine"] = _nixl().nixl_agent("reader")
    tensors = list(model.buffers())
    agent.register_memory(tensors)
    peer = agent.add_remote_agent(seed["metadata"])
    handle = agent.initialize_xfer(
        "READ", agent.get_xfer_descs(tensors), agent.get_xfer_descs(seed["ranges"], "DRAM"), peer
    )
    state, deadline = agent.transfer(handle), time.monotonic() + 60
    while state == "PROC" and time.monotonic() < deadline:
        state = agent.check_xfer_state(handle)
    _held["handle"] = handle


def _on_all_cores(model, work):
    """The limits get every help with page faults that rfork gives itself."""
    spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in model.buffers()]
    if fresh := not is_resident(sum(spans[-1]) // 2):
        prefer_huge_pages(spans)
    lanes = worker_count()

    def faulted_in(lane):
        for index in range(lane, len(spans), lanes):
            if fresh:
                fault_in([spans[index]])
            yield index

    with ThreadPoolExecutor(lanes) as pool:
        list(pool.map(lambda lane: work(lane, lanes, faulted_in(lane)), range(lanes)))


def _bare_sockets(model, seed):
    views = weights.views(model)

    def receive(lane, lanes, indexes):
        with socket.create_connection(("127.0.0.1", seed["port"])) as connection:
            connection.sendall(bytes([lane, lanes]))
            for index in indexes:
                connection.recv_into(views[index], 0, socket.MSG_WAITALL)

    _on_all_cores(model, receive)


def _memcpy(model, seed):
    targets, sources = list(model.buffers()), list(_held["source"].buffers())

    def copy(lane, lanes, indexes):
        for index in indexes:
            ctypes.memmove(targets[index].data_ptr(), sources[index].data_ptr(), targets[index].nbytes)

    _on_all_cores(model, copy)


_OTHERS = {
    "published": _published_method,
    "plain nixl": _plain_nixl,
    "sockets": _bare_sockets,
    "memcpy": _memcpy,
}
