"""Each form of the event bus, into the same neutral news."""

import msgspec
from msgspec import Struct, field

from containerboot.base.addresses import Address, host_prefix
from containerboot.base.errors import Transient
from containerboot.tailscale.generations import RATE_LIMITED
from containerboot.tailscale.tailnet import Dns, Health, News, Node, Peer, Prefs, Record, State, addresses_of


class _SelfNode(Peer, frozen=True, gc=False):
    stable_id: str = field(name="StableID", default="")


class _NetMap(Struct, rename="pascal"):
    self_node: _SelfNode | None = None
    peers: list[Peer] | None = None
    dns: Dns | None = field(name="DNS", default=None)


class _StatusNode(Struct, gc=False):
    id: int = field(name="NodeID", default=0)
    stable_id: str = field(name="ID", default="")
    name: str = field(name="DNSName", default="")
    addresses: tuple[Address, ...] | None = field(name="TailscaleIPs", default=None)
    routes: tuple[str, ...] | None = field(name="AllowedIPs", default=None)
    in_map: bool = field(name="InNetworkMap", default=False)

    def as_peer(self) -> Peer:
        return Peer(self.id, self.name, tuple(map(host_prefix, self.addresses or ())) or None, self.routes)


class _Status(Struct, rename="pascal"):
    own: _StatusNode | None = field(name="Self", default=None)
    peer: dict[str, _StatusNode] | None = None
    cert_domains: tuple[str, ...] | None = None
    extra_records: tuple[Record, ...] | None = None


class _Warning(Struct, rename="pascal"):
    text: str = ""


class _Health(Struct, rename="pascal"):
    warnings: dict[str, _Warning] | None = None


class _Message(Struct, rename="pascal"):
    state: int | None = None
    prefs: Prefs | None = None
    health: _Health | None = None
    err_message: str | None = None
    net_map: _NetMap | None = None
    initial_status: _Status | None = None
    self_change: _SelfNode | None = None
    peers_changed: list[Peer] | None = None
    peers_removed: list[int] | None = None


_DECODER = msgspec.json.Decoder(_Message)
_STATES = {state.value: state for state in State}
_SLOW_WATCH = "IPN bus consumer fell behind"


def parse_news(line: bytes | bytearray | memoryview) -> News:
    try:
        message = _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Transient(f"tailscaled sent an event that cannot be read: {error}") from None
    news = News(prefs=message.prefs, health=_health(message.health) if message.health else None)
    if message.state is not None:
        news.state = _STATES.get(message.state, State.NoState)
    if (said := message.err_message or "").startswith(RATE_LIMITED):
        news.rate_limit = said
    elif _SLOW_WATCH not in said:
        news.refusal = said
    _read_map(message, news)
    return news


def _read_map(message: _Message, news: News) -> None:
    status = message.initial_status
    if whole := message.net_map:
        news.node = _node(whole.self_node, whole.self_node.stable_id) if whole.self_node else None
        news.all_peers, news.dns = whole.peers or (), whole.dns or Dns()
    elif status and status.own and status.own.in_map:  # Before the first map, its nulls mean unknown.
        news.node = _node(status.own.as_peer(), status.own.stable_id)
        # Those that are not in the map are known only to the WireGuard engine.
        news.all_peers = [each.as_peer() for each in (status.peer or {}).values() if each.in_map]
        news.dns = Dns(status.cert_domains, status.extra_records)
    elif own := message.self_change:  # It comes with every peer, but without the map's DNS part.
        news.node, news.all_peers, news.outdates_dns = _node(own, own.stable_id), message.peers_changed or (), True
    else:
        news.changed_peers, news.removed_peers = message.peers_changed or (), message.peers_removed or ()


def _node(own: Peer, stable_id: str) -> Node:
    return Node(stable_id, own.name, addresses_of(own))


def _health(health: _Health) -> Health:
    texts = {code: warning.text or code for code, warning in (health.warnings or {}).items()}
    return Health(texts.get("login-state", ""), texts.get("state-store-health", ""), "node-removed" in texts)
