"""Facts to firewall rules, and to the claims that those rules make true."""

from collections.abc import Iterable, Mapping, Set

from containerboot.base.addresses import Address, family, of_family
from containerboot.base.errors import Fatal, shown
from containerboot.forward.names import Directory
from containerboot.forward.ruleset import Forward, Ruleset, Target
from containerboot.forward.services import EgressService, IngressService, S, Services
from containerboot.kube.claims import EgressClaim, egress_status, ingress_status
from containerboot.run.snapshot import FirewallPlan, Hold, Snapshot
from containerboot.settings.model import Settings
from containerboot.tailscale.tailnet import Node


def firewall_inputs(snapshot: Snapshot) -> tuple[object, ...]:
    """While these stay equal, so does the plan: thousands of services are not planned again for a health message."""
    names = (snapshot.tailnet.peers, snapshot.tailnet.dns) if snapshot.tailnet else None
    return snapshot.node, names, snapshot.ingress, snapshot.egress, snapshot.backends, snapshot.status_room_bytes


def plan_firewall(settings: Settings, nat_families: Set[int], snapshot: Snapshot) -> FirewallPlan | Hold | None:
    """None until every source has reported: rules outlive a restart, and unknown is not empty."""
    node, tailnet = snapshot.node, snapshot.tailnet
    if tailnet is None or node is None:
        return None
    unknown = (
        (settings.ingress_path and snapshot.ingress is None)
        or (settings.egress_dir and snapshot.egress is None)
        or (settings.dest_dns_name and snapshot.backends is None)
        or (settings.follows_peers and tailnet.dns is None)
    )
    if unknown:
        return None
    draft = _Draft(node, nat_families, snapshot.firewall)
    directory = Directory(tailnet)
    # Rules match in order, so those for one address come first and those for all traffic last.
    if settings.cluster_traffic_ip:
        own = draft.own_address_for("POD_IP", settings.cluster_traffic_ip)
        draft.forwards.append(Forward("cluster traffic", own, settings.cluster_traffic_ip))
    if settings.dest_ip:
        own = draft.own_address_for("TS_DEST_IP", settings.dest_ip)
        draft.add([Forward("TS_DEST_IP", settings.dest_ip, own)])
    if snapshot.backends is not None and not draft.add_backends(settings.dest_dns_name, snapshot.backends):
        return Hold(f"TS_EXPERIMENTAL_DEST_DNS_NAME={settings.dest_dns_name} {_only_unusable(snapshot.backends)}.")
    ingress = egress = None
    room = snapshot.status_room_bytes
    if snapshot.ingress is not None:
        ingress, left_out = ingress_status(
            draft.add_ingress(_forwardable(settings, snapshot.ingress)), settings.pod_ips, room
        )
        draft.note_unreported("ingress", left_out)
    if snapshot.egress is not None:
        own_port = settings.local_listener and settings.local_listener.port
        claims = draft.add_egress(_forwardable(settings, snapshot.egress), directory, own_port)
        egress, left_out = egress_status(claims, settings.pod_ips, room - len(ingress or b""))
        draft.note_unreported("egress", left_out)
    if settings.target_ip:
        draft.own_address_for("TS_TAILNET_TARGET_IP", settings.target_ip)
        draft.add([Forward("TS_TAILNET_TARGET_IP", settings.target_ip)])
    if name := settings.target_fqdn:
        found = directory.lookup(name)
        if not found:
            return Hold(f"TS_TAILNET_TARGET_FQDN={name} is not found: {directory.why_not_found(name)}.")
        if not draft.usable(found):
            raise Fatal(f"TS_TAILNET_TARGET_FQDN={name} {_only_unusable(found)}.")
        draft.add([Forward(name, address) for address in draft.usable(found)])
    return FirewallPlan(draft.ruleset(settings.tunnel), node, ingress, egress, draft.problems)


def _forwardable(settings: Settings, services: Services[S]) -> Services[S]:
    """A ProxyGroup that only serves HTTP may run in userspace, where nothing can be forwarded."""
    if not settings.userspace:
        return services
    why = "it needs kernel networking. Set TS_USERSPACE=false"
    return Services({}, {**services.bad, **dict.fromkeys(services.good, why)}, services.written)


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

    def __init__(self, node: Node, nat_families: Set[int], in_force: FirewallPlan | None) -> None:
        self.forwards: list[Forward] = []
        self.problems: dict[str, str] = {}
        self._nat_families = nat_families
        self._own = {each: own for each in nat_families if (own := of_family(node.addresses, each))}
        self._clamped: set[int] = set()
        self._in_force = in_force.rules.forwards if in_force else ()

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

    def add_ingress(self, services: Services[IngressService]) -> dict[str, IngressService]:
        wanted, bad = {}, dict(services.bad)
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
        wanted, claims, bad = {}, {}, dict(services.bad)
        for name, service in services.good.items():
            fqdn = service.target.fqdn
            found = (service.address,) if service.address else directory.lookup(fqdn)
            addresses = self.usable(found)
            if not found:
                bad[name] = f"its target {shown(fqdn)} is not found: {directory.why_not_found(fqdn)}"
            elif not addresses:
                bad[name] = f"its target {_only_unusable(found)}"
            elif any(port.match_port == own_port and port.protocol.lower() == "tcp" for port in service.ports):
                bad[name] = f"its matchPort {own_port} is the port of TS_LOCAL_ADDR_PORT. Change one of them"
            else:
                claims[name] = EgressClaim(service.ports, addresses, service.target)
                wanted[name] = [
                    Forward(name, address, None, port.protocol.lower(), port.match_port, port.target_port)
                    for port in service.ports
                    for address in addresses
                ]
        return {name: claims[name] for name in self._admit("egress", wanted, bad)}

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

    def note_unreported(self, kind: str, names: list[str]) -> None:
        if names:
            self.problems[kind] = (
                f"{len(names)} {kind} services, from {shown(names[0])} on, are forwarded but not reported to the"
                " operator: their status does not fit in the Secret's 1 MiB. Move some to another ProxyGroup."
            )

    def ruleset(self, tunnel: str) -> Ruleset:
        addresses = sorted({rule.to for rule in self.forwards if rule.destination is None})
        targets = tuple(Target(address, self._own[family(address)]) for address in addresses)
        return Ruleset(tunnel, tuple(self.forwards), targets, frozenset(self._clamped))


def _traffic(rule: Forward) -> object:
    return rule.destination or (rule.protocol, rule.port)
