"""`check`, `status`, `health` and `doctor` beside an entrypoint, and without one."""

import json

from tests.fakes.entrypoint import soon
from tests.fakes.kernel import FORWARDING
from tests.fakes.serving import Answer
from tests.fakes.tailnet import LOGIN_URL
from tests.support.configs import ingress_entry, site


def doctor(sandbox, **env):
    """Its exit code, and what it says of each test that fails."""
    done = sandbox.command("doctor", "--json", **env)
    findings = json.loads(done.stdout)["findings"]
    return done.returncode, {each["test"]: each["detail"] for each in findings if each["result"] == "fail"}


def test_status_shows_the_node_what_is_in_force_and_what_waits(sandbox):
    services = {"svc:db": ingress_entry(("100.100.9.9", "10.43.0.30"))}
    serve = {"Services": {"svc:wiki": site("10.43.0.31", "wiki.lab.ts.net")}}
    sandbox.ingress_replica(TS_DEBUG_FIREWALL_MODE="nftables").configure(AdvertiseServices=["svc:db"])
    sandbox.proxies.set({"ingress-config.json": services, "serve-config.json": serve})
    entrypoint = sandbox.start().await_ready()
    status = entrypoint.status()
    assert (status["ready"], status["node"]["id"]) == (True, sandbox.tailnet.device.id)
    assert (status["advertised"], status["served_services"]) == (["svc:db"], ["svc:wiki"])
    (forward,) = status["forwards"]
    assert (forward["match"], forward["backend"], forward["packets"]) == ("100.100.9.9", "10.43.0.30", 0)
    assert {each["pid"] for each in status["processes"]} >= {entrypoint.process.pid, sandbox.tailscaled.call.pid}

    sandbox.proxies.put("ingress-config.json", services | {"svc:bad": {}})
    entrypoint.await_trouble("svc:bad")
    done = entrypoint.command("status")
    assert done.returncode == 1
    for expected in ("not ready", "'svc:bad' is skipped", "100.100.9.9 -> 10.43.0.30", "svc:wiki: served"):
        assert expected in done.stdout


def test_status_does_without_the_legacy_counters(sandbox):
    entrypoint = sandbox.sidecar(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30").start().await_ready()
    done = entrypoint.command("status")
    assert done.returncode == 0
    assert "10.43.0.30, no counter" in done.stdout


def test_health_needs_no_port_and_tells_healthy_from_ready(sandbox):
    sandbox.sidecar(TS_ENABLE_HEALTH_CHECK=None, TS_ENABLE_METRICS=None, TS_SERVE_CONFIG=sandbox.directory)
    entrypoint = sandbox.start().await_log("it is a directory")
    healthy, ready = entrypoint.command("health"), entrypoint.command("health", "--ready", "--json")
    assert (healthy.returncode, healthy.stdout, ready.returncode) == (0, "ok\n", 1)
    assert "it is a directory" in json.loads(ready.stdout)["reasons"][0]

    entrypoint.stop()
    assert [sandbox.command(name).returncode for name in ("health", "status")] == [1, 3]


def test_doctor_passes_a_working_proxy_and_finds_what_breaks_it(sandbox):
    peer = sandbox.tailnet.add_peer("db")
    entrypoint = sandbox.proxy(TS_TAILNET_TARGET_IP=peer.ipv4).start()
    entrypoint.await_ready()
    assert doctor(sandbox) == (0, {})

    sandbox.firewall.broken = {"iptables", "nftables"}
    sandbox.kernel.set_sysctl(FORWARDING[4], 0, read_only=True)
    sandbox.api.allowed["secrets"] = {"get", "update"}
    entrypoint.await_log("Firewall rules cannot be written")  # Its audit decides whether the target counts as cut off.
    code, failures = doctor(sandbox)
    assert (code, sorted(failures)) == (1, ["backends", "firewall", "rbac", "sysctls"])
    assert "may not patch" in failures["rbac"]


def test_doctor_works_before_the_first_start_and_changes_nothing(sandbox):
    listening, closed = sandbox.web_server(lambda request: Answer(200)), sandbox.env["TS_LOCAL_ADDR_PORT"]
    handlers = {"/": {"Proxy": listening}, "/closed": {"Proxy": closed}}  # Web servers are probed with no privilege.
    serve = {"TCP": {"80": {"HTTP": True}}, "Web": {"${TS_CERT_DOMAIN}:80": {"Handlers": handlers}}}
    sandbox.sidecar(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30", TS_SERVE_CONFIG=json.dumps(serve))
    sandbox.env["TS_EXTRA_ARGS"] = f"--login-server=http://{listening}"
    code, failures = doctor(sandbox, TS_STATE_DIR=sandbox.directory / "not-a-volume")
    assert (code, sorted(failures)) == (1, ["backends", "state"])
    assert closed in failures["backends"]
    assert (sandbox.kernel.has_tun, sandbox.kernel.sysctl(FORWARDING[4]), sandbox.firewall.writes) == (False, "0", 0)


def test_check_shows_the_rules_of_the_good_services_names_the_bad_one_and_starts_nothing(sandbox):
    services = {"svc:db": ingress_entry(("100.100.9.9", "10.43.0.30")), "svc:bad": {}}
    sandbox.ingress_replica().proxies.put("ingress-config.json", services)
    done = sandbox.command("check")
    assert done.returncode == 1
    assert "--to-destination 10.43.0.30" in done.stdout
    assert "'svc:bad' is skipped" in done.stdout
    assert (sandbox.tailscaled.starts, sandbox.firewall.writes, sandbox.secret.read()) == (0, 0, {})


def test_check_shows_the_login_without_its_key(sandbox):
    done = sandbox.sidecar().command("check", "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["ok"]) == (0, True)
    assert {"up", "--hostname=sidecar"} <= set(verdict["commands"][1])
    assert sandbox.env["TS_AUTHKEY"] not in done.stdout


def test_status_cuts_nothing_that_is_wrong_and_wraps_at_words(sandbox):
    services = {f"svc:ok-{number}": site("10.43.0.31", f"ok-{number}.lab.ts.net") for number in range(12)}
    sandbox.ingress_replica(CONTAINERBOOT_PROBE_BACKENDS="false").configure(AdvertiseServices=[*services][:-1])
    bad = {f"svc:bad-{number}": {} for number in range(12)}
    sandbox.proxies.set({"ingress-config.json": bad, "serve-config.json": {"Services": services}})
    entrypoint = sandbox.start()
    entrypoint.await_trouble("svc:bad-11")
    lines = sandbox.command("status", COLUMNS=60).stdout.splitlines()
    words = " ".join(" ".join(lines).split())
    assert max(map(len, lines)) <= 60
    assert all(f"'{name}' is skipped: it has neither IPv4Mapping nor IPv6Mapping." in words for name in bad)
    assert "Services svc:ok-11: served, not advertised" in words


def test_status_shows_the_login_url(sandbox):
    entrypoint = sandbox.sidecar(TS_AUTHKEY=None).run().await_log(LOGIN_URL)
    assert entrypoint.command("status").stdout.splitlines()[1] == f"Log in at    {LOGIN_URL}"


def test_a_notice_reaches_the_secret_and_the_events_and_leaves_the_node_ready(sandbox):
    entrypoint = sandbox.proxy().shorten("notices", "events").start()
    sandbox.configure(AdvertiseRoutes=["10.9.0.0/24"])
    soon(lambda: "10.9.0.0/24" in str(sandbox.secret.json("containerboot_status")["notices"]))
    soon(lambda: "RouteApprovalNotice" in [event["reason"] for event in list(sandbox.api.events.values())])
    assert entrypoint.await_ready().metric('notices{kind="route_approval",subject="10.9.0.0/24"}') == 1
    sandbox.tailnet.device.routes.append("10.9.0.0/24")
    soon(lambda: sandbox.secret.json("containerboot_status")["notices"] == [])
