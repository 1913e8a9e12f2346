"""What is inside an AgentDesc."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationError

from rfork.errors import Reason, first_problem
from rfork.net.addresses import clean_host
from rfork.protocol.messages import Count, Key, Message
from rfork.transfer.ranges import RangeSet
from rfork.transfer.types import AgentDesc, MemoryType, TransferError
from rfork.util.memory import collector_paused
from rfork.util.parsing import parse_json

MAX_DESCRIPTOR_BYTES = 32 << 20


class Descriptor(Message):
    """`Descriptor` is an agent's description of itself: where it listens, its engine, and what it has registered."""

    version: Literal[1] = 1
    backend: Annotated[str, Field(max_length=32)]
    agent_id: Key
    """New for each agent, so a process that reuses an address is not taken for the old one."""
    host: Annotated[str, AfterValidator(clean_host)]
    port: Annotated[int, Field(ge=1, le=65535)] | None
    """Of the listen thread, if there is one."""
    tls: bool
    spans: dict[MemoryType, list[tuple[Count, Count]]]
    engine: str
    """The backend's own part."""
    machine: Key | None = None
    """Equal for agents on one host."""
    seams: Annotated[list[Count], AfterValidator(sorted)] = Field(default=[])
    """Addresses that no range may span, where the backend's own part does not show them."""
    has_tcp: bool = True
    """Whether its engine listens on TCP."""

    @cached_property
    def registered(self) -> RangeSet:
        """Return the memory that the agent had registered."""
        return RangeSet(self.spans)

    @classmethod
    @collector_paused()
    def parse(cls, desc: AgentDesc, backend: str) -> "Descriptor":
        """Validate a peer's descriptor. It raises TransferError if it is malformed, or of another backend."""
        if len(desc.backend_agent_desc) > MAX_DESCRIPTOR_BYTES:
            raise TransferError(
                f"an agent descriptor is over {MAX_DESCRIPTOR_BYTES} bytes", Reason.BAD_RESPONSE
            )
        try:
            parsed = parse_json(cls, desc.backend_agent_desc)
        except ValidationError as error:
            raise TransferError(
                f"malformed agent descriptor: {first_problem(error)}", Reason.BAD_RESPONSE
            ) from None
        if parsed.backend != backend:
            raise TransferError(f"a {backend} agent cannot reach a {parsed.backend} agent")
        return parsed
