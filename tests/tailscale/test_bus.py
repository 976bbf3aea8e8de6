"""Folding each form of the bus."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.tailscale.generations import Generation
from containerboot.tailscale.generations.news import parse_news
from containerboot.tailscale.tailnet import Node, State, Tailnet, after_news
from tests.support.strategies import few_addresses

SELF = {"ID": 99, "StableID": "n1", "Name": "me.ts.net.", "Addresses": ["100.64.0.1/32"]}


def folded(*messages):
    tailnet = Tailnet()
    for message in messages:
        tailnet = after_news(tailnet, parse_news(json.dumps(message).encode()), keep_peers=True)
    return tailnet


def in_map(number, name, address, routes=()):
    prefix = f"{address}/{128 if ':' in address else 32}"
    return {"ID": number, "StableID": f"n{number}", "Name": name, "Addresses": [prefix]} | (
        {"AllowedIPs": list(routes)} if routes else {}
    )


def in_status(node):
    addresses = [prefix.partition("/")[0] for prefix in node["Addresses"]]
    fields = {"NodeID": node["ID"], "ID": node["StableID"], "DNSName": node["Name"], "TailscaleIPs": addresses}
    return fields | {"InNetworkMap": True} | {key: node[key] for key in node.keys() & {"AllowedIPs"}}


@given(
    st.lists(st.tuples(st.integers(1, 5), st.none() | few_addresses, st.lists(st.just("10.0.0.0/8"), max_size=1))),
    st.sampled_from([None, ["me.ts.net"]]),
    st.sampled_from([None, [{"Name": "web.ts.net.", "Value": "100.100.0.1"}]]),
)
def test_each_form_of_the_bus_folds_to_the_same_tailnet(changes, domains, records):
    dns = {"CertDomains": domains, "ExtraRecords": records}
    peers, deltas = {1: in_map(1, "old.", "100.64.0.9")}, []
    first = {"NetMap": {"SelfNode": SELF, "Peers": list(peers.values()), "DNS": dns}}
    for number, address, routes in changes:
        if address:
            peers[number] = in_map(number, f"p{number}.", address, routes)
            deltas.append({"PeersChanged": [peers[number]]})
        else:
            peers.pop(number, None)
            deltas.append({"PeersRemoved": [number]})
    listed = list(peers.values()) or None
    by_key = {f"nodekey:{number}": in_status(peer) for number, peer in peers.items()}
    only_in_engine = {"nodekey:0": {"NodeID": 0, "ID": "", "TailscaleIPs": None, "InNetworkMap": False}}
    forms = [
        [first, *deltas],
        [first, {"NetMap": {"SelfNode": SELF, "Peers": listed, "DNS": dns}}],
        [first, {"SelfChange": SELF, "PeersChanged": listed}],
        [first, {"SelfChange": SELF, "PeersChanged": listed, "PeersRemoved": list({1} - peers.keys())}],
        [{"InitialStatus": {"Self": in_status(SELF), "Peer": by_key or None, **dns}}],
        [{"InitialStatus": {"Self": in_status(SELF), "Peer": by_key | only_in_engine, **dns}}],
    ]
    expected, *others = (folded(*form) for form in forms)
    assert others == [expected] * len(others)
    assert (expected.node, expected.peers.keys()) == (Node("n1", "me.ts.net.", ("100.64.0.1",)), peers.keys())


def test_a_status_from_before_the_first_map_leaves_the_node_and_its_names_unknown():
    status = {"Self": {"ID": "", "NodeID": 0, "TailscaleIPs": None, "InNetworkMap": False}, "CertDomains": None}
    assert folded({"State": 0, "InitialStatus": status}) == Tailnet()


@pytest.mark.parametrize(
    ("capability", "mask"), [(131, 142), (138, 142), (141, 16518), (142, 16518), (152, 16518), (999, 16518)]
)
def test_each_release_gets_a_watch_that_it_accepts(capability, mask):
    assert [Generation(capability).watch_mask(peers=peers) for peers in (False, True)] == [mask, mask + 4096]


def test_state_0_is_news_and_null_is_not():
    assert folded({"State": 6}, {"State": None, "Prefs": None}).state is State.Running
    assert folded({"State": 6}, {"State": 0}).state is State.NoState


def test_a_closed_slow_watch_is_no_refusal():
    assert folded({"ErrMessage": "IPN bus consumer fell behind; closing watch"}).refusal == ""
    assert folded({"ErrMessage": "invalid key"}).refusal == "invalid key"


FAILING, WELL = {"Health": {"Warnings": {"login-state": {"Text": "it failed"}}}}, {"Health": {"Warnings": None}}


@given(st.permutations([FAILING, {"ErrMessage": "node registration rate limited; will retry after 5s"}]))
def test_a_rate_limit_is_no_refusal(messages):
    assert folded(*messages).rate_limit
    assert not folded(*messages).is_logged_out
    assert not folded(*messages, WELL).rate_limit


@given(st.permutations([FAILING, {"ErrMessage": "invalid key"}]))
def test_a_refusal_holds_on_a_cached_map_until_a_login_works(messages):
    cached = {"State": 6, "SelfChange": SELF}
    assert folded(cached, *messages, {"Prefs": {}}).is_logged_out
    assert folded(cached, *messages).running_node is None
    assert folded(cached, *messages, WELL, FAILING).running_node  # That second failure is an outage.
