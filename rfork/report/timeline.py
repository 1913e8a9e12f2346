"""The part of a report that covers a replica's whole start."""

from typing import Annotated

from pydantic import BaseModel, Field

_Seconds = Annotated[float, Field(ge=0, le=1e10)]


class Saving(BaseModel):
    """`Saving` is time that the next start need not spend."""

    name: str
    seconds: _Seconds
    """At most: it is what this start spent there."""
    advice: str


class Timeline(BaseModel):
    """`Timeline` is one rank's start, from the start of the front end's process. The stages add up to `seconds`."""

    started_at: float
    ready: bool
    """False until the rank has warmed up. The stages then end where the report was written."""
    seconds: _Seconds
    stages: dict[str, _Seconds]
    graphs_compiled: int = 0
    """By vLLM, which found them in no cache."""
    savings: list[Saving] = []
    """The largest first."""

    def summary(self) -> str:
        """Return the timeline as a line for the log."""
        stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.stages.items())
        advice = [
            f". `rfork explain` says how to save up to {s.seconds:.1f} s of {s.name}" for s in self.savings
        ]
        return f"{self.seconds:.1f} s after its start ({stages}){''.join(advice[:1])}"
