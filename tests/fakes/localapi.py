"""The stand-in tailscaled's LocalAPI."""

import json

from tests.fakes import wire
from tests.fakes.certificates import self_signed
from tests.fakes.serving import Answer

_PORT_FIELDS = {"HTTP": bool, "HTTPS": bool, "TCPForward": str, "TerminateTLS": str}


def answer(daemon, request):
    if request.path == "/server-status":
        return Answer(200, {})
    if request.headers["Host"] != "local-tailscaled.sock":
        return Answer(403, "invalid localapi request\n")
    name, _, rest = request.path.removeprefix("/localapi/v0/").partition("/")
    capability = wire.CAPABILITIES[daemon.version]
    handle = _ROUTES.get((request.method, name)) if capability >= _SINCE.get(name, 0) else None
    with daemon.lock:
        reply = handle(daemon, request._replace(path=rest)) if handle else Answer(404, "404 page not found\n")
    return reply._replace(
        headers={"Tailscale-Cap": capability, "Tailscale-Version": daemon.version, **(reply.headers or {})}
    )


def _watch(daemon, request):
    mask = int(request.query.get("mask", 0))
    if wire.refuses_mask(daemon.version, mask):
        return Answer(400, "this mask is not supported\n")
    daemon.watches.append(wire.Watch(daemon, mask))
    return Answer(200, iter(daemon.watches[-1]))


def _edit_prefs(daemon, request):
    sent = json.loads(request.body)
    changes = {name: sent.get(name) for name in daemon.prefs if sent.get(f"{name}Set")}
    if daemon.is_locked:
        return Answer(400, {"Error": "can't reconfigure tailscaled when using a config file; config file is locked"})
    daemon.edit_prefs(changes)
    return Answer(200, daemon.prefs)


def _ports(config):
    """The kind of each port, by Service and number."""
    scopes = {"": config, **(config.get("Services") or {})}
    kinds = {}
    for name, scope in scopes.items():
        for port, entry in (scope.get("TCP") or {}).items():
            if any(not isinstance(entry.get(field, kind()), kind) for field, kind in _PORT_FIELDS.items()):
                raise ValueError(f"decoding config: json: cannot unmarshal the handler of port {port}")
            kinds[name, port] = [field for field in _PORT_FIELDS if entry.get(field)]
    return kinds


def _set_serve_config(daemon, request):
    try:
        config = json.loads(request.body)
        before, after = _ports(daemon.serve_config or {}), _ports(config)
        if daemon.is_locked:
            raise ValueError("can't reconfigure tailscaled when using a config file; config file is locked")
        if not daemon.map:
            raise ValueError("netMap is nil")
        if changed := [port for port, kind in after.items() if before.get(port, kind) != kind]:
            raise ValueError(f"want to serve another protocol, but port {changed[0][1]} is already serving one")
        daemon.set_serve_config(config)
    except ValueError as error:
        return Answer(500, {"error": f"updating config: {error}"})
    except OSError as error:
        return Answer(500, {"error": f"updating config: writing ServeConfig to StateStore: {error}"})
    return Answer(200)


def _reload_config(daemon, request):
    try:
        return Answer(200, {"Reloaded": daemon.reload_config(), "Err": ""})
    except (OSError, ValueError):
        return Answer(200)


def _certificate(daemon, request):
    tailnet, domain = daemon.tailnet, request.path
    if domain not in ((daemon.map and daemon.map.dns["CertDomains"]) or ()):
        return Answer(500, f'invalid domain "{domain}"\n')
    tailnet.certificate_orders.append(domain)
    if tailnet.certificate_refusal:
        return tailnet.certificate_refusal
    certificate, key = self_signed(domain, tailnet.certificates_expire)
    daemon.certificates.add(domain)
    return Answer(200, key + certificate if request.query.get("type") == "pair" else certificate)


def _certificate_status(daemon, request):
    return Answer(200, {"Valid" if request.path in daemon.certificates else "Missing": True})


def _disconnect_control(daemon, request):
    daemon.is_connected = False
    return Answer(200)


def _start(daemon, request):
    daemon.log_in("")
    return Answer(204)


def _whois(daemon, request):
    peer = next((each for each in daemon.map.peers if request.query["addr"] in each.addresses), None)
    return Answer(200, {"Node": wire.node(peer) | {"Online": True}}) if peer else Answer(404, "no match for IP:port\n")


def _metrics(daemon, request):
    count = len(daemon.prefs["AdvertiseRoutes"] or ())
    return Answer(200, f"# TYPE tailscaled_advertised_routes gauge\ntailscaled_advertised_routes {count}\n")


_SINCE = {"dns-config": 138, "cert-status": 152}
_ROUTES = {
    ("GET", "watch-ipn-bus"): _watch,
    ("GET", "status"): lambda daemon, sent: Answer(200, wire.status(daemon, peers=sent.query.get("peers") != "false")),
    ("GET", "prefs"): lambda daemon, _: Answer(200, daemon.prefs),
    ("PATCH", "prefs"): _edit_prefs,
    ("GET", "serve-config"): lambda daemon, _: Answer(200, daemon.serve_config),
    ("POST", "serve-config"): _set_serve_config,
    ("POST", "reload-config"): _reload_config,
    ("GET", "dns-config"): lambda daemon, _: Answer(200, daemon.map.dns) if daemon.map else Answer(503, "no netmap\n"),
    ("GET", "cert"): _certificate,
    ("GET", "cert-status"): _certificate_status,
    ("POST", "disconnect-control"): _disconnect_control,
    ("POST", "start"): _start,
    ("GET", "set-udp-gro-forwarding"): lambda daemon, _: Answer(200, {"Warning": ""}),
    ("GET", "whois"): _whois,
    ("GET", "usermetrics"): _metrics,
}
