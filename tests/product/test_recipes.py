"""Each Compose file in examples/: Compose accepts it, and its environment does what its comment says."""

import json
import subprocess
from pathlib import Path

from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.container import CONTROL
from tests.lab.internet import Internet, exit_node
from tests.lab.tailnet import AUTH_KEY, DOMAIN
from tests.lab.traffic import PORT, Backend, request, tcp_name
from tests.support.waiting import eventually

EXAMPLES = parts.CHECKOUT / "examples"
# What Docker grants unless it is asked for more.
DOCKERS = "chown dac_override fowner fsetid kill setgid setuid setpcap net_bind_service net_raw sys_chroot mknod"


def up(lab, name, **for_the_lab):
    """The `tailscale` service's Pod, healthy. Each other service is a backend that answers with its name."""
    env = {"TS_AUTHKEY": AUTH_KEY, "HEADSCALE_URL": lab.control.url}
    done = subprocess.run(
        [parts.compose(), "-f", EXAMPLES / name, "config", "--format=json"], env=env, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    others = json.loads(done.stdout)["services"]
    service = others.pop("tailscale")
    pod = lab.pod(service["environment"]["TS_HOSTNAME"], parts.NEW)
    pod.env |= service["environment"] | for_the_lab
    if "--login-server" not in (arguments := pod.env.get("TS_EXTRA_ARGS", "")):
        pod.env["TS_EXTRA_ARGS"] = f"{arguments} --login-server={lab.control.url}"
    for volume in service.get("volumes", ()):
        pod.plain_volume(volume["target"])
    for setting, value in service.get("sysctls", {}).items():
        pod.sh(f"sysctl -w {setting}={value}")
    for other, fields in others.items():
        if "network_mode" in fields:
            lab.own(Backend(pod, other, ["127.0.0.1"]))
        else:
            pod.name_host(other, lab.backend(other).ipv4)
    granted = ",+".join([*DOCKERS.split(), *map(str.lower, service.get("cap_add", ()))])
    prepare = "mount --bind -o ro /proc/sys /proc/sys"
    prepare += "; mkdir /dev/net; mknod /dev/net/tun c 10 200" * ("devices" in service)
    pod.container = pod.start(prepare=prepare, wrap=["setpriv", f"--bounding-set=-all,+{granted}", "--inh-caps=-all"])
    assert pod.container.exec(CONTROL, "check").returncode == 0
    assert pod.container.exec(CONTROL, "health", "--ready", "--wait=60s").stdout == "ok\n"
    assert [line for line in pod.container.own_lines if "warning" in line] == []
    return pod


def test_every_recipe_has_a_test_and_a_place_in_the_manual():
    tests, manual = Path(__file__), parts.CHECKOUT / "docs/recipes.md"
    for path in (EXAMPLES / "recipes").iterdir():
        assert f"recipes/{path.name}" in tests.read_text() and f"recipes/{path.name}" in manual.read_text()


def test_a_web_app(lab):
    ca, client = lab.own(CertificateAuthority(lab)), lab.node()
    pod = up(lab, "compose.yaml", **ca.env)
    eventually(lambda: ca.fetch(client, pod.device.ipv4, f"app.{DOMAIN}") == "app")


def test_other_containers(lab):
    ca, client = lab.own(CertificateAuthority(lab)), lab.node()
    address = up(lab, "recipes/other-containers.yaml", **ca.env).device.ipv4
    eventually(
        lambda: [ca.fetch(client, address, f"shop.{DOMAIN}", path=path) for path in ("/", "/api")] == ["web", "api"]
    )


def test_a_service(lab):
    ca, client = lab.own(CertificateAuthority(lab)), lab.node()
    lab.control.call("dns", {"CertDomains": [f"wiki.{DOMAIN}"]})
    pod = up(lab, "recipes/service.yaml", **ca.env)
    lab.control.approve_routes(pod.device, services={"svc:wiki": ["100.100.9.1"]})
    eventually(lambda: ca.fetch(client, "100.100.9.1", f"wiki.{DOMAIN}") == "web")


def test_funnel(lab):
    container = up(lab, "recipes/funnel.yaml", **lab.own(CertificateAuthority(lab)).env).container
    assert container.serve_config["AllowFunnel"] == {f"blog.{DOMAIN}:443": True}


def test_an_exit_node_client(lab):
    internet, gate, database = lab.own(Internet(lab)), exit_node(lab), lab.backend("db")
    pod = up(lab, "recipes/exit-node-client.yaml")
    eventually(lambda: request(pod, internet.ipv4, PORT).headers["Seen-From"] == gate.ipv4)
    assert request(pod, database.ipv4, PORT).headers["Seen-From"] == pod.ipv4
    assert [each["name"] for each in pod.container.status()["processes"]] == ["containerboot", "tailscaled"]


def test_a_subnet_router(lab):
    client, printer = lab.node(), lab.host()
    printer.sh("ip addr add 192.168.1.9/32 dev eth0")
    lab.own(Backend(printer, "printer", ["192.168.1.9"]))
    pod = up(lab, "recipes/subnet-router.yaml")
    pod.sh("ip route add 192.168.1.0/24 dev eth0")
    lab.control.approve_routes(pod.device, ["192.168.1.0/24"])
    eventually(lambda: tcp_name(client, "192.168.1.9") == "printer")


def test_an_ephemeral_job(lab):
    lab.node("db")
    pod = up(lab, "recipes/ephemeral-job.yaml")
    eventually(lambda: request(pod, "127.0.0.1", 1055, f"http://db:{PORT}/").text == "db")
    assert pod.container.stop() == 0
    assert "Logged out" in pod.container.log


def test_headscale(lab):
    lab.control.policy(NoHTTPS=True)
    client, pod = lab.node(), up(lab, "recipes/headscale.yaml")
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80, "app") == "web")
