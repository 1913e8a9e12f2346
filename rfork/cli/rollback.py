"""`rfork rollback`."""

import argparse

from rfork.cli import update
from rfork.settings.flags import resolve_settings
from rfork.updates.fleet import Fleet
from rfork.updates.rollback import plan_rollback
from rfork.updates.rollout import Rollout

SUMMARY = "Return replicas to the version that they ran before the last update."

add_arguments = update.add_aim


def run(arguments: argparse.Namespace) -> int:
    """Undo the last update, print each replica's result, and give the exit status."""
    aim = update.aim_of(arguments)
    fleet = Fleet.find(resolve_settings(arguments), aim)
    order, urls = plan_rollback(fleet, aim)
    return update.report(Rollout(fleet, order, aim, update.ProgressLines()).run(urls), arguments.json)
