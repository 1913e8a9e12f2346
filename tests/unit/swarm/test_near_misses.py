"""Which seeds of no use are worth an alert."""

import pytest

from rfork.protocol.identity import ContentNames, Identity
from rfork.protocol.messages import Offer
from rfork.swarm.failures import Seeker

TRAITS = {"layout": "loaded", "architecture": "Llama", "role": "target", "dtype": "bf16", "tp_size": "2"}
OURS = Identity(content="hub:a", traits=TRAITS | {"tp_rank": "0", "content_rule": "2"})


def why_not(model="org/m", content="hub:a", version=None, commit="a", has_origin=True, **traits):
    traits = {name: value for name, value in (OURS.traits | traits).items() if value}
    theirs = Identity(content=content, weights_version=version, traits=traits)
    names = ContentNames(origins=(f"commit:{commit}",) if commit else ())
    offer = Offer.model_construct(identity=theirs, model=model, layout=traits["layout"], content_names=names)
    seeker = Seeker("org/m", ContentNames(origins=("commit:a",)), has_origin)
    return seeker.why_not(OURS, offer, OURS.differences(theirs))


@pytest.mark.parametrize(
    ("seed", "words"),
    [
        (
            {"model": "org/q", "content": "hub:b", "architecture": "Qwen", "dtype": "f16"},
            "another model, org/q",
        ),
        ({"model": "org/tuned", "content": "hub:b", "dtype": "f16"}, "other weights, org/tuned"),
        ({"role": "draft"}, "another model"),
        ({"layout": "checkpoint", "architecture": None, "role": None, "dtype": None}, "checkpoint layout"),
        ({"content": "hub:b", "commit": "b"}, "another version, b"),
        ({"content": "hub:b", "commit": None, "version": "v1"}, "another version, v1"),
        ({"tp_rank": "1"}, "another rank"),
    ],
)
def test_an_offer_of_another_model_is_reported_as_no_seed(seed, words):
    error = why_not(**seed)
    assert error.reason == "no_seed" and words in error.detail and len(error.differences) <= 2


@pytest.mark.parametrize(
    ("seed", "remedy"),
    [
        ({"dtype": "f16"}, "make each field named equal"),
        ({"model": "/a/copy", "tp_size": "4", "tp_rank": "3"}, "make each field named equal"),
        ({"layout": "processed"}, "make each field named equal"),
        ({"version": "v1"}, "make each field named equal"),
        ({"content": "hub:b", "commit": None}, "replaced on purpose"),
        ({"content": "hub:b", "commit": "b", "has_origin": False}, "replaced on purpose"),
        ({"content_rule": None}, "upgrade"),
    ],
)
def test_a_near_miss_has_the_remedy_of_its_case(seed, remedy):
    error = why_not(**seed)
    assert error.reason == "identity_mismatch" and remedy in str(error.detached())


def test_a_version_is_the_label_or_the_commit_or_a_digest():
    at_commit = ContentNames(origins=("hub:1", f"commit:{'c' * 40}"))
    assert Identity(content="hub:1", weights_version="v1").model_version(at_commit) == "v1"
    assert OURS.model_version(at_commit) == "c" * 12
    assert OURS.model_version(ContentNames(sha256="sha256:0123456789")) == "files-012345"
    assert Identity(content="named").model_version(ContentNames()) == ""
