"""The target versions of groups of replicas, which outlast the replicas."""

from pydantic import RootModel

from rfork.protocol.groups import MAX_GROUPS_A_NAME, GroupState
from rfork.protocol.identity import digest_of
from seed_server.planner.store import PlannerStore

KEPT_SECONDS = 30 * 86400

_Record = RootModel[list[GroupState]]


class Targets:
    """`Targets` keeps the groups' target versions: one record for each served name, kept as a claim.

    Replicas repeat theirs, which mends a lost race.
    """

    def __init__(self, store: PlannerStore) -> None:
        self._store = store

    async def exchange(self, told: GroupState) -> list[GroupState]:
        """Keep the target if it is its group's latest, and give those of that served name."""
        name = f"target:{digest_of(told.group.served_name)}"
        [record] = await self._store.holders([name])
        kept = _Record.model_validate_json(record).root if record else []
        if told.target is None:
            return kept
        ours = [each for each in kept if each.group.is_same(told.group)]
        if not any(each.target and each.target.ticket >= told.target.ticket for each in ours):
            kept = [*(each for each in kept if each not in ours), told][-MAX_GROUPS_A_NAME:]
        if record not in (None, text := _Record(kept).model_dump_json()):
            await self._store.resign(name, record or "")
        await self._store.claim(name, text, KEPT_SECONDS)
        return kept
