"""The parsers of files and of tailscaled's bus."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.model.certificate import expiry
from containerboot.model.daemon_config import choose_config_file, parse_daemon_config
from containerboot.model.documents import parse_document
from containerboot.model.errors import Refused, Transient
from containerboot.model.generations import parse_news
from containerboot.model.ruleset import Flow, parse_flow
from containerboot.model.serve import likely_mistakes, parse_serve
from containerboot.model.services import parse_egress, parse_ingress
from containerboot.model.snapshot import ServePlan, Snapshot
from containerboot.model.tailnet import Tailnet, fold
from containerboot.plan.serve import certificate_domains, stepping_stone
from tests.support.configs import egress_entry, ingress_entry, site
from tests.support.strategies import damaged, documents

SERVE = site("10.0.0.1") | {"Services": {"svc:a": site("10.0.0.2", "a.ts.net", 443)}}
INGRESS = ingress_entry(("100.100.0.1", "10.0.0.1"), ("fd7a::1", "fd00::1"))
EGRESS = egress_entry(10001, fqdn="db.ts.net")


def encoded(value):
    return json.dumps(value).encode()


@given(
    documents,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", ' // a "b\n', " /* ,] */\n"]),
)
def test_v6_encodings_comments_and_trailing_commas_change_nothing(value, encoding, line_end):
    lines = json.dumps({"url": "http://a/*b*/,]", "value": value}, indent=1, ensure_ascii=False).split("\n")
    with_commas = [line if line.endswith((",", "{", "[")) else f"{line}," for line in lines[:-1]]
    text = line_end.join([*with_commas, lines[-1], ""])
    assert parse_document(text.encode(encoding)) == {"url": "http://a/*b*/,]", "value": value}


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b'{\n "a": tru}', "line 2"),
        (b'/* \xc3\xa9\n*/ {"\xc3\xa9": x}', "line 2, column 10"),
        (b'{"a": 1', "line 1, column 8: it ends too early"),
        (b"[1/**/2]", "line 1, column 7"),
        (b"[,]", "line 1, column 2"),
        (b"{} /* open", "line 1"),
        (b'{\n"a": "\xe9"}', "line 2 is not UTF-8"),
        (b"[" * 65 + b"]" * 65, "deeper than 64"),
        (b"[" * 1_000_000, "deeper than 64"),
        (b"/*" * 500_000 + b"x", "not valid JSON"),
        (b'"\\' * 500_000, "not valid JSON"),
        (b"1" * 10_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_document_says_where(raw, cause):
    with pytest.raises(Refused, match=cause):
        parse_document(raw)


def test_keys_in_another_case_mean_the_same_and_two_spellings_at_once_are_refused():
    assert parse_ingress(encoded({"a": INGRESS}).lower()).good == parse_ingress(encoded({"a": INGRESS})).good
    assert parse_serve(encoded(SERVE).lower()) == parse_serve(
        encoded(SERVE).replace(b"TS_CERT_DOMAIN", b"ts_cert_domain")
    )
    assert parse_daemon_config(b'{"version": "alpha0", "authkey": "k"}').auth_key == "k"
    with pytest.raises(Refused, match="twice"):
        parse_serve(b'{"TCP": {}, "tcp": {}}')


@pytest.mark.parametrize(
    "raw", [b'{"version": "0.0.1", "services": {"svc:a": {"endpoints": {}}}}', b'{"version": "0.0.1"}', b'{"Wbe": {}}']
)
def test_v5_a_serve_file_is_never_read_as_empty_by_mistake(raw):
    with pytest.raises(Refused, match=r"get-config|serve nothing"):
        parse_serve(raw)


def test_only_the_cert_domain_placeholder_is_filled_and_it_stays_text():
    config = parse_serve(encoded({"Web": {"${TS_CERT_DOMAIN}:443": {"Handlers": {"/": {"Redirect": "${HOST}"}}}}}))
    assert config.for_domain('a"b').document == {"Web": {'a"b:443': {"Handlers": {"/": {"Redirect": "${HOST}"}}}}}
    assert list(likely_mistakes(config)) == []


@given(st.binary(max_size=40) | documents.map(encoded) | damaged(SERVE).map(encoded))
def test_any_serve_file_is_refused_or_usable_everywhere(raw):
    try:
        config = parse_serve(raw)
    except Refused as error:
        assert str(error)
        return
    if config:
        assert all(isinstance(mistake, str) for mistake in likely_mistakes(config.for_domain("a")))
        assert not any(certificate_domains(Snapshot(serve=ServePlan(config, None))).values())
        assert stepping_stone(config, config) is None
        stone = stepping_stone(parse_serve(encoded(SERVE)), config)
        assert stone is None or stepping_stone(parse_serve(encoded(SERVE)), stone) is None


@given(damaged(INGRESS), damaged(EGRESS))
def test_k9_a_damaged_entry_never_harms_its_neighbour(ingress, egress):
    for parse, good, other in ((parse_ingress, INGRESS, ingress), (parse_egress, EGRESS, egress)):
        services = parse(encoded({"other": other, "good": good}))
        assert services.good["good"] == parse(encoded({"good": good})).good["good"]
        assert ("other" in services.good) != ("other" in services.bad)
        assert parse(encoded({"other": other, "good": good}), parse(encoded({"other": good, "good": good}))) == services


@given(st.binary(max_size=40) | documents.map(encoded))
def test_any_bytes_are_parsed_or_refused(raw):
    for parse in (parse_ingress, parse_egress, parse_daemon_config):
        try:
            assert parse(raw) is not None
        except Refused as error:
            assert str(error)
    try:
        assert isinstance(fold(Tailnet(), parse_news(raw), keep_peers=True), Tailnet)
    except Transient as error:
        assert "cannot be read" in str(error)


@given(st.sets(st.integers(0, 200)), st.integers(0, 200))
def test_the_newest_config_that_the_daemon_understands_is_chosen(versions, capability):
    names = [f"cap-{version}.hujson" for version in versions] + ["..data", "serve-config", "cap-x.hujson"]
    best = max((version for version in versions if version <= capability), default=None)
    assert choose_config_file(names, capability) == (None if best is None else f"cap-{best}.hujson")


@given(st.binary(max_size=60))
def test_bytes_that_are_no_certificate_have_no_expiry(der):
    assert expiry(b"-----BEGIN CERTIFICATE-----\n%s\n-----END CERTIFICATE-----" % base64.b64encode(der)) is None


FLOW = (
    "ipv6 10 udp 17 29 src=fd00:0:0:0:0:0:0:1 dst=fd00::2 sport=5 dport=53"
    " [UNREPLIED] src=fd00::3 dst=fd00::4 sport=54 dport=6"
)


@given(st.lists(st.sampled_from([*FLOW.split(), "src=", "sport=x"]), max_size=16))
def test_a_conntrack_line_is_a_flow_or_nothing(words):
    assert parse_flow(FLOW) == Flow("fd00::1", 5, "fd00::2", 53, "fd00::3", 54, "fd00::4", answered=False)
    assert isinstance(parse_flow(" ".join([*FLOW.split()[:3], *words])), Flow | None)


@pytest.mark.parametrize(
    ("before", "after", "can_read"),
    [("", "", True), ("// a\n", " // b\n", True), ("\ufeff", "", False), ("", " // b", False)],
)
def test_only_a_config_that_tailscaled_cannot_read_needs_a_copy(before, after, can_read):
    text = f'{before}{{"Version": "alpha0", "ServerURL": "https://a", "Locked": false}}{after}'
    assert parse_daemon_config(text.encode()).daemon_can_read == can_read
