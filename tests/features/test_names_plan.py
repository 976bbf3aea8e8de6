"""The resolver's pure parts. dnspython is the judge of its messages."""

import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.reversename
import dns.rrset
import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.addresses import Endpoint
from containerboot.features.names import wire
from containerboot.features.names.plan import Policy, Tunnel, View, Way, parents_to_check, parse_network, ways_for
from containerboot.features.names.wire import as_name

DOCKER = "nameserver 127.0.0.11\nsearch office.example\n\n# ExtServers: [host(127.0.0.53)]\n# Overrides: []\n"
DOCKER_WITH_DNS = "nameserver 127.0.0.11\n# ExtServers: [9.9.9.9]\n# Overrides: [nameservers]\n"
PODMAN = "search dns.podman office.example\nnameserver 10.89.0.1\n"
POD = "search shop.svc.k8s.test svc.k8s.test k8s.test office.example\nnameserver 10.96.0.10\noptions ndots:5\n"
TUNNEL = Tunnel(peer_apis=(Endpoint("100.64.0.1", 1),))

labels = st.lists(st.binary(min_size=1, max_size=63), max_size=3)
queries = st.builds(
    lambda name, kind, payload: dns.message.make_query(dns.name.Name([*name, b""]), kind, payload=payload, id=7),
    labels,
    st.sampled_from(["A", "AAAA", "TXT", "DS"]),
    st.none() | st.integers(0, 65535),
)
views = st.builds(
    View,
    is_closed=st.just(True),
    accepts_dns=st.booleans(),
    tailscaled=st.sampled_from([None, "100.100.100.100"]),
    tailnet_domains=st.just(frozenset({as_name("lab.ts.net")})),
    has_tailnet_resolvers=st.booleans(),
    has_exit_node=st.booleans(),
    tunnel=st.sampled_from([None, TUNNEL]),
)


def policy(resolv_conf, view, *suffixes):
    return Policy(
        parse_network(resolv_conf), view, frozenset(map(as_name, suffixes)), ("172.20.0.0/16", "fd00::/64"), True
    )


def ways(name, of, kind=wire.Type.A, **options):
    return ways_for(wire.ask_for(as_name(name), kind), of, **{"is_ours": False, **options})


@given(queries)
def test_a_query_is_read_as_dnspython_reads_it_and_each_reply_answers_it(sent):
    query = wire.parse_query(sent.to_wire())
    (question,) = sent.question
    assert (query.name, query.type) == (question.name.canonicalize().labels[:-1], question.rdtype)
    assert (query.udp_bytes, query.has_edns) == (max(sent.payload, 512), sent.edns == 0)
    denial = dns.message.from_wire(wire.reply(query, wire.Code.NO_SUCH_NAME))
    assert sent.is_response(denial) and (denial.rcode(), denial.edns) == (dns.rcode.NXDOMAIN, sent.edns)
    assert wire.is_answer_to(dns.message.make_response(sent).to_wire(), query) and not wire.is_answer_to(
        query.message, query
    )
    assert dns.message.from_wire(wire.fit_for_udp(bytes(65536), query)).flags & dns.flags.TC
    assert dns.message.from_wire(wire.with_unknown_signature(query).message, keyring=False).had_tsig


@given(queries, st.integers(0, 300), st.binary(max_size=8), st.booleans())
def test_a_damaged_message_is_a_query_or_gets_a_complaint_that_gets_none(sent, at, damage, is_cut):
    message = sent.to_wire()
    message = message[:at] + damage + (b"" if is_cut else message[at + len(damage) :])
    try:
        query = wire.parse_query(message)
    except ValueError:
        complaint = wire.complaint(message)
        assert len(complaint) <= len(message) and wire.complaint(complaint) == b""
    else:
        assert wire.is_answer_to(wire.reply(query, wire.Code.FAILED), query)


def test_another_names_addresses_answer_a_query():
    short, long = wire.ask_for(as_name("db"), wire.Type.A), wire.ask_for(as_name("db.svc.test"), wire.Type.A)
    answer = dns.message.make_response(dns.message.from_wire(long.message))
    answer.answer = [
        dns.rrset.from_text("db.svc.test.", 5, "IN", "CNAME", "a.test."),
        dns.rrset.from_text("a.test.", 5, "IN", "A", "10.0.0.1"),
    ]
    assert (
        str(dns.message.from_wire(wire.reply_with_records_of(short, long, answer.to_wire())).answer[0])
        == "db. 5 IN A 10.0.0.1"
    )
    assert wire.code_of(wire.reply_with_records_of(short, long, answer.to_wire()[:-2])) == wire.Code.FAILED


@given(views, st.sampled_from([DOCKER, PODMAN, POD, ""]), st.sampled_from(["", ".office.example", ".k8s.test.evil"]))
def test_behind_the_switch_no_public_name_goes_where_it_could_leave_outside_the_tunnel(view, resolv_conf, ending):
    found = ways(f"secret.example.com{ending}", policy(resolv_conf, view))
    assert Way.CONTAINER not in found and Way.DOCKER_FROM_HERE not in found
    assert view.tunnel or not {Way.TAILSCALED, Way.TUNNEL} & {*found}


@given(views)
def test_the_networks_own_names_go_to_its_server_whatever_the_tunnel_does(view):
    for resolv_conf, name in (
        (DOCKER, "db"),
        (DOCKER, "nas.home.arpa"),
        (DOCKER, "3.0.20.172.in-addr.arpa"),
        (DOCKER, dns.reversename.from_address("fd00::3").to_text()),
        (PODMAN, "db.dns.podman"),
        (POD, "DB.data.svc.k8s.test"),
    ):
        assert Way.CONTAINER in ways(name, policy(resolv_conf, view, "home.arpa"))[:2]


@pytest.mark.parametrize(
    ("resolv_conf", "name", "options", "expected"),
    [
        (DOCKER, "db.internal", {}, [Way.DOCKER_ALONE, Way.TUNNEL]),
        (DOCKER, "example.com", {"was_public": True}, [Way.TUNNEL, Way.DOCKER_ALONE]),
        (DOCKER, "com", {"kind": wire.Type.DS}, [Way.TUNNEL]),
        (DOCKER, "8.8.8.8.in-addr.arpa", {"kind": 12}, [Way.TUNNEL]),
        (DOCKER, "example.com", {"is_ours": True}, [Way.CONTAINER]),
        (DOCKER_WITH_DNS, "example.com", {}, [Way.DOCKER_FROM_HERE]),
    ],
)
def test_under_docker(resolv_conf, name, options, expected):
    assert ways(name, policy(resolv_conf, View(True, False, tunnel=TUNNEL)), **options) == expected


@pytest.mark.parametrize(
    ("name", "parents"),
    [
        ("db.shop.svc.k8s.test", []),
        ("www.example.com.svc.k8s.test", ["com.svc.k8s.test", "example.com.svc.k8s.test"]),
        ("_http._tcp.db.shop.svc.k8s.test", ["db.shop.svc.k8s.test"]),
        ("10-0-0-1.shop.pod.k8s.test", []),
        ("example.com.office.example", ["com.office.example"]),
        ("a.b.home.arpa", []),
    ],
)
def test_a_name_that_may_be_a_clients_guess_is_revealed_label_by_label(name, parents):
    assert [*parents_to_check(as_name(name), policy(POD, View(True, False)))] == [*map(as_name, parents)]


@given(st.text())
def test_any_text_is_a_resolv_conf_and_an_untidy_one_means_what_the_tidy_one_means(text):
    assert parse_network(f"#{text.replace(chr(10), ' ')}\n{POD}") == parse_network(POD)
    assert parse_network(POD.replace(" ", " \t").replace("\n", "\r\n")) == parse_network(POD)
    assert len(parse_network(text).servers) <= text.count("nameserver")
