"""Running the `console` blocks of a guide, in one shell: python -m testbed.guides docs/guides/PAGE.md

That prints what the commands say with the guide's own model, from which the page's output is taken.
"""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from testbed import ROOT
from testbed.processes import free_port
from testbed.real_sglang import servers as real_sglang
from testbed.real_vllm.options import DEFAULTS
from testbed.real_vllm.processes import VllmProcess, environment
from testbed.real_vllm.servers import flags_of

GUIDES = ROOT / "docs/guides"
NEEDS_HARDWARE = "# Needs "

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ (.*(?:\n> .*)*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_PORTS = re.compile(r"\b(800[123]|1223|7700)\b")
# What a reader is meant to see in an output, whatever the model and the machine.
_POINTS = re.compile(
    r"source=\w+|forked|read storage|hit, from a peer|updated|No failures|kind: \w+|x-weights-version: \S+|[A-Z]{5,}"
)
_END = "@@ exit status"


@dataclass
class Step:
    command: str
    shown: str

    @property
    def points(self):
        return set(_POINTS.findall(self.shown))


def blocks_of(page):
    """Each fenced block's language and text."""
    return _BLOCK.findall(page.read_text())


def steps_of(page):
    return [
        Step(command.replace("\n> ", "\n"), shown)
        for language, text in blocks_of(page)
        if language == "console"
        for command, shown in _COMMAND.findall(text)
    ]


class Shell(VllmProcess):
    """A new user's, in an empty directory. The engines get the flags for a small CPU, and each port is a free one."""

    def __init__(self, steps, *, python=sys.executable, model=None, compiles=True, env=None):
        super().__init__(env)
        home, self._steps, self._ports = self.scratch / "home", steps, {}
        (home / "bin").mkdir(parents=True)
        (home / "charts").symlink_to(ROOT / "charts")
        flags = shlex.join(flags_of(DEFAULTS | {"enforce_eager": not compiles, "host": "127.0.0.1"}))
        vllm = shlex.join([str(python), str(Path(sys.executable).with_name("vllm"))])
        sglang_variables = [f"{name}={value}" for name, value in real_sglang.ENVIRONMENT.items()]
        sglang = shlex.join(["env", *sglang_variables, str(python), str(real_sglang.SGLANG / "bin/sglang")])
        for name, command in {
            "vllm": f'{vllm} "$@" {flags}',
            "sglang": f'{sglang} "$@" {shlex.join(flags_of(real_sglang.DEFAULTS))}',
        }.items():
            (home / "bin" / name).write_text(f"#!/bin/sh\nexec {command}\n")
            (home / "bin" / name).chmod(0o755)
        script = "".join(f'{self._adapted(step.command, model)}\necho "{_END} $?"\n' for step in steps)
        variables = environment(self._env) | {
            "HOME": str(home),
            "TORCH_COMPILE_DISABLE": str(int(not compiles)),
        }
        tools = home / "bin", Path(python).parent, Path(sys.prefix, "kubernetes/bin")
        variables["PATH"] = ":".join(map(str, (*tools, variables["PATH"])))
        variables["no_proxy"] = f"localhost,127.0.0.1,{variables.get('no_proxy', '')}"
        for name in ("PYTHONPATH", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"):
            variables.pop(name, None)
        self.home = home
        self.spawn(["bash", "-c", script], cwd=home, env=variables)

    def results(self, timeout):
        """Each step with its output and its exit status."""
        self.wait_exit(timeout)
        text = self.output
        for port, free in self._ports.items():
            text = re.sub(rf"\b{free}\b", port, text)
        ended = re.findall(rf"(.*?){_END} (\d+)\n", text.replace(str(self.home), "~"), re.DOTALL)
        return [
            (step, output, int(status)) for step, (output, status) in zip(self._steps, ended, strict=True)
        ]

    def logs(self):
        return "".join(f"--- {path.name}\n{path.read_text()}" for path in sorted(self.home.glob("*.log")))

    def _adapted(self, command, model):
        if model and command.startswith("MODEL="):
            return f"MODEL={model}"
        return _PORTS.sub(lambda port: self._ports.setdefault(port[0], str(free_port())), command)


if __name__ == "__main__":
    with Shell(steps_of(Path(sys.argv[1]))) as shell:
        for step, output, status in shell.results(3600):
            print(f"$ {step.command}\n{output}", end=f"[exit status {status}]\n" if status else "")
