"""Each message gives the cause that was seen, and advises nothing that is already so."""

import json
import os
from datetime import UTC, datetime, timedelta

import pytest

from tests.fakes.certificates import self_signed
from tests.lab.acme import CertificateAuthority
from tests.lab.container import CONTROL
from tests.lab.odd_backends import OddBackend, answering, speaking_tls
from tests.lab.tailnet import DOMAIN
from tests.lab.tls_server import TlsServer
from tests.lab.traffic import PORT, Backend, request, tcp_name
from tests.lab.world import BRIDGE4
from tests.support.hurry import hurried
from tests.support.waiting import eventually

NAME = f"sidecar.{DOMAIN}"


def doctor(container):
    """What it says of each test."""
    findings = json.loads(container.exec(CONTROL, "doctor", "--json").stdout)["findings"]
    said = {each["test"]: [] for each in findings}
    for each in findings:
        said[each["test"]].append(f"{each['result']} {each['detail']}")
    return {test: " ".join(lines) for test, lines in said.items()}


@pytest.mark.parametrize(("scheme", "cause"), [("http", "connection refused"), ("https", "in SSL_CERT_FILE")])
def test_a_login_server_that_is_down_or_has_a_ca_of_its_own_is_the_cause(lab, scheme, cause):
    port, pair = 20_000 + lab.world.number(), lab.directory / "server.pem"
    if scheme == "https":
        pair.write_bytes(b"".join(self_signed("login.example", datetime.now(UTC) + timedelta(days=9))))
        lab.own(TlsServer(lab.world, port, pair, pair, lambda connection, client: None))
    pod = lab.sidecar(TS_EXTRA_ARGS=f"--login-server={scheme}://login.example:{port}")
    pod.name_host("login.example", BRIDGE4)
    container = pod.run()
    (waiting,) = eventually(lambda: [each for each in container.report()["waiting"] if cause in each["reason"]])
    assert waiting["reason"].startswith(f"the login server {scheme}://login.example:{port} cannot be reached: ")
    said = doctor(container)
    assert said["login"].startswith("fail") and cause.lower() in said["login"].lower() and cause in said["node"]
    assert "Set TS_AUTHKEY" not in container.exec(CONTROL, "status").stdout + "".join(container.own_lines)


def test_an_oauth_client_that_may_not_use_the_tag_is_told_so(lab):
    secret = f"tskey-client-hush?baseURL={lab.control.url}"
    container = lab.sidecar(extra_args="--advertise-tags=tag:not-ours", TS_AUTHKEY=None, TS_CLIENT_SECRET=secret).run()
    assert container.wait() == 1
    assert "TS_CLIENT_SECRET may not use the tags of --advertise-tags" in container.last_line
    assert "TS_ROUTES" not in container.last_line and "expired" not in container.last_line


def test_doctor_has_the_chain_and_sends_one_request_as_tailscaled_would(lab):
    host, pod = lab.host(), lab.sidecar()
    backend = lab.own(OddBackend(host, host.ipv4, answering(b"HTTP/1.1 200 OK\r\n\r\n")))
    rules = f"http:80=http://{host.ipv4}:{PORT}/app tcp:81={host.ipv4}:{PORT}"
    container = pod.start(env={"CONTAINERBOOT_SERVE": rules}).await_ready()
    said = doctor(container)
    assert [test for test in said if said[test].startswith("ok")][-5:] == [
        "node",
        "config",
        "backends",
        "requests",
        "visits",
    ]
    (sent,) = backend.requests
    assert sent.startswith(f"GET /app HTTP/1.1\r\nHost: {NAME}\r\n".encode()) and b"X-Forwarded-For: 100.64." in sent

    for manner, words in (
        (answering(b"HTTP/1.1 400 Bad Request\r\n\r\n"), f"as a proxy, and allow the host name {NAME}."),
        (answering(b"HTTP/1.0 400 Bad\r\n\r\nsent an HTTP request to an HTTPS server"), "write https+insecure://"),
        (speaking_tls(lab.directory), "write https+insecure://"),
    ):
        backend.manner = manner
        assert (said := doctor(container)["requests"]).startswith("fail") and words in said


def test_an_app_that_wants_a_port_which_tailscaled_holds_is_told_so(lab):
    pod = lab.sidecar(TS_USERSPACE="false", CONTAINERBOOT_SERVE="http:80=80")
    container = pod.start().await_ready()
    eventually(lambda: ":80 " in pod.sh("ss -tln"))
    with pytest.raises(OSError, match="in use"):
        Backend(pod, "app", ["0.0.0.0"], 80)
    (notice,) = container.report()["notices"]
    assert "tailscaled holds port 80" in notice["reason"] and "Start it" not in notice["reason"]
    lab.own(Backend(pod, "app", ["127.0.0.1"], 80))  # As it advises.
    assert doctor(container)["requests"].startswith("ok")


def test_accepting_routes_in_userspace_mode_is_said_to_give_no_route_unless_there_is_a_proxy(sandbox):
    sandbox.sidecar(TS_EXTRA_ARGS="--accept-routes")
    others = {}, {"TS_SOCKS5_SERVER": "127.0.0.1:1055"}, {"TS_USERSPACE": "false"}
    checks = [sandbox.command("check", **env) for env in others]
    assert ["gives this container no route" in each.stdout + each.stderr for each in checks] == [True, False, False]


def test_a_browser_at_port_80_is_sent_on_to_https_unless_that_port_has_another_use(lab, version):
    ca, app, client = lab.own(CertificateAuthority(lab)), lab.backend("app"), lab.node()
    lab.control.call("dns", {"CertDomains": [NAME]})
    pod = lab.sidecar(version=version, CONTAINERBOOT_SERVE=f"app:{PORT}", **ca.env)
    pod.name_host("app", app.ipv4)
    container, address = pod.start().await_ready(), pod.device.ipv4
    for host in (NAME, "sidecar"):
        reply = eventually(lambda host=host: request(client, address, 80, "/a?b=c", headers={"Host": host}))
        assert (reply.status, reply.headers["Location"]) == (307, f"https://{NAME}/a?b=c")

    container.tailscale("serve", "--bg", "--http=80", f"http://{app.ipv4}:{PORT}")
    container.stop()
    container = pod.start().await_ready()
    eventually(lambda: tcp_name(client, address, 80, NAME) == "app")
    container.tailscale("serve", "reset")
    container.stop()
    assert list(pod.start(env={"CONTAINERBOOT_SERVE": PORT}).await_ready().serve_config["TCP"]) == ["443"]
    pod.containers[-1].stop()
    lab.own(Backend(pod, "neighbour", ["127.0.0.1"], 80))
    assert list(pod.start().await_ready().serve_config["TCP"]) == ["443"]


def test_a_key_that_the_app_has_given_to_its_own_user_stays_so_through_a_renewal_and_a_restart(lab):
    ca = lab.own(CertificateAuthority(lab))
    pod = lab.sidecar(CONTAINERBOOT_CERT_DIR="/mnt", **ca.env)
    key = pod.plain_volume("/mnt") / "tls.key"

    def access():
        return key.stat().st_uid, key.stat().st_gid, key.stat().st_mode & 0o777

    container = pod.start(*hurried("lab certificates")).await_ready()
    os.chown(key, 999, 998)
    key.chmod(0o640)
    first = key.read_text()
    (pod.state / f"certs/{NAME}.crt").unlink()  # So it is ordered again, as at a renewal.
    eventually(lambda: key.read_text() != first)
    container.stop()
    for env, expected in (
        ({}, (999, 998, 0o640)),
        ({"CONTAINERBOOT_CERT_OWNER": "7:8"}, (7, 8, 0o600)),
        ({}, (0, 0, 0o600)),
    ):
        container = pod.start(env=env).await_ready()
        eventually(lambda expected=expected: access() == expected)
        container.stop()


def test_a_volume_for_a_neighbour_gets_the_socket_by_the_setting_that_is_advised(lab):
    pod = lab.sidecar()
    shared = pod.plain_volume("/run/tailscale") / "tailscaled.sock"
    pod.start().await_log("To share tailscaled's socket, set TS_SOCKET=/var/run/tailscale/tailscaled.sock").stop()
    container = pod.start(env={"TS_SOCKET": "/var/run/tailscale/tailscaled.sock"}).await_ready()
    assert shared.is_socket() and not shared.is_symlink() and "is a volume" not in container.log


def test_on_a_read_only_root_an_operators_pod_is_advised_a_socket_that_works(lab):
    pod = lab.proxy(TS_USERSPACE="true")
    read_only = "mount -o remount,ro,bind /tmp"
    container = pod.run(prepare=read_only)
    assert container.wait() == 1
    assert (
        container.termination_log.read_text().rstrip().endswith("cannot write in /tmp. Set TS_SOCKET=/dev/shm/ts.sock.")
    )
    pod.start(prepare=read_only, env={"TS_SOCKET": "/dev/shm/ts.sock"}).await_ready()
