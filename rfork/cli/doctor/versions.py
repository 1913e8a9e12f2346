"""Whether the replicas of each served model run one version."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rfork.cli.census import take_census
from rfork.cli.doctor.finding import Finding, Level
from rfork.errors import printable
from rfork.protocol.messages import ReplicaState
from rfork.settings import Settings

_FIX = "Unless a canary or a rollout is under way, finish it with `rfork update`, or undo it with `rfork rollback`."


def check(settings: Settings) -> Iterator[Finding]:
    """Return one finding for each name that replicas with `updates` serve."""
    by_name: dict[str, list[ReplicaState]] = defaultdict(list)
    for seed in take_census(settings).seeds.values():
        if (replica := seed.status.replica) and replica.served_name:
            by_name[replica.served_name].append(replica)
    for name, replicas in sorted(by_name.items()):
        # One checkpoint may have two paths, and one path may have held two checkpoints.
        by_digest = all(replica.digest for replica in replicas)
        is_mixed = len({replica.digest if by_digest else replica.version for replica in replicas}) > 1
        counts = Counter(f"{r.version} ({r.digest[:12]})" if r.digest else r.version for r in replicas)
        running = ", ".join(f"{count} on {version}" for version, count in counts.most_common())
        text = printable(f"{name} is {'a mix of versions' if is_mixed else 'one version'}: {running}", 1000)
        yield Finding(Level.FAIL, "versions", text, _FIX) if is_mixed else Finding(Level.OK, "versions", text)
