"""Models that keep state outside their parameters: a fork is equal, or it is refused."""

import pytest

from tests.under_vllm import quirks
from tests.under_vllm.forks import assert_forked, assert_read_storage
from tests.under_vllm.quirks import with_quirk

REFUSED = "tensor_mismatch"
CASES = [
    (quirks.post_processing_caches_in_a_dict, None, None),
    (quirks.post_processing_hides_in_a_closure_once, None, REFUSED),
    (quirks.post_processing_keeps_a_float_once, None, None),
    (quirks.post_processing_rewrites_in_place_every_time, None, REFUSED),
    (quirks.post_processing_repacks, None, None),
    (quirks.repacking_leaves_a_view_of_the_old_weight, None, REFUSED),
    (quirks.loading_sets_a_float, None, None),
    (quirks.loading_fills_a_hidden_tensor, None, REFUSED),
]


@pytest.mark.parametrize(
    ("quirk", "layout", "refusal"),
    [
        pytest.param(quirk, layout, refusal, id=f"{quirk.__name__}-{layout}")
        for quirk, *refusals in CASES
        for layout, refusal in zip(("loaded", "processed"), refusals, strict=True)
    ],
)
def test_equal_or_refused(quirk, layout, refusal, checkpoint, forks, expected):
    model, prepare = checkpoint("llama"), with_quirk(quirk, layout)
    # The seed's answers are a storage load's, and differ from a plain Llama's: the quirk does matter.
    storage = forks.seed(model, prepare=prepare).answers()
    assert storage != expected.answers(model)
    replica = forks(model, prepare=prepare)
    if refusal:
        assert_read_storage(replica, refusal)
    else:
        assert_forked(replica, layout)
    assert replica.answers() == storage


def test_a_model_whose_loading_adds_a_tensor_is_not_offered(checkpoint, forks):
    model, prepare = checkpoint("llama"), with_quirk(quirks.loading_adds_a_tensor, "loaded")
    first = forks(model, prepare=prepare)
    refusal = first.reports()[0]["not_seeding"]
    assert refusal["reason"] == "unsupported_model"
    assert "model.layers.0.mlp.gain" in refusal["detail"]
    second = forks(model, prepare=prepare)
    assert_read_storage(second, "no_seed")
    assert second.answers() == first.answers()


@pytest.mark.parametrize("layout", ["loaded", "processed"])
def test_scratch_space_is_local(layout, checkpoint, forks):
    model, prepare = checkpoint("llama"), with_quirk(quirks.has_batch_sized_scratch, layout)
    answers = forks.seed(model, prepare=prepare).answers()
    replica = forks(model, prepare=prepare, max_num_batched_tokens=512)
    assert_forked(replica, layout)
    assert replica.answers() == answers
