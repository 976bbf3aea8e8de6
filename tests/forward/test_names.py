"""Looking tailnet names up."""

import ipaddress
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.forward.tailnet_names import Directory
from containerboot.tailscale.tailnet import Dns, Peer, Record

DIRECTORY = Directory(
    peers={
        1: Peer(1, "DB.example.ts.net.", ("100.64.0.2/32", "fd7a::2/128"), ("100.100.0.1/32", "10.0.0.0/8")),
        2: Peer(2, "router.example.ts.net.", (), ("100.100.0.1/32", "fd7a:115c:a1e0:b1a:0:8::/96")),
    },
    dns=Dns(
        extra_records=(
            Record("web.example.ts.net", "100.100.0.1"),
            Record("unhosted.example.ts.net.", "10.0.0.1"),
            Record("db.example.ts.net.", "100.100.0.1"),
        )
    ),
)


VIA = ("fd7a:115c:a1e0:b1a:0:8:a02:9",)


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("db.EXAMPLE.ts.net", ("100.64.0.2", "fd7a::2")),
        ("web.example.ts.net.", ("100.100.0.1",)),
        ("unhosted.example.ts.net", ()),
        ("db", ()),
        ("10-2-0-9-via-8", VIA),
        ("10-2-0-9-via-010.example.ts.net.", VIA),
        ("10-2-0-9-via-0x8.tailscale.net", VIA),
        ("10-2-0-9-via-8.example.com", ()),
        ("10-2-0-9-via-7", ()),
        ("10-2-0-999-via-8", ()),
    ],
)
def test_lookup(name, found):
    assert DIRECTORY.lookup(name) == found


def test_a_short_name_gets_the_full_one_suggested():
    assert "Write db.example.ts.net" in DIRECTORY.why_not_found("db")


@given(
    st.text(max_size=20)
    | st.from_regex(r"(\d{1,4}-){4}via-[0-9x]{1,12}", fullmatch=True)
    | st.from_regex(r"([12]?[0-9]{1,2}-){4}via-(7|8|010|0x8)", fullmatch=True)
)
def test_any_name_gives_addresses_or_a_reason(name):
    """None of these names is a peer's, so only a 4via6 name of the routed site can be found."""
    match = re.fullmatch(r"(.*)-via-(?:8|00*10|0x0{0,7}8)", name)
    try:
        host = ipaddress.IPv4Address(match[1].replace("-", "."))
    except (TypeError, ValueError):
        assert DIRECTORY.lookup(name) == ()
        assert re.search(r"\. (Check|Write|Advertise) ", DIRECTORY.why_not_found(name))
    else:
        assert DIRECTORY.lookup(name) == (str(ipaddress.ip_address("fd7a:115c:a1e0:b1a:0:8::") + int(host)),)
