"""Tailnet names to addresses, from tailscaled's data and not from DNS."""

import ipaddress
import re
from collections.abc import Mapping
from functools import cached_property

from containerboot.base.addresses import Address, host_prefix, maybe_address, parse_address
from containerboot.tailscale.tailnet import Dns, Peer, addresses_of

_VIA = r"([0-9]{1,3})-([0-9]{1,3})-([0-9]{1,3})-([0-9]{1,3})-via-(0x[0-9a-f]{1,8}|0[0-7]{0,11}|[1-9][0-9]{0,9})"
_VIA_PREFIX = 0xFD7A_115C_A1E0_0B1A << 64


def _key(name: str) -> str:
    return name.lower().removesuffix(".")


class Directory:
    """Looks up tailnet names. Each index is built at most once, so many lookups cost no more than the input."""

    def __init__(self, peers: Mapping[int, Peer], dns: Dns | None) -> None:
        self._by_id = peers
        self._dns = dns

    def lookup(self, name: str) -> tuple[Address, ...]:
        """Return the addresses of a peer, else of a hosted Service, else of a 4via6 name that a peer routes."""
        key = _key(name)
        if peer := self._peers.get(f"{key}.") or self._peers.get(key):
            return tuple(sorted(addresses_of(peer)))
        hosted = {address for address in self._records.get(key, ()) if host_prefix(address) in self._routes}
        if hosted:
            return tuple(sorted(hosted))
        via = _via_address(key)
        return (parse_address(str(via)),) if via and any(via in network for network in self._ipv6_networks) else ()

    def why_not_found(self, name: str) -> str:
        key = _key(name)
        if key in self._records:
            return "no visible node hosts that Service. Advertise it, approve the host, and check the tailnet's ACLs"
        if _via_address(key):
            return "no visible node routes that 4via6 address. Advertise and approve the route"
        if full := next((known for known in self._peers if known.startswith(f"{key}.")), None):
            return f"short names do not match. Write {_key(full)}"
        return "no peer or Service has that name. Check its spelling, and that the tailnet's ACLs let this node see it"

    @cached_property
    def _peers(self) -> dict[str, Peer]:
        # While a device that was made again is listed twice, the newer one wins.
        return {peer.name.lower(): peer for _, peer in sorted(self._by_id.items())}

    @cached_property
    def _records(self) -> dict[str, list[Address]]:
        records: dict[str, list[Address]] = {}
        for record in (self._dns and self._dns.extra_records) or ():
            if address := maybe_address(record.value):
                records.setdefault(_key(record.name), []).append(address)
        return records

    @cached_property
    def _routes(self) -> set[str]:
        return {route for peer in self._by_id.values() for route in peer.routes or ()}

    @cached_property
    def _ipv6_networks(self) -> list[ipaddress.IPv6Network]:
        own = {address for peer in self._by_id.values() for address in peer.addresses or ()}
        networks = []
        for route in self._routes - own:
            try:
                networks.append(ipaddress.IPv6Network(route, strict=False))
            except ValueError:
                continue
        return networks


def _via_address(key: str) -> ipaddress.IPv6Address | None:
    match = re.fullmatch(rf"{_VIA}(?:(?:\..+)?\.(?:ts|tailscale)\.net)?", key)
    if not match:
        return None
    *octets, site_text = match.groups()
    site = int(site_text, 16 if site_text.startswith("0x") else 8 if site_text.startswith("0") else 10)
    ipv4 = maybe_address(".".join(octets))
    if ipv4 is None or site >= 2**32:
        return None
    return ipaddress.IPv6Address(_VIA_PREFIX | site << 32 | int(ipaddress.IPv4Address(ipv4)))
