"""Reading and planning a serve config."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.errors import Refused
from containerboot.features.certificates.expiry import validity
from containerboot.serve.load import parse_serve
from containerboot.serve.mistakes import likely_mistakes
from containerboot.serve.plan import certificate_domains, without_changed_ports
from tests.support.configs import site
from tests.support.strategies import damaged, documents

SERVE = site("10.0.0.1") | {"Services": {"svc:a": site("10.0.0.2", "a.ts.net", 443)}}


def encoded(value):
    return json.dumps(value).encode()


@pytest.mark.parametrize(
    "raw",
    [
        b'{"version": "0.0.1", "services": {"svc:a": {"endpoints": {}}}}',
        b'{"version": "0.0.1", "services": {"svc:a": {}}}',
        b'{"Wbe": {}}',
    ],
)
def test_a_serve_file_is_never_read_as_empty_by_mistake(raw):
    with pytest.raises(Refused, match=r"has no endpoints|serve nothing"):
        parse_serve(raw)


def test_only_the_cert_domain_placeholder_is_filled_and_it_stays_text():
    config = parse_serve(encoded({"Web": {"${TS_CERT_DOMAIN}:443": {"Handlers": {"/": {"Redirect": "${HOST}"}}}}}))
    assert config.for_domain('a"b').document == {"Web": {'a"b:443': {"Handlers": {"/": {"Redirect": "${HOST}"}}}}}
    assert not any("cannot match" in mistake for mistake in likely_mistakes(config))


@given(st.binary(max_size=40) | documents.map(encoded) | damaged(SERVE).map(encoded))
def test_any_serve_file_is_refused_or_usable_everywhere(raw):
    try:
        config = parse_serve(raw)
    except Refused as error:
        assert str(error)
        return
    if config:
        assert all(isinstance(mistake, str) for mistake in likely_mistakes(config.for_domain("a")))
        assert certificate_domains(config, among=set()) == {}
        assert all(isinstance(domain, str) for domain in certificate_domains(config))
        assert without_changed_ports(config, config) is None
        stone = without_changed_ports(parse_serve(encoded(SERVE)), config)
        assert stone is None or without_changed_ports(parse_serve(encoded(SERVE)), stone) is None


@given(st.binary(max_size=60))
def test_bytes_that_are_no_certificate_have_no_expiry(der):
    assert validity(b"-----BEGIN CERTIFICATE-----\n%s\n-----END CERTIFICATE-----" % base64.b64encode(der)) is None


def test_what_get_config_prints_for_no_services_is_an_empty_config():
    assert parse_serve(b'{"version": "0.0.1"}') == parse_serve(b"{}")
