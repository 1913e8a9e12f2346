"""Identities, offers and raw requests for the planner's tests. No test connects to these seeds."""

import itertools
import uuid

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rfork.protocol.identity import Identity
from rfork.protocol.messages import Offer, Status

_ports = itertools.count(2000)


def new_url():
    return f"http://127.0.0.1:{next(_ports)}"


def new_identity(**traits):
    return Identity(content=uuid.uuid4().hex, traits=traits)


def versioned(*contents):
    """Identities that share a key."""
    version = uuid.uuid4().hex
    return [Identity(content=content, weights_version=version) for content in contents]


def offer_of(identity, **fields):
    usual = {"model": "m", "rank": 0, "layout": "module", "complete": True, "bytes": 1, "max_readers": 4}
    digests = {"generation": "0" * 32, "fingerprint": "0" * 32}
    return Offer(identity=identity, transports=["stream"], **usual | digests | fields)


def status_of(identity, url=None, **fields):
    return Status(url=url or new_url(), offers=[offer_of(identity, **fields)])


def http_to(url, **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=10, **{"verify": False} | options)


def metrics_of(http):
    """Each sample's value, by its name and then its label values."""
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
