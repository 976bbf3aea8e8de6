"""The stand-in `tailscale` command."""

import json
import time

from tests.fakes import wire
from tests.fakes.daemon import DEFAULT_PREFS
from tests.fakes.programs import Failed

_SWITCHES = {
    "accept-dns": "CorpDNS",
    "accept-routes": "RouteAll",
    "exit-node-allow-lan-access": "ExitNodeAllowLANAccess",
    "shields-up": "ShieldsUp",
    "ssh": "RunSSH",
}
_LISTS = {"advertise-routes": "AdvertiseRoutes", "advertise-tags": "AdvertiseTags"}
_PREFS = {**_SWITCHES, **_LISTS, "hostname": "Hostname", "login-server": "ControlURL"}
_ONLY_UP = {"advertise-tags", "auth-key", "force-reauth", "login-server", "reset"}
_ONLY_SET = {"auto-update"}
_FLAGS = {*_PREFS, *_ONLY_UP, *_ONLY_SET, "accept-risk", "advertise-exit-node", "exit-node"}
_EXIT_ROUTES = ["0.0.0.0/0", "::/0"]


def run(tailscaled, call):
    command, *words = [word for word in call.arguments if not word.startswith("--socket=")]
    if command == "version":
        version = tailscaled.version
        call.print(json.dumps({"short": version, "long": version, "cap": wire.CAPABILITIES[version]}, indent="\t"))
        return
    assert command in ("up", "set"), f"the stand-in has no `tailscale {command}`"
    known = _FLAGS - (_ONLY_SET if command == "up" else _ONLY_UP)
    if words == ["--help"]:
        call.complain("\n".join(f"  --{n}, --{n}=false" if n in _SWITCHES else f"  --{n} value" for n in sorted(known)))
        return
    flags = _parse(words, known)
    if not tailscaled.is_running:
        raise Failed("failed to connect to local tailscaled; it doesn't appear to be running")
    (_up if command == "up" else _set)(tailscaled.daemon, flags, call)


def _parse(words, known):
    flags = {}
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        if name not in known:
            raise Failed(f"flag provided but not defined: -{name}", 2)
        if name in flags:
            raise Failed(f'invalid value "{value}" for flag -{name}: flag provided multiple times', 2)
        flags[name] = value if equals else "true"
    return flags


def _as_prefs(daemon, flags, before):
    prefs = {}
    for name, value in flags.items():
        if name in _SWITCHES:
            prefs[_PREFS[name]] = value == "true"
        elif name in _PREFS:
            prefs[_PREFS[name]] = (value.split(",") if value else None) if name in _LISTS else value
    if flags.keys() & {"advertise-exit-node", "advertise-routes"}:
        had_exit = str(_EXIT_ROUTES[0] in (before["AdvertiseRoutes"] or ())).lower()
        routes = [each for each in (before | prefs)["AdvertiseRoutes"] or () if each not in _EXIT_ROUTES]
        prefs["AdvertiseRoutes"] = routes + _EXIT_ROUTES * (flags.get("advertise-exit-node", had_exit) == "true")
    if "auto-update" in flags:
        prefs["AutoUpdate"] = before["AutoUpdate"] | {"Apply": flags["auto-update"] == "true"}
    if "exit-node" in flags:
        prefs["ExitNodeID"] = flags["exit-node"] and _exit_node(daemon, flags["exit-node"]).id
    return prefs


def _exit_node(daemon, wanted):
    for peer in daemon.map.peers if daemon.map else ():
        if wanted in (peer.name, *peer.addresses) and _EXIT_ROUTES[0] in peer.routes:
            return peer
    raise Failed(f'invalid value "{wanted}" for --exit-node; must be IP or unique node name')


def _set(daemon, flags, call):
    with daemon.lock:
        if daemon.is_locked:
            raise Failed("can't reconfigure tailscaled when using a config file; config file is locked")
        daemon.edit_prefs(_as_prefs(daemon, flags, daemon.prefs))


def _refuse_dropped_flags(daemon, flags):
    def spelled(name, value):
        return f"--{name}" if value is True else f"--{name}={','.join(value) if name in _LISTS else str(value).lower()}"

    dropped = [
        spelled(name, daemon.prefs[pref])
        for name, pref in _PREFS.items()
        if name not in flags and daemon.prefs[pref] != DEFAULT_PREFS[pref]
    ]
    if dropped and daemon.prefs["ControlURL"] and flags.get("reset") != "true":
        again = " ".join(["tailscale up", *(f"--{name}={value}" for name, value in flags.items()), *dropped])
        raise Failed(f"Error: changing settings via 'tailscale up' requires mentioning all\nflags.\n\n\t{again}\n")


def _up(daemon, flags, call):
    key = flags.get("auth-key", "")
    if key.startswith("file:"):
        key = call.read_file(key.removeprefix("file:")).strip()
    with daemon.lock:
        _refuse_dropped_flags(daemon, flags)
        defaults = {pref: DEFAULT_PREFS[pref] for pref in _PREFS.values()} | {"ControlURL": daemon.tailnet.url}
        wiped = {"AdvertiseServices": None} if key else {}
        daemon.edit_prefs(defaults | wiped | _as_prefs(daemon, flags, DEFAULT_PREFS) | {"WantRunning": True})
        daemon.log_in(key, again=flags.get("force-reauth") == "true")
    shown = ""
    while not call.has_ended:
        with daemon.lock:
            daemon.step()
            if daemon.last_error:
                raise Failed(f"backend error: {daemon.last_error}")
            if daemon.state == "Running":
                return
            if daemon.auth_url not in ("", shown):
                shown = daemon.auth_url
                call.complain(f"\nTo authenticate, visit:\n\n\t{shown}\n")
        time.sleep(0.02)
