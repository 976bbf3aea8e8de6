"""A saved login depends on no peer, and a person's logout is respected."""

import pytest

from tests.lab import parts
from tests.lab.tailnet import map_only_peer
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

EXIT_ROUTES = ["0.0.0.0/0", "::/0"]


@pytest.fixture
def version(version_and_manner):
    """These tests run under both manners of the control server."""
    return version_and_manner


# Headscale refuses a new node that asks for tags beside its key.
NOT_UNDER_HEADSCALE = pytest.mark.parametrize("version", parts.VERSIONS)


def exit_node(lab):
    gate = lab.node("gate", "--advertise-exit-node")
    lab.control.approve_routes(gate.device, EXIT_ROUTES)
    return gate


def has_exit_node(container):
    prefs = container.prefs
    return bool(prefs["ExitNodeID"] or prefs["ExitNodeIP"])


def test_an_exit_node_that_is_away_is_kept_and_named(lab, version):
    gate = exit_node(lab)
    pod = lab.sidecar(version=version, extra_args=f"--exit-node={gate.device.ipv4}")
    pod.start().await_ready().stop()
    lab.control.approve_routes(gate.device, [])

    container = pod.start()
    for life in (2, 3):
        assert has_exit_node(container)
        eventually(lambda: f"--exit-node={gate.device.ipv4} in TS_EXTRA_ARGS" in container.get("/readyz").text)
        container.daemon.kill()
        container.await_log("Startup complete", times=life)
    lab.control.approve_routes(gate.device, EXIT_ROUTES)
    container.await_ready()


def test_an_exit_nodes_name_is_set_after_the_first_login_and_before_health(lab, version):
    gate = lab.node("gate", "--advertise-exit-node")
    container = lab.sidecar(version=version, extra_args="--exit-node=gate").run().await_log("cannot be used yet")
    assert container.get("/healthz").status == 503
    lab.control.approve_routes(gate.device, EXIT_ROUTES)
    assert container.await_started().prefs["ExitNodeID"] == gate.device.id


@pytest.mark.parametrize("then", ["a stop", "a crash"])
def test_a_deliberate_logout_makes_no_new_device(lab, version, then):
    container = lab.sidecar(version=version).start()
    container.tailscale("logout")
    eventually(lambda: "by `tailscale logout`" in container.get("/healthz").text)
    if then == "a crash":
        container.daemon.kill()
        container.await_log("taken down by hand")
    throughout(lambda: container.log.count("Logging in") == 1, 1)
    assert container.stop() == 0
    assert len(lab.control.devices()) == 1


def test_an_expired_key_under_a_config_file_gets_that_modes_advice_and_no_drain(lab, version):
    pod = lab.ingress_replica(version=version)
    pod.configure(AdvertiseServices=["svc:db"])
    container = pod.start()
    lab.control.edit(pod.device, Expired=True)
    assert container.wait() == 1
    assert "Put a new AuthKey in /etc/tsconfig" in container.last_line
    assert not any("TS_AUTHKEY" in line or "Serving for" in line for line in container.own_lines)


def test_a_saved_login_runs_from_a_read_only_directory(lab, version):
    pod = lab.sidecar(version=version)
    pod.start().stop()
    container = pod.start(prepare="mount -o remount,bind,ro /var/lib/tailscale").await_ready()
    assert "warning: TS_STATE_DIR=/var/lib/tailscale cannot hold state" in container.log
    assert len(lab.control.devices()) == 1


def test_a_flag_that_set_refuses_is_a_trouble_and_the_others_apply(lab, version):
    pod = lab.sidecar(version=version, TS_AUTH_ONCE="true")
    pod.start().stop()
    container = pod.start(env={"TS_EXTRA_ARGS": f"{pod.login_server} --ssh --shields-up", "TS_DISABLE_SSH_SERVER": 1})
    assert "--ssh is not in force" in container.get("/readyz").text
    assert (container.prefs["ShieldsUp"], container.prefs["RunSSH"]) == (True, False)


def test_a_reset_that_up_refuses_does_not_stop_a_saved_login(lab):
    pod = lab.sidecar()
    pod.start().stop()
    container = pod.start(env={"TS_EXTRA_ARGS": f"{pod.login_server} --reset --ssh", "TS_DISABLE_SSH_SERVER": 1})
    assert "--reset in TS_EXTRA_ARGS had no effect" in container.log
    assert len(lab.control.devices()) == 1


def test_an_exit_node_that_goes_and_comes_between_whole_maps_is_followed(lab, version):
    lab.node("first").daemon.kill()  # The control server wants one real node before any other.
    gate = map_only_peer(1, "gate", ["100.80.0.1"], EXIT_ROUTES)
    lab.control.call("peers", [gate])
    pod = lab.sidecar(version=version, extra_args="--exit-node=100.80.0.1")
    container = pod.start(*hurried("lab watchdog")).await_ready()
    lab.control.call("delta", {"To": pod.device.number, "Removed": [gate["ID"]]})
    eventually(lambda: "The exit node is not visible" in container.get("/readyz").text)
    lab.control.call("delta", {"To": pod.device.number, "Changed": [gate]})
    container.await_ready()


@NOT_UNDER_HEADSCALE
@pytest.mark.parametrize(
    ("fault", "what"), [("refuses connections", "TS_AUTHKEY"), ("is busy", "--reset in TS_EXTRA_ARGS")]
)
def test_a_saved_login_runs_with_reset_while_the_token_endpoint_fails(lab, version, fault, what):
    secret = "tskey-client-secret?baseURL="
    pod = lab.sidecar(
        version=version, extra_args="--reset --advertise-tags=tag:app", TS_AUTHKEY=secret + lab.control.url
    )
    assert pod.start().stop() == 0
    endpoint = lab.control.url if fault == "is busy" else "http://127.0.0.1:1"
    with lab.control.busy("oauth/token", 503):
        container = pod.start(env={"TS_AUTHKEY": secret + endpoint}).await_ready()
    assert f"{what} had no effect" in container.log and "Using the saved login" in container.log
    assert len(lab.control.devices()) == 1
