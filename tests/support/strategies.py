"""Generators for property tests."""

from hypothesis import strategies as st

from containerboot.base.addresses import parse_address
from containerboot.settings.serve_rules import WEB, ServeRule

addresses = st.ip_addresses().map(lambda address: parse_address(str(address)))
# Few enough that they collide.
few_addresses = st.sampled_from(["10.0.0.1", "10.0.0.2", "100.64.0.5", "100.64.0.6", "fd00::1", "fd00::2"])

_KEY_WORDS = """
    TCP Web Services Handlers Proxy HTTPS Tun TCPForward TerminateTLS 443 a:443 IPv4Mapping IPv6Mapping ClusterIP
    TailscaleServiceIP tailnetTarget ip fqdn ports protocol matchPort targetPort Version AuthKey Locked tcp version
    State NetMap SelfNode SelfChange Peers PeersChanged PeersRemoved ID Name Addresses DNS Prefs Health Warnings
    InitialStatus Self Peer NodeID DNSName TailscaleIPs InNetworkMap ErrMessage
"""
_KEYS = _KEY_WORDS.split()
_LEAVES = st.none() | st.booleans() | st.integers(-1, 70000) | st.text(max_size=8) | few_addresses | st.just("alpha0")
# Any JSON, with keys that parsers look for, so that it gets past their first check.
documents = st.recursive(
    _LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS) | st.text(max_size=3), inner, max_size=4)
    ),
    max_leaves=20,
)


@st.composite
def damaged(draw, document):
    """`document` with one value, at any depth, replaced by any other."""
    if isinstance(document, dict | list) and document and draw(st.integers(0, 5)):
        copy = document.copy()
        key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
        copy[key] = draw(damaged(copy[key]))
        return copy
    return draw(documents)


@st.composite
def _words(draw):
    kind, ports = draw(st.sampled_from(["https", "http", "tcp", "tls", "udp"])), st.sampled_from([80, 443, 8443])
    hosts = st.sampled_from(["", "app", "db.internal", "10.0.0.5", "fd00::5", "http", "svc"])
    word = ServeRule(kind, draw(ports), draw(ports), draw(hosts))
    if kind in WEB:
        word = word._replace(path=draw(st.sampled_from(["/", "/api", "/a/b"])))
        if word.host:
            scheme, to_path = draw(st.sampled_from([("http", ""), ("https+insecure", ""), ("http", "/v1")]))
            word = word._replace(scheme=scheme, to_path=to_path)
    if kind != "udp" and draw(st.booleans()):
        return word._replace(service="svc:wiki")
    return word._replace(funnel=kind not in ("http", "udp") and word.port != 80 and draw(st.booleans()))


words = _words()  # Of CONTAINERBOOT_SERVE.
