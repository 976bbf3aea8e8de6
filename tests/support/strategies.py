"""Generators for property tests."""

from hypothesis import strategies as st

from containerboot.base.addresses import parse_address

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
