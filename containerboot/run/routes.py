"""The HTTP routes, and the socket on which the commands ask for a report."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

import msgspec

from containerboot.base import limits, log
from containerboot.base.addresses import Endpoint, family
from containerboot.base.errors import Problem, Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.http_client import Request, Response, fetch
from containerboot.base.http_server import Handler, Hangup, Server, text_response
from containerboot.base.sockets import listen_private
from containerboot.base.tasks import first_to_end
from containerboot.features.context import Context, DaemonRun
from containerboot.run import late
from containerboot.run.callers import is_from_a_peer
from containerboot.run.health import Health
from containerboot.run.notices import ANSWER_SECONDS, Noticer
from containerboot.run.report import Depth, Figures
from containerboot.run.wiring import Features
from containerboot.settings.read import report_socket

DEBUG_SECONDS = 300  # A profile takes as long as its caller asks for.
MOST_REASONS = 100
DEPTH_SECONDS = 5  # Under a low CPU limit, a command may be stopped for seconds between its connect and its question.
_METRICS_TYPE = (b"Content-Type", b"text/plain; version=0.0.4; charset=utf-8")


class Routes:
    def __init__(
        self, context: Context, health: Health, noticer: Noticer, features: Features, current: Fact[DaemonRun]
    ) -> None:
        self._current = current
        self._context = context
        self._settings = context.settings
        self._health = health
        self._noticer = noticer
        self._secret = features.state.secret
        self._tables = features.tables
        self._byte_counts = features.byte_counts
        self._visits = features.visits
        self._egress_hook = features.egress_hook

    async def start(self, local_listener: socket.socket | None, health_listener: socket.socket | None) -> None:
        settings = self._settings
        routes: dict[str, Handler] = {}
        if settings.health_check:
            routes |= {"/healthz": self._healthz, "/readyz": self._readyz, "/livez": _slow(self._livez)}
        if settings.metrics:
            routes["/metrics"] = _slow(self._metrics)
            if settings.debug_listener:
                routes["/debug/"] = _slow(partial(self._debug, settings.debug_listener), ends_on_hangup=True)
        if hook := self._egress_hook:
            routes["/internal-egress-services-preshutdown"] = _slow(lambda _: hook(), ends_on_hangup=True)
        if local_listener:
            await Server(partial(_dispatch, routes)).start(local_listener)
        if health_listener:
            await Server(partial(_dispatch, {"/healthz": self._healthz})).start(health_listener)
        try:
            await asyncio.start_unix_server(self._send_report, sock=listen_private(report_socket(settings.socket)))
        except Refused as error:
            log.warning(f"{error}, so `containerbootctl status` and `health` will not work. Change TS_SOCKET.")

    async def _healthz(self, request: Request, hangup: Hangup) -> Response:
        if reason := self._health.why_unhealthy():
            return await self._for_caller(request, _verdict([reason]))
        ok = _verdict([])
        pod = [(b"Pod-IPv%d" % family(address), address.encode()) for address in self._settings.pod_ips]
        return ok._replace(headers=[*ok.headers, *pod])

    async def _livez(self, request: Request) -> Response:
        reason = await self._health.why_dead()
        return await self._for_caller(request, _verdict([f"tailscaled: {reason}"] if reason else []))

    async def _for_caller(self, request: Request, response: Response) -> Response:
        """Leave a peer the status code alone. Reasons name Services, backends, files and Secrets."""
        if response.body == b"ok" or not await is_from_a_peer(request, self._current.value):
            return response
        return text_response(response.status, "ok" if response.status == 200 else "not ok\n")

    async def _debug(self, listener: Endpoint, request: Request) -> Response:
        if await is_from_a_peer(request, self._current.value):
            return text_response(403, "debug pages are not served to the tailnet\n")
        try:
            return await fetch(listener, request, DEBUG_SECONDS)
        except Transient as error:
            return text_response(500, f"tailscaled's debug listener did not answer: {error}\n")

    async def _readyz(self, request: Request, hangup: Hangup) -> Response:
        return await self._for_caller(request, self._readiness(request))

    def _readiness(self, request: Request) -> Response:
        failures = list(self._health.probe_failures())
        if _is_probe(request):
            return _verdict(failures)
        self._context.note_readiness_question()
        waiting = self._health.waiting()
        lines = [trouble.reason for trouble in waiting[:MOST_REASONS]]
        if len(waiting) > MOST_REASONS:
            lines.append(f"and {len(waiting) - MOST_REASONS} more")
        on_probe = f"The kubelet's probe fails: {'; '.join(failures)}" if failures else "The kubelet's probe passes."
        if lines:
            return _verdict([*lines, on_probe])
        return text_response(200, f"ok\n{log.clean(on_probe)}\n" if failures else "ok")

    async def _metrics(self, request: Request) -> Response:
        """Answer with tailscaled's series and then ours. Ours come even if it is down, when they are needed most."""

        async def relayed() -> bytes:
            with suppress(Problem):
                return await self._context.api.metrics()
            return b""

        async def count_connections() -> None:
            if self._tables:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._tables.count_connections(), ANSWER_SECONDS)

        async def count_bytes() -> Mapping[tuple[str, str], int]:
            if self._byte_counts:
                with suppress(TimeoutError):
                    return await asyncio.wait_for(self._byte_counts.read(), ANSWER_SECONDS)
            return {}

        theirs, status, carried, _ = await asyncio.gather(
            relayed(), self._noticer.look_now(), count_bytes(), count_connections()
        )
        is_online = bool(status and status.is_online)
        connections = self._tables.connections if self._tables else {}
        failed = self._visits.failed_so_far()
        figures = Figures(dict(self._context.tallies), connections, carried, failed, bool(status), is_online)
        ours = await asyncio.to_thread(late.own_metrics, self._health.report(), figures)
        return Response(200, theirs + ours, [_METRICS_TYPE])

    async def _send_report(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        depth = ""
        with suppress(OSError):
            depth = (await asyncio.wait_for(reader.read(16), DEPTH_SECONDS)).decode(errors="replace")
        writer.write(await self._answer(depth) + b"\n")
        writer.close()  # What is buffered is still sent.
        asyncio.get_running_loop().call_later(limits.REQUEST_SECONDS, writer.transport.abort)

    async def _answer(self, depth: str) -> bytes:
        if depth == Depth.PERMISSIONS and self._secret:
            return msgspec.json.encode(await self._secret.review_permissions())
        if depth not in (Depth.READY, Depth.ALL):
            return (log.clean(self._health.why_unhealthy()) or "ok").encode()
        self._context.note_readiness_question()
        status = await self._noticer.look_now() if depth == Depth.ALL else None
        return msgspec.json.encode(self._health.report(status.auth_url if status else ""))


async def _dispatch(routes: Mapping[str, Handler], request: Request, hangup: Hangup) -> Response:
    path = request.target.partition("?")[0]
    is_debug = path.startswith("/debug/")
    handler = routes.get("/debug/" if is_debug else path)
    if handler is None:
        return text_response(404, "404 page not found\n")
    if not is_debug and request.method not in ("GET", "HEAD"):
        refusal = text_response(405, "Method Not Allowed\n")
        return refusal._replace(headers=[*refusal.headers, (b"Allow", b"GET, HEAD")])
    return await handler(request, hangup)


def _slow(answer: Callable[[Request], Awaitable[Response]], *, ends_on_hangup: bool = False) -> Handler:
    """Limit how many requests a route serves at once. That is for routes that wait on something, and could pile up."""
    places = asyncio.Semaphore(limits.SLOW_REQUESTS)

    async def handle(request: Request, hangup: Hangup) -> Response:
        if places.locked():
            return text_response(503, f"{limits.SLOW_REQUESTS} requests for this path are already in progress\n")
        response = text_response(400, "the client stopped sending, which counts as hanging up\n")

        async def await_answer() -> None:
            nonlocal response
            response = await answer(request)

        async with places:
            await (first_to_end(await_answer(), hangup()) if ends_on_hangup else await_answer())
        return response

    return handle


def _verdict(failures: list[str]) -> Response:
    return (
        text_response(503, "".join(f"{log.clean(line)}\n" for line in failures))
        if failures
        else text_response(200, "ok")
    )


def _is_probe(request: Request) -> bool:
    asked = (part.partition("=")[0] for part in request.target.partition("?")[2].split("&"))
    agents = (value for name, value in request.headers if name.lower() == b"user-agent")
    return "probe" in asked or any(agent.startswith(b"kube-probe/") for agent in agents)
