"""One planner under the heartbeats of many seeds: look-up latency, and memory as seeds come and go.

The stopwatch is around the real client's `find`, connection included. Each heartbeat opens a connection, as
a seed's does. Half of the seeds share one identity, and the rest spread over 400. At every tenth heartbeat a
seed is replaced: half of those withdraw, and half fall silent. /metrics is scraped meanwhile.
"""

import argparse
import asyncio
import gc
import itertools
import multiprocessing
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil

from rfork.discovery.planner.client import Planner
from rfork.net.addresses import split_url
from rfork.protocol import planner as wire
from rfork.protocol.identity import Identity, digest_of
from rfork.settings import Settings
from rfork.util.log import format_bytes
from testbed.planner.processes import running_planner, running_redis
from testbed.planner.samples import http_to, metrics_of

HEARTBEAT_SECONDS = Settings().heartbeat_interval
TARGET_P99_MS = 50
LOOKUPS_PER_SECOND = 40
SCRAPE_SECONDS = 10
KINDS = 400
REPLACED = 0.1
LIFETIME = 3 * HEARTBEAT_SECONDS


def identity_of(kind):
    traits = {f"trait_{number}": "usual" for number in range(16)} | {"rank": str(kind % 8)}
    return Identity(content=digest_of(kind // 8), traits=traits)


async def post(address, route, message):
    body = message.model_dump_json().encode()
    head = f"POST {route} HTTP/1.1\r\nHost: planner\r\nContent-Length: {len(body)}\r\n\r\n"
    async with asyncio.timeout(HEARTBEAT_SECONDS):
        reader, writer = await asyncio.open_connection(*address)
        with closing(writer):
            writer.write(head.encode() + body)
            answer = await reader.readuntil(b"\r\n\r\n")
    if not answer.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"{route} answered {answer!r}")


async def beat(address, seeds, seconds):
    listings = [
        wire.Listing(keys=wire.keys_of(identity), marks=wire.marks_of(identity))
        for identity in map(identity_of, range(KINDS + 1))
    ]
    new_urls = (f"http://seed-{number}.invalid:8000" for number in itertools.count())
    urls = list(itertools.islice(new_urls, seeds))
    started = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        for number in range(int(seeds * seconds / HEARTBEAT_SECONDS)):
            await asyncio.sleep(started + number * HEARTBEAT_SECONDS / seeds - time.monotonic())
            seed = number % seeds
            if number >= seeds and random.random() < REPLACED:
                if random.random() < 0.5:
                    requests.create_task(post(address, wire.WITHDRAW_ROUTE, wire.Withdrawal(url=urls[seed])))
                urls[seed] = next(new_urls)
            listing = listings[0 if seed % 2 else 1 + seed // 2 % KINDS]
            offer = listing.model_copy(update={"readers": random.randrange(4)})
            heartbeat = wire.Heartbeat(url=urls[seed], offers=[offer], lifetime=LIFETIME)
            requests.create_task(post(address, wire.HEARTBEAT_ROUTE, heartbeat))


def run_seeds(url, seeds, seconds):
    gc.freeze()
    asyncio.run(beat(split_url(url), seeds, seconds))


def time_lookups(url, seconds):
    """Milliseconds from when each was due, so that a pause counts against all that it delays."""
    # The large pool, a small one, and weights that nobody has.
    wanted = [identity_of(0), identity_of(0), identity_of(1), identity_of(10 * KINDS)]
    with closing(Planner(Settings(planner=url))) as client, ThreadPoolExecutor(16) as pool:

        def look_up(identity, due):
            if not client.find(identity):
                raise RuntimeError("the planner named no seed")
            return 1000 * (time.monotonic() - due)

        started, lookups = time.monotonic(), []
        for number in range(int(seconds * LOOKUPS_PER_SECOND)):
            due = started + number / LOOKUPS_PER_SECOND
            time.sleep(max(due - time.monotonic(), 0))
            lookups.append(pool.submit(look_up, wanted[number % len(wanted)], due))
        return [lookup.result() for lookup in lookups]


def watch_memory(planner, redis, seconds):
    servers = {"planner": planner} | ({"Redis": redis} if redis else {})
    with http_to(planner.url) as http:
        for elapsed in range(0, seconds, SCRAPE_SECONDS):
            seeds = metrics_of(http)["rfork_planner_seeds",]
            sizes = ", ".join(
                f"{name} {format_bytes(psutil.Process(server.pid).memory_info().rss)}"
                for name, server in servers.items()
            )
            print(f"  {elapsed:4d} s  {seeds:6.0f} seeds  RSS: {sizes}", flush=True)
            time.sleep(min(SCRAPE_SECONDS, seconds - elapsed))


def measure(store, seeds, seconds):
    """The look-ups' p99, in milliseconds."""
    print(f"{store} store", flush=True)
    with ExitStack() as stack:
        redis = stack.enter_context(running_redis()) if store == "redis" else None
        planner = stack.enter_context(running_planner("--store", redis.url if redis else "memory"))
        filling = HEARTBEAT_SECONDS + 2
        beating = multiprocessing.get_context("spawn").Process(
            target=run_seeds, args=(planner.url, seeds, filling + seconds)
        )
        beating.start()
        stack.callback(beating.kill)
        time.sleep(filling)
        with ThreadPoolExecutor(1) as pool:
            watching = pool.submit(watch_memory, planner, redis, seconds)
            latencies = time_lookups(planner.url, seconds)
            watching.result()
        beating.join(2 * HEARTBEAT_SECONDS)
        if beating.exitcode != 0:
            sys.exit("the planner did not keep up with the heartbeats")
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    print(
        f"  {len(latencies)} look-ups: p50 {percentiles[49]:.1f} ms, p99 {percentiles[98]:.1f} ms, "
        f"slowest {max(latencies):.1f} ms"
    )
    return percentiles[98]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5000)
    parser.add_argument("--seconds", type=int, default=90, help="for each store, once all seeds are known")
    parser.add_argument("--stores", nargs="+", choices=["memory", "redis"], default=["memory", "redis"])
    arguments = parser.parse_args()
    gc.freeze()  # A pause of this process would be blamed on the planner.
    cores = len(os.sched_getaffinity(0))
    print(f"{arguments.seeds} seeds, a heartbeat every {HEARTBEAT_SECONDS:g} s, all on {cores} cores")
    slowest = max(measure(store, arguments.seeds, arguments.seconds) for store in arguments.stores)
    if slowest >= TARGET_P99_MS:
        sys.exit(f"the target is a p99 under {TARGET_P99_MS} ms")


if __name__ == "__main__":
    main()
