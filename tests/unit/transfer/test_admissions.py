"""The kernel's filter on a listening socket, tried from several loopback addresses."""

import ipaddress
import socket

import pytest

from rfork.transfer.admissions import Admissions, attach_filter


@pytest.fixture
def listener():
    with socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True) as listener:
        yield listener


def reaches(listener, source):
    with socket.socket(socket.AF_INET6 if ":" in source else socket.AF_INET) as client:
        client.settimeout(0.2)
        client.bind((source, 0))
        return client.connect_ex(("::1" if ":" in source else "127.0.0.1", listener.getsockname()[1])) == 0


@pytest.mark.parametrize("own", ["127.0.0.5", "::1"])
def test_only_a_listed_address_gets_through(listener, own):
    # Each of the IPv6 ones differs from ::1 in one word.
    others = ["1::1", "0:0:1::1", "::1:0:1", "::2", "127.0.0.4", *(f"10.0.0.{n}" for n in range(250))]
    for listed in (others, [*others, own], [own, *others]):
        assert attach_filter([listener.fileno()], list(map(ipaddress.ip_address, listed)))
        assert reaches(listener, own) == (own in listed)


def test_an_address_stays_until_its_last_admission_ends(listener):
    admissions = Admissions()
    assert admissions.guard([listener.fileno()])
    dismissals = [admissions.admit("127.0.0.5", "a.name") for _ in range(2)]
    admissions.admit_for(0, "127.0.0.5")
    for end in (*dismissals, admissions.expire):
        assert (reaches(listener, "127.0.0.5"), reaches(listener, "127.0.0.6")) == (True, False)
        end()
    assert not reaches(listener, "127.0.0.5")


def test_a_filter_that_overflows_admits_nobody(listener):
    admissions = Admissions()
    admissions.guard([listener.fileno()])
    admissions.admit("127.0.0.5")
    dismiss = admissions.admit(*(f"fd00::{n:x}" for n in range(1000)))
    assert not reaches(listener, "127.0.0.5")
    dismiss()
    assert reaches(listener, "127.0.0.5")
