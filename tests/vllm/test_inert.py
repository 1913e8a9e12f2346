"""A server that does not choose rfork is left as it is, and nothing that goes wrong in rfork can stop it."""

import functools
import inspect
import sys

import pytest

from testbed.real_vllm.forks import assert_forked

CONFIGURE = "vllm.engine.arg_utils.EngineArgs.create_engine_config"
INIT_DEVICE = "vllm.v1.worker.worker_base.WorkerWrapperBase.init_device"
HOOKS = {CONFIGURE, INIT_DEVICE, "vllm.engine.arg_utils.get_model_path"}
SERVE_HOOKS = {CONFIGURE, INIT_DEVICE, "vllm.entrypoints.cli.serve.ServeSubcommand.cmd"}


def origins(worker):
    """Where the code or the class of everything in vLLM, torch, the Hub's client and the worker comes from."""
    from vllm.transformers_utils.repo_utils import hf_api

    hf_api()
    owners = {"worker": getattr(worker, "worker", worker)}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in ("vllm", "torch", "huggingface_hub"):
            classes = (v for v in vars(module).values() if issubclass(type(v), type) and v.__module__ == name)
            owners |= {name: module} | {f"{name}.{each.__name__}": each for each in classes}
    found = {}
    for path, owner in owners.items():
        found[path] = {}
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(value) is not type(sys):  # Importing a submodule adds it to its package.
                is_function = type(function) is type(origins)
                found[path][name] = function.__code__.co_filename if is_function else type(value).__module__
    return found


def changed(plain, found):
    return {
        f"{path}.{name}"
        for path in plain.keys() & found.keys()
        for name, _ in plain[path].items() ^ found[path].items()
        if not name.startswith(("__warningregistry", "__annotations", "__slotnames"))
    }


def as_vllm_serve():
    import vllm.entrypoints.cli.serve  # noqa: F401

    sys.argv = ["vllm", "serve"]


@pytest.mark.parametrize(("prepare", "hooks"), [(None, HOOKS), (as_vllm_serve, SERVE_HOOKS)])
def test_a_default_start_has_three_hooks_and_no_other_change(prepare, hooks, checkpoint, start):
    plain = start(checkpoint("llama"), prepare=prepare, env={"VLLM_PLUGINS": ""})
    # Nobody reads these unless rfork is chosen.
    beside = start(checkpoint("llama"), prepare=prepare, env={"RFORK_TRANSPORT": "?", "RFORK_NONSENSE": "1"})
    assert changed(plain.rpc(origins)[0], beside.rpc(origins)[0]) == hooks
    assert "rfork:" not in beside.output
    assert beside.answers() == plain.answers()


def rforks_in(found):
    return {
        f"{path}.{name}"
        for path, members in found.items()
        for name, origin in members.items()
        if origin.startswith("rfork") or origin.startswith(sys.modules["rfork"].__path__[0] + "/")
    }


def start_a_default_engine(llm):
    from vllm import LLM

    from testbed.real_vllm.options import DEFAULTS

    during = rforks_in(llm.collective_rpc(origins)[0])
    later = LLM(**DEFAULTS | {"model": llm.llm_engine.model_config.model})
    return during, rforks_in(later.collective_rpc(origins)[0])


def test_only_listed_patches_are_made_and_a_later_default_engine_has_none(checkpoint, forks):
    from rfork.vllm.patches import PATCHES

    listed = {patch.target.replace(":", ".").rpartition(".")[2] for patch in PATCHES}
    during, later = forks.seed(checkpoint("llama")).call(start_a_default_engine)
    assert {"worker.sleep", "vllm.transformers_utils.repo_utils._hf_api"} < during
    assert {name.rpartition(".")[2] for name in during} <= listed
    assert later == HOOKS


def with_a_broken_module(name):
    sys.modules[name] = None


def with_a_hook_that_raises():
    from rfork.vllm import hooks

    hooks._chooses_rfork = lambda options: 1 / 0


def with_new_arguments():
    """As if vLLM gave each hooked method another parameter, and passed it."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def taking_more(method):
        return lambda self, *args, new, **kwargs: method(self, *args, **kwargs)

    methods = (EngineArgs, "create_engine_config"), (WorkerWrapperBase, "init_device")
    for owner, name in methods:
        setattr(owner, name, taking_more(getattr(owner, name)))
    load_general_plugins()
    for owner, name in methods:
        assert "rfork" in inspect.getfile(getattr(owner, name).__code__)
        setattr(owner, name, functools.partialmethod(getattr(owner, name), new=1))


FAILURES = {
    "an import fails": functools.partial(with_a_broken_module, "rfork.vllm.loader"),
    "a hook raises": with_a_hook_that_raises,
    "vLLM passes more": with_new_arguments,
}


@pytest.mark.parametrize("failure", FAILURES)
def test_no_failure_of_rforks_stops_a_default_start(failure, checkpoint, start, expected):
    model = checkpoint("llama")
    assert start(model, prepare=FAILURES[failure]).answers() == expected.answers(model)


def test_new_arguments_pass_through_to_a_replica_that_forks(checkpoint, forks):
    forks.seed(checkpoint("llama"), prepare=with_new_arguments)
    assert_forked(forks(checkpoint("llama"), prepare=with_new_arguments))
