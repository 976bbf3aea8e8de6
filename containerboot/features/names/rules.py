"""The firewall rules that send DNS queries to the resolver."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from containerboot.base.addresses import TAILNET_RANGES, Address, family, is_tailnet_address
from containerboot.features.names.marks import DNS_PORT, LOOPBACK, RESOLVER_MARK
from containerboot.forward.phrases import (
    PROTOCOLS,
    RETURN,
    Phrase,
    arriving_by,
    as_group,
    coming_from,
    leaving_by,
    marked,
    rule,
    send_to,
    to,
    to_port,
)
from containerboot.forward.rule_group import Hook, RuleGroup
from containerboot.forward.syntax import Place, suffix

_REDIRECTING = Hook("nat", "output", -101)  # Ahead of Docker's rules for its own resolver.
_ANSWERING = Hook("filter", "input", -1)  # Ahead of tailscaled's.


class Listening(NamedTuple):
    port: int
    families: tuple[int, ...]


class Redirects(NamedTuple):
    tunnel: str
    resolver: Listening
    servers: tuple[Address, ...]  # Queries to these always come to the resolver.
    takes_strays: bool = False  # So do those to any other server, unless they take the tunnel.
    spared: tuple[str, ...] = ()
    dead_ends: tuple[str, ...] = ()  # Ranges to which the tunnel does not lead, though their packets would take it.


def names_table(tunnel: str) -> str:
    return f"containerboot_dns{suffix(tunnel)}"


def names_places(tunnel: str) -> tuple[Place, Place]:
    return Place("nat", "OUTPUT", f"CB-DNS{suffix(tunnel)}"), Place("filter", "INPUT", f"CB-ANSWER{suffix(tunnel)}")


@lru_cache(maxsize=1)  # Each audit asks again.
def names_rules(redirects: Redirects) -> RuleGroup:
    sent, answered = names_places(redirects.tunnel)
    chains = {
        (_REDIRECTING, sent): list(_for_queries(redirects)),
        (_ANSWERING, answered): list(_for_answers(redirects)),
    }
    return as_group(names_table(redirects.tunnel), chains, needs_ipv6=False)


def _for_queries(redirects: Redirects) -> Iterator[Phrase]:
    if not redirects.servers:
        return
    yield rule(marked(RESOLVER_MARK, RESOLVER_MARK), RETURN)
    for server in redirects.servers:
        yield from _to_resolver(redirects, family(server), to(server))
    if not redirects.takes_strays:
        return
    yield from (rule(each, RETURN) for each in (leaving_by("lo"), *map(to, redirects.spared)))
    for dead_end in redirects.dead_ends:
        yield from _to_resolver(redirects, family(dead_end), to(dead_end))
    yield rule(leaving_by(redirects.tunnel), RETURN)
    for ip_version, everywhere in ((4, "0.0.0.0/0"), (6, "::/0")):
        yield from _to_resolver(redirects, ip_version, to(everywhere))


def _to_resolver(redirects: Redirects, ip_version: int, match: Phrase) -> Iterator[Phrase]:
    port, families = redirects.resolver
    for protocol in PROTOCOLS if ip_version in families else ():
        yield rule(match, to_port(protocol, DNS_PORT), send_to(LOOPBACK[ip_version], port))


def _for_answers(redirects: Redirects) -> Iterator[Phrase]:
    """Get our answers past tailscaled, which drops what has a tailnet address as its source and is not from the tunnel.

    In nftables nothing overrules a drop, so the source is hidden. The kernel's NAT puts it back after the filters.
    """
    if any(map(is_tailnet_address, redirects.servers)):
        let_pass = Phrase("-m conntrack --ctstate DNAT -j ACCEPT", f"ct status dnat ip saddr set {LOOPBACK[4]}")
        for protocol in PROTOCOLS:
            is_answer = Phrase(f"-p {protocol} -m {protocol} --sport {DNS_PORT}", f"{protocol} sport {DNS_PORT}")
            yield rule(coming_from(TAILNET_RANGES[0]), arriving_by("lo"), is_answer, let_pass)
