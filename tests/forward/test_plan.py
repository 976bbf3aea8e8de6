"""The planners: rules, claims, the Secret's keys, flows, serve config and certificates."""

import json
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from containerboot.base.addresses import family
from containerboot.base.errors import Fatal
from containerboot.forward.plan import plan_firewall, spread
from containerboot.forward.ruleset import Flow, Forward, Ruleset, Target
from containerboot.forward.services import parse_egress, parse_ingress
from containerboot.forward.stale_flows import stale_flows
from containerboot.forward.syntax import iptables_listing, nft_script
from containerboot.kube.plan import plan_reset, plan_secret, state_is_whole
from containerboot.run.health import pending, why_unhealthy
from containerboot.run.snapshot import FirewallPlan, Hold, ServePlan, Snapshot
from containerboot.serve.model import parse_serve
from containerboot.serve.plan import certificate_delay_seconds, certificate_domains, plan_serve
from containerboot.settings.model import parse_settings
from containerboot.tailscale.tailnet import Dns, Node, State, Tailnet
from tests.support.configs import egress_entry, ingress_entry, many_ingress, site
from tests.support.strategies import addresses, few_addresses

NODE = Node("n1", "me.ts.net.", ("100.64.0.1", "fd7a::1"))
RUNNING = Tailnet(State.Running, NODE, dns=Dns(("me.ts.net",)))
KERNEL = {"TS_USERSPACE": "false", "KUBERNETES_SERVICE_HOST": "10.43.0.1", "POD_UID": "uid", "POD_IPS": "10.42.0.8"}
GROUP = parse_settings(KERNEL | {"TS_INGRESS_PROXIES_CONFIG_PATH": "/a", "TS_EGRESS_PROXIES_CONFIG_PATH": "/b"})


def plan(ingress, egress, nat_families=frozenset({4, 6}), **facts):
    files = {
        "ingress": parse_ingress(json.dumps(ingress).encode()),
        "egress": parse_egress(json.dumps(egress).encode()),
    }
    return plan_firewall(GROUP, nat_families, Snapshot(tailnet=RUNNING, **files, **facts))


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
    in_claims = json.loads(planned.ingress_status).get("configs", {})
    out_claims = json.loads(planned.egress_status)["services"] or {}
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
    planned = plan({}, {"a": egress_entry(10001, ip="100.64.0.6")} | working, firewall=plan({}, working))
    assert {rule.name for rule in planned.rules.forwards} == {"z"}


@given(st.integers(40, 2000))
def test_as_many_claims_as_fit_are_made_and_all_rules_stay(room):
    planned = plan(many_ingress(20), {}, status_room_bytes=room)
    claimed = len(json.loads(planned.ingress_status).get("configs", {}))
    assert len(planned.ingress_status) <= room
    assert claimed == 20 or len(plan(many_ingress(claimed + 1), {}).ingress_status) > room
    assert len(planned.rules.forwards) == 20
    assert ("ingress" in planned.problems) == (claimed < 20)


@given(addresses, st.frozensets(addresses, max_size=8))
def test_each_usable_backend_gets_an_equal_share(own, backends):
    shares, left = {}, Fraction(1)
    for rule in spread("db", own, backends):
        shares[rule.to] = left / rule.every
        left -= shares[rule.to]
    usable = {backend for backend in backends if family(backend) == family(own)}
    assert shares == {backend: Fraction(1, len(usable)) for backend in usable}


def test_unknown_is_not_empty():
    known = Snapshot(tailnet=RUNNING, ingress=parse_ingress(b""), egress=parse_egress(b""))
    assert plan_firewall(GROUP, {4}, known).rules.forwards == ()
    for unknown in ({"ingress": None}, {"egress": None}, {"tailnet": None}, {"tailnet": replace(RUNNING, dns=None)}):
        assert plan_firewall(GROUP, {4}, replace(known, **unknown)) is None


def test_a_single_target_that_is_not_visible_holds_and_one_of_a_missing_family_is_fatal():
    snapshot = Snapshot(tailnet=replace(RUNNING, node=replace(NODE, addresses=("fd7a::1",))))
    assert isinstance(
        plan_firewall(parse_settings(KERNEL | {"TS_TAILNET_TARGET_FQDN": "db.ts.net"}), {4, 6}, snapshot), Hold
    )
    with pytest.raises(Fatal, match="no usable IPv4 address"):
        plan_firewall(parse_settings(KERNEL | {"TS_DEST_IP": "10.0.0.1"}), {4, 6}, snapshot)


_snapshots = st.builds(
    Snapshot,
    tailnet=st.none()
    | st.builds(Tailnet, state=st.sampled_from(State), node=st.sampled_from([NODE, replace(NODE, fqdn="new.")])),
    firewall=st.sampled_from([None, FirewallPlan(Ruleset("t"), NODE, b"in", b"out")]),
    serve=st.sampled_from([None, ServePlan(None, "no-https")]),
)


@given(_snapshots)
def test_the_secret_and_health_claim_only_what_a_receipt_proves(snapshot):
    fields = plan_secret(GROUP, 131, snapshot)
    is_up = bool(snapshot.firewall and snapshot.tailnet and snapshot.tailnet.state is State.Running)
    assert fields["device_fqdn"] == (b"me.ts.net." if is_up else None)
    assert (fields["device_ips"] is not None) == is_up == (not why_unhealthy(snapshot))
    assert is_up == (not list(pending(GROUP, snapshot, secret_is_behind=False)))
    assert fields["ingress-config.json"] == (snapshot.firewall and b"in")
    assert fields["https_endpoint"] == (snapshot.serve and b"no-https")
    assert fields.get("device_id", b"kept") is not None


@pytest.mark.parametrize(("key", "is_removed"), [("new", True), ("failed", False), ("", False)])
def test_the_reissue_marker_goes_only_when_there_is_a_new_key(key, is_removed):
    assert ("reissue_authkey" in plan_reset(GROUP, 131, {"reissue_authkey": b"failed"}, key)) == is_removed


@given(st.sets(st.sampled_from(["_machinekey", "_current-profile", "_profiles", "profile-ab"])))
def test_state_is_whole_with_all_of_a_login_or_none(keys):
    assert state_is_whole(dict.fromkeys([*keys, "device_id"], b"")) == (len(keys) in (0, 4))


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


@given(st.lists(st.sampled_from(["a.ts.net", "b.ts.net"]), unique=True), st.sampled_from([80, 443]))
def test_https_is_served_under_the_first_cert_domain_or_declined(domains, port):
    config = parse_serve(json.dumps(site("10.0.0.1", port=port)).encode())
    planned = plan_serve(Snapshot(tailnet=replace(RUNNING, dns=Dns(tuple(domains))), serve_file=config))
    endpoint = domains[0] if domains else "no-https"
    assert planned.https_endpoint == endpoint
    assert (planned.config and planned.config.document) == (
        site("10.0.0.1", endpoint, port) if domains or port == 80 else None
    )


def test_only_services_on_443_or_with_tls_need_certificates():
    services = {
        "a": site("x", "me.ts.net", 443),
        "b": site("x", "b.ts.net"),
        "c": {"TCP": {"5": {"TerminateTLS": "c.ts.net"}}},
    }
    config = parse_serve(json.dumps(site("x", "top.ts.net", 443) | {"Services": services}).encode())
    assert certificate_domains(Snapshot(tailnet=RUNNING, serve=ServePlan(config, None))) == {
        "me.ts.net": True,
        "c.ts.net": False,
    }


def test_certificate_back_off():
    assert [certificate_delay_seconds(failures) for failures in range(6)] == [86400, 60, 600, 6000, 86400, 86400]
