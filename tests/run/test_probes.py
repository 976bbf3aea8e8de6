"""/livez, and the two audiences of /readyz."""

from tests.lab.container import OURS
from tests.lab.tailnet import AUTH_KEY
from tests.lab.traffic import Repeating, request
from tests.support.configs import ingress_entry
from tests.support.waiting import eventually, throughout


def as_kubelet(pod, path):
    return request(pod, "127.0.0.1", 9002, path, headers={"User-Agent": "kube-probe/1.34"}, timeout=10)


def test_a_bad_entry_fails_the_strict_answer_and_not_the_kubelets(lab):
    pod = lab.ingress_replica()
    pod.proxies.put("ingress-config.json", {"svc:good": ingress_entry(("100.100.9.9", "10.43.0.30")), "svc:bad": {}})
    container = pod.start()
    eventually(lambda: (as_kubelet(pod, "/readyz").text, container.get("/readyz?probe").text) == ("ok", "ok"))
    strict = container.get("/readyz")
    assert strict.status == 503
    assert "'svc:bad' is skipped" in strict.text
    assert strict.text.endswith("The kubelet's probe passes.\n")


def test_the_kubelet_waits_for_a_serve_file_that_has_never_been_applied(lab):
    pod = lab.ingress_replica()
    pod.proxies.put("serve-config.json", "{broken")
    container = pod.start()
    assert as_kubelet(pod, "/readyz")[::2] == (503, b"serve: the serve config is not applied yet\n")
    assert "The kubelet's probe fails: serve:" in container.get("/readyz").text
    pod.proxies.put("serve-config.json", {})
    container.await_ready()
    pod.proxies.put("serve-config.json", "{broken")
    eventually(lambda: container.get("/readyz").status == 503)
    assert as_kubelet(pod, "/readyz").status == 200


def test_a_frozen_daemon_fails_livez_and_readyz_and_is_started_again(lab, version):
    pod = lab.proxy(version=version, TS_DEST_IP="10.43.0.30")
    container = pod.start().await_ready()
    assert as_kubelet(pod, "/livez").text == "ok"
    container.daemon.suspend()
    reply = as_kubelet(pod, "/livez")
    assert (reply.status, reply.text.partition(":")[0]) == (503, "tailscaled")
    eventually(lambda: "tailscaled does not answer" in container.get("/readyz").text, 45)
    container.await_log("Startup complete", 60, times=2).await_ready()
    assert len(lab.control.devices()) == 1


def test_livez_passes_while_a_person_is_awaited(lab):
    lab.control.policy(Interactive=True)
    pod = lab.sidecar(TS_AUTHKEY=None)
    pod.run().await_log("Waiting for a person")
    assert (as_kubelet(pod, "/livez").status, as_kubelet(pod, "/readyz").status) == (200, 503)


def test_livez_passes_while_the_api_server_or_a_key_is_awaited_and_through_a_crash(lab):
    lab.control.policy(AuthKey=AUTH_KEY)
    pod = lab.proxy()
    pod.configure(AuthKey="tskey-auth-spent")
    with pod.api_outage():
        container = pod.run().await_log("cannot be reached")
        assert as_kubelet(pod, "/livez").status == 200
    with Repeating(lambda: as_kubelet(pod, "/livez").text) as replies:
        container.await_log("Waiting for the operator").daemon.kill()
        container.await_log("Waiting for the operator", times=2)
        throughout(lambda: container.is_running, 0.5)
    assert (set(replies.results), replies.errors) == ({"ok"}, [])


def test_a_second_entrypoint_in_the_container_refuses_before_it_changes_anything(lab):
    pod = lab.proxy(TS_DEST_IP="10.43.0.30", TS_ENABLE_HEALTH_CHECK=None)
    container, history = pod.start(), []
    rules = pod.sh("iptables-legacy-save | grep ^-")
    with pod.secret.watch(history.append):
        second = container.exec(OURS)
        eventually(lambda: history)
    assert (second.returncode, len(second.stderr.splitlines())) == (1, 1)
    assert "containerboot is already running" in second.stderr
    assert pod.sh("iptables-legacy-save | grep ^-") == rules
    assert all("device_fqdn" in fields for fields in history)  # A start removes it. The first one may still write.
    assert container.termination_log.read_text() == ""
    assert container.status()["ready"]
