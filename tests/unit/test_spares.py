"""The front end's spare, in a script that starts an engine as `vllm serve` does."""

import subprocess
import sys

import psutil
import pytest

from testbed.processes import clean_environment, eventually

FRONT_END = """
import multiprocessing, os, signal, sys, threading
from types import SimpleNamespace as Namespace

inherits_memory = False

def engine(vllm_config, **_):
    own = multiprocessing.current_process().name, os.environ.get("VLLM_LATE"), multiprocessing.get_start_method()
    assert own == ("EngineCore", "set", "spawn"), own
    print("spare" if inherits_memory else "spawned", flush=True)
    sys.exit(7)

def serve(case, backend="mp", change=lambda: None, load_format="rfork", numa_bind=False):
    def command(_):
        os.environ["VLLM_LATE"] = "set"
        change()
        parallel = Namespace(distributed_executor_backend=backend, data_parallel_size=1, numa_bind=numa_bind)
        context = spare_engine.engine_context(lambda: multiprocessing.get_context("spawn"))
        kwargs = {"vllm_config": Namespace(parallel_config=parallel), "tensor_queue": None}
        process = context.Process(target=engine, name="EngineCore", kwargs=kwargs)
        process.start()
        process.join()
        assert process.exitcode == 7

    print(case, end=" ", flush=True)
    try:
        spare_engine.serve(command, Namespace(load_format=load_format))
    except ZeroDivisionError:
        print("failed", flush=True)
    assert not multiprocessing.active_children()
    os.environ.pop("VLLM_LATE")

def kill_the_spare():
    (spare,) = multiprocessing.active_children()
    spare.kill()
    spare.join()

def die():
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    from rfork.vllm.start import spare_engine

    inherits_memory = True
    serve("plain")
    if "VLLM_WORKER_MULTIPROC_METHOD" in os.environ:
        sys.exit()
    serve("runs_the_model", backend="uni")
    serve("numa", numa_bind=True)
    serve("other_loader", load_format="auto")
    serve("read_on_import", change=lambda: os.environ.update(HF_HUB_OFFLINE="yes"))
    serve("died", change=kill_the_spare)
    serve("bad_config", change=lambda: 1 / 0)
    (thread := threading.Timer(60, print)).start()
    serve("threads")
    thread.cancel()
    thread.join()
    serve("killed", change=die)
"""


@pytest.fixture
def front_end(tmp_path):
    def run(env=None):
        (script := tmp_path / "front_end.py").write_text(FRONT_END)
        done = subprocess.run(
            [sys.executable, script], env=clean_environment(env), capture_output=True, text=True, timeout=200
        )
        assert done.stderr == ""
        return dict(line.split() for line in done.stdout.splitlines())

    return run


@pytest.mark.slow
def test_the_spare_engine_is_used_only_when_safe_and_ends_with_the_front_end(front_end):
    outcomes = front_end()
    orphan = int(outcomes.pop("killed"))
    spawned = ("runs_the_model", "numa", "other_loader", "read_on_import", "died", "threads")
    assert outcomes == {"plain": "spare", "bad_config": "failed"} | dict.fromkeys(spawned, "spawned")
    eventually(lambda: not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == "zombie")


@pytest.mark.full
def test_a_start_method_that_the_user_names_is_kept(front_end):
    assert front_end({"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}) == {"plain": "spawned"}
