"""Which UDP flows must be forgotten so that they meet the current rules.

NAT is decided at a flow's first packet, and a UDP flow that keeps sending never ends.
"""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from containerboot.base.addresses import Address, family
from containerboot.forward.ruleset import Forward, Ruleset


class Flow(Struct, frozen=True, gc=False):
    """A conntrack entry."""

    source: Address
    source_port: int
    destination: Address
    port: int
    reply_source: Address
    reply_port: int
    reply_destination: Address
    answered: bool
    is_open: bool = False  # A TCP connection that at least one end still waits on.
    reply_destination_port: int = 0


class _Index:
    def __init__(self, rules: Ruleset | None) -> None:
        self._forwards: dict[object, list[Forward]] = {}
        if rules:
            for rule in rules.forwards:
                if rule.protocol in ("", "udp"):
                    self._forwards.setdefault((rule.destination or family(rule.to), rule.port), []).append(rule)

    def backends(self, flow: Flow, *, from_tunnel: bool) -> set[tuple[Address, int]]:
        """Return where these rules could send the flow."""
        version = family(flow.destination)
        scopes: list[object] = [flow.destination] if from_tunnel else [flow.destination, version]
        keys = [(scope, port) for scope in scopes for port in (flow.port, 0)]
        matching = next((self._forwards[key] for key in keys if key in self._forwards), [])
        return {(rule.to, rule.to_port or flow.port) for rule in matching}


def stale_flows(
    flows: Iterable[Flow],
    old: Ruleset | None,
    new: Ruleset,
    own: tuple[Address, ...],
    is_local: Callable[[Address], bool],
) -> Iterator[Flow]:
    # Our own packets never pass the prerouting hook, and a local socket such as WireGuard's keeps what it answers.
    candidates = [flow for flow in flows if not (_is_served_locally(flow) or is_local(flow.source))]
    if not candidates:
        return
    before = _Index(old)
    after = _Index(new)
    sources = {target.address: target.source for target in new.targets}
    for flow in candidates:
        from_tunnel = flow.destination in own
        backend = (flow.reply_source, flow.reply_port)
        if wanted := after.backends(flow, from_tunnel=from_tunnel):
            if backend not in wanted or sources.get(backend[0], flow.reply_destination) != flow.reply_destination:
                yield flow
        elif backend in before.backends(flow, from_tunnel=from_tunnel):
            yield flow


def _is_served_locally(flow: Flow) -> bool:
    return flow.answered and (flow.reply_source, flow.reply_port) == (flow.destination, flow.port)
