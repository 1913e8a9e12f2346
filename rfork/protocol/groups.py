"""What replicas tell each other, and the planner, of their group and its target version."""

from typing import Annotated, Literal

from pydantic import Field

from rfork.protocol.identity import ContentNames, Identity
from rfork.protocol.messages import Key, Message, Ticket, Url

GROUP_ROUTE = "/rfork/v1/group"
MEMBERS_ROUTE = "/rfork/v1/group/members"
TARGETS_ROUTE = "/rfork/v1/planner/targets"

EXCHANGE_SECONDS = 3
"""How often a replica compares its target with the planner's and with some peers'."""
RELEARNING_SECONDS = 2 * EXCHANGE_SECONDS + 1
"""After this long, a planner that has restarted has heard from every replica again."""
MAX_GROUP_MESSAGE_BYTES = 64 << 10
MAX_GROUPS_A_NAME = 8
MAX_MEMBERS = 8192

_Text = Annotated[str, Field(max_length=4096)]
_Label = Annotated[str, Field(max_length=1024)]


class Group(Message):
    """A group is the replicas that serve one name and were started on one checkpoint."""

    served_name: _Text
    architecture: Key
    model: _Text
    """That checkpoint, as one replica's command line names it."""
    label: _Label | None = None
    """Its `weights_version`."""
    names: ContentNames = ContentNames()

    def may_be(self, other: "Group") -> bool:
        """Return whether nothing shows that they are two groups."""
        ours, theirs = ((each.served_name, each.architecture, each.label) for each in (self, other))
        return ours == theirs and not self.names.proves_different(other.names)

    def is_same(self, other: "Group") -> bool:
        """Return whether both are one group.

        Until their files have been hashed, replicas go by the checkpoint's name or its label.
        """
        is_named_alike = self.model == other.model or self.label is not None
        return self.may_be(other) and (is_named_alike or self.names.proves_equal(other.names))


class ExactVersion(Message):
    """`ExactVersion` is a version, with all that a replica needs to find those very tensors."""

    model: _Text
    identity: Identity
    names: ContentNames = ContentNames()
    digest: Key | None = None


class Target(Message):
    """`Target` is the version that a whole group is to run."""

    ticket: Ticket
    version: ExactVersion
    previous: ExactVersion | None = None


class GroupState(Message):
    """`GroupState` holds one replica's group, and its target as far as that replica knows. The planner stores these."""

    version: Literal[1] = 1
    group: Group
    target: Target | None = None


class Membership(Message):
    """`Membership` holds what a replica tells a peer or a command."""

    url: Url
    group_state: GroupState
    applied: Ticket | None = None
    """Of the last update that it took."""
    running: ExactVersion | None = None
    previous: ExactVersion | None = None


class Members(Message):
    """`Members` holds the replicas that one replica can find under its served name."""

    urls: Annotated[list[Url], Field(max_length=MAX_MEMBERS)]
    is_complete: bool
    """False if a planner or a peer did not answer."""


class KeptTargets(Message):
    """`KeptTargets` is the planner's answer to a `GroupState`: the targets of the groups that have its served name."""

    group_states: Annotated[list[GroupState], Field(max_length=MAX_GROUPS_A_NAME)]
    epoch: Key
    age: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    """Seconds since the planner started, or lost its state."""
