"""Why a part of a serve config cannot answer."""

import json

import pytest
from hypothesis import given

from containerboot.base import limits
from containerboot.base.errors import Refused
from containerboot.features.serve_rules.plan import as_config
from containerboot.serve.load import parse_serve
from containerboot.serve.mistakes import foreign_hosts, likely_mistakes
from containerboot.settings.serve_rules import parse_serve_rules
from tests.support.configs import site
from tests.support.strategies import damaged

OWN = "${TS_CERT_DOMAIN}"
NAME = "app.lab.ts.net"
PROXY = {"Proxy": "http://127.0.0.1:8080"}
HTTPS = {"443": {"HTTPS": True}}


def parsed(document):
    return parse_serve(json.dumps(document).encode())


def mistakes(document):
    return list(likely_mistakes(parsed(document)))


def web(handler=PROXY, host=f"{OWN}:443", path="/", **more):
    return {"TCP": HTTPS, "Web": {host: {"Handlers": {path: handler}}}, **more}


def forward(**fields):
    return {"TCP": {"5432": {"TCPForward": "127.0.0.1:5432", **fields}}}


def operators_ingress(name, handlers):
    redirects = {path: {"Redirect": "301:https://${HOST}${REQUEST_URI}"} for path in handlers or ()}
    return {
        "TCP": HTTPS | {"80": {"HTTP": True}},
        "Web": {f"{name}:443": {"Handlers": handlers}, f"{name}:80": {"Handlers": redirects}},
    }


BACKENDS = {"/": {"Proxy": "http://10.43.0.9:80/"}, "/api": {"Proxy": "https+insecure://[fd00:43::9]:443/api"}}
WORKING = [
    {},
    as_config(parse_serve_rules(["funnel=80", "svc:a=80", "svc:a:tls:993=143", "http:80/api=api:9000"])[0]).document,
    operators_ingress(OWN, BACKENDS) | {"AllowFunnel": {f"{OWN}:443": True, f"{OWN}:80": True}},
    {"Services": {"svc:a": operators_ingress("a.lab.ts.net", BACKENDS)}},
    {"Services": {"svc:a": operators_ingress("a.lab.ts.net", None)}},
    {"Services": {"svc:a": {"Tun": True}, "svc:db": forward(TerminateTLS="db.lab.ts.net")}},
    web(AllowFunnel={f"{OWN}:443": False, f"{OWN}:8443": False}),
    web(AllowFunnel=None, Foreground={}, **{"$schema": "x", "_comment": "x"}),
    web({"proxy": "3000", "acceptAppCaps": ["example.com/cap/a"]}),
    web({"Proxy": "localhost:3000"}),
    web({"Proxy": "unix:/run/app.sock"}),
    web({"path": "/srv"}, path="/files/"),
    web({"Text": "$5"}, host=f"{NAME}:443"),
    web(host="www.example.com:443", AllowFunnel={"www.example.com:443": True}),
    site("10.0.0.1", "100.64.0.1.lab.ts.net"),
    forward(TerminateTLS=OWN, ProxyProtocol=2) | {"AllowFunnel": {f"{OWN}:5432": True}},
    forward(TCPForward="[::1]:5432", HTTPS=False),
    forward(TCPForward="unix:/run/db.sock"),
]


@pytest.mark.parametrize("document", WORKING)
def test_a_working_config_draws_nothing(document):
    assert mistakes(document) == []
    assert list(foreign_hosts(parsed(document).for_domain(NAME), NAME)) == []


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (site("10.0.0.1", ""), "its name is empty. Write ${TS_CERT_DOMAIN}, which in a Compose file is $${TS_CERT"),
        (web(host="$TS_CERT_DOMAIN:443"), "only ${TS_CERT_DOMAIN} is filled in"),
        (web(host=f"${OWN}:443"), "only ${TS_CERT_DOMAIN} is filled in"),
        (web(host=OWN), "without a port"),
        (web(host=f"https://{NAME}:443"), "it is a URL"),
        (web(host="app:443"), "not a full DNS name"),
        (web(host="*:443"), "not a full DNS name"),
        (web(host="0.0.0.0:443"), "not a full DNS name"),
        (web(host=f"{NAME}.:443"), "no last dot"),
        (web(host="App.lab.ts.net:443"), "lower case"),
        ({"Web": web()["Web"]}, 'Put "443": {"HTTPS": true} in TCP'),
        ({"TCP": HTTPS}, "Web has no host that ends in :443"),
        (web({"Porxy": "3000"}), "Write Proxy"),
        (web({}), "has no target"),
        (web({"Proxy": ""}), "has no target"),
        (web({"Proxy": 3000}), "Write text in quotes"),
        (web({"Proxy": "https-insecure://a"}), "Write https+insecure://"),
        (web({"Proxy": "tcp://a:1"}), "unknown scheme 'tcp'"),
        (web({"Proxy": "http://127.0.0.1:${PORT}"}), "has a variable"),
        (web(path="api"), "Begin it with /"),
        (web(path="/api/*"), "Remove the *"),
        (web(PROXY | {"AllowFunnel": True}), "It belongs at the top level"),
        (web(AlowFunnel={}), "Write AllowFunnel"),
        (web(AllowFunnel=True), 'Write {"${TS_CERT_DOMAIN}:443": true}'),
        (web(AllowFunnel={f"{OWN}:443": "true"}), "with no quotes"),
        (web(AllowFunnel={OWN: True}), "without a port"),
        (web(AllowFunnel={f"{OWN}:8443": True}), "neither a host of Web nor a forwarded port"),
        ({"TCP": HTTPS, "Web": {f"{OWN}:443": {"Handler": {"/": PROXY}}}}, "Write Handlers"),
        ({"TCP": HTTPS, "Web": {f"{OWN}:443": {"/": PROXY}}}, "it has no Handlers"),
        ({"TCP": HTTPS, "Web": {f"{OWN}:443": PROXY}}, "It belongs in a path of Handlers"),
        (web(TCP={"443": {"HTTPS": "true"}}), "with no quotes"),
        (web(TCP={"443": {"HTTPS": True, "HTTP": True}}), "both HTTP and HTTPS"),
        (web(TCP={"443": {"HTTPS": True, "TCPForward": "a:1"}}), "TCPForward is never used"),
        ({"TCP": {"22": {}}}, "none of HTTPS, HTTP and TCPForward"),
        ({"TCP": {"22": {"TCPFoward": "a:1"}}}, "Write TCPForward"),
        (forward(TCPForward="5432"), "host:port"),
        (forward(TCPForward="tcp://db:5432"), "host:port"),
        (forward(TerminateTLS=True), "Write text in quotes"),
        (forward(TerminateTLS=f"{OWN}:5432"), "can get no certificate"),
        ({"Services": {"svc:a": web()}}, "is the node's name, not the Service's"),
        ({"Services": {"svc:a": forward(TerminateTLS=OWN)}}, "is the node's name, not the Service's"),
        ({"Services": {"svc:a": web(host="b.lab.ts.net:443")}}, "not the Service's name"),
        ({"Services": {"a": forward()}}, "Write 'svc:a'"),
        ({"Services": {"svc:a": forward() | {"Tun": True}}}, "Tun beside TCP"),
        ({"Services": {"svc:a": forward() | {"Wbe": {}}}}, "Write Web"),
    ],
)
def test_a_mistake_gets_one_message_with_its_fix(document, said):
    (mistake,) = mistakes(document)
    assert said in mistake


def test_ports_that_differ_are_named_from_both_sides():
    host, port = mistakes(web(host=f"{OWN}:8443"))
    assert "TCP does not open port 8443" in host
    assert "no host that ends in :443" in port


@pytest.mark.parametrize("name", ["other.lab.ts.net", "app.other.ts.net", "www.example.com"])
def test_another_nodes_name_is_found_once_ours_is_known(name):
    document = web(host=f"{name}:443")
    assert mistakes(document) == []
    (mistake,) = foreign_hosts(parsed(document), NAME)
    assert all(part in mistake for part in (name, NAME, OWN))


def test_a_huge_file_draws_a_few_short_lines():
    config = parsed({"Web": {f"{'n' * 300}{number}.lab.ts.net:443": {"x" * 300: 1} for number in range(5000)}})
    for said in (list(likely_mistakes(config)), list(foreign_hosts(config, NAME))):
        assert len(said) == limits.NAMED_MISTAKES + 1
        assert max(map(len, said)) < 500
        assert "more mistakes" in said[-1]


@given(damaged(WORKING[2] | WORKING[5]) | damaged(WORKING[-3]))
def test_any_config_that_parses_can_be_explained_in_single_lines(document):
    try:
        config = parsed(document)
    except Refused:
        return
    if config:
        assert not any("\n" in line for line in (*likely_mistakes(config), *foreign_hosts(config, NAME)))
