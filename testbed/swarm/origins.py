"""Ways in which storage is slow, stuck or broken. Each takes the module, and runs until the event is set."""

import subprocess
import sys
import tempfile
import threading


def sleeps(_module, done):
    done.wait()


def polls(_module, done):
    """As a deadlock with a time-out does."""
    while not done.wait(0.05):
        pass


def spins(_module, done):
    while not done.is_set():
        pass


def reads_a_file(_module, done):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.truncate(1 << 30)
        buffer = bytearray(1 << 16)
        while not done.wait(0.1):
            file.readinto(buffer)


def reads_on_another_thread(module, done):
    thread = threading.Thread(target=reads_a_file, args=(module, done))
    thread.start()
    thread.join()


def writes_a_tensor(module, done):
    while not done.wait(0.2):
        next(module.buffers())[0] += 1


def compiles(_module, done):
    with subprocess.Popen([sys.executable, "-c", _BUSY_WHILE_THE_PARENT_LIVES]) as child:
        done.wait()
        child.kill()


def raises(_module, done):
    done.wait()
    raise OSError("the volume is gone")


_BUSY_WHILE_THE_PARENT_LIVES = """
import os, time
parent = os.getppid()
while os.getppid() == parent:
    sum(range(500_000))
    time.sleep(0.02)
"""
