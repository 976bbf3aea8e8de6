"""Both generations of tailscaled's event bus, folded into one value."""

from collections.abc import Mapping
from enum import IntEnum

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from containerboot.model.addresses import Address, maybe_address
from containerboot.model.errors import Transient

SLOW_WATCH_MESSAGE = "IPN bus consumer fell behind"


class State(IntEnum):
    NoState = 0
    InUseOtherUser = 1
    NeedsLogin = 2
    NeedsMachineAuth = 3
    Stopped = 4
    Starting = 5
    Running = 6


class Peer(Struct, frozen=True, gc=False):
    """All that we keep of a peer. Prefixes stay text: only a target's are ever parsed."""

    id: int = field(name="ID", default=0)
    name: str = field(name="Name", default="")
    addresses: tuple[str, ...] | None = field(name="Addresses", default=None)
    routes: tuple[str, ...] | None = field(name="AllowedIPs", default=None)


class Record(Struct, frozen=True, gc=False, rename="pascal"):
    name: str = ""
    value: str = ""


class Dns(Struct, frozen=True, rename="pascal"):
    cert_domains: tuple[str, ...] | None = None
    extra_records: tuple[Record, ...] | None = None


class Prefs(Struct, frozen=True, rename="pascal"):
    advertise_services: tuple[str, ...] | None = None
    advertise_tags: tuple[str, ...] | None = None
    control_url: str = field(name="ControlURL", default="")

    @property
    def advertised(self) -> frozenset[str]:
        return frozenset(self.advertise_services or ())


class _SelfNode(Peer, frozen=True, gc=False):
    stable_id: str = field(name="StableID", default="")


class _NetMap(Struct, rename="pascal"):
    self_node: _SelfNode | None = None
    peers: list[Peer] | None = None
    dns: Dns | None = field(name="DNS", default=None)


class _Warning(Struct, rename="pascal"):
    text: str = ""


class _Health(Struct, rename="pascal"):
    warnings: dict[str, _Warning] | None = None


class Message(Struct, rename="pascal"):
    state: int | None = None
    prefs: Prefs | None = None
    health: _Health | None = None
    err_message: str | None = None
    net_map: _NetMap | None = None
    self_change: _SelfNode | None = None
    peers_changed: list[Peer] | None = None
    peers_removed: list[int] | None = None

    @property
    def outdates_dns(self) -> bool:
        """The newer bus sends this with each whole map, but leaves the map's DNS part out."""
        return self.self_change is not None and self.net_map is None


class Node(Struct, frozen=True):
    id: str
    fqdn: str
    addresses: tuple[Address, ...]


class Tailnet(Struct, frozen=True):
    state: State = State.NoState
    node: Node | None = None
    peers: Mapping[int, Peer] = {}
    dns: Dns | None = None  # None until it is known.
    prefs: Prefs = Prefs()
    warnings: Mapping[str, str] = {}
    refusal: str = ""  # What the control server said to a login. An outage leaves this empty.

    @property
    def running_node(self) -> Node | None:
        """Identity is trusted only in Running: a daemon that lost its state store can show another."""
        return self.node if self.state is State.Running else None


_DECODER = msgspec.json.Decoder(Message)
_STATES = {state.value: state for state in State}


def parse_message(line: bytes | bytearray | memoryview) -> Message:
    try:
        return _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Transient(f"tailscaled sent an event that cannot be read: {error}") from None


def addresses_of(peer: Peer) -> tuple[Address, ...]:
    return tuple(filter(None, (maybe_address(prefix.partition("/")[0]) for prefix in peer.addresses or ())))


def fold(tailnet: Tailnet, message: Message, *, keep_peers: bool) -> Tailnet:
    """The tailnet after `message`, in which an absent field means no news."""
    if message.state is not None:
        tailnet = replace(tailnet, state=_STATES.get(message.state, State.NoState))
    if message.prefs is not None:
        tailnet = replace(tailnet, prefs=message.prefs)
    if message.health is not None:
        warnings = message.health.warnings or {}
        tailnet = replace(tailnet, warnings={code: warning.text for code, warning in warnings.items()})
    if message.err_message and SLOW_WATCH_MESSAGE not in message.err_message:
        tailnet = replace(tailnet, refusal=message.err_message)
    if tailnet.state is State.Running:
        tailnet = replace(tailnet, refusal="")
    if own := (message.net_map.self_node if message.net_map else message.self_change):
        tailnet = replace(tailnet, node=Node(own.stable_id, own.name, addresses_of(own)))
    if message.net_map:
        tailnet = replace(tailnet, dns=message.net_map.dns or Dns())
    if keep_peers:
        peers = _peers_after(tailnet.peers, message)
        if peers is not tailnet.peers and peers != tailnet.peers:
            tailnet = replace(tailnet, peers=peers)
    return tailnet


def _peers_after(peers: Mapping[int, Peer], message: Message) -> Mapping[int, Peer]:
    def by_id(listed: list[Peer] | None) -> dict[int, Peer]:
        # Keeping the old object of an unchanged peer lets a whole map's memory go back at once.
        return {new.id: old if (old := peers.get(new.id)) == new else new for new in listed or ()}

    if message.net_map:
        return by_id(message.net_map.peers)
    if message.self_change:  # It comes with every peer, and with no list of those that left.
        return by_id(message.peers_changed)
    if not (message.peers_changed or message.peers_removed):
        return peers
    changed = {**peers, **by_id(message.peers_changed)}
    for gone in message.peers_removed or ():
        changed.pop(gone, None)
    return changed
