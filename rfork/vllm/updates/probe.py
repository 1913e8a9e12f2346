"""One short request, run by an idle engine's own thread, to see that its model still gives numbers."""

import time
import uuid
from typing import Any

import numpy as np

from rfork.util.log import logger

# One token passes through every dense layer, and requests wait meanwhile.
_PROMPT = [1]
_MOST_STEPS = 64


def why_unfit(engine: Any) -> str | None:
    """Return what is wrong with the model's answer. None also if this engine cannot be given a plain prompt now."""
    if engine.is_sleeping() or engine.vllm_config.model_config.is_encoder_decoder:
        return None
    try:
        request, wave = engine.preprocess_add_request(_request(engine))
        engine.add_request(request, wave)
    except Exception as error:  # noqa: BLE001 - not every model takes such a request
        logger.warning("rfork: the new version is not probed: %r", error)
        return None
    outputs = []
    for _ in range(_MOST_STEPS):
        if not engine.has_work():
            break
        by_client, has_run = engine.step_fn()
        engine.post_step(has_run)
        outputs += [output for batch in (by_client or {}).values() for output in batch.outputs]
        outputs += (by_client or {}).values()
    engine.abort_requests([request.request_id])
    return None if all(map(_is_finite, outputs)) else "its answer to a probe was not finite"


def _request(engine: Any) -> Any:
    from vllm import PoolingParams, SamplingParams
    from vllm.v1.engine import EngineCoreRequest

    model_config, sampling, pooling = engine.vllm_config.model_config, None, None
    if model_config.runner_type == "pooling":
        tasks = engine.get_supported_tasks()
        pooling = PoolingParams(
            task=next(t for t in ("embed", "classify", "token_embed", "token_classify") if t in tasks)
        )
        pooling.verify(model_config)
    else:
        sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    return EngineCoreRequest(
        request_id=f"rfork-probe-{uuid.uuid4().hex}",
        prompt_token_ids=list(_PROMPT),
        mm_features=None,
        sampling_params=sampling,
        pooling_params=pooling,
        arrival_time=time.time(),
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
    )


def _is_finite(output: Any) -> bool:
    """Of one request's output, or of a whole step's, in which later releases pack the log-probabilities."""
    if (pooled := getattr(output, "pooling_output", None)) is not None:
        return bool(pooled.isfinite().all())
    found = (getattr(output, name, None) for name in ("new_logprobs", "packed_logprobs"))
    return all(np.isfinite(each.logprobs).all() for each in found if each is not None)
