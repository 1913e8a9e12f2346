"""The store that several planners share: Redis or Valkey."""

import asyncio
import json
import re
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from rfork.errors import SettingsError, printable
from rfork.log import logger
from seed_server.planner.redis_script import SCRIPT
from seed_server.planner.store import Capacity, Entry, Store, StoreFull, StoreUnavailable

_TIMEOUT_SECONDS = 1
_MAX_CONNECTIONS = 16


class RedisStore(Store):
    """Connects on first use, so a planner may start before its store."""

    def __init__(self, url: str, capacity: Capacity) -> None:
        self._capacity = capacity
        self._failing = False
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
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_MAX_CONNECTIONS,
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

    async def put(self, entry: Entry, lifetime: float) -> None:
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

    async def resign(self, name: str, holder: str) -> bool:
        return bool(await self._run("resign", name, holder))

    async def close(self) -> None:
        await self._redis.connection_pool.disconnect()

    async def _run(self, step: str, *arguments: object) -> Any:
        """One step's answer. Lua gives false for a missing value, and {} for an empty list."""
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                answer = await self._script(args=[step, json.dumps(arguments)])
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
