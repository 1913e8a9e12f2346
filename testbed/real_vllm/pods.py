"""Compiled instances that share nothing but a planner, as pods do."""

import itertools
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from testbed.planner.processes import running_planner
from testbed.real_vllm.forks import Forks
from testbed.real_vllm.instances import CompiledInstance

CACHE_KEY = "the cache key of the pods"


class Pods(ExitStack):
    """`pods(model, settings, **options)` starts one with its own `home` and TMPDIR. It has `caches()`."""

    def __init__(self):
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="pods-", dir="/tmp")))
        self._homes = (self._folder / f"home-{number}" for number in itertools.count())
        self._forks = Forks(self._start, self._folder)
        self.planner = self.enter_context(running_planner()).url

    def new_home(self, kernels_of=None):
        """With `kernels_of` another home, compiling in this one costs a trace but no C++."""
        home = next(self._homes)
        home.mkdir()
        if kernels_of:
            shutil.copytree(kernels_of / ".cache", home / ".cache", ignore=shutil.ignore_patterns("rank_*"))
        return home

    def __call__(self, model, settings=None, *, home=None, key=CACHE_KEY, env=None, **options):
        home = home or self.new_home()
        env = _at_home(home) | {"RFORK_CACHE_KEY": key} | (env or {})
        pod = self._forks(model, {"planner": self.planner} | (settings or {}), env=env, **options)
        pod.home = home
        pod.caches = lambda: pod.rpc(_outcome)
        return pod

    def with_default_loader(self, model, home, env=None, **options):
        return self._start(model, env=_at_home(home) | (env or {}), **options)

    def _start(self, model, **options):
        instance = self.enter_context(CompiledInstance(model, **options))
        self.callback(lambda: print(f"--- output of vLLM (pid {instance.pid}) ---\n{instance.output}"))
        return instance


def _at_home(home):
    return {"HOME": home, "TORCHINDUCTOR_CACHE_DIR": home / "inductor"}


def _outcome(worker):
    from rfork.vllm import agents

    return agents.of(worker.get_model()).node.seeder.reports[0].caches["compiled"].model_dump()
