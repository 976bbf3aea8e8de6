"""The HTTP routes, and the report socket."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

import msgspec

from containerboot.base import limits, log
from containerboot.base.addresses import Endpoint, family
from containerboot.base.errors import Refused, Transient
from containerboot.base.http_client import Request, Response, fetch
from containerboot.base.http_server import Handler, Hangup, Server, text_response
from containerboot.base.sockets import listen_private
from containerboot.base.tasks import first_to_end
from containerboot.run import health
from containerboot.run.report import Depth
from containerboot.run.reporting import make_report
from containerboot.run.stores import Lasting, Parts
from containerboot.settings.read import report_socket

DEBUG_SECONDS = 300  # A profile takes as long as its caller asks for.
MOST_REASONS = 100
DEPTH_SECONDS = 5  # Under a low CPU limit, a command may be stopped for seconds between its connect and its question.


async def start_listeners(
    parts: Parts, lasting: Lasting, egress_hook: Callable[[], Awaitable[Response]] | None
) -> None:
    prepared, settings = parts.prepared, parts.settings
    healthz: dict[str, Handler] = {"/healthz": partial(_healthz, parts, lasting)}
    routes: dict[str, Handler] = {}
    if settings.health_check:
        routes |= healthz | {"/readyz": partial(_readyz, parts, lasting)}
        routes["/livez"] = _slow(lambda _: _livez(parts, lasting))
    if settings.metrics:
        routes["/metrics"] = _slow(lambda _: _metrics(parts, lasting))
        if settings.debug_listener:
            routes["/debug/"] = _slow(partial(_debug, settings.debug_listener), ends_on_hangup=True)
    if egress_hook:
        routes["/internal-egress-services-preshutdown"] = _slow(lambda _: egress_hook(), ends_on_hangup=True)
    if prepared.local_listener:
        await Server(partial(_dispatch, routes)).start(prepared.local_listener)
    if prepared.health_listener:
        await Server(partial(_dispatch, healthz)).start(prepared.health_listener)
    try:
        listener = listen_private(report_socket(settings.socket))
        await asyncio.start_unix_server(partial(_send_report, parts, lasting), sock=listener)
    except Refused as error:
        log.warning(f"{error}, so `containerbootctl status` and `health` will not work. Change TS_SOCKET.")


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
    """For a route that waits on something else, and so could pile up."""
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


async def _healthz(parts: Parts, lasting: Lasting, request: Request, hangup: Hangup) -> Response:
    if reason := health.why_unhealthy(parts.settings, lasting):
        return _verdict([reason])
    ok = _verdict([])
    pod = [(b"Pod-IPv%d" % family(address), address.encode()) for address in parts.settings.pod_ips]
    return ok._replace(headers=[*ok.headers, *pod])


async def _livez(parts: Parts, lasting: Lasting) -> Response:
    reason = await health.why_dead(parts, lasting)
    return _verdict([f"tailscaled: {reason}"] if reason else [])


async def _readyz(parts: Parts, lasting: Lasting, request: Request, hangup: Hangup) -> Response:
    failures = list(health.probe_failures(parts.settings, lasting))
    if _is_probe(request):
        return _verdict(failures)
    lasting.inquire()
    waiting = health.waiting(parts, lasting)
    lines = [trouble.reason for trouble in waiting[:MOST_REASONS]]
    if len(waiting) > MOST_REASONS:
        lines.append(f"and {len(waiting) - MOST_REASONS} more")
    on_probe = f"The kubelet's probe fails: {'; '.join(failures)}" if failures else "The kubelet's probe passes."
    if lines:
        return _verdict([*lines, on_probe])
    return text_response(200, f"ok\n{log.clean(on_probe)}\n" if failures else "ok")


def _is_probe(request: Request) -> bool:
    asked = (part.partition("=")[0] for part in request.target.partition("?")[2].split("&"))
    agents = (value for name, value in request.headers if name.lower() == b"user-agent")
    return "probe" in asked or any(agent.startswith(b"kube-probe/") for agent in agents)


async def _metrics(parts: Parts, lasting: Lasting) -> Response:
    from containerboot.run.metrics import scrape  # psutil is heavy, and most never ask.

    return await scrape(parts, lasting)


async def _debug(listener: Endpoint, request: Request) -> Response:
    try:
        return await fetch(listener, request, DEBUG_SECONDS)
    except Transient as error:
        return text_response(500, f"tailscaled's debug listener did not answer: {error}\n")


async def _send_report(
    parts: Parts, lasting: Lasting, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    depth = ""
    with suppress(OSError):
        depth = (await asyncio.wait_for(reader.read(16), DEPTH_SECONDS)).decode(errors="replace")
    writer.write(await _answer(parts, lasting, depth) + b"\n")
    writer.close()  # What is buffered is still sent.
    asyncio.get_running_loop().call_later(limits.REQUEST_SECONDS, writer.transport.abort)


async def _answer(parts: Parts, lasting: Lasting, depth: str) -> bytes:
    if depth == Depth.PERMISSIONS and parts.secret:
        from containerboot.run.permissions import review_permissions

        return msgspec.json.encode(await review_permissions(parts.secret))
    if depth not in (Depth.READY, Depth.ALL):
        return (log.clean(health.why_unhealthy(parts.settings, lasting)) or "ok").encode()
    lasting.inquire()
    status = None
    if depth == Depth.ALL:
        from containerboot.run.noticing import look_now

        status = await look_now(parts, lasting)
    return msgspec.json.encode(make_report(parts, lasting, status))
