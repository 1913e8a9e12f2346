"""Working out what the last update changed, in order to undo it. It needs no torch."""

from rfork.errors import ForkError, Reason
from rfork.protocol.groups import GROUP_ROUTE, ExactVersion, Membership
from rfork.protocol.updates import Order
from rfork.updates.fleet import Aim, Fleet
from rfork.updates.rollout import ambiguous, replicas_by_name


def plan_rollback(fleet: Fleet, aim: Aim) -> tuple[Order, list[str]]:
    """Return the order for the version before, and the replicas to send it to. It raises ForkError if there is none."""
    by_name = replicas_by_name(fleet, aim.served_name)
    answers = fleet.ask([url for urls in by_name.values() for url in urls], "GET", GROUP_ROUTE, Membership)
    members = {url: answer for url, answer in answers.items() if isinstance(answer, Membership)}
    plans = {
        name: plan
        for name, urls in by_name.items()
        if (plan := _undoing({url: members[url] for url in urls if url in members}, urls))
    }
    if len(plans) > 1:
        raise ambiguous(plans, "have been updated")
    for version, urls in plans.values():
        return Order.for_version((0, "0" * 32), version), urls
    for source, error in fleet.failures.items():
        raise error.reworded(f"{source}: {error.detail}")
    raise ForkError(Reason.NO_VERSION, "there is no version before: no replica has been updated")


def _undoing(members: dict[str, Membership], everyone: list[str]) -> tuple[ExactVersion, list[str]] | None:
    """A canary, or a rollout that stopped, is undone where it got to. A target is undone everywhere."""
    targets = [member.group_state.target for member in members.values() if member.group_state.target]
    target = max(targets, key=lambda each: each.ticket, default=None)
    changed = {
        url: (member.applied, member.previous)
        for url, member in members.items()
        if member.applied and member.previous
        if target is None or (member.applied > target.ticket and not _is_same(member.running, target.version))
    }
    if not changed:
        return (target.previous, everyone) if target and target.previous else None
    last, previous = max(changed.values(), key=lambda change: change[0])
    running = next(members[url].running for url, (applied, _) in changed.items() if applied == last)
    return previous, [url for url in changed if _is_same(members[url].running, running)]


def _is_same(one: ExactVersion | None, other: ExactVersion | None) -> bool:
    return bool(one and other and (one.digest or one.model) == (other.digest or other.model))
