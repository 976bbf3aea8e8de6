"""Each release, installed beside the checkout: either opens the other's state, and nothing of it has gone."""

import json
import re
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.lab import parts, traffic
from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Secret
from tests.lab.container import OURS
from tests.lab.pod import ALL_VERBS
from tests.lab.tailnet import DOMAIN
from tests.support.configs import ingress_entry, site
from tests.support.fleet import add_proxy, fleet, labelled
from tests.support.waiting import eventually

RELEASES = ("3dcb76a", "512a886")
ROUTES = ("/healthz", "/livez", "/readyz", "/metrics", "/debug/pprof/", "/internal-egress-services-preshutdown")
REPORTS = (["check"], ["doctor"], ["health"], ["health", "--ready"], ["status"], ["status", "--all"])
INGRESS, SERVICE, WIKI = "ingress-config.json", "100.100.9.9", f"wiki.{DOMAIN}"


def run(*argv):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def installed(world):
    return cache(lambda commit: install(world, commit))


@pytest.fixture(params=RELEASES)
def last_release(request, installed):
    return installed(request.param)


def install(world, commit):
    """Return that commit's `containerboot` program. It borrows our libraries, so nothing is downloaded."""
    archive, venv = world.directory / f"release-{commit}.tar", world.directory / f"release-{commit}"
    # The lab runs as root, often in a clone that is someone else's.
    git = ["git", f"--git-dir={parts.CHECKOUT / '.git'}"]
    found = subprocess.run([*git, "archive", "--prefix=source/", "-o", archive, commit], capture_output=True, text=True)
    if found.returncode:
        fix = "This test needs a clone with its history: run `git fetch --unshallow`."
        pytest.fail(f"Commit {commit} is not in {parts.CHECKOUT} ({found.stderr.strip()}). {fix}", pytrace=False)
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    # conda's Python lacks this call, which the image's has and that release needs.
    call = "lambda name: __import__('ctypes').CDLL(None).memfd_create(name.encode(), 1)"
    (packages / "memfd.pth").write_text(f"import os; vars(os).setdefault('memfd_create', {call})")
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    run(python, "-m", "pip", "install", *offline, "--ignore-installed", archive)
    assert run(python, "-c", "import containerboot; print(containerboot.__file__)").startswith(str(venv))
    return venv / "bin/containerboot"


@pytest.fixture(autouse=True)
def usual_ca(get_cluster, monkeypatch):
    """On Python 3.13, earlier releases refuse the lab's CA for its lack of a keyUsage."""
    monkeypatch.setattr(get_cluster(), "ca", get_cluster().usual_ca)


@pytest.fixture(params=["upgrade", "rollback"])
def writer_and_reader(request, last_release):
    return (last_release, OURS) if request.param == "upgrade" else (OURS, last_release)


@pytest.mark.parametrize("store", ["directory", "Secret"])
def test_a_sidecars_login_serve_config_and_flags_open_in_the_other_release(lab, writer_and_reader, store):
    writer, reader = writer_and_reader
    pod = lab.sidecar(version=parts.NEW)
    if store == "Secret":
        pod.join_cluster().env["TS_STATE_DIR"] = None
    serve = site("10.43.0.30", f"sidecar.{DOMAIN}")
    settings = {"TS_EXTRA_ARGS": f"{pod.login_server} --accept-routes", "TS_SERVE_CONFIG": json.dumps(serve)}
    first = pod.start(writer, env=settings).await_ready()
    assert (first.prefs["RouteAll"], first.serve_config) == (True, serve)
    assert first.stop() == 0
    assert (pod.state / "tailscaled.state").exists() == (store == "directory")
    device = pod.device

    second = pod.start(reader, env={"TS_AUTHKEY": None}).await_ready()
    assert [each.id for each in lab.control.devices()] == [second.localapi("status")["Self"]["ID"]] == [device.id]
    assert second.serve_config == serve
    assert second.prefs["RouteAll"] is False  # Only the other release's record tells that this flag was dropped.


def test_a_replicas_secret_and_rules_are_taken_over_by_the_other_release(lab, writer_and_reader):
    writer, reader = writer_and_reader
    pod = lab.ingress_replica(version=parts.NEW)
    pod.proxies.put(INGRESS, {"svc:db": ingress_entry((SERVICE, "10.43.0.30"))})
    first = pod.start(writer).await_ready()
    written = pod.secret.read()
    assert first.stop() == 0

    moved = {"svc:db": ingress_entry((SERVICE, "10.43.0.31"))}
    pod.proxies.put(INGRESS, moved)
    pod.configure(AuthKey=None)
    pod.start(reader).await_ready()
    assert [each.id for each in lab.control.devices()] == [written["device_id"]]
    kept = ("_machinekey", "device_id", "device_fqdn", "device_ips", "pod_uid", "tailscale_capver")
    assert {key: pod.secret[key] for key in kept} == {key: written[key] for key in kept}
    assert pod.secret.json(INGRESS)["configs"] == moved
    assert (pod.mentions("10.43.0.30"), pod.mentions("10.43.0.31")) == (False, True)


@pytest.fixture(params=["upgrade", "rollback"])
def since_512a886(request, installed):
    """A writer and a reader, for the formats that came with that release."""
    return (installed("512a886"), OURS) if request.param == "upgrade" else (OURS, installed("512a886"))


@pytest.mark.parametrize("store", ["directory", "Secret"])
def test_the_record_of_the_serve_words_is_undone_by_the_other_release(lab, since_512a886, store):
    writer, reader = since_512a886
    pod = lab.sidecar(version=parts.NEW)
    if store == "Secret":
        pod.join_cluster()
    first = pod.start(writer, env={"CONTAINERBOOT_SERVE": "tcp:5432=5432"}).await_ready()
    first.tailscale("serve", "--bg", "--tcp=2222", "22")
    assert first.serve_config["TCP"].keys() == {"2222", "5432"}
    assert first.stop() == 0

    second = pod.start(reader).await_ready()
    eventually(lambda: second.serve_config["TCP"].keys() == {"2222"})


def test_the_summary_and_the_print_of_fleet_are_read_by_the_other_release(lab, since_512a886):
    writer, reader = since_512a886
    uid = add_proxy(lab.namespace, "ingress")
    lab.namespace.cluster.call("DELETE", f"{lab.namespace.path}/secrets/ingress-0")
    pod = lab.ingress_replica(version=parts.NEW, POD_UID=uid)
    lab.namespace.cluster.call("PATCH", f"{lab.namespace.path}/secrets/ingress-0", {"metadata": labelled("ingress")})
    pod.proxies.put(INGRESS, {})
    pod.start(writer).await_ready()
    summary = eventually(lambda: pod.secret.json("containerboot_status"))

    def listed(program, *argv):
        done = fleet(lab.namespace, "--json", *argv, program=Path(program).with_name("containerbootctl"))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    before = lab.directory / "before.json"
    before.write_text(listed(writer))
    (written,), (read,) = (
        json.loads(text)["proxies"] for text in (before.read_text(), listed(reader, "--since", before))
    )
    older, ours = (read, written) if writer == OURS else (written, read)
    assert older.items() <= ours.items()
    assert (read["version"], read["device_id"]) == (summary["version"], pod.device.id)


def fields(path, value):
    """Each field of a JSON value, and its type where it has one."""
    yield path
    if value is not None:
        yield f"{path} is {'number' if type(value) in (int, float) else type(value).__name__}"
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields(f"{path}.{name}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from fields(f"{path}[]", inner)


def reports(container, program, when, commands=REPORTS, env=None):
    for command in commands:
        done, name = container.exec(program, *command, "--json", env=env), f"{when}: {' '.join(command)}"
        yield f"{name} exits {done.returncode}"
        yield from fields(f"{name} --json", json.loads(done.stdout))


def routes(container, when):
    for path in ROUTES:
        reply = traffic.request(container.pod, "127.0.0.1", 9002, path, timeout=30)
        if reply.status != 404:
            yield f"{when}: {path} answers {reply.status}"
            yield from (f"{when}: {path} sends {name}" for name in reply.headers if name.startswith("Pod-"))


def metrics(container):
    for family in text_string_to_metric_families(container.get("/metrics").text):
        if family.name.startswith("containerboot_"):
            yield f"{family.type} {family.name}"
            for sample in family.samples:  # To Prometheus, a label that is empty is absent.
                yield f"series {sample.name} { {name: value for name, value in sample.labels.items() if value} }"


def assert_nothing_is_lost(survey, last_release, *samples):
    """`survey` yields what it sees of a program, in words. The samples show that it saw what it is there for."""
    before = set(survey(last_release))
    assert sorted(set(samples) - before) == []
    assert sorted(before - set(survey(OURS))) == []


def test_every_command_option_and_exit_code_without_a_daemon_is_still_there(lab, last_release):
    pod = lab.sidecar(version=parts.NEW)
    idle = pod.run("sleep", "infinity")
    wrong = {"TS_DEST_IP": "not an address"}

    def survey(program):
        listed = re.findall(r"^  (\w+)  ", idle.exec(program, "--help").stdout.partition("Commands:")[2], re.MULTILINE)
        for command in ([], *([name] for name in listed)):
            options = re.findall(r"(?<= )--?[a-z]+\b", idle.exec(program, *command, "--help").stdout)
            yield from (" ".join(["containerboot", *command, option]) for option in options)
        for arguments in (["--version"], ["--no-such-option"], ["no-such-program"], ["/etc"], ["sh", "-c", "exit 7"]):
            yield f"{' '.join(arguments)} exits {idle.exec(program, *arguments).returncode}"
        yield f"a bad setting exits {idle.exec(program, env=wrong).returncode}"
        yield from reports(idle, program, "stopped")
        if (control := Path(program).with_name("containerbootctl")).exists():
            yield from reports(idle, control, "containerbootctl")
        yield from reports(idle, program, "a bad setting", [["check"], ["doctor"]], wrong)

    assert_nothing_is_lost(
        survey,
        last_release,
        *("containerboot check --json", "containerboot doctor --json", "containerboot health --ready"),
        *("containerboot status --all", "--no-such-option exits 2", "no-such-program exits 127", "/etc exits 126"),
        *("a bad setting exits 1", "a bad setting: check exits 1", "a bad setting: doctor exits 1"),
        *("stopped: status exits 3", "stopped: health exits 1", "stopped: check --json.commands[][] is str"),
    )


def test_every_field_route_and_metric_of_an_ingress_replica_is_still_there(lab, last_release):
    ca, backend = lab.own(CertificateAuthority(lab)), lab.backend()
    lab.control.call("dns", {"CertDomains": [WIKI]})
    Secret(lab.namespace, WIKI).create({"tls.crt": "", "tls.key": ""})
    listeners = {"TS_ENABLE_METRICS": "true", "TS_DEBUG_ADDR_PORT": "127.0.0.1:9001", "CONTAINERBOOT_DRAIN": "0s"}
    pod = lab.ingress_replica(version=parts.NEW, cluster={"verbs": (*ALL_VERBS, "list")}, **listeners, **ca.env)
    pod.env["TS_DEBUG_FIREWALL_MODE"] = "nftables"  # Its counters need no extra.
    pod.configure(AdvertiseServices=["svc:db"])
    pod.proxies.put("serve-config.json", {"Services": {"svc:wiki": site(backend.ipv4, WIKI, 443)}})
    services = {"svc:db": ingress_entry((SERVICE, backend.ipv4))}

    def survey(program):
        pod.proxies.put(INGRESS, services)
        container = pod.start(program).await_ready()
        eventually(lambda: f'{{domain="{WIKI}"}}' in container.get("/metrics").text)
        yield from reports(container.await_ready(), program, "ready")
        yield from routes(container, "ready")
        yield from metrics(container)
        pod.proxies.put(INGRESS, services | {"svc:bad": {}})
        eventually(lambda: "svc:bad" in container.get("/readyz").text)
        yield from reports(container, program, "waiting", [["health"], ["health", "--ready"], ["status"]])
        yield from routes(container, "waiting")
        yield f"a stop signal exits {container.stop()}"

    assert_nothing_is_lost(
        survey,
        last_release,
        *("ready: status exits 0", "waiting: status exits 1", "waiting: health --ready exits 1"),
        *("ready: status --json.forwards[].packets is number", "ready: status --json.certificates[].expires is number"),
        *("waiting: status --json.waiting[].since is number", "ready: doctor --json.findings[].detail is str"),
        *("ready: /debug/pprof/ answers 200", "ready: /healthz sends Pod-IPv6", "waiting: /readyz answers 503"),
        *("series containerboot_repairs_total {'applier': 'firewall'}", "gauge containerboot_open_fds"),
        "a stop signal exits 0",
    )


def test_the_egress_hook_the_old_health_port_and_a_killed_supervisors_code_are_still_there(lab, last_release):
    pod = lab.egress_replica(version=parts.NEW, TS_HEALTHCHECK_ADDR_PORT="127.0.0.1:9003", TS_ENABLE_HEALTH_CHECK=None)
    pod.proxies.put("egress-services", {})

    def survey(program):
        container = pod.start(program)
        yield f"the old port answers {container.get('/healthz', 9003).status}"
        yield from routes(container, "egress")
        container.supervisor.kill()
        yield f"a killed supervisor exits {container.wait()}"

    assert_nothing_is_lost(
        survey,
        last_release,
        "the old port answers 200",
        "egress: /internal-egress-services-preshutdown answers 200",
        "a killed supervisor exits 137",
    )
