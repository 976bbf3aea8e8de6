"""Each form of the event bus, into the same neutral news."""

from datetime import datetime

import msgspec
from msgspec import Struct, field

from containerboot.base.addresses import Address, host_prefix
from containerboot.base.errors import Transient
from containerboot.tailscale.generations import RATE_LIMITED
from containerboot.tailscale.tailnet import Dns, Grants, Health, News, Node, Peer, Prefs, Record, State, addresses_of


class _SelfNode(Peer, frozen=True, gc=False):
    stable_id: str = field(name="StableID", default="")
    key_expiry: datetime | None = field(name="KeyExpiry", default=None)
    grants: dict[str, object] | None = field(name="CapMap", default=None)
    tags: tuple[str, ...] | None = field(name="Tags", default=None)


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


class _StatusSelf(_StatusNode, gc=False):
    key_expiry: datetime | None = field(name="KeyExpiry", default=None)
    grants: dict[str, object] | None = field(name="CapMap", default=None)
    tags: tuple[str, ...] | None = field(name="Tags", default=None)


class _Status(Struct, rename="pascal"):
    own: _StatusSelf | None = field(name="Self", default=None)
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
_FUNNEL_PORTS = "https://tailscale.com/cap/funnel-ports?ports="
# These ask nothing of a person, or repeat the node's state.
_NO_NEWS = ("warming-up", "wantrunning-false", "update-available", "is-using-unstable-version")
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
        news.all_peers = whole.peers or ()
        news.dns = whole.dns or Dns()
        news.grants = _grants(whole.self_node) if whole.self_node else None
    elif status and status.own and status.own.in_map:  # Before the first map, its nulls mean unknown.
        news.node = _node(status.own.as_peer(), status.own.stable_id)
        # Those that are not in the map are known only to the WireGuard engine.
        news.all_peers = [each.as_peer() for each in (status.peer or {}).values() if each.in_map]
        news.dns = Dns(status.cert_domains, status.extra_records)
        news.outdates_dns = True  # The status lacks the resolvers.
        news.grants = _grants(status.own)
    elif own := message.self_change:  # It comes with every peer, but without the map's DNS part.
        news.node = _node(own, own.stable_id)
        news.all_peers = message.peers_changed or ()
        news.outdates_dns = True
        news.grants = _grants(own)
    else:
        news.changed_peers = message.peers_changed or ()
        news.removed_peers = message.peers_removed or ()


def _node(own: Peer, stable_id: str) -> Node:
    return Node(stable_id, own.name, addresses_of(own))


def _grants(own: _SelfNode | _StatusSelf) -> Grants:
    grants = own.grants or {}
    hosted = listed if isinstance(listed := grants.get("service-host"), list) else []
    services = {name: addresses for each in hosted if isinstance(each, dict) for name, addresses in each.items()}
    ports = (name.removeprefix(_FUNNEL_PORTS) for name in grants if name.startswith(_FUNNEL_PORTS))
    return Grants(
        key_expires=own.key_expiry.timestamp() if own.key_expiry and own.key_expiry.year > 1 else None,
        routes=frozenset(own.routes or ()),
        services=frozenset(services),
        service_at={
            str(each): name for name, listed in services.items() if isinstance(listed, list) for each in listed
        },
        tags=frozenset(own.tags or ()),
        may_funnel="funnel" in grants,
        funnel_ports=next(ports, ""),
    )


def _health(health: _Health) -> Health:
    texts = {code: each.text or code for code, each in (health.warnings or {}).items() if code not in _NO_NEWS}
    login, store, removal = (texts.pop(code, "") for code in ("login-state", "state-store-health", "node-removed"))
    return Health(login, store, bool(removal), texts)
