"""What Headscale does and Tailscale's test server does not, on the image's tailscaled."""

import re

import pytest

from tests.lab import parts
from tests.lab.container import CONTROL
from tests.lab.traffic import Backend, tcp_name
from tests.support.hurry import hurried
from tests.support.waiting import eventually

KEY = "hskey-auth-AbCdEfGhIjKl-" + "0aZ_" * 16


@pytest.fixture
def pod(lab):
    lab.manner = "headscale"
    return lab.sidecar(version=parts.NEW, TS_AUTHKEY=KEY)


def test_the_login_url_is_shown_whole_and_again_after_the_server_restarts(lab, pod):
    container = pod.run(env={"TS_AUTHKEY": None})

    def urls():
        return list(dict.fromkeys(re.findall(r"\S+/register/hskey-authreq-\d+", "\n".join(container.own_lines))))

    eventually(urls)
    lab.control.call("restart")
    assert lab.control.call("complete-login", eventually(lambda: urls()[1]))
    assert container.await_started().status()["node"]["id"] == "1"


@pytest.mark.parametrize(
    ("key", "arguments", "reason"),
    [({"Expired": True}, "", "authkey expired"), ({}, "--advertise-tags=tag:web", "[tag:web] are invalid or not")],
)
def test_a_refusal_ends_with_headscales_words_and_no_key(lab, pod, key, arguments, reason):
    lab.control.call("keys", {KEY: key})
    container = pod.run(env={"TS_EXTRA_ARGS": f"{pod.login_server} {arguments}"})
    assert container.wait() == 1
    assert reason in container.last_line and KEY[-20:] not in container.log
    is_of_tags = bool(arguments)
    assert ("may not use the tags" in container.last_line, "not expired" in container.last_line) == (
        is_of_tags,
        not is_of_tags,
    )


def test_tags_that_are_ignored_for_a_known_node_are_a_notice(lab, pod):
    lab.control.call("keys", {KEY: {"Tags": ["tag:given"]}})
    pod.start().stop()
    container = pod.start(
        *hurried("lab notices"), env={"TS_EXTRA_ARGS": f"{pod.login_server} --advertise-tags=tag:given,tag:web"}
    )
    container.await_log("notice: --advertise-tags asks for tag:web, which the control server has not given")
    assert "admin console" not in container.log


def test_a_spent_key_passes_for_a_known_node_after_a_swap_of_images(lab, pod):
    lab.control.call("keys", {KEY: {"SingleUse": True}})
    pod.start(pod.upstream).stop()
    assert pod.start().await_ready().status()["notices"] == []
    assert len(lab.control.devices()) == 1


@pytest.mark.parametrize("is_ephemeral", [True, False])
def test_a_logout_deletes_only_a_node_whose_key_was_ephemeral(lab, pod, is_ephemeral):
    lab.control.call("keys", {KEY: {"Ephemeral": is_ephemeral}})
    container = pod.start(env={"CONTAINERBOOT_LOGOUT": "true", "TS_STATE_DIR": None})
    assert container.stop() == 0 and "Logged out" in container.log
    assert len(lab.control.devices()) == (0 if is_ephemeral else 1)


def test_with_no_base_domain_a_forwarded_port_answers(lab):
    lab.manner = "headscale"
    lab.control = lab.another_control(domain="")
    pod, peer = (lab.sidecar(name, parts.NEW) for name in ("app", "peer"))
    lab.own(Backend(pod, "app", ["127.0.0.1"]))
    node = pod.start(env={"CONTAINERBOOT_SERVE": "tcp:80=8080"}).await_ready().status()["node"]
    peer.start(env={"TS_USERSPACE": "false"})
    eventually(lambda: tcp_name(peer, node["addresses"][0], 80) == "app")
    assert node["fqdn"] == "app"


def test_a_route_that_is_approved_while_the_router_runs_reaches_only_its_peers(lab, pod):
    peer, container = lab.node(), pod.start(env={"TS_ROUTES": "10.88.0.0/24"})
    lab.control.approve_routes(pod.device, ["10.88.0.0/24"])
    eventually(lambda: "10.88.0.0/24" in peer.sh("ip route show table 52"))
    assert "10.88.0.0/24" not in container.await_ready().localapi("status")["Self"]["AllowedIPs"]
    (notice,) = eventually(lambda: container.report()["notices"])
    assert "has not confirmed it" in notice["reason"] and "only at its next start" in notice["reason"]
    assert "admin console" not in notice["reason"]
    assert "10.88.0.0/24, not confirmed" in container.exec(CONTROL, "status").stdout


def test_a_standby_router_has_no_notice(lab, pod):
    container = pod.start(*hurried("lab notices"), env={"TS_ROUTES": "10.88.0.0/24"}).await_log("has not confirmed")
    lab.control.approve_routes(lab.node("primary", "--advertise-routes=10.88.0.0/24").device, ["10.88.0.0/24"])
    container.await_log("No longer a notice: route_approval")
