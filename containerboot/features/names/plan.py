"""Who is asked for which name, and which queries come to the resolver at all."""

import re
from collections.abc import Iterable, Iterator, Set
from enum import Enum, auto
from typing import NamedTuple

from containerboot.base.addresses import (
    PRIVATE_RANGES,
    TAILNET_RANGES,
    Address,
    Endpoint,
    is_in_ranges,
    is_tailnet_address,
    maybe_address,
)
from containerboot.features.names.marks import DOCKER_RESOLVER, TAILSCALE_RESOLVERS
from containerboot.features.names.rules import Listening, Redirects
from containerboot.features.names.wire import Name, Query, Type, as_name
from containerboot.settings.model import Settings

ADDRESS_TYPES = (Type.A, Type.AAAA)
_ZONE_TYPES = (Type.NS, Type.SOA, Type.DS, Type.DNSKEY)  # A validator asks these of a name such as "com".
_PODMANS_DOMAIN = as_name("dns.podman")


class Network(NamedTuple):
    """What the container's engine has written to resolv.conf."""

    servers: tuple[Address, ...] = ()
    search: tuple[Name, ...] = ()
    has_local_server: bool = False  # A program in this network. Its own queries come to us, like an app's.
    docker_asks_from_here: bool = False  # `dns:` names its servers, so its queries meet our rules.

    @property
    def has_docker(self) -> bool:
        return DOCKER_RESOLVER in self.servers

    @property
    def cluster_domain(self) -> Name:
        return next((each[1:] for each in self.search if each[0] == b"svc" and each[1:] in self.search), ())

    @property
    def own_search(self) -> list[Name]:
        """The search domains that the engine or the cluster has made up. The others are the host's."""
        domains = {_PODMANS_DOMAIN, self.cluster_domain} - {()}
        return [each for each in self.search if is_under(each, domains)]


def parse_network(resolv_conf: str) -> Network:
    words = re.findall(r"(?m)^\s*nameserver\s+(\S+)", resolv_conf)
    listed = [each for each in map(maybe_address, words) if each and each not in TAILSCALE_RESOLVERS]
    local = [each for each in listed if each != DOCKER_RESOLVER and (each.startswith("127.") or each == "::1")]
    search = re.findall(r"(?m)^\s*(?:search|domain)[ \t]+([^#;\n]*)", resolv_conf)
    dockers = re.search(r"(?m)^# ExtServers: (.*)\n# Overrides: \[.*nameservers", resolv_conf)
    return Network(
        servers=tuple(dict.fromkeys(each for each in listed if each not in local)),
        search=tuple(filter(None, map(as_name, search[-1].split() if search else ()))),
        has_local_server=bool(local),
        docker_asks_from_here=bool(dockers and "host(" not in dockers[1]),
    )


class Tunnel(NamedTuple):
    """Who answers behind an exit node that works."""

    peer_apis: tuple[Endpoint, ...] = ()
    servers: tuple[Endpoint, ...] = ()


class View(NamedTuple):
    """What the resolver knows of the node."""

    is_closed: bool  # The kill switch is in force.
    accepts_dns: bool
    accepts_routes: bool = False
    tailscaled: Address | None = None  # Its resolver, while the node runs.
    tailnet_domains: frozenset[Name] = frozenset()
    has_tailnet_resolvers: bool = False
    has_exit_node: bool = False
    tunnel: Tunnel | None = None
    login_names: frozenset[Name] = frozenset()  # tailscaled needs these to have a tunnel at all.

    @property
    def replaces_servers(self) -> bool:
        """Whether tailscaled has taken the container's servers out of use."""
        return self.accepts_dns and (self.has_tailnet_resolvers or self.has_exit_node)


class Policy(NamedTuple):
    network: Network
    view: View
    suffixes: frozenset[Name]  # Of CONTAINERBOOT_BYPASS.
    own_ranges: tuple[str, ...]  # The container's subnets, and the bypass.
    knows_daemon: bool  # tailscaled's queries come to sockets of their own.


class Way(Enum):
    CONTAINER = auto()  # The container's DNS server, which may pass the name on outside the tunnel.
    DOCKER_ALONE = auto()  # Docker's resolver, in a form that it cannot pass on.
    DOCKER_FROM_HERE = auto()  # Docker's resolver, whose own queries take the tunnel or come back to us.
    SEARCH = auto()  # The container's server, with the search domains that tailscaled has taken out of resolv.conf.
    TAILSCALED = auto()
    TUNNEL = auto()


def is_under(name: Name, domains: Set[Name]) -> bool:
    return any(name[at:] in domains for at in range(len(name)))


def ways_for(query: Query, policy: Policy, *, is_ours: bool, was_public: bool = False) -> list[Way]:
    """Return whom to ask, in order. `is_ours` means that tailscaled, its CLI or the entrypoint asks."""
    network, view = policy.network, policy.view
    name = query.name
    if is_tailnets(name, view):
        return [Way.TAILSCALED] if view.tailscaled else []
    is_for_login = (is_ours or not policy.knows_daemon) and is_under(name, view.login_names)
    if _is_containers(name, policy) or (view.is_closed and is_for_login):
        return [Way.CONTAINER]
    afar = _ways_afar(view)
    if view.is_closed and is_ours:
        return [*(way for way in afar if way is Way.TAILSCALED), Way.CONTAINER]
    if not (view.is_closed or (view.replaces_servers and view.tailscaled)):
        return afar
    wants_address = query.type in ADDRESS_TYPES
    search = [Way.SEARCH] if wants_address and view.replaces_servers and network.cluster_domain else []
    if len(name) == 1 and query.type not in _ZONE_TYPES:
        return [*search, Way.CONTAINER, *(way for way in afar if way is Way.TAILSCALED)]
    if network.has_docker and network.docker_asks_from_here and not view.accepts_dns:
        return [Way.DOCKER_FROM_HERE]
    docker = [Way.DOCKER_ALONE] if wants_address and network.has_docker else []
    # An alias may hide a public name. But Docker logs each name that it cannot pass on, so it is spared some.
    return [*docker, *afar, *search] if view.is_closed and not was_public else [*afar, *docker, *search]


def _ways_afar(view: View) -> list[Way]:
    if not view.is_closed:
        return [Way.TAILSCALED if view.accepts_dns and view.tailscaled else Way.CONTAINER]
    if not view.tunnel:
        return []
    return [Way.TAILSCALED if view.accepts_dns and view.has_tailnet_resolvers else Way.TUNNEL]


def is_tailnets(name: Name, view: View) -> bool:
    if not view.accepts_dns:
        return False
    address = _reverse_address(name)
    return is_under(name, view.tailnet_domains) or bool(address and is_tailnet_address(address))


def _is_containers(name: Name, policy: Policy) -> bool:
    if address := _reverse_address(name):
        return is_in_ranges(address, policy.own_ranges)
    return is_under(name, {*policy.network.own_search, *policy.suffixes})


def _reverse_address(name: Name) -> Address | None:
    digits = [label.decode(errors="replace") for label in reversed(name[:-2])] if name[-1:] == (b"arpa",) else []
    if name[-2:-1] == (b"in-addr",):
        return maybe_address(".".join(digits))
    if name[-2:-1] == (b"ip6",) and len(digits) == 32:
        return maybe_address(":".join("".join(digits[at : at + 4]) for at in range(0, 32, 4)))
    return None


def search_domain_of(name: Name, policy: Policy) -> Name:
    """Return the longest search domain that a client may have added to a name, or nothing."""
    domains = {*policy.network.search, *policy.view.tailnet_domains}
    return next((name[at:] for at in range(1, len(name)) if name[at:] in domains), ())


def parents_to_check(name: Name, policy: Policy) -> Iterator[Name]:
    """Yield the names that must exist before the container's server may see this one, shortest first.

    A client tries example.com as example.com.svc.cluster.local first. The server then sees only com.svc.cluster.local.
    """
    domain = search_domain_of(name, policy)
    cluster = policy.network.cluster_domain
    if domain and not (cluster and is_under(name, {(b"pod", *cluster)})):
        for at in range(len(name) - len(domain) - 1, 0, -1):
            if not name[at].startswith(b"_"):  # As in _http._tcp.web.
                yield name[at:]


def servers_by_tunnel(policy: Policy) -> Iterator[Address]:
    """Yield those of the container's servers that the tunnel leads to. They get the other names, as with no switch."""
    network = policy.network
    may_be_routed = policy.view.accepts_routes and not network.cluster_domain
    for server in network.servers:
        is_private = is_in_ranges(server, PRIVATE_RANGES) and not is_tailnet_address(server)
        if (
            server != DOCKER_RESOLVER
            and not is_in_ranges(server, policy.own_ranges)
            and (may_be_routed or not is_private)
        ):
            yield server


def plan_redirects(settings: Settings, network: Network, view: View, resolver: Listening) -> Redirects:
    tailscaleds: Iterable[Address] = TAILSCALE_RESOLVERS if view.accepts_dns else ()
    if not view.is_closed:
        return Redirects(settings.tunnel, resolver, tuple(tailscaleds) if view.replaces_servers else ())
    return Redirects(
        settings.tunnel,
        resolver,
        servers=tuple(dict.fromkeys((DOCKER_RESOLVER, *network.servers, *tailscaleds))),
        takes_strays=True,
        spared=(*settings.bypass.hosts, *TAILNET_RANGES),
        dead_ends=() if view.accepts_routes else PRIVATE_RANGES,
    )
