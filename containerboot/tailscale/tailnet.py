"""What tailscaled has told us of the tailnet, as one value that is the same for every release."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

from msgspec import Struct, field
from msgspec.structs import replace

from containerboot.base.addresses import Address, maybe_address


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


class Resolver(Struct, frozen=True, gc=False, rename="pascal"):
    addr: str = ""  # An address, perhaps with a port, or a URL.


class Dns(Struct, frozen=True, rename="pascal"):
    cert_domains: tuple[str, ...] | None = None
    extra_records: tuple[Record, ...] | None = None
    has_magic_dns: bool = field(name="Proxied", default=False)
    resolvers: tuple[Resolver, ...] | None = None  # They replace the node's own.
    fallback_resolvers: tuple[Resolver, ...] | None = None
    routes: Mapping[str, tuple[Resolver, ...] | None] | None = None  # By suffix.


class Prefs(Struct, frozen=True, rename="pascal"):
    advertise_services: tuple[str, ...] | None = None
    advertise_tags: tuple[str, ...] | None = None
    advertise_routes: tuple[str, ...] | None = None
    hostname: str = ""
    control_url: str = field(name="ControlURL", default="")
    exit_node_id: str = field(name="ExitNodeID", default="")
    exit_node_ip: str = field(name="ExitNodeIP", default="")
    allows_lan: bool = field(name="ExitNodeAllowLANAccess", default=False)
    accepts_dns: bool = field(name="CorpDNS", default=False)
    netfilter_mode: int = 0  # 0 is off; 1 has chains, but no jumps to them; 2 is on.
    accepts_routes: bool = field(name="RouteAll", default=False)
    no_snat: bool = field(name="NoSNAT", default=False)
    shields_up: bool = False
    want_running: bool = True
    logged_out: bool = False
    notepad_urls: bool = field(name="NotepadURLs", default=False)  # It does nothing on Linux.

    @property
    def has_exit_node(self) -> bool:
        return bool(self.exit_node_id or self.exit_node_ip)

    @property
    def is_off_by_hand(self) -> bool:
        """Whether someone has used `tailscale logout` or `tailscale down`. It means that only once the node has run."""
        return self.logged_out or not self.want_running

    @property
    def advertised(self) -> frozenset[str]:
        return frozenset(self.advertise_services or ())


class Node(Struct, frozen=True):
    id: str
    fqdn: str
    addresses: tuple[Address, ...]


class Grants(Struct, frozen=True):
    """What the control server grants this node."""

    key_expires: float | None = None  # Unix time; None for never.
    routes: frozenset[str] = frozenset()
    services: frozenset[str] = frozenset()
    service_at: Mapping[str, str] = {}  # Those Services, by their addresses.
    tags: frozenset[str] = frozenset()
    may_funnel: bool = False
    funnel_ports: str = ""  # Such as 443,8000-8100. Empty if it names none.


class Health(Struct, frozen=True):
    """The warnings of tailscaled: those that we act on, and the others."""

    login_failure: str = ""  # Any failed attempt, an outage included.
    store_failure: str = ""
    is_deleted: bool = False
    others: Mapping[str, str] = {}  # By code.


class News(Struct):
    """One message of the bus. None and empty mean no news."""

    state: State | None = None
    prefs: Prefs | None = None
    health: Health | None = None
    refusal: str = ""
    rate_limit: str = ""
    node: Node | None = None
    grants: Grants | None = None
    dns: Dns | None = None
    outdates_dns: bool = False
    all_peers: Sequence[Peer] | None = None
    changed_peers: Sequence[Peer] = ()
    removed_peers: Sequence[int] = ()


class Tailnet(Struct, frozen=True):
    state: State = State.NoState
    node: Node | None = None
    grants: Grants = Grants()
    peers: Mapping[int, Peer] = {}
    dns: Dns | None = None  # None until it is known.
    prefs: Prefs = Prefs()
    health: Health = Health()
    refusal: str = ""  # What the control server said to a login. An outage leaves this empty.
    refusals: int = 0  # It tells a new refusal from an old one in the same words.
    rate_limit: str = ""  # The control server has put the login off, and tailscaled tries again by itself.
    is_forgotten: bool = False  # It runs on an old map, while the control server wants a new login.

    @property
    def is_deleted(self) -> bool:
        return self.health.is_deleted or self.is_forgotten

    @property
    def login_is_refused(self) -> bool:
        """Whether the control server has refused the login. On a cached map, the state may still say Running."""
        return bool(self.refusal and self.health.login_failure)

    @property
    def is_logged_out(self) -> bool:
        return self.state is State.NeedsLogin or self.login_is_refused or self.is_forgotten

    @property
    def running_node(self) -> Node | None:
        """The node, but only in Running: a tailscaled that has lost its state store can show another identity."""
        return self.node if self.state is State.Running and not self.is_logged_out else None


def addresses_of(peer: Peer) -> tuple[Address, ...]:
    return tuple(filter(None, (maybe_address(prefix.partition("/")[0]) for prefix in peer.addresses or ())))


def after_news(tailnet: Tailnet, news: News, *, keep_peers: bool) -> Tailnet:
    """Return the tailnet as it is after one message of the bus."""
    after = replace(
        tailnet,
        state=tailnet.state if news.state is None else news.state,
        prefs=news.prefs or tailnet.prefs,
        health=news.health or tailnet.health,
        node=news.node or tailnet.node,
        grants=news.grants or tailnet.grants,
        dns=news.dns or tailnet.dns,
        peers=_peers_after(tailnet.peers, news) if keep_peers else tailnet.peers,
    )
    if news.refusal or news.rate_limit:
        return replace(after, refusal=news.refusal, rate_limit=news.rate_limit, refusals=after.refusals + 1)
    # The warning and the control server's words come in separate messages, in either order.
    has_recovered = tailnet.health.login_failure or (news.state is State.Running and tailnet.state is not news.state)
    if has_recovered and not after.health.login_failure:
        return replace(after, refusal="", rate_limit="")
    return after


def _peers_after(peers: Mapping[int, Peer], news: News) -> Mapping[int, Peer]:
    def by_id(listed: Sequence[Peer]) -> dict[int, Peer]:
        # Keeping the old object of an unchanged peer lets a whole map's memory go back at once.
        return {new.id: old if (old := peers.get(new.id)) == new else new for new in listed}

    if news.all_peers is not None:
        after = by_id(news.all_peers)
    elif news.changed_peers or news.removed_peers:
        after = {**peers, **by_id(news.changed_peers)}
        for gone in news.removed_peers:
            after.pop(gone, None)
    else:
        return peers
    return peers if after == peers else after
