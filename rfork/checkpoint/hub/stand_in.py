"""Letting the cache stand in for the Hub, for the models that this process or its parent has started with.

vLLM and transformers ask the Hub about many files that the cache has, or that do not exist, and wait out an outage
for each. Such a request fails here at once if the Hub is down, with the error of offline mode, so its caller turns to
the cache. All other requests are left alone: those for weights, and for other repositories such as a LoRA adapter.
"""

import functools
import os
import re
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, set_client_factory
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import _http
from pydantic import BaseModel

from rfork.checkpoint.hub.record import CommitRecord
from rfork.checkpoint.hub.requests import HubDown, is_brief, is_known_down, needs_hub, note_outage, once
from rfork.checkpoint.hub.revisions import Revision
from rfork.checkpoint.hub.small_files import is_small
from rfork.checkpoint.hub.snapshots import cached_tree, has_cached_weights
from rfork.checkpoint.locations import HubCommit

_VARIABLE = "_RFORK_HUB_MODELS"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt")


class _Models(BaseModel):
    commits: set[tuple[str, str, str]] = set()
    """Each repository, with its revision and the commit that this meant."""
    timeout: float = 0
    is_hub_down: bool = False


def stand_in_for(commits: Collection[tuple[str, str, str]], timeout: float, *, is_hub_down: bool) -> None:
    """Have the cache answer for these commits if the Hub is down, in this process and its children.

    A Hub that is silent for `timeout` counts as down.
    """
    if commits:
        models = _Models(commits={*_models().commits, *commits}, timeout=timeout, is_hub_down=is_hub_down)
        os.environ[_VARIABLE] = models.model_dump_json()
        note_outage(is_hub_down or is_known_down())
        intercept_requests()


def intercept_requests() -> None:
    """Begin to stand in, if there is a model to do it for. A child process has only this to call."""
    if _models().commits:
        _wrap_client()


@functools.cache
def _wrap_client() -> None:
    """The HTTP client of huggingface_hub may be the user's own."""
    make_client = _http._GLOBAL_CLIENT_FACTORY

    def make_intercepted_client() -> Any:
        client: Any = make_client()
        client.send = functools.partial(_send, client.send)
        return client

    set_client_factory(make_intercepted_client)


def is_standing_in() -> bool:
    """Return whether the Hub is known to be down, here or by the word of the parent process."""
    return bool(_models().commits) and is_known_down()


def known_names(hub: HubCommit) -> Collection[str] | None:
    """Return all files of the commit, if the cache can tell. In an outage, a cache that has a whole model
    is believed.
    """
    if (record := CommitRecord.read(hub)) and record.is_complete:
        return record.files
    if tree := cached_tree(hub):
        return [file.path for file in tree]
    has_tokenizer = any((hub.snapshot / name).exists() for name in _TOKENIZERS)
    return hub.cached() if is_standing_in() and has_tokenizer and has_cached_weights(hub) else None


def _models() -> _Models:
    return _inherited(os.environ.get(_VARIABLE, "{}"))


@functools.cache
def _inherited(text: str) -> _Models:
    if (models := _Models.model_validate_json(text)).is_hub_down:
        note_outage()
    return models


def _send(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    if needs_hub.get() or not _cache_can_answer(request.method, str(request.url)):
        return send(request, **options)
    if not is_known_down():
        try:
            answer = once(lambda: send(request, **options), _models().timeout)
            if not is_brief(answer.status_code):
                return answer
            answer.close()
        except HubDown:
            pass
        note_outage()
    raise OfflineModeIsEnabled(f"the hub is down, so the cache stands in for {request.url.path}")


def _cache_can_answer(method: str, url: str) -> bool:
    if method not in ("GET", "HEAD") or not url.startswith(constants.ENDPOINT):
        return False
    path = unquote(urlsplit(url.removeprefix(constants.ENDPOINT)).path)
    for repository, name, commit in _models().commits:
        hub, model = HubCommit(repository, commit), re.escape(repository)
        is_current = Revision(repository, name).cached() == commit
        revision = f"(?:{commit}|{re.escape(name)})" if is_current else commit
        if is_current and name == constants.DEFAULT_REVISION and path == f"/api/models/{repository}":
            return True
        if re.fullmatch(f"/api/models/{model}/revision/{revision}", path):
            return True
        if re.fullmatch(f"/api/models/{model}/tree/{revision}(/.*)?", path):
            names = known_names(hub)
            return names is not None and all((hub.snapshot / n).exists() for n in filter(is_small, names))
        if file := re.fullmatch(f"/{model}/resolve/{revision}/(.+)", path):
            names = known_names(hub)
            is_missing = names is not None and file[1] not in names
            return method == "HEAD" and (is_missing or (hub.snapshot / file[1]).exists())
    return False
