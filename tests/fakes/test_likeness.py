"""The stand-in tailscaled against the real one. A story runs on both, and yields what an entrypoint would go by.

The stand-in may leave fields out. Whatever it does say, the real one must say too.
"""

import json
import re
from contextlib import ExitStack

from tests.fakes import wire
from tests.fakes.bare import PEER_ADDRESS, Real, StandIn
from tests.lab.tailnet import AUTH_KEY
from tests.support.configs import site

# They are each tailnet's own, and are compared by type alone.
ARBITRARY = {"ID", "NodeID", "StableID", "ControlURL", "Version"}
FIRST_MAP = {wire.OLD: 2 + 4 + 8, wire.NEW: 2 + 4 + 4096 + 16384}


def answer(daemon, *request, saying=""):
    reply = daemon.request(*request)
    return reply.status, saying in reply.text, bool(reply.body.strip())


def outcome(done, saying=""):
    return done.returncode, saying in done.stderr


def first(messages, text):
    return next(message for message in messages if text in json.dumps(message))


def before_the_login(daemon, version):
    daemon.start()
    daemon.await_state("NeedsLogin")
    yield "capability", daemon.request("status").headers["Tailscale-Cap"]
    yield "the CLI's capability", json.loads(daemon.cli("version", "--json").stdout)["cap"]
    yield "status before a login", daemon.get("status")
    yield "prefs before a login", daemon.get("prefs")
    yield "the first message before a login", next(daemon.watch(FIRST_MAP[version]))
    yield "no serve config", daemon.get("serve-config")
    yield "serving too early", answer(daemon, "serve-config", "POST", site("10.43.0.30"), saying="netMap")
    for path in ("dns-config", "cert-status/node.lab.ts.net", "/server-status", "usermetrics"):
        yield path, daemon.request(path).status
    yield "an unknown flag", outcome(daemon.cli("up", "--no-such-flag"), "not defined")
    yield "a repeated flag", outcome(daemon.cli("up", "--hostname=a", "--hostname=b"), "multiple times")
    yield "a flag of `up` alone", outcome(daemon.cli("set", "--advertise-tags=tag:a"), "not defined")


def logging_in(daemon, version):
    up = ["up", f"--login-server={daemon.url}", "--hostname=node", "--accept-dns=false"]
    daemon.demand_key(True)
    bus = daemon.watch(2 + 128)
    yield "a wrong key", outcome(daemon.cli(*up, "--auth-key=tskey-auth-wrong"), "invalid authkey")
    yield "its refusal on the bus", first(bus, '"ErrMessage": "')["ErrMessage"]
    yield "its warning", first(daemon.watch(128), "error was: invalid authkey")["Health"]
    yield "the right key", outcome(daemon.cli(*up, f"--auth-key={AUTH_KEY}"))
    daemon.demand_key(False)
    yield "status", daemon.get("status?peers=false")
    yield "prefs", daemon.get("prefs")
    yield "the first message", next(daemon.watch(FIRST_MAP[version]))
    stored = daemon.stored()
    current = stored["_current-profile"]
    yield "stored keys", sorted(key.replace(current, "the profile") for key in stored)
    yield "the profile is listed", current in stored["_profiles"]
    yield "the profile", json.loads(stored[current])
    yield "its node", json.loads(stored[current])["Config"]["NodeID"] == daemon.devices[0].id

    yield "a dropped flag", outcome(daemon.cli(*up[:-1], "--shields-up"), "--accept-dns=false")
    yield "an unknown exit node", outcome(daemon.cli("set", "--exit-node=nobody"))
    advertise = {"AdvertiseServices": ["svc:db"], "AdvertiseServicesSet": True}
    yield "a changed pref", json.loads(daemon.request("prefs", "PATCH", advertise).body)
    yield "`up` with a key again", outcome(daemon.cli(*up, f"--auth-key={AUTH_KEY}")), daemon.get("prefs")
    yield "`set`", outcome(daemon.cli("set", "--accept-routes", "--advertise-routes=10.9.0.0/24")), daemon.get("prefs")


def serving_and_restarting(daemon, version):
    daemon.await_state("Running")
    yield "a serve config", answer(daemon, "serve-config", "POST", site("10.43.0.30", "node.lab.ts.net"))
    for port in ({"TCPForward": "10.43.0.30:80"}, {"TCPForward": 5}):
        yield f"port 80 as {port}", answer(daemon, "serve-config", "POST", {"TCP": {"80": port}}, saying="already")
    yield "a reload with no file", daemon.request("reload-config", "POST").status
    yield "SIGTERM", daemon.stop()
    daemon.start()
    daemon.await_state("Running")
    yield "after a restart", len(daemon.devices), daemon.get("prefs"), daemon.get("serve-config")

    bus = daemon.watch(FIRST_MAP[version])
    daemon.add_peer("db")
    yield "a new peer", first(bus, PEER_ADDRESS)
    yield "a peer in the status", list(daemon.get("status")["Peer"].values())


def from_the_cli(daemon, version):
    for chapter in (before_the_login, logging_in, serving_and_restarting):
        yield from chapter(daemon, version)


def from_a_config_file(daemon, version):
    fields = {"AuthKey": AUTH_KEY, "Hostname": "node", "Locked": False}
    daemon.start(fields | {"NoSuchField": 1})
    yield "a bad file at the start", daemon.wait()
    daemon.start(fields | {"AdvertiseServices": ["svc:db"]})
    daemon.await_state("Running")
    yield "prefs", daemon.get("prefs")
    listed = daemon.run("iptables-legacy-save").stdout + daemon.run("nft", "list", "ruleset").stdout
    yield "its own chains", sorted(set(re.findall(r"(?:-j|jump) (ts-[a-z]+)", listed)))
    for change in ({"NoSuchField": 1}, {"AcceptRoutes": True}, {"Locked": None}):
        daemon.configure({name: value for name, value in (fields | change).items() if value is not None})
        yield f"a reload of {change}", answer(daemon, "reload-config", "POST", saying="true"), daemon.get("prefs")
    yield "a locked pref", answer(daemon, "prefs", "PATCH", {"RouteAll": False, "RouteAllSet": True}, saying="locked")
    yield "a locked serve config", answer(daemon, "serve-config", "POST", site("10.43.0.30"), saying="locked")
    yield "a locked `set`", outcome(daemon.cli("set", "--shields-up"), "locked")
    bus = daemon.watch(2)
    daemon.expire()
    yield "an expired key", first(bus, f'"State": {wire.STATES.index("NeedsLogin")}')


def differences(path, stand_in, real):
    if isinstance(stand_in, dict) and isinstance(real, dict):
        for name, value in stand_in.items():
            if name in ARBITRARY and value:
                yield from differences(f"{path}.{name}", type(value), type(real.get(name) or None))
            else:
                yield from differences(f"{path}.{name}", value, real.get(name))
    elif isinstance(stand_in, list) and isinstance(real, list) and len(stand_in) == len(real):
        for number, pair in enumerate(zip(stand_in, real, strict=True)):
            yield from differences(f"{path}[{number}]", *pair)
    elif stand_in != real:
        yield f"{path}: the stand-in has {stand_in!r}, the real one {real!r}"


def assert_alike(story, lab, sandbox, version, backend):
    real = {name: seen for name, *seen in story(Real(lab, version, backend), version)}
    with ExitStack() as cleanup:
        stand_in = {name: seen for name, *seen in story(StandIn(sandbox, version, backend, cleanup), version)}
    found = list(differences("", stand_in, real))
    assert not found, "\n".join(found)


def test_the_stand_in_logs_in_serves_and_restarts_as_the_real_one_does(lab, sandbox, stack):
    assert_alike(from_the_cli, lab, sandbox, *stack)


def test_the_stand_in_follows_a_config_file_as_the_real_one_does(lab, sandbox, stack):
    assert_alike(from_a_config_file, lab, sandbox, *stack)


def test_a_field_that_only_the_stand_in_has_or_that_differs_is_a_difference():
    real = {"ID": "n1", "Self": {"Online": True, "Extra": 1}, "IPs": ["a"]}
    assert list(differences("", {"ID": "n2", "Self": {"Online": True}, "IPs": ["a"]}, real)) == []
    wrong = {"ID": 2, "Self": {"Online": False, "Invented": 1}, "IPs": []}
    assert [line.partition(":")[0] for line in differences("", wrong, real)] == [
        ".ID",
        ".Self.Online",
        ".Self.Invented",
        ".IPs",
    ]
