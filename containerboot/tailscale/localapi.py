"""tailscaled's LocalAPI: its calls and its raw event bus."""

import asyncio
import re
from collections.abc import AsyncGenerator, Set
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from containerboot.base.addresses import Endpoint, family, maybe_address
from containerboot.base.errors import Refused, Shortage, Transient
from containerboot.base.facts import Fact
from containerboot.base.files import read_file
from containerboot.base.http_client import Headers, Request, Response, fetch, stream
from containerboot.tailscale.generations import NEWEST, Generation
from containerboot.tailscale.generations.news import parse_news
from containerboot.tailscale.tailnet import Dns, News, Prefs, Resolver

T = TypeVar("T")

# While the API server hangs, each of tailscaled's Secret writes blocks every call for 30 s.
CALL_SECONDS = 35
CERTIFICATE_SECONDS = 30 * 60
METRICS_SECONDS = 2.5  # Well within a scrape's timeout, so that our own series still arrive.
CANNOT_STORE = "tailscaled cannot store its state. Look for a full disk, or at the API server"
_HOST = [(b"Host", b"local-tailscaled.sock")]
_PASSING_SERVE_FAULTS = ("netMap", "StateStore")
_WAITS_AT_LOGIN_URL = b"controlclient.(*Direct).WaitLoginURL("
_UNKNOWN_NODE = b"initial fetch failed 404"
_NO_CERTIFICATE = r"no state with given ID|read-only mode.*<nil>"  # The second is v1.94's, also for an expired one.
_ORDER_IS_LOST = r"error writing TLS cert|no space left on device|disk quota exceeded"
_CA_SAID_NO = r"\b4\d\d urn:ietf:params:acme|status: invalid|authorization error"


class ConfigIsLocked(Refused):
    """The config file lets nobody else change anything."""


class CertificateMissing(Refused):
    """A tailscaled that may not order certificates has none for that name."""


class CertificateRefused(Refused):
    """The CA has said no, or its certificate could not be stored. Either counts against the CA's limits."""

    def __init__(self, reason: str, retry_after_seconds: float | None) -> None:
        super().__init__(reason)
        self.retry_after_seconds = retry_after_seconds


class _Self(Struct, rename="pascal"):
    online: bool = False


class _Service(Struct, rename="pascal"):
    proto: str = ""
    port: int = 0


class _Hostinfo(Struct, rename="pascal"):
    services: tuple[_Service, ...] | None = None


class ExitNode(Struct):
    id: str = field(name="StableID", default="")
    name: str = field(name="Name", default="")
    online: bool | None = field(name="Online", default=None)
    routes: tuple[str, ...] | None = field(name="AllowedIPs", default=None)
    addresses: tuple[str, ...] | None = field(name="Addresses", default=None)
    resolvers: tuple[Resolver, ...] | None = field(name="ExitNodeDNSResolvers", default=None)
    is_wireguard_only: bool = field(name="IsWireGuardOnly", default=False)
    info: _Hostinfo | None = field(name="Hostinfo", default=None)

    @property
    def peer_apis(self) -> list[Endpoint]:
        """Where its tailscaled answers peers, and so their DNS queries."""
        ports = {each.proto: each.port for each in (self.info and self.info.services) or ()}
        addresses = filter(None, (maybe_address(each.partition("/")[0]) for each in self.addresses or ()))
        return [Endpoint(each, port) for each in addresses if (port := ports.get(f"peerapi{family(each)}"))]


class _Relay(Struct, gc=False, rename="pascal"):
    host_name: str = ""


class _Region(Struct, gc=False, rename="pascal"):
    nodes: tuple[_Relay, ...] | None = None


class _RelayMap(Struct, rename="pascal"):
    regions: dict[str, _Region | None] | None = None


class _WhoIs(Struct, rename="pascal"):
    node: ExitNode


class PeerStatus(Struct, gc=False, rename="pascal"):
    id: str = field(name="ID", default="")
    addresses: tuple[str, ...] | None = field(name="TailscaleIPs", default=None)
    name: str = field(name="DNSName", default="")
    routes: tuple[str, ...] | None = field(name="AllowedIPs", default=None)
    system: str = field(name="OS", default="")
    online: bool = False
    expired: bool = False
    active: bool = False
    cur_addr: str = ""  # Of a direct path.
    peer_relay: str = ""
    relay: str = ""  # Its home region, whether or not that is in use.
    rx_bytes: int = 0
    tx_bytes: int = 0

    @property
    def shown_name(self) -> str:
        return self.name.rstrip(".") or next(iter(self.addresses or ()), self.id)

    @property
    def is_relayed(self) -> bool:
        return self.active and not (self.cur_addr or self.peer_relay)


class _LogLine(Struct):
    text: str = ""


class _Peers(Struct, rename="pascal"):
    peer: dict[str, PeerStatus] | None = None


class Status(Struct, rename="pascal"):
    have_node_key: bool = False
    backend_state: str = ""
    auth_url: str = field(name="AuthURL", default="")
    own: _Self | None = field(name="Self", default=None)

    @property
    def is_online(self) -> bool:
        """Whether the control server has taken the login, and is streaming maps to the node."""
        return bool(self.own and self.own.online)


class LocalApi:
    def __init__(self, socket_path: str, state_file: str = "") -> None:
        self._socket = socket_path
        self._state_file = state_file
        self._check_lock = asyncio.Lock()
        self._exit_node_address = self._push_token = ""
        self.reloads = Fact(0)  # Each reload of the config file overwrites the advertised Services.

    async def generation(self) -> Generation:
        """Ask tailscaled which release it is. The CLI on PATH may be of another."""
        response = await self._fetch("GET", "status?peers=false")
        capability = response.header("tailscale-cap")
        if response.status >= 500 and not capability:
            raise Transient(f"tailscaled answered {response.status}: {_reason(response)}")
        is_number = capability.isascii() and capability.isdigit()
        return Generation(int(capability) if is_number else NEWEST, response.header("tailscale-version"))

    async def watch(self, generation: Generation, *, peers: bool) -> AsyncGenerator[News, None]:
        """Yield the messages of one watch of the bus. The first is the whole truth, and the others are changes."""
        request = Request("GET", f"/localapi/v0/watch-ipn-bus?mask={generation.watch_mask(peers=peers)}", _HOST)
        async with stream(self._socket, request) as (response, chunks):
            if response.status != 200:
                reason = _reason(response._replace(body=await anext(chunks, b"")))
                raise (Transient if response.status >= 500 else Refused)(f"it answered {response.status}: {reason}")
            count = 0
            line = bytearray()
            async for chunk in chunks:
                start = 0
                while (end := chunk.find(b"\n", start)) >= 0:
                    line += chunk[start:end]
                    start = end + 1
                    news = parse_news(line)
                    line = bytearray()
                    yield news
                    del news  # It may hold ten thousand peers, and the next may be hours away.
                    count += 1
                    if count == generation.trusted_messages:
                        return
                line += memoryview(chunk)[start:]
                await asyncio.sleep(0)  # A read of buffered data never yields, and /healthz must not wait for a burst.

    async def status(self, timeout_seconds: float = CALL_SECONDS) -> Status:
        return _decode(await self._call("GET", "status?peers=false", timeout_seconds=timeout_seconds), Status)

    async def exit_node(self, stable_id: str) -> ExitNode | None:
        """Return that peer if it is in the map. The status's own field for it misses partial map updates."""

        async def at_known_address() -> ExitNode | None:
            with suppress(Refused):
                node = _decode(await self._call("GET", f"whois?addr={self._exit_node_address}"), _WhoIs).node
                return node if node.id == stable_id else None
            return None

        if self._exit_node_address and (node := await at_known_address()):
            return node
        addresses = (each.addresses[0] for each in await self.peers() if each.id == stable_id and each.addresses)
        self._exit_node_address = next(addresses, "") if stable_id else ""
        return await at_known_address() if self._exit_node_address else None

    async def peers(self) -> list[PeerStatus]:
        """The answer may be megabytes."""
        return list((_decode(await self._call("GET", "status"), _Peers).peer or {}).values())

    async def is_responsive(self, timeout_seconds: float) -> bool:
        """Return whether tailscaled answers a request that takes none of its locks. Only a frozen one does not."""
        try:
            await fetch(self._socket, Request("GET", "/server-status", _HOST), timeout_seconds)
        except Transient as error:
            return isinstance(error, Shortage)  # Then it was never asked.
        return True

    async def prefs(self) -> Prefs:
        return _decode(await self._call("GET", "prefs"), Prefs)

    async def all_prefs(self) -> dict[str, Any]:
        return _decode(await self._call("GET", "prefs"), dict[str, Any])

    async def dns(self) -> Dns:
        return _decode(await self._call("GET", "dns-config"), Dns)

    async def relay_names(self) -> set[str]:
        answer = await self._call("GET", "derpmap")
        regions = {} if answer.strip() == b"null" else _decode(answer, _RelayMap).regions or {}
        return {relay.host_name for region in regions.values() if region for relay in region.nodes or ()}

    async def set_prefs(self, **prefs: object) -> None:
        await self._call("PATCH", "prefs", msgspec.json.encode(prefs | {f"{name}Set": True for name in prefs}))

    async def check_prefs_are_stored(self) -> None:
        """Make tailscaled store its prefs, by turning an unused one on and off, and raise Transient unless it did.

        It answers 200 either way. Without its Secret it drops the change. On a full disk it keeps the change in
        memory, so there only the state file tells.
        """
        contents = set()
        async with self._check_lock:
            for value in (False, True, False):  # A check that failed may have left the pref on.
                await self.set_prefs(NotepadURLs=value)
                if (await self.prefs()).notepad_urls != value:
                    raise Transient(CANNOT_STORE)
                if self._state_file:
                    with suppress(Refused):
                        contents.add(await asyncio.to_thread(read_file, self._state_file))
        if len(contents) == 1 and any(contents):
            raise Transient(CANNOT_STORE)

    async def advertise(self, services: Set[str]) -> None:
        """Advertise these Services and no others, and raise Transient if tailscaled drops the change.

        Any part of the change shows that it was taken. What differs besides is a person's edit since, which stays.
        """
        before = (await self.prefs()).advertised
        if before == services:
            return
        for _ in range(2):  # On a full disk the repeat takes effect, though only until a restart.
            await self.set_prefs(AdvertiseServices=sorted(services))
            if ((await self.prefs()).advertised ^ before) & (before ^ services):
                return
        raise Transient(CANNOT_STORE)

    async def serve_config(self) -> bytes:
        return await self._call("GET", "serve-config")

    async def versioned_serve_config(self) -> tuple[bytes, str]:
        response = await self._fetch("GET", "serve-config")
        if response.status != 200:
            raise Transient(f"tailscaled does not give its serve config: {_reason(response)}")
        return response.body, response.header("etag")

    async def set_serve_config(self, config: bytes, *, if_unchanged_since: str = "") -> None:
        headers = [(b"If-Match", if_unchanged_since.encode())] if if_unchanged_since else []
        response = await self._fetch("POST", "serve-config", config, headers=headers)
        if response.status == 200:
            return
        # A bad config and a passing fault are both 500.
        reason = _reason(response)
        if response.status > 500 or response.status == 412 or any(fault in reason for fault in _PASSING_SERVE_FAULTS):
            raise Transient(f"tailscaled cannot take a serve config now: {reason}")
        raise (ConfigIsLocked if "locked" in reason else Refused)(reason)

    async def reload_config(self) -> bool:
        """Have tailscaled load its config file, and return False if it refused, which it says with an empty 200."""
        try:
            body = await self._call("POST", "reload-config")
        finally:
            self.reloads.set(self.reloads.value + 1)
        answer = _decode(body, dict[str, object]) if body.strip() else {}
        return bool(answer.get("Reloaded")) and not answer.get("Err")

    async def certificate(self, domain: str, min_validity_seconds: int, *, with_key: bool = False) -> bytes:
        """Return a domain's chain of certificates, with the private key in front only if `with_key`.

        One that is missing, or lasts less than that long, is ordered first. With 0, one that is due is renewed in the
        background, where a failure goes unseen.
        """
        path = f"cert/{_quoted(domain)}?type={'pair' if with_key else 'cert'}&min_validity={min_validity_seconds}s"
        response = await self._fetch("GET", path, timeout_seconds=CERTIFICATE_SECONDS)
        if response.status == 200:
            return response.body
        reason = _reason(response)
        retry_after = response.header("retry-after")
        if response.status == 429 or re.search(f"{_CA_SAID_NO}|{_ORDER_IS_LOST}", reason):
            raise CertificateRefused(reason, float(retry_after) if re.fullmatch(r"[0-9]{1,9}", retry_after) else None)
        raise (CertificateMissing if re.search(_NO_CERTIFICATE, reason) else Transient)(reason)

    async def certificate_is_missing(self, domain: str) -> bool:
        """Return whether tailscaled lacks a certificate, without ordering it. Older releases cannot be asked."""
        response = await self._fetch("GET", f"cert-status/{_quoted(domain)}")
        return response.status == 200 and _decode(response.body, dict[str, object]).get("Missing") is True

    async def log_out(self) -> None:
        await self._call("POST", "logout")

    async def disconnect_control(self) -> None:
        await self._call("POST", "disconnect-control")

    async def register_again(self) -> None:
        """Have tailscaled offer its saved login to the control server anew, with no auth key. The tunnel stays up."""
        await self._call("POST", "start", b"{}")

    async def waits_at_login_url(self) -> bool:
        """Return whether tailscaled waits for a person to log in. If it has lost the URL, only its stacks tell."""
        return _WAITS_AT_LOGIN_URL in await self._call("GET", "goroutines")

    async def ask_for_login_url(self) -> None:
        await self._call("POST", "login-interactive")

    async def forget_cached_map(self) -> None:
        with suppress(Refused, Transient):  # Releases before v1.98 have no cache.
            await self._call("POST", "debug?action=clear-netmap-cache")

    async def send_update(self) -> None:
        """Make tailscaled send the control server one small request, by changing a field that only phones use."""
        self._push_token = "" if self._push_token else "containerboot"
        await self._call("POST", "set-push-device-token", msgspec.json.encode({"PushDeviceToken": self._push_token}))

    async def logs_that_it_is_unknown(self, seconds: float, *, sends_update: bool) -> bool:
        """Return whether the control server answers a map request with 404 within that time. Only the log tells."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), aclosing(self.log_lines(_UNKNOWN_NODE)) as lines:
                await anext(lines)
                if sends_update:
                    await self.send_update()
                return bool(await anext(lines, ""))
        return False

    async def log_lines(self, pattern: bytes) -> AsyncGenerator[str, None]:
        """Yield an empty line once tailscaled's log is followed, and then each that matches, at any verbosity."""
        async with stream(self._socket, Request("GET", "/localapi/v0/logtap", _HOST)) as (response, chunks):
            if response.status != 200:
                raise Refused(f"tailscaled does not give its log: it answered {response.status}")
            yield ""
            rest = b""
            async for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    if re.search(pattern, line):
                        with suppress(msgspec.DecodeError, UnicodeDecodeError):
                            yield msgspec.json.decode(line, type=_LogLine).text
                await asyncio.sleep(0)  # A read of buffered data never yields.

    async def peer_answers(self, address: str, timeout_seconds: float) -> bool:
        """Return whether a peer's tailscaled answers a ping, which it does only for a node that is in its map."""
        with suppress(Refused, Transient):
            answer = await self._call("POST", f"ping?ip={_quoted(address)}&type=disco", timeout_seconds=timeout_seconds)
            return not _decode(answer, dict[str, object]).get("Err")
        return False

    async def tune_udp_gro(self) -> None:
        if warning := _decode(await self._call("GET", "set-udp-gro-forwarding"), dict[str, object]).get("Warning"):
            raise Refused(str(warning))

    async def metrics(self) -> bytes:
        return await self._call("GET", "usermetrics", timeout_seconds=METRICS_SECONDS)

    async def bytes_carried(self, *, only_relayed: bool = False) -> float:
        """Return the bytes that tailscaled has sent to and received from all peers."""
        labels = rb'\{path="derp"\}' if only_relayed else rb"\S*"
        pattern = rb"(?m)^tailscaled_(?:in|out)bound_bytes_total%b ([0-9.e+]+)$" % labels
        return sum(map(float, re.findall(pattern, await self.metrics())))

    async def bytes_received(self) -> float:
        pattern = rb"(?m)^tailscaled_inbound_bytes_total\S* ([0-9.e+]+)$"
        return sum(map(float, re.findall(pattern, await self.metrics())))

    async def accepted_packets(self) -> int:
        """Return how many packets from peers have passed tailscaled's filter."""
        counts = dict(re.findall(rb"(?m)^tstun_in_from_wg(|_drop_filter) (\d+)$", await self._call("GET", "metrics")))
        return int(counts.get(b"", 0)) - int(counts.get(b"_drop_filter", 0))

    async def stun_counts(self) -> tuple[int, int]:
        """Return how many of its UDP probes of the network tailscaled has sent, and how many were answered."""
        listed = await self._call("GET", "metrics")
        sent, answered = (
            re.findall(rb"(?m)^netcheck_stun_%b_ipv[46] (\d+)$" % way, listed) for way in (b"send", b"recv")
        )
        return sum(map(int, sent)), sum(map(int, answered))

    async def _fetch(
        self, method: str, path: str, body: bytes = b"", timeout_seconds: float = CALL_SECONDS, headers: Headers = ()
    ) -> Response:
        request = Request(method, f"/localapi/v0/{path}", [*_HOST, *headers], body)
        try:
            return await fetch(self._socket, request, timeout_seconds)
        except Transient as error:
            raise type(error)(f"tailscaled did not answer: {error}") from None

    async def _call(self, method: str, path: str, body: bytes = b"", timeout_seconds: float = CALL_SECONDS) -> bytes:
        response = await self._fetch(method, path, body, timeout_seconds)
        if response.status in (200, 204):
            return response.body
        kind = Transient if response.status >= 500 else Refused
        raise kind(f"tailscaled answered {response.status} to {method} {path}: {_reason(response)}")


def _quoted(domain: str) -> str:
    from urllib.parse import quote  # Few modes ask for a certificate.

    return quote(domain, safe="")


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise Transient(f"tailscaled's answer cannot be read: {error}") from None


def _reason(response: Response) -> str:
    try:
        fields = msgspec.json.decode(response.body, type=dict[str, object])
        text = str(fields.get("error") or fields.get("Error") or fields)
    except msgspec.DecodeError:
        text = response.body.decode(errors="replace")
    return " ".join(text.split())[:500].rstrip(".")
