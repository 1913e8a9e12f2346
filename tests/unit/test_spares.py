"""Spare processes, in a script that starts an engine and its worker as `vllm serve` does."""

import subprocess
import sys

import psutil
import pytest

from rfork.vllm.start.processes import process_counts
from testbed.processes import clean_environment, eventually

FRONT_END = """
import ctypes, multiprocessing, os, resource, signal, sys, threading, time
from functools import partial
from multiprocessing.connection import wait

inherits_memory = False

def how():
    return "spare" if inherits_memory else "spawned"

def context():
    from rfork.vllm.start.processes import spare_context
    return spare_context(lambda: multiprocessing.get_context("spawn"))

def worker(lock, queue, answers, lingers):
    with lock:
        queue.put(how())
    answers.send((os.getpid(), os.environ.get("NCCL_NO_CACHE"), resource.getrlimit(resource.RLIMIT_NOFILE)[0]))
    time.sleep(lingers)

def engine(lingers, lingering):
    assert (multiprocessing.current_process().name, multiprocessing.get_start_method()) == ("EngineCore", "spawn")
    (ours, theirs), queue, lock = context().Pipe(), context().Queue(), context().Lock()
    child = context().Process(target=worker, args=(lock, queue, theirs, lingers), daemon=True)
    child.start()
    assert ours.recv() == (child.pid, "set", 777)
    print(f"{how()}+{queue.get()}", flush=True)
    if lingers:
        lingering.value = child.pid
        os.kill(os.getpid(), signal.SIGKILL)
    child.join()
    sys.exit(7)

def serve(case, change=lambda: None, lingers=0):
    print(case, end=" ", flush=True)
    spares.fork_spares(2, RULES, partial(spares.fork_spares, 1, RULES))
    os.environ["NCCL_NO_CACHE"] = "set"
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, limits[1]))
    change()
    process = context().Process(target=engine, name="EngineCore", args=(lingers, lingering := context().Value("i")))
    process.start()
    assert wait([process.sentinel], 60)
    process.join()
    assert process.exitcode == (-9 if lingers else 7)
    if lingers:  # The engine's death was noticed although its worker still runs.
        os.kill(lingering.value, signal.SIGKILL)
    spares.dismiss_spares()
    os.environ.pop("NCCL_NO_CACHE")
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)

def kill_the_spares():
    for spare in spares._idle:
        os.kill(spare.pid, signal.SIGKILL)
        os.waitid(os.P_PID, spare.pid, os.WEXITED | os.WNOWAIT)

def die():
    print(",".join(str(child.pid) for child in psutil.Process().children(True)), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

def obstacle_to(case):
    spares.fork_spares(1, RULES)
    print(case, len(spares._idle), flush=True)
    spares.dismiss_spares()

if __name__ == "__main__":
    import psutil
    from rfork.engine import spares
    from rfork.vllm.start.processes import RULES

    inherits_memory, limits = True, resource.getrlimit(resource.RLIMIT_NOFILE)
    serve("plain")
    serve("engine_killed", lingers=100)
    serve("read_on_import", lambda: os.environ.update(HF_HUB_OFFLINE="yes"))
    serve("vllms_own", lambda: os.environ.update(VLLM_USE_BREAKABLE_CUDAGRAPH="1"))
    serve("died", kill_the_spares)

    (timer := threading.Timer(60, print)).start()
    obstacle_to("thread")
    timer.cancel(), timer.join()
    libc, native = ctypes.CDLL(None), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(native), None, libc.pause, None)
    obstacle_to("native_thread")
    libc.pthread_cancel(native), libc.pthread_join(native, None)
    driver = ctypes.CDLL(sys.argv[1])
    obstacle_to("driver_loaded")
    driver.cuInit(0)
    obstacle_to("cuda")
    driver.forget()
    serve("killed", die)
"""

# As the driver's API documents it: each call fails with CUDA_ERROR_NOT_INITIALIZED until cuInit.
DRIVER = """
static int status = 3;
int cuInit(unsigned flags) { return status = 0; }
int cuDeviceGetCount(int *count) { return status; }
void forget(void) { status = 3; }
"""


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"


@pytest.mark.slow
def test_a_spare_is_used_only_when_safe_and_ends_with_its_parent(tmp_path):
    script, driver = tmp_path / "front_end.py", tmp_path / "libcuda.so.1"
    script.write_text(FRONT_END)
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", driver, "-xc", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True, timeout=60)
    done = subprocess.run(
        [sys.executable, script, driver],
        env=clean_environment(None),
        capture_output=True,
        text=True,
        timeout=200,
        start_new_session=True,
    )
    assert "Traceback" not in done.stderr, done.stderr
    outcomes = dict(line.split() for line in done.stdout.splitlines())
    orphans = list(map(int, outcomes.pop("killed").split(",")))
    assert outcomes == {
        **dict.fromkeys(("plain", "engine_killed"), "spare+spare"),
        **dict.fromkeys(("read_on_import", "vllms_own", "died"), "spawned+spawned"),
        **dict.fromkeys(("thread", "native_thread", "cuda"), "0"),
        "driver_loaded": "1",
    }
    eventually(lambda: all(map(has_ended, orphans)))


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, (1, 0)),
        ({"distributed_executor_backend": "mp"}, (1, 1)),
        ({"tensor_parallel_size": 4, "pipeline_parallel_size": 2}, (1, 8)),
        ({"tensor_parallel_size": 4, "distributed_executor_backend": "ray"}, (1, 0)),
        ({"data_parallel_size": 4}, (5, 0)),
        ({"data_parallel_size": 16, "data_parallel_size_local": 4, "tensor_parallel_size": 2}, (5, 2)),
        ({"data_parallel_size": 16, "data_parallel_rank": 3}, (2, 0)),
        ({"tensor_parallel_size": 16, "nnodes": 2, "node_rank": 0}, (1, 8)),
        ({"tensor_parallel_size": 16, "nnodes": 2, "node_rank": 1}, (8, 0)),
    ],
)
def test_each_executor_gets_a_spare_for_each_process(options, counts):
    assert process_counts(options, is_cpu=False) == counts
