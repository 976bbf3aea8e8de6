"""All that differs between Tailscale's releases: what each can do, and each form of its event bus.

A release is known by its capability version. One that is newer than any here is treated as the newest.
"""

from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from containerboot.base.addresses import Address, host_prefix
from containerboot.base.errors import Transient
from containerboot.tailscale.tailnet import Dns, Health, News, Node, Peer, Prefs, Record, State, addresses_of

RELEASES = {131: "v1.94", 133: "v1.96", 138: "v1.98", 141: "v1.100", 142: "v1.102", 148: "v1.104", 152: "v1.106"}
OLDEST, NEWEST = min(RELEASES), max(RELEASES)
KNOWN_RELEASES = f"{RELEASES[OLDEST]} to {RELEASES[NEWEST]}"

_FLAGS_SINCE = {"auth-exchange-attempts": 152}
_SAME_CONFIG_FORMAT = range(142, 152 + 1)
# Bits of a watch's mask.
_STATE, _PREFS, _NETMAP, _HEALTH, _PEER_CHANGES, _STATUS = 2, 4, 8, 128, 4096, 16384


class Generation(NamedTuple):
    capability: int
    version: str = ""

    def __str__(self) -> str:
        return f"tailscaled {self.version or 'of unknown version'} (capability {self.capability})"

    @property
    def is_newer_than_known(self) -> bool:
        return self.capability > NEWEST

    def watch_mask(self, *, peers: bool) -> int:
        """v1.104 refuses the network map's bit, and a daemon ignores in silence a bit that it is too old for."""
        first_map = _STATUS if self.capability >= 141 else _NETMAP
        return _STATE + _PREFS + _HEALTH + first_map + _PEER_CHANGES * peers

    @property
    def trusted_messages(self) -> int | None:
        """After how many messages a watch must be renewed; None for never.

        An older daemon silently drops messages while 128 are queued for us. After any drop we still read those 128,
        so a watch that ends sooner than that is always followed by a fresh, whole first message.
        """
        return 100 if self.capability < 142 else None

    @property
    def has_certificate_status(self) -> bool:
        return self.capability >= 152

    @property
    def reports_deletion(self) -> bool:
        """An older daemon stays in Running when its device is deleted, and says nothing for eight minutes."""
        return self.capability >= 152

    @property
    def newest_config(self) -> int:
        """The highest N of a `cap-N.hujson` that it can read."""
        return _SAME_CONFIG_FORMAT[-1] if self.capability in _SAME_CONFIG_FORMAT else self.capability

    def takes_flag(self, name: str) -> bool:
        return self.capability >= _FLAGS_SINCE.get(name, 0)


def release_with(capability: int) -> str:
    """The first release that has this capability, in words."""
    return next((name for known, name in RELEASES.items() if known >= capability), f"newer than {RELEASES[NEWEST]}")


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
RATE_LIMITED = "node registration rate limited"  # From v1.98, for a 429. From v1.104, also for a 503.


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
