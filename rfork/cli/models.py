"""`rfork models`."""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rfork.cli.census import ACCESS_SETTINGS, take_census
from rfork.cli.terminal import complain, format_time, say, table
from rfork.discovery.local import local_records
from rfork.errors import ForkError, Reason, SettingsError
from rfork.net.client import Client, parse
from rfork.protocol.messages import Message
from rfork.protocol.models import (
    MAX_NAME_LENGTH,
    MODELS_ROUTE,
    OPENING_SECONDS,
    Dropped,
    HeldModel,
    Models,
    Refusal,
    same_name,
)
from rfork.settings import Settings
from rfork.settings.flags import add_settings, resolve_settings, seconds
from rfork.util.log import format_bytes
from rfork.util.threads import ask_each

SUMMARY = "List, add or drop the models that running rfork-seed daemons hold."

_POLL_SECONDS = 0.25
_LOAD_SECONDS = 3600
_DRAIN_SECONDS = 20

_Answer = TypeVar("_Answer", bound=Message)


class _NotHeld(ForkError):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the arguments of `rfork models`."""
    parser.set_defaults(action="list", json=False)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    listing, add, drop = (
        actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in (
            ("list", "Show what each seed holds. The default."),
            ("add", "Hold a model beside the others, and wait until it is ready."),
            ("drop", "Free a model's memory, once its readers have finished."),
        )
    )
    for each in (parser, listing):
        each.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
    add.add_argument(
        "model", metavar="MODEL", help="a folder as the seeds see it, a hub id, or a bucket's URI"
    )
    add.add_argument("--weights-version", metavar="LABEL", help="the label that its replicas are given")
    add.add_argument(
        "--no-wait", action="store_true", help="return once the seeds have checked and queued it"
    )
    drop.add_argument("model", metavar="MODEL", help="its name, or its id")
    for each, default, meaning in (
        (add, _LOAD_SECONDS, "how long to wait for it; the seeds go on after that"),
        (drop, _DRAIN_SECONDS, "how long readers may go on before they are cut off"),
    ):
        each.add_argument(
            "--timeout",
            type=seconds,
            default=default,
            metavar="SECONDS",
            help=f"{meaning} (default: {default})",
        )
    for each in (parser, listing, add, drop):
        add_settings(each, "seeds", "planner", "stall_timeout", *ACCESS_SETTINGS)


def run(arguments: argparse.Namespace) -> int:
    """Act on every rfork-seed that the settings lead to, and give the exit status."""
    action = {"add": _add, "drop": _drop}.get(arguments.action, _list)
    if action is not _list:
        arguments.model = _checked_name(arguments.model)
    stores = _Stores(resolve_settings(arguments))
    if stores.urls:
        action(stores, arguments)
    elif not stores.failures:
        complain("found no rfork-seed that takes models: start one, or name it with --seeds or --planner")
    for url, why in stores.failures.items():
        complain(f"{url}: {why}")
    return 0 if stores.urls and not stores.failures else 1


class _Stores:
    """The daemons to act on. A seed that does not answer may be one, and so counts as a failure."""

    def __init__(self, settings: Settings) -> None:
        census = take_census(settings)
        self.failures = {source: str(error) for source, error in census.failures.items()}
        self._settings = settings
        secrets: dict[str, str] = {}
        with suppress(ForkError):
            secrets = {record.url: record.drain_secret for record in local_records()}
        self.urls = [url for url, seed in census.seeds.items() if seed.status.takes_models]
        # By the address that is called, not the one that the seed claims: a secret goes only to its owner.
        self._secrets = {
            url: secrets.get(url.replace("//localhost:", "//127.0.0.1:"), "") for url in self.urls
        }

    def ask(
        self, urls: list[str], method: str, answer: type[_Answer], patience: float = 0, **query: object
    ) -> dict[str, _Answer]:
        """Of those that answered. The others are added to `failures`, unless they only lack the model."""
        client = Client(self._settings.security, patience + self._settings.stall_timeout)

        def ask_one(url: str) -> _Answer:
            headers = {"Drain-Secret": self._secrets[url]}
            response = client.request(method, url, MODELS_ROUTE, query=query, headers=headers)
            if response.status in (400, 403, 404, 409, 503, 504):
                kind = _NotHeld if response.status == 404 else ForkError
                raise kind(Reason.BAD_RESPONSE, parse(Refusal, response.body).detail)
            return response.parsed(answer)

        answers = ask_each(urls, ask_one, client.timeout)
        for url, error in answers.items():
            if isinstance(error, ForkError) and not isinstance(error, _NotHeld):
                self.failures[url] = error.detail
        return {url: found for url, found in answers.items() if not isinstance(found, ForkError)}


def _checked_name(name: str) -> str:
    if not (name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
        raise SettingsError(f"MODEL must be one line of 1 to {MAX_NAME_LENGTH} characters")
    with suppress(OSError):
        if Path(name).is_dir():  # A seed has another working directory.
            return str(Path(name).absolute())
    return name


def _list(stores: _Stores, arguments: argparse.Namespace) -> None:
    listings = stores.ask(stores.urls, "GET", Models)
    if arguments.json:
        seeds = {url: listing.model_dump(exclude={"version"}) for url, listing in listings.items()}
        print(json.dumps({"version": 1, "seeds": seeds}, indent=2))
        return
    for url, listing in listings.items():
        say(f"{url}: {format_bytes(listing.free_bytes)} free" + ("" if listing.models else ", no models"))
        if listing.models:
            table(("ID", "STATE", "SIZE", "READERS", "ADDED", "MODEL"), map(_row, listing.models), "  ")
        for model in listing.models:
            if model.error:
                say(f"  {model.id} failed: {model.error}")


def _row(model: HeldModel) -> tuple[object, ...]:
    name = f"{model.name} (version {model.weights_version})" if model.weights_version else model.name
    return model.id, model.state, format_bytes(model.bytes), model.readers, format_time(model.added_at), name


def _add(stores: _Stores, arguments: argparse.Namespace) -> None:
    version = {"weights_version": arguments.weights_version} if arguments.weights_version else {}
    waiting = stores.ask(
        stores.urls, "POST", HeldModel, OPENING_SECONDS + 10, name=arguments.model, **version
    )
    deadline, tell = time.monotonic() + arguments.timeout, _teller()
    while True:
        for url, model in waiting.items():
            if model.state in ("queued", "loading", "ready"):
                tell(f"{url}: {model.name} ({model.id}) is {model.state}")
            else:
                stores.failures[url] = model.error or f"{model.name} was dropped meanwhile"
        waiting = {url: model for url, model in waiting.items() if model.state in ("queued", "loading")}
        if not waiting or arguments.no_wait:
            return
        if time.monotonic() > deadline:
            late = f"not ready after {arguments.timeout:g} s. It goes on: see `rfork models`"
            stores.failures |= dict.fromkeys(waiting, late)
            return
        time.sleep(_POLL_SECONDS)
        listings = stores.ask(list(waiting), "GET", Models)
        waiting = {url: _latest(waiting[url], listing) for url, listing in listings.items()}


def _latest(model: HeldModel, listing: Models) -> HeldModel:
    gone = model.model_copy(update={"state": "dropped"})
    return next((other for other in reversed(listing.models) if other.id == model.id), gone)


def _teller() -> Callable[[str], None]:
    told: set[str] = set()

    def tell(line: str) -> None:
        if line not in told:
            told.add(line)
            say(line)

    return tell


def _drop(stores: _Stores, arguments: argparse.Namespace) -> None:
    timeout = arguments.timeout
    for url, listing in stores.ask(stores.urls, "GET", Models).items():
        ids = [m.id for m in listing.models if same_name(m.name, arguments.model) and m.state != "dropping"]
        if len(ids) > 1:  # Asked of none: a seed that has only the newest would drop that.
            stores.failures[url] = f"it holds {len(ids)} versions. Name one, oldest first: {', '.join(ids)}"
            return
    answers = stores.ask(stores.urls, "DELETE", Dropped, timeout + 5, name=arguments.model, timeout=timeout)
    if not answers and not stores.failures:
        stores.failures[arguments.model] = "no seed holds it: see `rfork models`"
    for url, answer in answers.items():
        model = f"{answer.model.name} ({answer.model.id})"
        if not answer.readers_finished:
            stores.failures[url] = f"dropped {model}, but readers were cut off after {timeout:g} s"
        else:
            say(f"{url}: {model} is {'dropped' if answer.model.state == 'dropped' else 'being dropped'}")
