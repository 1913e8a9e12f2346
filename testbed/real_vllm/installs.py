"""rfork as users get it: installed outside the checkout, from a wheel or from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from testbed import ROOT


def wheel_of(source):
    _run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url_of(source):
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
        _run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments, cwd=source)
    return f"git+file://{source}"


def install(package, home):
    """Makes an environment that has the files as they are now, committed or not. Returns its Python."""
    venv.create(home)
    python, site = home / "bin/python", Path(sysconfig.get_path("purelib", vars={"base": home}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "rfork" not in entry.name:
            (site / entry.name).symlink_to(entry)
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, home / "source", ignore=leftovers)
    alone = ("--no-deps", "--no-index", "--no-build-isolation")
    _run(python, "-m", "pip", "install", *alone, package(source), cwd=home)
    shutil.rmtree(source)
    assert _run(python, "-c", "import rfork; print(rfork.__file__)", cwd=home).startswith(str(site))
    for command in ("rfork", "rfork-seed", "rfork-planner"):
        assert "usage:" in _run(home / "bin" / command, "--help", cwd=home)
    return python


def _run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
