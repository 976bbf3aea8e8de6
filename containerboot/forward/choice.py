"""Which firewall backend both programs use. We choose, and tell tailscaled."""

from typing import NamedTuple

from containerboot.base import host
from containerboot.base.addresses import family
from containerboot.base.errors import Refused, Transient
from containerboot.forward.netfilter import Backend, Iptables, Locked, Nftables
from containerboot.settings.model import Settings


class Firewall(NamedTuple):
    backend: Backend
    other: Backend
    why: str
    nat_families: frozenset[int]


def choose_firewall(settings: Settings) -> Firewall:
    """Raises Locked while the legacy tables cannot be tried: a choice made then could differ from the last start's."""
    backend, other, why = _choose(settings.firewall_mode)
    no_ipv6 = host.why_no_ipv6()
    if not no_ipv6 and settings.has_rules and not backend.has_ipv6_nat():
        if settings.firewall_mode != backend.name and _probe(other) is not None:
            backend, other, why = other, backend, "the legacy tables have no IPv6 NAT here"
        else:
            no_ipv6 = "ip6tables has no nat table here (the kernel module is ip6table_nat)"
    fixed = {
        "TS_DEST_IP": settings.dest_ip,
        "TS_TAILNET_TARGET_IP": settings.target_ip,
        "POD_IP": settings.cluster_traffic_ip,
    }
    for name, address in fixed.items():
        if address and family(address) == 6 and no_ipv6:
            raise Refused(f"{name}={address} is IPv6, but {no_ipv6}. Turn IPv6 on, or give an IPv4 address.")
    return Firewall(backend, other, why, frozenset({4} if no_ipv6 else {4, 6}))


def _choose(mode: str) -> tuple[Backend, Backend, str]:
    legacy, nft = Iptables(), Nftables()
    if mode in (legacy.name, nft.name):
        asked, other = (legacy, nft) if mode == legacy.name else (nft, legacy)
        try:
            asked.probe()
        except Locked:
            raise
        except Transient as error:
            raise Refused(
                f"TS_DEBUG_FIREWALL_MODE={mode} does not work here: {error}."
                " Set it to auto, or load that backend's kernel modules on the host."
            ) from None
        return asked, other, "TS_DEBUG_FIREWALL_MODE asks for it"
    try:
        legacy_in_use = legacy.probe()
    except Locked:
        raise
    except Transient as legacy_error:
        try:
            nft.probe()
        except Transient as nft_error:
            raise Refused(
                f"No firewall backend works here: {legacy_error}; {nft_error}. Give the container NET_ADMIN and"
                " NET_RAW and load nf_tables or iptable_nat on the host, or set TS_USERSPACE=true."
            ) from None
        return nft, legacy, f"the legacy tables do not work here ({legacy_error})"
    if mode == "auto" and not legacy_in_use and _probe(nft):
        return nft, legacy, "only nftables already holds rules"
    return legacy, nft, "the kernel has the legacy tables"


def _probe(backend: Backend) -> bool | None:
    """Whether it holds rules; None if it does not work."""
    try:
        return backend.probe()
    except Transient:
        return None
