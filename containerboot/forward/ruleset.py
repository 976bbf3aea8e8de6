"""What the kernel should do with packets, apart from any backend's syntax."""

from msgspec import Struct

from containerboot.base.addresses import Address, family, join_host_port, parse_address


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


class Commit(Struct, frozen=True):
    """Rules that the kernel holds."""

    number: int  # A repair writes the same rules again, and flows that began in the gap met none.
    rules: Ruleset
    own: tuple[Address, ...]


class Flow(Struct, frozen=True, gc=False):
    """A UDP conntrack entry."""

    source: Address
    source_port: int
    destination: Address
    port: int
    reply_source: Address
    reply_port: int
    reply_destination: Address
    answered: bool


def parse_flow(line: str) -> Flow | None:
    """Read a line of /proc/net/nf_conntrack. None unless it is a UDP flow."""
    words = line.split()
    values = [word.partition("=")[2] for word in words if word.startswith(("src=", "dst=", "sport=", "dport="))]
    if words[2:3] != ["udp"] or len(values) != 8:
        return None
    try:
        source, destination, reply_source, reply_destination = (parse_address(values[i]) for i in (0, 1, 4, 5))
        source_port, port, reply_port = (int(values[i]) for i in (2, 3, 6))
    except ValueError:
        return None
    answered = "[UNREPLIED]" not in words
    return Flow(source, source_port, destination, port, reply_source, reply_port, reply_destination, answered)
