"""Facts to firewall rules, and to the claims that those rules make true."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from containerboot.base.addresses import Address, family, of_family
from containerboot.base.errors import Fatal, shown
from containerboot.forward.ruleset import Forward, Ruleset, Target
from containerboot.forward.tailnet_names import Directory
from containerboot.settings.model import Settings
from containerboot.settings.serve_rules import ServeRule
from containerboot.tailscale.tailnet import Dns, Node, Peer

if TYPE_CHECKING:  # Most sidecars have no rules.
    from containerboot.forward.services import EgressService, IngressService, Port, S, Services, TailnetTarget

USUAL_OWN_PORTS = (32768, 60999)


class FirewallInputs(Struct, frozen=True):
    """All that a plan depends on. None means unknown, never empty."""

    node: Node
    peers: Mapping[int, Peer] = {}
    dns: Dns | None = None
    ingress: Services[IngressService] | None = None
    egress: Services[EgressService] | None = None
    backends: frozenset[Address] | None = None
    targets: Mapping[str, frozenset[Address]] | None = None
    own_ports: tuple[int, int] = USUAL_OWN_PORTS


class EgressClaim(Struct, frozen=True, gc=False, rename={"addresses": "tailnetTargetIPs", "target": "tailnetTarget"}):
    ports: tuple[Port, ...]
    addresses: tuple[Address, ...] | None  # None while its target is not found.
    target: TailnetTarget


class FirewallPlan(Struct, frozen=True):
    """Rules, and the claims that they make true, in order of name. A claim is None in a mode without that file."""

    rules: Ruleset
    node: Node
    ingress: Mapping[str, IngressService] | None = None
    egress: Mapping[str, EgressClaim] | None = None
    problems: Mapping[str, str] = {}  # By service.
    lacks_target: bool = False  # The one target of this proxy is not there, so nothing is forwarded.


def plan_firewall(
    settings: Settings, nat_families: Set[int], known: FirewallInputs, in_force: Ruleset | None = None
) -> FirewallPlan | None:
    """Plan the rules, or None until every source has reported: rules outlive a restart, and unknown is not empty."""
    unknown = (
        (settings.ingress_path and known.ingress is None)
        or (settings.egress_dir and known.egress is None)
        or (settings.dest_dns_name and known.backends is None)
        or (any(word.target_name for word in settings.udp_rules) and known.targets is None)
        or (settings.follows_peers and known.dns is None)
    )
    if unknown:
        return None
    draft = _Draft(known.node, nat_families, in_force)
    # Rules match in order, so those for one address come first and those for all traffic last.
    for word in settings.udp_rules:
        draft.add_udp(word, known.targets or {})
    if settings.cluster_traffic_ip:
        own = draft.own_address_for("POD_IP", settings.cluster_traffic_ip)
        draft.forwards.append(Forward("cluster traffic", own, settings.cluster_traffic_ip))
    if settings.dest_ip:
        own = draft.own_address_for("TS_DEST_IP", settings.dest_ip)
        draft.add([Forward("TS_DEST_IP", settings.dest_ip, own)])
    lacks_target = known.backends is not None and not draft.add_backends(settings.dest_dns_name, known.backends)
    if lacks_target and known.backends:
        why = f"TS_EXPERIMENTAL_DEST_DNS_NAME={settings.dest_dns_name} {_only_unusable(known.backends)}."
        draft.problems[settings.dest_dns_name] = why
    ingress = egress = None
    if known.ingress is not None:
        ingress = draft.add_ingress(_forwardable(settings, known.ingress))
    if known.egress is not None:
        own_port = settings.local_listener and settings.local_listener.port
        egress = draft.add_egress(_forwardable(settings, known.egress), Directory(known.peers, known.dns), own_port)
    if settings.target_ip:
        draft.own_address_for("TS_TAILNET_TARGET_IP", settings.target_ip)
        draft.add([Forward("TS_TAILNET_TARGET_IP", settings.target_ip)])
    if name := settings.target_fqdn:
        directory = Directory(known.peers, known.dns)
        found = directory.lookup(name)
        if not draft.usable(found):
            why = _only_unusable(found) if found else f"is not found: {directory.why_not_found(name)}"
            draft.problems[name] = f"TS_TAILNET_TARGET_FQDN={name} {why}."
            lacks_target = True
        draft.add([Forward(name, address) for address in draft.usable(found)])
    rules = draft.ruleset(settings.tunnel, known.own_ports)
    return FirewallPlan(rules, known.node, ingress, egress, draft.problems, lacks_target)


def _forwardable(settings: Settings, services: Services[S]) -> Services[S]:
    """Mark every service as bad in userspace mode, where a ProxyGroup can serve HTTP but forward nothing."""
    if not settings.userspace:
        return services
    why = "it needs kernel networking. Set TS_USERSPACE=false"
    return replace(services, good={}, bad={**services.bad, **dict.fromkeys(services.good, why)})


def spread(name: str, own: Address, backends: Set[Address]) -> list[Forward]:
    """Share new connections to `own` evenly among the backends of its family."""
    # Sorted, so that a reshuffled DNS answer is the same plan and causes no write.
    usable = sorted(backend for backend in backends if family(backend) == family(own))
    # A rule sees only what the rules above it passed over: 1 in 3, 1 in 2, the rest.
    return [Forward(name, backend, own, every=len(usable) - i) for i, backend in enumerate(usable)]


def _only_unusable(addresses: Iterable[Address]) -> str:
    version = family(min(addresses))
    return f"has only IPv{version} addresses, and this node has no IPv{version} address or NAT. Turn IPv{version} on"


class _Draft:
    """A ruleset while it is put together."""

    def __init__(self, node: Node, nat_families: Set[int], in_force: Ruleset | None) -> None:
        self.forwards: list[Forward] = []
        self.problems: dict[str, str] = {}
        self._nat_families = nat_families
        self._own = {each: own for each in nat_families if (own := of_family(node.addresses, each))}
        self._clamped: set[int] = set()
        self._in_force = in_force.forwards if in_force else ()

    def own_address_for(self, setting: str, address: Address) -> Address:
        version = family(address)
        if version not in self._own:
            raise Fatal(
                f"{setting}={address} is IPv{version}, but this node has no usable IPv{version} address in the tailnet."
                f" Give an address of the other family, or turn IPv{version} on for the node."
            )
        return self._own[version]

    def usable(self, addresses: Iterable[Address]) -> tuple[Address, ...]:
        return tuple(address for address in addresses if family(address) in self._own)

    def add(self, forwards: list[Forward]) -> None:
        self.forwards += forwards
        for rule in forwards:
            self._clamped.add(family(rule.to))

    def add_backends(self, name: str, backends: Set[Address]) -> bool:
        forwards = [rule for _, own in sorted(self._own.items()) for rule in spread(name, own, backends)]
        self.add(forwards)
        return bool(forwards)

    def add_udp(self, word: ServeRule, targets: Mapping[str, frozenset[Address]]) -> None:
        """Add the rules of a UDP word. A name that does not resolve is skipped: its container may be waiting for us."""
        found = targets.get(word.host, ()) if word.target_name else [Address(word.host)]
        addresses = tuple(sorted(found if word.host else self._own.values()))
        for version, own in sorted(self._own.items()):
            if to := of_family(addresses, version):
                self.forwards.append(Forward(str(word), to, own, "udp", word.port, word.to_port))
        if addresses and not self.usable(addresses):
            self.problems[str(word)] = f"CONTAINERBOOT_SERVE has {word}, whose target {_only_unusable(addresses)}."

    def add_ingress(self, services: Services[IngressService]) -> dict[str, IngressService]:
        wanted = {}
        bad = dict(services.bad)
        for name, service in services.good.items():
            mappings = [each for each in (service.v4, service.v6) if each and family(each.to) in self._nat_families]
            if mappings:
                wanted[name] = [Forward(name, mapping.to, mapping.service_ip) for mapping in mappings]
            else:
                bad[name] = "it is IPv6 only, and this Pod has no IPv6 NAT"
        return {name: services.good[name] for name in self._admit("ingress", wanted, bad)}

    def add_egress(
        self, services: Services[EgressService], directory: Directory, own_port: int | None
    ) -> dict[str, EgressClaim]:
        wanted = {}
        claims = {}
        bad = dict(services.bad)
        for name, service in services.good.items():
            fqdn = service.target.fqdn
            found = (service.address,) if service.address else directory.lookup(fqdn)
            addresses = self.usable(found)
            if any(port.match_port == own_port and port.protocol.lower() == "tcp" for port in service.ports):
                bad[name] = f"its matchPort {own_port} is the port of TS_LOCAL_ADDR_PORT. Change one of them"
                continue
            claims[name] = EgressClaim(service.ports, addresses or None, service.target)
            if not found:
                bad[name] = f"its target {shown(fqdn)} is not found: {directory.why_not_found(fqdn)}"
            elif not addresses:
                bad[name] = f"its target {_only_unusable(found)}"
            else:
                wanted[name] = [
                    Forward(name, address, None, port.protocol.lower(), port.match_port, port.target_port)
                    for port in service.ports
                    for address in addresses
                ]
        admitted = self._admit("egress", wanted, bad)
        # The operator makes a Pod Ready only once it reports every service, so one typo must not hold them all back.
        # But it sends a reported service's traffic here, and that must not meet the rule of another.
        taken = {_traffic(rule) for name in admitted for rule in wanted[name]}
        without_target = [
            name
            for name in claims.keys() - wanted.keys()
            if taken.isdisjoint((port.protocol.lower(), port.match_port) for port in claims[name].ports)
        ]
        return {name: claims[name] for name in sorted(admitted + without_target)}

    def _admit(self, kind: str, wanted: Mapping[str, list[Forward]], bad: dict[str, str]) -> list[str]:
        """Add each service whose traffic no other one takes, and return their names in order."""
        # A service keeps what it has, so that a new entry cannot steal the traffic of a working one.
        held = {_traffic(rule): rule.name for rule in self._in_force}
        owners = {
            traffic: name
            for name, forwards in wanted.items()
            for rule in forwards
            if held.get(traffic := _traffic(rule)) == name
        }
        admitted = []
        for name, forwards in wanted.items():
            for rule in forwards:
                if (owner := owners.get(_traffic(rule), name)) != name:
                    bad[name] = f"{rule.match} already belongs to {shown(owner)}. Give it its own"
                    break
            else:
                admitted.append(name)
                for rule in forwards:
                    owners[_traffic(rule)] = name
        admitted.sort()
        self.add([rule for name in admitted for rule in wanted[name]])
        self.problems |= {
            f"{kind} {name}": f"{kind} service {shown(name)} is skipped: {why}." for name, why in bad.items()
        }
        return admitted

    def ruleset(self, tunnel: str, own_ports: tuple[int, int]) -> Ruleset:
        addresses = sorted({rule.to for rule in self.forwards if rule.destination is None})
        targets = tuple(Target(address, self._own[family(address)]) for address in addresses)
        takes_all = any(not (rule.destination or rule.port) for rule in self.forwards)
        return Ruleset(
            tunnel, tuple(self.forwards), targets, frozenset(self._clamped), own_ports if takes_all else None
        )


def _traffic(rule: Forward) -> object:
    return rule.destination or (rule.protocol, rule.port)
