"""Which features work on the installed vLLM. `rfork doctor` runs this file in a process of its own."""

import json
import sys
from pathlib import Path

from rfork.vllm import versions
from rfork.vllm.patches import Feature


def missing_features(worker_class: type) -> dict[Feature, str]:
    """Return each feature that such a worker must do without, with the reason that its load would log."""
    obstacles = {feature: versions.unsupported(feature, worker_class) for feature in Feature}
    if obstacles[Feature.FORKING] is None:
        from rfork.vllm.agents import unguarded_methods

        obstacles[Feature.SEEDING] = unguarded_methods(worker_class)
    return {feature: obstacle.detail for feature, obstacle in obstacles.items() if obstacle}


def _worker_class() -> type:
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        from vllm.v1.worker.cpu_worker import CPUWorker as Worker
    else:
        from vllm.v1.worker.gpu_worker import Worker
    return Worker  # type: ignore[no-any-return]


if __name__ == "__main__":
    # To a file, since vLLM logs to the standard output.
    Path(sys.argv[1]).write_text(json.dumps(missing_features(_worker_class())))
