"""What the kernel should do with packets, apart from any backend's syntax."""

from msgspec import Struct

from containerboot.base.addresses import Address, family, join_host_port


class Forward(Struct, frozen=True, gc=False):
    """Send new connections to `to`: those for `destination`, or without one, all that did not come by the tunnel."""

    name: str  # For people. It never enters a rule.
    to: Address
    destination: Address | None = None
    protocol: str = ""  # With `port` and `to_port`, narrows the rule to one port.
    port: int = 0
    to_port: int = 0
    every: int = 1  # Take one connection in this many, and leave the rest to later rules.

    @property
    def backend(self) -> str:
        return join_host_port(self.to, self.to_port) if self.port else self.to

    @property
    def match(self) -> str:
        port = f"{self.protocol}/{self.port}" if self.port else ""
        return " ".join(filter(None, (self.destination, port))) or f"all IPv{family(self.to)}"


class Target(Struct, frozen=True, gc=False):
    """A tailnet address that we send to: as `source`, and by the tunnel or not at all."""

    address: Address
    source: Address


class Ruleset(Struct, frozen=True):
    tunnel: str
    forwards: tuple[Forward, ...] = ()
    targets: tuple[Target, ...] = ()
    clamped: frozenset[int] = frozenset()  # The families whose TCP MSS is clamped, both ways.
    # The ports that our own connections come from, if a forward takes every port. After a flush of conntrack, the
    # next packet from the control server would otherwise count as a new connection, and be forwarded.
    own_ports: tuple[int, int] | None = None
    # After a stop, the families that had forwards. Their targets keep their drop, and their open connections are
    # still tracked, so that they survive a restart.
    parked_families: frozenset[int] = frozenset()

    def parked(self) -> "Ruleset":
        """Return rules that send no new connection anywhere, since the next container may have another backend."""
        families = frozenset(family(rule.to) for rule in self.forwards)
        return Ruleset(self.tunnel, targets=self.targets, parked_families=families)

    def spares_own_ports(self, wanted: int) -> bool:
        return bool(self.own_ports) and any(family(rule.to) == wanted for rule in self.forwards)


class Commit(Struct, frozen=True):
    """Rules that the kernel holds."""

    number: int  # A repair writes the same rules again, and flows that began in the gap met none.
    rules: Ruleset
    own: tuple[Address, ...]
