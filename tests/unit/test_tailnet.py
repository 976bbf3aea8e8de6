"""Folding the bus, and looking names up in the result."""

import ipaddress
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.model.names import Directory
from containerboot.model.tailnet import Dns, Peer, Record, State, Tailnet, fold, parse_message
from tests.support.strategies import few_addresses

SELF = {"ID": 99, "StableID": "n1", "Name": "me.ts.net.", "Addresses": ["100.64.0.1/32"]}


def folded(*messages):
    tailnet = Tailnet()
    for message in messages:
        tailnet = fold(tailnet, parse_message(json.dumps(message).encode()), keep_peers=True)
    return tailnet


@given(st.lists(st.tuples(st.integers(1, 5), st.none() | few_addresses), max_size=12))
def test_deltas_and_both_kinds_of_whole_map_fold_to_the_same_tailnet(changes):
    first = {"NetMap": {"SelfNode": SELF, "Peers": [{"ID": 1, "Name": "old."}]}}
    peers, deltas = {1: {"ID": 1, "Name": "old."}}, []
    for number, address in changes:
        if address:
            peers[number] = {"ID": number, "Name": f"p{number}.", "Addresses": [f"{address}/32"]}
            deltas.append({"PeersChanged": [peers[number]]})
        else:
            peers.pop(number, None)
            deltas.append({"PeersRemoved": [number]})
    older = {"NetMap": {"SelfNode": SELF, "Peers": list(peers.values()) or None}}
    newer = {"SelfChange": SELF, "PeersChanged": list(peers.values()) or None}
    assert folded(first, *deltas) == folded(first, older) == folded(first, newer)


def test_state_0_is_news_and_null_is_not():
    assert folded({"State": 6}, {"State": None, "Prefs": None}).state is State.Running
    assert folded({"State": 6}, {"State": 0}).state is State.NoState


def test_a_closed_slow_watch_is_no_refusal():
    assert folded({"ErrMessage": "IPN bus consumer fell behind; closing watch"}).refusal == ""
    assert folded({"ErrMessage": "invalid key"}).refusal == "invalid key"


DIRECTORY = Directory(
    Tailnet(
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


@given(st.text(max_size=20) | st.from_regex(r"(\d{1,4}-){4}via-[0-9x]{1,12}", fullmatch=True))
def test_any_name_gives_addresses_or_a_reason(name):
    assert all(map(ipaddress.ip_address, DIRECTORY.lookup(name)))
    assert DIRECTORY.why_not_found(name)
