"""IP addresses, routes and listen addresses."""

from collections.abc import Iterable
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import Any, NamedTuple, NewType

# Canonical text, made only by `parse_address`, so it is safe in a rule. Unlike `ipaddress`, that parser takes no
# `%zone` of arbitrary text, and thousands of them parse, compare and print at C speed.
Address = NewType("Address", str)

FAMILIES = (4, 6)
TAILNET_RANGES = ("100.64.0.0/10", "fd7a:115c:a1e0::/48")
EXIT_ROUTES = ("0.0.0.0/0", "::/0")
PRIVATE_RANGES = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16", "fc00::/7")


def parse_address(text: str) -> Address:
    kind = AF_INET6 if ":" in text else AF_INET
    try:
        return Address(inet_ntop(kind, inet_pton(kind, text)))
    except (OSError, ValueError):
        raise ValueError("is not an IP address") from None


def maybe_address(text: str) -> Address | None:
    try:
        return parse_address(text)
    except ValueError:
        return None


def family(address: str) -> int:
    return 6 if ":" in address else 4


def of_family(addresses: tuple[Address, ...], wanted: int) -> Address | None:
    return next((address for address in addresses if family(address) == wanted), None)


def is_in_tailnet_range(packed_ipv4: bytes) -> bool:
    return int.from_bytes(packed_ipv4[:2]) >> 6 == 0x6440 >> 6  # The ten bits of 100.64.0.0/10.


def is_tailnet_address(address: Address) -> bool:
    return address.startswith("fd7a:115c:a1e0:") if ":" in address else is_in_tailnet_range(inet_pton(AF_INET, address))


def host_prefix(address: Address) -> str:
    return f"{address}/128" if ":" in address else f"{address}/32"


def join_host_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return join_host_port(self.host, self.port)


def parse_endpoint(text: str) -> Endpoint:
    """Read `IP:port`. The operator writes IPv6 without brackets; people write `:9002` and `localhost:9002`."""
    host, colon, port = text.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    address = maybe_address({"": "::", "localhost": "127.0.0.1"}.get(host.lower(), host))
    if not (colon and address and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise ValueError("is not an address and a port. Write it like [::]:9002, 127.0.0.1:9002 or :9002")
    return Endpoint(address, int(port))


def parse_routes(text: str) -> tuple[str, ...]:
    """Read comma-separated CIDRs, forgiving spaces and empty items."""
    import ipaddress

    routes = []
    for item in text.replace(",", " ").split():
        host, slash, bits = item.partition("/")
        address = maybe_address(host)
        if address and not slash:
            raise ValueError(f"has {address}, which has no prefix length. Write {host_prefix(address)}")
        try:
            network = ipaddress.ip_network(f"{address}/{bits}", strict=False)
        except ValueError:
            raise ValueError("is not a list of routes. Write it like 10.0.0.0/24,10.0.1.0/24") from None
        if network.network_address != ipaddress.ip_address(host):
            raise ValueError(f"has {item}, which has host bits set. Write {network}")
        routes.append(str(network))
    return tuple(dict.fromkeys(routes))


def is_in_ranges(address: str, ranges: Iterable[str]) -> bool:
    import ipaddress

    parsed = ipaddress.ip_address(address)
    return any(parsed in ipaddress.ip_network(each) for each in ranges)


def without_ranges(ranges: Iterable[str], removed: Iterable[str]) -> tuple[str, ...]:
    """Return the ranges that hold the addresses of `ranges` that are in none of `removed`."""
    import ipaddress

    kept: list[Any] = [*map(ipaddress.ip_network, ranges)]
    for hole in map(ipaddress.ip_network, removed):
        parts = []
        for network in kept:
            if not network.overlaps(hole):
                parts.append(network)
            elif not network.subnet_of(hole):
                parts += sorted(network.address_exclude(hole))
        kept = parts
    return tuple(map(str, kept))
