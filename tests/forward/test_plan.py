"""The planners: rules, their claims, and flows."""

import json
import re
from fractions import Fraction

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from containerboot.base.addresses import family
from containerboot.base.errors import Fatal
from containerboot.forward.daemon_audit import MOST_LOOKS, looks_before_restart
from containerboot.forward.flows_plan import Flow, stale_flows
from containerboot.forward.plan import FirewallInputs, plan_firewall, spread
from containerboot.forward.ruleset import Forward, Ruleset, Target
from containerboot.forward.services import parse_egress, parse_ingress
from containerboot.forward.syntax import iptables_listing, nft_script
from containerboot.settings.read import parse_settings
from containerboot.tailscale.tailnet import Dns, Node
from tests.support.configs import egress_entry, ingress_entry, many_ingress
from tests.support.strategies import addresses, few_addresses

NODE = Node("n1", "me.ts.net.", ("100.64.0.1", "fd7a::1"))
KERNEL = {"TS_USERSPACE": "false", "KUBERNETES_SERVICE_HOST": "10.43.0.1", "POD_UID": "uid", "POD_IPS": "10.42.0.8"}
GROUP = parse_settings(KERNEL | {"TS_INGRESS_PROXIES_CONFIG_PATH": "/a", "TS_EGRESS_PROXIES_CONFIG_PATH": "/b"})


def plan(ingress, egress, nat_families=frozenset({4, 6}), in_force=None):
    files = {
        "ingress": parse_ingress(json.dumps(ingress).encode()),
        "egress": parse_egress(json.dumps(egress).encode()),
    }
    return plan_firewall(GROUP, nat_families, FirewallInputs(NODE, dns=Dns(), **files), in_force)


def route(rules, version, destination, protocol, port):
    """Walk the rules as the kernel does: the first match wins."""
    for rule in rules.forwards:
        if (
            family(rule.to) == version
            and rule.destination in (None, destination)
            and (rule.protocol, rule.port) in (("", 0), (protocol, port))
        ):
            return rule.to, rule.to_port or port
    return None


_names = st.text(max_size=6).map("NAME{}".format)
_ingress = st.dictionaries(_names, st.tuples(few_addresses, few_addresses).map(ingress_entry), max_size=5)
_egress_entries = st.builds(egress_entry, st.integers(10000, 10004), ip=few_addresses, target_port=st.integers(0, 3))
_egress = st.dictionaries(_names, _egress_entries, max_size=5)


@given(_ingress, _egress, st.sampled_from([{4}, {4, 6}]))
def test_every_claim_has_its_rules_and_every_other_entry_a_reason(ingress, egress, nat_families):
    planned = plan(ingress, egress, nat_families)
    in_claims, out_claims = json.loads(msgspec.json.encode([planned.ingress, planned.egress]))
    without_rules = {name for name, entry in out_claims.items() if not entry["tailnetTargetIPs"]}
    assert all(f"egress {name}" in planned.problems for name in without_rules)
    out_claims = {name: entry for name, entry in out_claims.items() if name not in without_rules}
    for name, entry in in_claims.items():
        assert entry == ingress[name]
        for mapping in entry.values():
            to = mapping["ClusterIP"]
            assert route(planned.rules, family(to), mapping["TailscaleServiceIP"], "tcp", 80) == (to, 80)
    for name, entry in out_claims.items():
        to = egress[name]["tailnetTarget"]["ip"]
        assert entry["ports"] == egress[name]["ports"]
        assert Target(to, NODE.addresses[family(to) == 6]) in planned.rules.targets
        for port in entry["ports"]:
            assert route(planned.rules, family(to), "pod", port["protocol"].lower(), port["matchPort"]) == (
                to,
                port["targetPort"],
            )
    assert len(in_claims) + len(out_claims) + len(planned.problems) == len(ingress) + len(egress)


@given(_ingress, _egress, st.sampled_from([{4}, {4, 6}]))
def test_no_rule_mixes_families_or_holds_a_name(ingress, egress, nat_families):
    rules = plan(ingress, egress, nat_families).rules
    for rule in rules.forwards:
        assert family(rule.to) == family(rule.destination or rule.to) in nat_families & rules.clamped
    for line in iptables_listing(rules) + nft_script(rules):
        assert re.fullmatch(r'[\w !"&(),.:;=\[\]{|}-]*', line)
        assert "NAME" not in line


@given(st.permutations(list(many_ingress(6, dual_stack=True).items())))
def test_the_order_of_a_file_never_changes_the_plan(entries):
    assert plan(dict(entries), {}) == plan(many_ingress(6, dual_stack=True), {})


def test_a_new_entry_cannot_take_the_port_of_one_in_force():
    working = {"z": egress_entry(10001, ip="100.64.0.5")}
    planned = plan({}, {"a": egress_entry(10001, ip="100.64.0.6")} | working, in_force=plan({}, working).rules)
    assert {rule.name for rule in planned.rules.forwards} == {"z"}


def test_a_service_whose_name_is_not_found_is_claimed_with_no_address_unless_its_port_is_taken():
    lost = {name: egress_entry(port, fqdn="typo.ts.net") for name, port in (("alone", 10001), ("clash", 10002))}
    planned = plan({}, lost | {"good": egress_entry(10002, ip="100.64.0.5")})
    assert {name: claim.addresses for name, claim in planned.egress.items()} == {"alone": None, "good": ("100.64.0.5",)}
    assert planned.problems.keys() == {"egress alone", "egress clash"}


@given(addresses, st.frozensets(addresses, max_size=8))
def test_each_usable_backend_gets_an_equal_share(own, backends):
    shares, left = {}, Fraction(1)
    for rule in spread("db", own, backends):
        shares[rule.to] = left / rule.every
        left -= shares[rule.to]
    usable = {backend for backend in backends if family(backend) == family(own)}
    assert shares == {backend: Fraction(1, len(usable)) for backend in usable}


def test_unknown_is_not_empty():
    known = FirewallInputs(NODE, dns=Dns(), ingress=parse_ingress(b""), egress=parse_egress(b""))
    assert plan_firewall(GROUP, {4}, known).rules.forwards == ()
    for unknown in ({"ingress": None}, {"egress": None}, {"dns": None}):
        assert plan_firewall(GROUP, {4}, replace(known, **unknown)) is None


def test_a_single_target_that_is_not_visible_gets_no_forward_and_one_of_a_missing_family_is_fatal():
    known = FirewallInputs(replace(NODE, addresses=("fd7a::1",)), dns=Dns())
    plan = plan_firewall(parse_settings(KERNEL | {"TS_TAILNET_TARGET_FQDN": "db.ts.net"}), {4, 6}, known)
    assert (plan.lacks_target, plan.rules.forwards) == (True, ())
    with pytest.raises(Fatal, match="no usable IPv4 address"):
        plan_firewall(parse_settings(KERNEL | {"TS_DEST_IP": "10.0.0.1"}), {4, 6}, known)


@given(few_addresses, few_addresses, st.booleans(), st.booleans())
def test_a_flow_is_stale_just_when_the_rules_would_send_it_elsewhere(went_to, goes_to, is_ours, is_removed):
    old = Ruleset("t", (Forward("a", went_to, "100.100.0.1"),))
    new = Ruleset("t", () if is_removed else (Forward("a", goes_to, "100.100.0.1"),))
    flow = Flow("100.64.0.9", 5, "100.100.0.1", 53, went_to, 53, "10.42.0.8", answered=True)
    unrelated = replace(flow, destination="10.43.0.10")
    stale = list(stale_flows([flow, unrelated], old, new, NODE.addresses, lambda _: is_ours))
    assert stale == ([flow] if (is_removed or went_to != goes_to) and not is_ours else [])


def test_a_rule_for_all_traffic_spares_wireguards_own_flows():
    rules = Ruleset("t", (Forward("a", "100.64.0.5"),), (Target("100.64.0.5", "100.64.0.1"),))
    wireguard = Flow("10.42.0.9", 5, "10.42.0.8", 41641, "10.42.0.8", 41641, "10.42.0.9", answered=True)
    old_source = Flow("10.42.0.9", 5, "10.42.0.8", 53, "100.64.0.5", 53, "100.64.0.77", answered=True)
    assert list(stale_flows([wireguard, old_source], None, rules, NODE.addresses, lambda _: False)) == [old_source]


@given(st.integers(0, 40), st.booleans())
def test_restarts_that_do_not_help_grow_rarer_and_those_for_a_flush_never_end(restarts, has_worked):
    now, later = (looks_before_restart(each, has_worked=has_worked) for each in (restarts, restarts + 1))
    assert 2 <= now <= later
    assert later <= MOST_LOOKS or not has_worked
