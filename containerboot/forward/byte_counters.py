"""The bytes of each forward, in sets of nftables, whichever backend forwards. A rule for each would be slow."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from containerboot.base.addresses import family
from containerboot.forward.ruleset import Forward, Ruleset
from containerboot.forward.syntax import suffix

_PRIORITY = 200  # After the filters, so what they drop is not counted.
_WAYS = {"to_backend": "original", "from_backend": "reply"}
# Each kind of key: its type, and where a packet has it.
_KEYS = {
    "service4": ("ipv4_addr", "ct original ip daddr"),
    "service6": ("ipv6_addr", "ct original ip6 daddr"),
    "port": ("inet_proto . inet_service", "meta l4proto { tcp, udp, sctp } meta l4proto . ct original proto-dst"),
    "target4": ("ipv4_addr", "ct reply ip saddr"),
    "target6": ("ipv6_addr", "ct reply ip6 saddr"),
}
_PROTOCOLS = {"tcp": 6, "udp": 17, "sctp": 132}

Element = tuple[str, str]  # Its kind of key, and that key as `nft --numeric` prints it.


def table_of(tunnel: str) -> str:
    return f"inet containerboot_bytes{suffix(tunnel)}"


def elements_of(rules: Ruleset) -> dict[Element, str]:
    """Return the name of the forward that each element counts for."""
    return {_element(rule): rule.name for rule in rules.forwards}


def _element(rule: Forward) -> Element:
    if rule.port:
        return "port", f"{_PROTOCOLS[rule.protocol]} . {rule.port}"
    if rule.destination:
        return f"service{family(rule.destination)}", rule.destination
    return f"target{family(rule.to)}", rule.to


def script(tunnel: str, wanted: Mapping[Element, str], before: Mapping[Element, str] | None) -> str:
    """Return one transaction. An element that stays keeps its count, unless `before` is unknown."""
    table = table_of(tunnel)
    lines = [] if before is not None else [f"add table {table}", f"delete table {table}", *_definition(table)]
    old = (before or {}).items()
    for verb, changed in (("delete", old - wanted.items()), ("add", wanted.items() - old)):
        for kind in _KEYS:
            if keys := ", ".join(key for (of_kind, key), _ in changed if of_kind == kind):
                lines += [f"{verb} element {table} {kind}_{way} {{ {keys} }}" for way in _WAYS]
    return "".join(f"{line}\n" for line in lines)


def _definition(table: str) -> Iterator[str]:
    yield f"table {table} {{"
    for way in _WAYS:
        yield from (f"set {kind}_{way} {{ type {key_type}; counter; }}" for kind, (key_type, _) in _KEYS.items())
    yield f"chain forward {{ type filter hook forward priority {_PRIORITY}; policy accept;"
    for kind, (_, key) in _KEYS.items():
        for way, direction in _WAYS.items():
            yield f"ct status dnat ct direction {direction} {key} @{kind}_{way} return"
    yield "}\n}"


def parse_counts(listed: str, names: Mapping[Element, str]) -> Counter[tuple[str, str]]:
    """Return the bytes by forward and way, from what `nft --numeric list table` prints."""
    counts = Counter[tuple[str, str]]()
    for kind, way, body in re.findall(r"set (\w+?)_(\w+) \{([^}]*)\}", listed):
        for key, count in re.findall(r"((?:\d+ \. )?[0-9a-f.:]+) counter packets \d+ bytes (\d+)", body):
            if name := names.get((kind, key)):
                counts[name, way] += int(count)
    return counts
