"""Models that keep state outside their parameters: a fork is equal, in the best layout that can carry it."""

import pytest

from testbed.real_vllm import options, quirks
from testbed.real_vllm.forks import assert_forked, assert_read_storage, status
from testbed.real_vllm.quirks import with_quirk

# What a seed offers where the processed layout is allowed.
OFFERED = {
    quirks.post_processing_caches_in_a_dict: "processed",
    quirks.post_processing_hides_in_a_closure_once: "processed",
    quirks.post_processing_keeps_a_float_once: "processed",
    quirks.post_processing_sets_a_flag_and_a_reference_once: "processed",
    quirks.post_processing_marks_a_tensor_once: "processed",
    quirks.post_processing_repacks: "processed",
    quirks.loading_sets_a_float: "processed",
    quirks.loading_fills_a_hidden_tensor: "processed",
    quirks.building_draws_random_values: "processed",
    quirks.post_processing_makes_an_object_once: "loaded",
    quirks.post_processing_counts_the_batch_once: "loaded",
    quirks.post_processing_rewrites_in_place_every_time: "loaded",
    quirks.post_processing_refuses_preprocessed_weights: "loaded",
    quirks.repacking_leaves_a_view_of_the_old_weight: "loaded",
}


@pytest.mark.parametrize("allowed", ["loaded", "processed"])
@pytest.mark.parametrize("quirk", OFFERED, ids=lambda quirk: quirk.__name__)
def test_a_fork_of_each_quirky_model_equals_the_default_load(quirk, allowed, checkpoint, forks, expected):
    model, prepare = checkpoint("llama"), with_quirk(quirk, allowed)
    storage = expected.answers(model, prepare=with_quirk(quirk, "loaded"))
    assert storage != expected.answers(model), "the quirk does not matter"
    seed = forks.seed(model, prepare=prepare)
    replica = forks(model, prepare=prepare)
    assert_forked(replica, OFFERED[quirk] if allowed == "processed" else "loaded")
    assert replica.reports()[0]["attempts"] == []
    assert replica.answers() == seed.answers() == storage


@pytest.mark.parametrize(
    ("quirk", "reads"),
    [
        (quirks.post_processing_makes_an_object_once, 1),
        (quirks.post_processing_refuses_preprocessed_weights, 2),
    ],
    ids=["unchanged", "changed"],
)
def test_a_failed_rehearsal_reads_storage_again_only_for_what_was_changed(quirk, reads, checkpoint, forks):
    seed = forks.seed(checkpoint("llama"), prepare=quirks.counting_reads(with_quirk(quirk, "processed")))
    assert seed.output.count(quirks.READ) == reads
    assert "the processed layout is not offered" in seed.output


def test_storage_is_not_read_again_for_a_copy_that_may_not_be_kept(checkpoint, forks, expected):
    model, prepare = (
        checkpoint("llama"),
        with_quirk(quirks.post_processing_refuses_preprocessed_weights, "processed"),
    )
    instance = forks(model, {"retain": "never"}, prepare=quirks.counting_reads(prepare))
    assert instance.reports()[0]["not_seeding"]["reason"] == "not_retained"
    assert instance.output.count(quirks.READ) == 1
    assert instance.answers() == expected.answers(model, prepare=prepare)


def test_all_ranks_offer_the_loaded_layout_if_one_must(checkpoint, forks, expected):
    model, prepare = checkpoint("llama"), with_quirk(quirks.rank_1_rewrites_in_place_every_time, "processed")
    seed = forks.seed(model, prepare=prepare, **options.TP2)
    replica = forks(model, prepare=prepare, **options.TP2)
    assert_forked(replica, "loaded", count=2)
    assert replica.answers() == seed.answers() == expected.answers(model, prepare=prepare, **options.TP2)


def test_a_replica_that_refuses_the_processed_layout_leads_others_to_the_loaded_one(checkpoint, forks):
    model, prepare = (
        checkpoint("llama"),
        with_quirk(quirks.post_processing_derives_from_the_batch, "processed"),
    )
    forks.seed(model, prepare=prepare)
    first = forks(model, prepare=prepare, max_num_seqs=2)
    assert_read_storage(first, "tensor_mismatch")
    second = forks(model, {"seeds": seed_urls(first)}, prepare=prepare, max_num_seqs=2)
    assert_forked(second, "loaded")
    answers = first.answers()
    assert second.answers() == answers
    second.close()
    # Whichever seed it tries first.
    third = forks(model, prepare=prepare, max_num_seqs=2)
    assert_forked(third, "loaded")
    assert third.answers() == answers


def seed_urls(instance):
    return [state["url"] for state in instance.rpc(status)]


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
