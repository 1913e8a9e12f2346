"""The election of the one replica that reads storage."""

import time
import uuid

from rfork.protocol.planner import PROMPT_SECONDS, Claim, ClaimResponse, Resignation
from seed_server.planner.store import PlannerStore

_EPOCH_SECONDS = 365 * 86400
# Time for a seed to notice that the planner is back, and to say what it has.
_SETTLING_SECONDS = 2 * PROMPT_SECONDS


def _claim_names(keys: tuple[str, ...]) -> list[str]:
    return [f"reader:{key}" for key in keys]


class Election:
    """An election rules on claims to read storage: the first claimant holds one until it resigns or stops renewing."""

    def __init__(self, store: PlannerStore) -> None:
        self._store = store
        self._epoch: str | None = None
        self._epoch_began = time.monotonic()

    async def epoch(self) -> str:
        """Return a random value that lasts as long as the store's contents do."""
        epoch = await self._store.claim("epoch", uuid.uuid4().hex, _EPOCH_SECONDS)
        if self._epoch not in (None, epoch):
            self._epoch_began = time.monotonic()
        self._epoch = epoch
        return epoch

    async def is_settling(self) -> bool:
        """Return whether seeds and readers may not have been heard from since the store was last empty."""
        return await self.age() < _SETTLING_SECONDS

    async def age(self) -> float:
        """Return the seconds since this planner started, or last found the store empty."""
        await self.epoch()
        return time.monotonic() - self._epoch_began

    async def elect(self, claim: Claim) -> ClaimResponse:
        """Say who holds the claim, granting or renewing it for its candidate if no other does."""
        name, *wider = _claim_names(claim.keys)
        epoch = await self.epoch()
        if claim.previous and claim.previous.holder and claim.previous.epoch != epoch:
            # After a restart, those who wait ask before the holder renews. None of them may take its place.
            await self._store.claim(name, claim.previous.holder, claim.lifetime, renew=False)
        if claim.candidate is None:
            holder = (await self._store.holders([name]))[0]
            return ClaimResponse(holder=holder, epoch=epoch, expires_at=await self._store.expiry(name))
        holder = await self._store.claim(name, claim.candidate, claim.lifetime)
        if holder == claim.candidate:
            # A replica with no files asks by the wider key, and waits for a reader of any content.
            for other in wider:
                await self._store.claim(other, holder, claim.lifetime)
        return ClaimResponse(holder=holder, epoch=epoch, expires_at=await self._store.expiry(name))

    async def resign(self, resignation: Resignation) -> None:
        """Free the claims that the resigning candidate holds."""
        for name in _claim_names(resignation.keys):
            await self._store.resign(name, resignation.candidate)
