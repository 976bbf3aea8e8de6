"""A login counts only once it is stored, whatever the API server does."""

import pytest

from tests.lab.api_relay import ApiRelay
from tests.lab.tailnet import AUTH_KEY
from tests.support.configs import ingress_entry
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout


def assert_restarts_as_the_same_device(lab, pod):
    device_id = pod.secret["device_id"]
    pod.containers[-1].kill()
    pod.start()
    assert [device.id for device in lab.control.devices()] == [device_id] == [pod.secret["device_id"]]


def pod_of(lab, kind, version):
    if kind == "config file":
        return lab.proxy(version=version)
    return lab.sidecar(version=version, TS_STATE_DIR=None).join_cluster()


@pytest.mark.parametrize("key", ["profile-", "_profiles", "_current-profile"])
@pytest.mark.parametrize("kind", ["config file", "variables"])
def test_a_login_whose_write_was_turned_away_once_is_stored_again(lab, version, kind, key):
    pod, turned_away = pod_of(lab, kind, version), []

    def fault(call):
        if not (call.is_ours or turned_away) and f"/data/{key}" in call.body:
            turned_away.append(call)
            return 429, {}
        return None

    lab.own(ApiRelay(lab, pod)).fault = fault
    pod.start().await_ready()
    assert turned_away
    assert_restarts_as_the_same_device(lab, pod)


def test_until_its_login_is_stored_a_node_is_not_ready_and_claims_no_name(lab, version):
    pod = lab.proxy(version=version)
    relay = lab.own(ApiRelay(lab, pod))
    relay.fault = lambda call: (503, {}) if not call.is_ours and "profile" in call.body else None
    container = pod.run().await_log("a restart could make a new device")
    throughout(lambda: container.get("/readyz").status == 503 and "device_fqdn" not in pod.secret.read(), 2)
    relay.fault = lambda call: None
    container.await_ready()
    assert_restarts_as_the_same_device(lab, pod)


@pytest.mark.parametrize("loss", ["emptied", "deleted"])
def test_a_secret_that_is_lost_while_running_is_named_and_never_refilled_with_keys(lab, loss):
    pod = lab.proxy()
    container = pod.start().await_ready()
    if loss == "deleted":
        lab.namespace.cluster.call("DELETE", f"{lab.namespace.path}/secrets/proxy")
    else:
        pod.secret.patch(dict.fromkeys(pod.secret.read()))
    eventually(lambda: "a restart will make a new device" in container.get("/readyz").text)
    assert container.get("/healthz").status == 200
    if loss == "emptied":
        eventually(
            lambda: pod.secret.read().keys() - {"containerboot_status"} == {"device_id", "pod_uid", "tailscale_capver"}
        )


def test_a_state_file_that_is_removed_while_running_is_named(lab):
    pod = lab.sidecar()
    container = pod.start(*hurried("lab state audit")).await_ready()
    (pod.state / "tailscaled.state").unlink()
    eventually(lambda: "a restart will make a new device" in container.get("/readyz").text)


def test_the_secret_catches_up_after_the_role_lacked_patch_during_a_crash(lab):
    pod = lab.ingress_replica()
    container = pod.start()
    pod.allow("get", "update")
    container.daemon.kill()
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", "10.43.0.30"))})
    container.await_log("The state Secret is behind")
    assert pod.mentions("10.43.0.30")
    pod.allow("get", "update", "patch")
    container.await_ready()
    assert "svc:db" in pod.secret["ingress-config.json"]


def test_retry_after_is_obeyed_and_no_answer_brings_the_token_into_the_log(lab):
    pod = lab.proxy()
    relay = lab.own(ApiRelay(lab, pod))
    relay.fault = lambda call: (429, {"Retry-After": 8}) if len(relay.calls) == 1 else None
    container = pod.start()
    assert relay.calls[1].at - relay.calls[0].at >= 8
    assert "answered 429: the relay turns away Bearer <hidden>" in container.log


def test_a_token_that_ends_in_a_newline_works_for_us_and_is_named_when_tailscaled_cannot_use_it(lab, version):
    pod = lab.proxy(version=version)
    token = pod.account_volume.files["token"]
    pod.account_volume.put("token", f"{token}\n")
    container = pod.run()
    assert container.wait() == 1
    assert pod.secret["pod_uid"] == pod.env["POD_UID"]
    assert "token holds a line break" in container.last_line
    assert token[-20:] not in container.log


@pytest.mark.parametrize("key", [AUTH_KEY, None], ids=["with a key", "with none"])
@pytest.mark.parametrize("victim", ["tailscaled", "the container"])
def test_a_kill_during_an_api_outage_makes_no_second_device_and_no_mixed_claims(lab, version, victim, key):
    pod = lab.proxy(version=version, TS_DEST_IP="10.43.0.30")
    pod.start().stop()
    pod.configure(AuthKey=key)
    container, history = pod.start(), []
    pod.secret.patch({"https_endpoint": "stale"})
    with pod.secret.watch(history.append):
        with pod.api_outage():
            if victim == "tailscaled":
                container.daemon.kill()
            else:
                container.kill()
                container = pod.run(env={"POD_UID": "next"})
            container.await_log("cannot be reached")
        container.await_ready()
        eventually(lambda: "device_fqdn" in history[-1] and "https_endpoint" not in history[-1])
    assert [device.id for device in lab.control.devices()] == [pod.secret["device_id"]]
    assert not any(fields["pod_uid"] == "next" and "https_endpoint" in fields for fields in history)
    assert not any("reissue_authkey" in fields for fields in history)


def test_with_no_key_rules_do_not_wait_for_our_client_and_claims_do(lab, version):
    pod = lab.proxy(version=version, TS_DEST_IP="10.43.0.30")
    relay = lab.own(ApiRelay(lab, pod))
    pod.start().stop()
    pod.configure(AuthKey=None)
    old_uid = pod.env["POD_UID"]
    relay.fault = lambda call: (503, {}) if call.is_ours else None
    container = pod.run(env={"POD_UID": "next", "TS_DEST_IP": "10.43.0.31"})
    eventually(lambda: container.get("/healthz").status == 200 and pod.mentions("10.43.0.31"))
    assert (container.get("/readyz").status, pod.secret["pod_uid"]) == (503, old_uid)
    relay.fault = lambda call: None
    container.await_ready()
    assert (pod.secret["pod_uid"], pod.secret["device_fqdn"]) == ("next", pod.device.fqdn)


def test_a_write_that_hangs_is_given_up_holds_up_nothing_and_never_lands_after_a_later_one(lab):
    pod, history = lab.ingress_replica(), []
    container = pod.start().await_ready()
    with pod.secret.watch(lambda fields: history.append(fields["ingress-config.json"])):
        with pod.api_outage(verdict="drop"):
            for number in (30, 31):
                pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", f"10.43.0.{number}"))})
                eventually(lambda number=number: pod.mentions(f"10.43.0.{number}"), 7)
                assert [container.get(path).status for path in ("/healthz", "/livez", "/readyz?probe")] == [200] * 3
            container.await_log("The state Secret is behind")
            assert pod.sh("ss -Htn state fin-wait-1 dport 443") == ""  # Such a socket would send its patch later.
        eventually(lambda: "10.43.0.31" in history[-1])
        container.await_ready()
    assert not any("10.43.0.30" in status for status in history)


def test_an_exit_node_that_cuts_the_pod_off_from_the_api_server_is_named(lab):
    gate = lab.node("gate", "--advertise-exit-node")
    lab.control.approve_routes(gate.device, ["0.0.0.0/0", "::/0"])
    arguments = f"--exit-node={gate.device.ipv4}"
    pod = lab.sidecar(
        extra_args=arguments,
        TS_STATE_DIR=None,
        TS_USERSPACE="false",
        CONTAINERBOOT_KILL_SWITCH="false",
        TS_BOOT_TIMEOUT="15s",
    )
    container = pod.join_cluster().run()
    assert container.wait(60) == 1
    assert "Beside --exit-node, give --exit-node-allow-lan-access" in container.last_line
