"""The store that several planners share: Redis or Valkey."""

import asyncio
import json
import re
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from rfork.errors import SettingsError, printable
from rfork.util.log import logger
from seed_server.planner.redis_script import SCRIPT
from seed_server.planner.store import Capacity, PlannerStore, SeedEntry, StoreFull, StoreUnavailable

_TIMEOUT_SECONDS = 1
_MAX_BATCH = 64

_Step = tuple[object, ...]


class RedisStore(PlannerStore):
    """`RedisStore` is a store in Redis or Valkey. It connects on first use, so a planner may start before it."""

    def __init__(self, url: str, capacity: Capacity) -> None:
        self._capacity = capacity
        self._failing = False
        self._waiting: list[tuple[_Step, asyncio.Future[Any]]] = []
        self._sender: asyncio.Task[None] | None = None
        try:
            parts = urlsplit(url)
            # An unescaped / ? or # would move part of the password into the address, which is logged.
            if (
                not parts.hostname
                or not re.fullmatch(r"/?\d*", parts.path)
                or "@" in parts.query + parts.fragment
            ):
                raise ValueError
            self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            pool = ConnectionPool.from_url(
                url,
                socket_timeout=None,  # `_call` has one deadline for everything.
                # Once, for a pooled connection that died with the server's last restart.
                retry=Retry(NoBackoff(), 1, (exceptions.ConnectionError,)),
                retry_on_error=[exceptions.ConnectionError],
            )
            pool.connection_class(**pool.connection_kwargs)  # Refuses an unknown option now.
        except (ValueError, TypeError, exceptions.RedisError):
            raise SettingsError(
                "`--store` must look like redis://[user:password@]host[:port][/db][?option=value], "
                "with options that redis-py knows and the password percent-encoded"
            ) from None
        self._redis = Redis(connection_pool=pool)
        self._script = self._redis.register_script(SCRIPT)

    async def put(self, entry: SeedEntry, lifetime: float) -> None:
        limit = self._capacity.seed_bytes
        if not await self._run("put", entry.name, entry.record, entry.pools, entry.cost, lifetime, limit):
            raise StoreFull("seeds")

    async def remove(self, name: str) -> None:
        await self._run("remove", name)

    async def record(self, name: str) -> str | None:
        return await self._run("record", name) or None

    async def page(self, after: str, count: int) -> list[tuple[str, str]]:
        return [(name, record) for name, record in await self._run("page", after, count)]

    async def pick(self, pool: str, count: int, *, charge: bool) -> list[str]:
        return list(await self._run("pick", pool, count, charge))

    async def kinds(self, count: int) -> list[str]:
        return list(await self._run("kinds", count))

    async def claim(self, name: str, candidate: str, lifetime: float, *, renew: bool = True) -> str:
        holder = await self._run("claim", name, candidate, lifetime, renew, self._capacity.claims)
        if not holder:
            raise StoreFull("claims")
        return str(holder)

    async def holders(self, names: list[str]) -> list[str | None]:
        return [holder or None for holder in await self._run("holders", names)]

    async def expiry(self, name: str) -> float | None:
        due = await self._run("expiry", name)
        return float(due) if due else None

    async def resign(self, name: str, holder: str) -> bool:
        return bool(await self._run("resign", name, holder))

    async def keep_report(self, name: str, record: str, lifetime: float) -> None:
        await self._run("keep_report", name, record, lifetime, self._capacity.report_bytes)

    async def reports(self, before: int | None, count: int) -> list[tuple[int, str]]:
        below = "+inf" if before is None else f"({before}"
        page = await self._run("reports", below, count, self._capacity.report_bytes)
        return [(int(float(stamp)), record) for stamp, record in page]

    async def close(self) -> None:
        await self._redis.connection_pool.disconnect()

    async def _run(self, *step: object) -> Any:
        """One step's answer. Lua gives false for a missing value, and {} for an empty list."""
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((step, answer))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_waiting())
        return await answer

    async def _send_waiting(self) -> None:
        """Steps that gather during one call share the next, so a busier planner spends less on each."""
        while batch := self._waiting[:_MAX_BATCH]:
            try:
                results = await self._call([step for step, _ in batch])
            except Exception as error:  # noqa: BLE001 - raised again, in each request that waits
                for _, answer in self._waiting:
                    if not answer.cancelled():
                        answer.set_exception(error)
                self._waiting.clear()
                return
            del self._waiting[: len(batch)]
            for (_, answer), result in zip(batch, results, strict=True):
                if not answer.cancelled():
                    answer.set_result(result)

    async def _on_the_primary(self, steps: str) -> Any:
        """After a failover, the old primary may keep its connections. Only a new one leads to its successor."""
        try:
            return await self._script(args=[steps])
        except exceptions.ResponseError as error:
            # Before Redis 7, a script's error has the code only in its text.
            if not isinstance(error, exceptions.ReadOnlyError) and "READONLY" not in str(error):
                raise
        await self._redis.connection_pool.disconnect()
        return await self._script(args=[steps])

    async def _call(self, steps: list[_Step]) -> Any:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                answer = await self._on_the_primary(json.dumps(steps))
        except (exceptions.RedisError, OSError) as error:
            why = printable(str(error), 200) or f"no answer within {_TIMEOUT_SECONDS} s"
            if not self._failing:
                logger.warning("the store at %s is unavailable: %s", self.address, why)
            self._failing = True
            raise StoreUnavailable(f"the planner's store is unavailable: {why}") from None
        if self._failing:
            logger.info("the store at %s is back", self.address)
        self._failing = False
        return json.loads(answer)
