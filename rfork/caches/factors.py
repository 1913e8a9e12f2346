"""The factors of a key for compiled code. They travel in a set's labels, so that a miss can name its cause."""

import json
from collections.abc import Mapping
from itertools import count, islice, takewhile

from rfork.errors import ForkError, Reason
from rfork.protocol.configs import flattened, parse_config
from rfork.protocol.identity import digest_of, mismatch

Factors = dict[str, str]
"""Each value as JSON, by a dotted name."""

DIGESTS = "digest of "
"""Begins the name of a factor that stands for many. It is named only if none of the others explains a miss."""

_LABEL = "factors-v1 {}"
_LABEL_LENGTH, _MAX_LABELS = 4096, 60
_LONGEST_VALUE = 100
_MAX_NAMED = 8


def factors_of(values: Mapping[str, object]) -> Factors:
    """Flatten nested values, and those that are mappings in JSON, into factors."""
    nested = {
        name: (isinstance(value, str) and parse_config(value)) or value for name, value in values.items()
    }
    return {
        name: text if len(text) <= _LONGEST_VALUE else f"{text[:60]}... {digest_of(text)[:16]}"
        for name, text in flattened(nested).items()
    }


def as_labels(factors: Factors) -> dict[str, str]:
    """Return the labels that hold these factors, or none if they are too many."""
    text = json.dumps(factors, separators=(",", ":"))
    pieces = [text[start : start + _LABEL_LENGTH] for start in range(0, len(text), _LABEL_LENGTH)]
    return {_LABEL.format(n): piece for n, piece in enumerate(pieces)} if len(pieces) <= _MAX_LABELS else {}


def explain_miss(ours: Factors, labels: Mapping[str, str]) -> ForkError:
    """Return the error that names the factors in which a peer's graphs differ, with both values."""
    names = takewhile(labels.__contains__, map(_LABEL.format, count()))
    theirs = {
        name: str(value) for name, value in (parse_config("".join(labels[n] for n in names)) or {}).items()
    }
    differing = [name for name in ours | theirs if theirs and ours.get(name) != theirs.get(name)]
    telling = [name for name in differing if not name.startswith(DIGESTS)] or differing
    if not telling:
        return ForkError(
            Reason.IDENTITY_MISMATCH, "a peer's graphs are for another model, and it does not say which"
        )
    return mismatch({name: (ours.get(name), theirs.get(name)) for name in islice(telling, _MAX_NAMED)})
