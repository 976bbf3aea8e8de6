"""The HTTP routes, and the report socket."""

import asyncio
from collections.abc import Mapping
from functools import partial

import msgspec

from containerboot.base import limits, log
from containerboot.base.addresses import Endpoint, family
from containerboot.base.errors import Refused, Transient
from containerboot.base.http_client import Request, Response, fetch
from containerboot.base.http_server import Handler, Hangup, Server, text_response
from containerboot.base.sockets import listen_private
from containerboot.run.health import why_unhealthy
from containerboot.run.report import report_socket
from containerboot.run.reporting import make_report
from containerboot.run.stores import Runtime

DEBUG_SECONDS = 300  # A profile takes as long as its caller asks for.
MOST_REASONS = 100


async def start_listeners(runtime: Runtime) -> None:
    prepared, settings = runtime.prepared, runtime.settings
    routes: dict[str, Handler] = {}
    if settings.health_check:
        routes |= {"/healthz": partial(_healthz, runtime), "/readyz": partial(_readyz, runtime)}
    if settings.metrics:
        routes["/metrics"] = _rationed(partial(_metrics, runtime))
        if settings.debug_listener:
            routes["/debug/"] = _rationed(partial(_debug, settings.debug_listener))
    if settings.egress_dir:
        from containerboot.forward.hook import preshutdown

        routes["/internal-egress-services-preshutdown"] = _rationed(partial(preshutdown, settings))
    if prepared.local_listener:
        await Server(partial(_dispatch, routes)).start(prepared.local_listener)
    if prepared.health_listener:
        await Server(partial(_dispatch, {"/healthz": partial(_healthz, runtime)})).start(prepared.health_listener)
    try:
        await asyncio.start_unix_server(
            partial(_send_report, runtime), sock=listen_private(report_socket(settings.socket))
        )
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


def _rationed(handler: Handler) -> Handler:
    """For a route that waits on something else, and so could pile up."""
    places = asyncio.Semaphore(limits.SLOW_REQUESTS)

    async def rationed(request: Request, hangup: Hangup) -> Response:
        if places.locked():
            return text_response(503, f"{limits.SLOW_REQUESTS} requests for this path are already in progress\n")
        async with places:
            return await handler(request, hangup)

    return rationed


async def _healthz(runtime: Runtime, request: Request, hangup: Hangup) -> Response:
    if reason := why_unhealthy(runtime.store.snapshot):
        return text_response(503, f"{reason}\n")
    ok = text_response(200, "ok")
    pod = [(b"Pod-IPv%d" % family(address), address.encode()) for address in runtime.settings.pod_ips]
    return ok._replace(headers=[*ok.headers, *pod])


async def _readyz(runtime: Runtime, request: Request, hangup: Hangup) -> Response:
    waiting = make_report(runtime).waiting
    lines = [trouble.reason for trouble in waiting[:MOST_REASONS]]
    if len(waiting) > MOST_REASONS:
        lines.append(f"and {len(waiting) - MOST_REASONS} more")
    return text_response(503, "\n".join(lines) + "\n") if lines else text_response(200, "ok")


async def _metrics(runtime: Runtime, request: Request, hangup: Hangup) -> Response:
    from containerboot.run.metrics import own_metrics

    try:
        relayed = await runtime.api.metrics()
    except Transient as error:
        return text_response(500, f"{error}\n")
    if relayed.status != 200:
        return relayed
    return relayed._replace(body=relayed.body + own_metrics(make_report(runtime), runtime.tallies))


async def _debug(listener: Endpoint, request: Request, hangup: Hangup) -> Response:
    try:
        return await fetch(listener, request, DEBUG_SECONDS)
    except Transient as error:
        return text_response(500, f"tailscaled's debug listener did not answer: {error}\n")


async def _send_report(runtime: Runtime, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.write(msgspec.json.encode(make_report(runtime)))
    writer.close()  # What is buffered is still sent.
    asyncio.get_running_loop().call_later(limits.REQUEST_SECONDS, writer.transport.abort)
