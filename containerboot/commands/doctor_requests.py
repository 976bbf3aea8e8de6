"""The requests that `doctor` sends, since a person has asked: one to the login server, and one to each web backend."""

import re
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from urllib.parse import quote

from containerboot.base import sockets
from containerboot.base.errors import shown
from containerboot.commands.output import FAIL, OK, WARN, Finding
from containerboot.serve.advice import WANTS_TLS, fix_for
from containerboot.serve.backend_address import BackendAddress, parse_backend
from containerboot.serve.model import Route
from containerboot.settings.model import Settings
from containerboot.tailscale.login_advice import why_server_fails
from containerboot.tailscale.saved_login import TAILSCALES_SERVER, without_login

ANSWER_SECONDS = 5
MOST_REQUESTS = 48
AT_ONCE = 8
ANSWER_BYTES = 4096
STAND_IN_VISITOR = "100.64.0.1"
_REFUSALS = (400, 403, 421)


def try_login_server(url: str) -> Finding:
    """Ask for the server's public key, as tailscaled does first, by the same proxy and with the same CAs."""
    import urllib.error
    import urllib.request  # With ssl, which is 5 MiB, so this is not for a node that is connected.
    from http.client import HTTPException

    has_password = url != without_login(url)
    url = without_login(url) or TAILSCALES_SERVER
    try:
        urllib.request.urlopen(f"{url.rstrip('/')}/key?v=131", timeout=ANSWER_SECONDS).close()
    except urllib.error.HTTPError as error:
        why = "" if has_password and error.code == 401 else f"it answers {error.code} to a request for its key"
    except (OSError, ValueError, HTTPException) as error:
        why = _words(getattr(error, "reason", None) if isinstance(error, urllib.error.URLError) else error)
    else:
        why = ""
    return Finding("login", FAIL, f"{why_server_fails(url, why)}.") if why else Finding("login", OK, f"{url} answers")


def try_web_backends(routes: list[Route], settings: Settings, visitor: str) -> Iterator[Finding]:
    web = list({route.backend: route for route in reversed(routes) if not route.backend.startswith("tcp:")}.values())
    with ThreadPoolExecutor(AT_ONCE) as pool:
        found = list(filter(None, pool.map(partial(_judge, settings, visitor), web[-MOST_REQUESTS:])))
    yield from found
    if web and not found:
        of_all = f" of {len(web)}" if len(web) > MOST_REQUESTS else ""
        yield Finding("requests", OK, f"{len(web[-MOST_REQUESTS:])}{of_all} web backends answer a request")


def _judge(settings: Settings, visitor: str, route: Route) -> Finding | None:
    what = f"The backend of {route.service}, {shown(route.backend)},"
    fix_of = partial(fix_for, is_operators=settings.is_operators)

    def failed(why: str) -> Finding:
        return Finding("requests", FAIL, f"{what} fails a request: {why}. {fix_of(why)}".rstrip())

    try:
        answer = _ask(parse_backend(route.backend), route, visitor, as_daemon=not settings.userspace)
    except (OSError, ValueError) as error:
        return failed(_words(error))
    if not (status_line := re.match(rb"HTTP/\S+ ([0-9]{3})", answer)):
        return failed(f"malformed HTTP response {shown(answer[:20])[1:]}" if answer else "EOF")
    status = int(status_line[1])
    if status == 400 and (said := re.search(WANTS_TLS.encode(), answer)):
        return Finding("requests", FAIL, f"{what} answers 400. {fix_of(said[0].decode())}")
    if status in _REFUSALS:
        fix = (
            "Many apps do so until they are told of their proxy: in its settings, trust this container's address as a"
            f" proxy, and allow the host name {_host_of(route)}."
        )
        return Finding("requests", WARN if status == 403 else FAIL, f"{what} answers {status} to a visit. {fix}")
    return Finding("requests", WARN, f"{what} answers {status} to a visit. Read its log.") if status >= 500 else None


def _host_of(route: Route) -> str:
    host = re.sub(r":(80|443)$", "", route.served.partition("/")[0])
    return host if re.fullmatch(r"[A-Za-z0-9_.:-]+", host) else "localhost"  # The node has no name yet.


def _ask(backend: BackendAddress, route: Route, visitor: str, *, as_daemon: bool) -> bytes:
    """Send a GET with the headers that tailscaled would add, and return how the answer begins."""
    host = _host_of(route)
    path = quote(backend.path or "/", safe="/%:@+")
    lines = [f"GET {path} HTTP/1.1", f"Host: {host if backend.port else 'localhost'}", "User-Agent: containerbootctl"]
    lines += [f"X-Forwarded-Host: {host}", f"X-Forwarded-For: {visitor}", "Connection: close"]
    lines += ["X-Forwarded-Proto: https"] if not route.served.partition("/")[0].endswith(":80") else []
    with ExitStack() as stack:
        connection = stack.enter_context(_connect(backend, as_daemon=as_daemon))
        if backend.scheme.startswith("https"):
            connection = stack.enter_context(_with_tls(connection, backend))
        connection.sendall("".join(f"{line}\r\n" for line in (*lines, "")).encode())
        answer = connection.recv(ANSWER_BYTES)
        if answer.startswith(b"HTTP/") and b" 400" in answer[:16]:  # Its body may say why.
            with suppress(OSError):
                answer += connection.recv(ANSWER_BYTES)
        return answer


def _connect(backend: BackendAddress, *, as_daemon: bool) -> socket.socket:
    ends = [(socket.AF_UNIX, backend.host)] if not backend.port else []
    found = socket.getaddrinfo(backend.host, backend.port, type=socket.SOCK_STREAM) if backend.port else []
    failure = OSError("it has no address")
    for kind, address in (*ends, *((each[0], each[4]) for each in found)):
        connection = socket.socket(kind)
        connection.settimeout(ANSWER_SECONDS)
        try:
            if as_daemon:
                sockets.mark_as_daemons(connection)
            connection.connect(address)
        except OSError as error:
            connection.close()
            failure = error
        else:
            return connection
    raise failure


def _with_tls(connection: socket.socket, backend: BackendAddress) -> socket.socket:
    import ssl  # 5 MiB.

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if backend.scheme == "https":
        context.load_default_certs()
    else:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context.wrap_socket(connection, server_hostname=backend.host)


def _words(error: object) -> str:
    if reason := getattr(error, "verify_message", ""):
        return f"x509: {reason}".rstrip(".")  # As tailscaled words it.
    return re.sub(r" \(_ssl.c:\d+\)", "", getattr(error, "strerror", None) or str(error))
