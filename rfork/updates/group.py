"""A replica's knowledge of its group: the target version, and where the other members are."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from random import SystemRandom  # vLLM seeds the global generator alike in every replica.

from rfork.checkpoint.content import Content
from rfork.discovery.planner.client import Planner
from rfork.discovery.static import is_gone
from rfork.errors import ForkError, printable
from rfork.protocol.groups import (
    GROUP_ROUTE,
    MAX_GROUP_MESSAGE_BYTES,
    MAX_MEMBERS,
    RELEARNING_SECONDS,
    Group,
    GroupState,
    Members,
    Membership,
    Target,
)
from rfork.swarm.node import SwarmNode
from rfork.util.log import logger
from rfork.util.threads import ask_each

_PEERS_AT_A_TIME = 4
_PEERS_AT_FIRST = 64
_PLANNER_POLL_SECONDS = 0.75


class GroupView:
    """A group view is one replica's knowledge of its group.

    Replicas exchange targets with the planner and with each other, and the greatest ticket wins.
    """

    def __init__(
        self, node: SwarmNode, group: Group, content: Content | None, tell: Callable[[GroupState], Membership]
    ) -> None:
        """`content` is the checkpoint that the replica was started on. `tell` adds what the replica runs."""
        self.target: Target | None = None
        self._node = node
        self._group = group
        self._content = content
        self._tell = tell
        self._client = node.peers.client
        self._planners = [method for method in node.peers.discovery.values() if isinstance(method, Planner)]
        self._members: set[str] = set()
        """Those that this replica has asked, or that have asked it, which its discovery may not name."""

    @property
    def group_state(self) -> GroupState:
        """Return this replica's group and target, with the names that the checkpoint has by now."""
        group = (
            self._group.model_copy(update={"names": self._content.names}) if self._content else self._group
        )
        return GroupState(group=group, target=self.target)

    @property
    def membership(self) -> Membership:
        """Return what peers and commands are told."""
        return self._tell(self.group_state)

    def adopt(self, target: Target | None) -> None:
        """Take it as the group's target, unless a later one is known."""
        if target and (self.target is None or target.ticket > self.target.ticket):
            logger.info("rfork: the group's target version is %s", printable(target.version.model))
            self.target = target

    def hear(self, peer: Membership) -> None:
        """Take in what a peer says, if it is of this group."""
        if self._group.served_name == peer.group_state.group.served_name and len(self._members) < MAX_MEMBERS:
            self._members.add(peer.url)
        if self.group_state.group.is_same(peer.group_state.group):
            self.adopt(peer.group_state.target)

    def look_for_target(self) -> None:
        """Look for the group's target at the start.

        This asks widely, and waits for a planner that may know no replica yet.
        """
        deadline = time.monotonic() + self._node.settings.stall_timeout + RELEARNING_SECONDS
        self._ask_peers(_PEERS_AT_FIRST)
        while not self._ask_planners() and self.target is None and time.monotonic() < deadline:
            time.sleep(_PLANNER_POLL_SECONDS)

    def exchange(self) -> None:
        """Compare targets with the planner and with a few peers."""
        self._ask_planners()
        self._ask_peers(_PEERS_AT_A_TIME)

    def tell_planners(self) -> None:
        """Leave the target with the planner now."""
        self._ask_planners()

    def members(self) -> Members:
        """Survey all that this replica's discovery names."""
        survey = self._node.peers.survey_everyone(set(self._members), rank=0).wait()
        urls = {
            status.url
            for status in survey.statuses.values()
            if status.replica and status.replica.served_name == self._group.served_name
        }
        is_complete = all(map(is_gone, survey.failures.values()))
        return Members(urls=sorted(urls)[:MAX_MEMBERS], is_complete=is_complete)

    def _ask_planners(self) -> bool:
        """False if a planner may soon know more."""
        is_settled = True
        for planner in self._planners:
            try:
                if kept := planner.exchange_target(self.group_state):
                    self._consider(kept.group_states)
                    is_settled &= kept.age > RELEARNING_SECONDS
            except ForkError:  # The fail-over has logged it.
                is_settled &= not planner.may_be_starting
        return is_settled

    def _ask_peers(self, count: int) -> None:
        named = set[str]()
        for method in self._node.peers.discovery.values():
            with suppress(ForkError):
                named.update(() if method in self._planners else method.everyone())
        ours = self.membership

        def ask(url: str) -> Membership:
            answer = self._client.request("POST", url, GROUP_ROUTE, body=ours, limit=MAX_GROUP_MESSAGE_BYTES)
            return answer.parsed(Membership)

        urls = [url for known in (set(self._members), named) for url in _some(known - {ours.url}, count)]
        for url, answer in ask_each(urls, ask, self._client.timeout).items():
            if isinstance(answer, ForkError):
                self._members.discard(url)
            else:
                self.hear(answer)
                self._consider([answer.group_state])

    def _consider(self, group_states: Iterable[GroupState]) -> None:
        for theirs in filter(lambda each: each.target, group_states):
            # Only a hash tells a copy under another path from a sparse fine-tune.
            if self._content and theirs.group.names.sha256 and self.group_state.group.may_be(theirs.group):  # noqa: SIM102
                if not self._content.names.proves_equal(theirs.group.names):
                    self._content.hash()
            if self.group_state.group.is_same(theirs.group):
                self.adopt(theirs.target)


def _some(urls: set[str], count: int) -> list[str]:
    return SystemRandom().sample(sorted(urls), min(count, len(urls)))
