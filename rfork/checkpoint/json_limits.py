"""Limits on the JSON in a checkpoint, so that parsing a damaged file takes little time and memory."""

import re

import numpy

MAX_JSON_BYTES = 100_000_000
"""The safetensors library's limit for a header. The largest public indexes have less than half of this."""

_MAX_DEPTH = 127  # Also the library's.
_MAX_VALUES = 6_000_000  # A tensor takes about 10.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def check_json_limits(text: bytes) -> None:
    """Raise ValueError if the text has too many values or is nested too deeply. It need not be valid JSON."""
    structure, strings = _STRING.subn(b"", text, _MAX_VALUES)
    if max(strings, sum(map(structure.count, b",[{"))) >= _MAX_VALUES:
        raise ValueError(f"it has {_MAX_VALUES:,} values or more")
    brackets = structure.translate(None, _NOT_BRACKETS)[: 2 * _MAX_VALUES]
    steps = numpy.frombuffer(brackets.translate(bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")), numpy.int8)
    if steps.cumsum(dtype=numpy.int32).max(initial=0) > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
