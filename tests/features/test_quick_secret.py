"""The state Secret and Events."""

import time
from itertools import groupby

from containerboot.kube.publish import BURST
from containerboot.kube.summary import parse_summary
from tests.fakes import wire
from tests.fakes.apiserver import SECRET_BYTES
from tests.fakes.entrypoint import soon
from tests.lab.tailnet import AUTH_KEY
from tests.support.configs import ingress_entry, many_ingress
from tests.support.waiting import throughout

CLAIMS = {"device_fqdn", "device_ips"}


def test_a_new_pod_is_the_same_device_and_its_uid_is_never_seen_beside_the_old_claims(sandbox):
    sandbox.proxy(wire.OLD, TS_DEST_IP="10.43.0.30").secret.patch({"someone_elses": "kept"})
    assert sandbox.start().stop() == 0
    device, secret = sandbox.tailnet.device, sandbox.secret
    assert (secret["device_id"], secret["device_fqdn"]) == (device.id, device.fqdn)
    assert (secret.json("device_ips"), secret["tailscale_capver"]) == (device.addresses, "131")

    sandbox.configure(AuthKey=None)
    sandbox.start(POD_UID="second-uid")
    first_seen = next(each for each in secret.history if each and each.get("pod_uid") == "second-uid")
    assert (first_seen["device_id"], first_seen.keys() & CLAIMS) == (device.id, set())
    assert (secret["device_fqdn"], secret["someone_elses"]) == (sandbox.tailnet.device.fqdn, "kept")


def test_a_daemon_with_a_key_does_not_start_until_the_api_server_answers(sandbox):
    sandbox.proxy().api.outage = 503
    entrypoint = sandbox.run()
    soon(lambda: sandbox.api.turned_away >= 2)
    assert sandbox.tailscaled.starts == 0
    sandbox.api.outage = None
    entrypoint.await_started()
    assert sandbox.secret["device_id"] == sandbox.tailnet.device.id


def test_the_secret_catches_up_after_an_outage_and_a_new_token(sandbox):
    entrypoint = sandbox.proxy().start()
    sandbox.api.outage, sandbox.api.token = "reset", "second-token"
    sandbox.account.put("token", "second-token")
    sandbox.tailnet.device.addresses = ["100.64.9.9"]
    entrypoint.await_trouble("state Secret is behind")
    assert entrypoint.get("/healthz").status == 200
    sandbox.api.outage = None
    soon(lambda: sandbox.secret.json("device_ips") == ["100.64.9.9"])
    entrypoint.await_ready()


def test_a_missing_permission_is_named_before_the_daemon_starts(sandbox):
    sandbox.proxy().api.allowed["secrets"] = {"get"}
    entrypoint = sandbox.run()
    assert entrypoint.wait() == 1
    assert "may not update" in entrypoint.last_line
    assert (sandbox.tailscaled.starts, sandbox.secret.read()) == (0, {})


def test_without_patch_the_node_runs_and_does_not_report_itself(sandbox):
    sandbox.sidecar().join_cluster().api.allowed["secrets"] = {"get", "update"}
    entrypoint = sandbox.start()
    assert "may not patch" in entrypoint.log
    assert entrypoint.get("/healthz").status == 200
    assert "device_id" not in sandbox.secret.read()


def test_a_role_that_gains_patch_needs_no_restart(sandbox):
    sandbox.sidecar().join_cluster().api.allowed["secrets"] = {"get", "update"}
    sandbox.secret.patch({"pod_uid": "old-uid", "https_endpoint": "stale"})
    entrypoint = sandbox.shorten("permissions", "notices").start()
    sandbox.api.allowed["secrets"].add("patch")
    soon(
        lambda: sandbox.secret["device_fqdn"] == sandbox.tailnet.device.fqdn and sandbox.secret["containerboot_status"]
    )
    assert not any(
        each and each["pod_uid"] == "first-uid" and "https_endpoint" in each for each in sandbox.secret.history
    )
    assert entrypoint.await_ready().status()["secret_state"] == "current"


def test_events_catch_up_once_they_are_allowed_and_one_that_is_refused_holds_up_no_other(sandbox):
    sandbox.ingress_replica().proxies.set({"serve-config.json": "{", "ingress-config.json": "{"})
    sandbox.api.allowed["events"], sandbox.api.refused_reasons = set(), {"ServeTrouble"}
    entrypoint = sandbox.shorten("events", "permissions").run().await_log("Trouble is not shown as Events")

    def reasons():
        return {each["reason"] for each in list(sandbox.api.events.values())}

    sandbox.api.allowed["events"] = {"create"}
    soon(lambda: "IngressTrouble" in reasons() and sandbox.api.turned_away >= 2)
    sandbox.api.refused_reasons = set()
    soon(lambda: "ServeTrouble" in reasons())
    assert entrypoint.log.count("Trouble is not shown as Events") == 1


def test_four_troubles_that_come_and_go_are_all_published_and_after_more_the_summary_gives_its_age(sandbox):
    sandbox.ingress_replica().proxies.put("serve-config.json", {})
    entrypoint = sandbox.shorten("notices", "summary").start()

    def summaries():
        versions = (each.get("containerboot_status") for each in filter(None, sandbox.secret.history))
        return [summary for summary, _ in groupby(filter(None, versions))]

    def last():
        return parse_summary(sandbox.secret["containerboot_status"].encode())

    for number in range(BURST + 4):
        sandbox.proxies.put("serve-config.json", "{" if number % 2 == 0 else {})
        entrypoint.await_answer("/readyz", 200 if number % 2 else 503)
        throughout(lambda: len(summaries()) <= BURST + 1, 0.3)
        if number < 8:
            soon(lambda number=number: bool(last().troubles) == (number % 2 == 0))
            assert not last().may_be_behind(time.time())
    assert len(summaries()) >= BURST - 1
    assert last().may_be_behind(time.time()) and time.time() - last().written < 60
    sandbox.proxies.put("serve-config.json", "{")
    soon(lambda: sandbox.secret.json("containerboot_status")["troubles"])


def test_a_key_in_the_secret_is_used_once_and_keys_that_others_changed_are_put_back(sandbox):
    sandbox.sidecar(TS_AUTHKEY=None, TS_AUTH_ONCE="true").join_cluster().secret.patch({"authkey": AUTH_KEY})
    sandbox.shorten("secret audit").start()
    assert "authkey" not in sandbox.secret.read()
    sandbox.secret.patch({"device_fqdn": "old.lab.ts.net."})
    soon(lambda: sandbox.secret["device_fqdn"] == sandbox.tailnet.device.fqdn)


def test_services_whose_status_does_not_fit_are_forwarded_and_named(sandbox):
    sandbox.ingress_replica().secret.patch({"someone_elses": "x" * (SECRET_BYTES - 50_000)})
    sandbox.proxies.put("ingress-config.json", many_ingress(600))
    sandbox.start().await_log("forwarded but not reported")
    assert 0 < len(sandbox.secret.json("ingress-config.json")["configs"]) < 600
    assert sandbox.firewall.backends("100.100.2.100") == ["10.43.2.100"]


def test_a_lasting_trouble_becomes_one_event_on_the_pod(sandbox):
    sandbox.ingress_replica().proxies.put("serve-config.json", "{")
    entrypoint = sandbox.shorten("events").start()

    def about_the_file():  # With the timer cut short, a slow start has Events of its own.
        return [each for each in list(sandbox.api.events.values()) if "TS_SERVE_CONFIG" in each["message"]]

    soon(about_the_file)
    entrypoint.stop()
    (event,) = about_the_file()
    assert (event["type"], event["involvedObject"]["uid"]) == ("Warning", "first-uid")


def test_an_api_server_that_hangs_holds_up_no_rule_and_no_probe_and_no_write_is_lost_or_reordered(sandbox):
    entrypoint = sandbox.ingress_replica().start()
    backends = [f"10.43.0.{number}" for number in range(1, 5)]
    with sandbox.api.lock:
        for backend in backends:
            sandbox.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", backend))})
            soon(lambda backend=backend: sandbox.firewall.backends("100.100.9.9") == [backend])
            assert [entrypoint.get(path).status for path in ("/healthz", "/livez", "/readyz?probe")] == [200] * 3
    entrypoint.await_ready()
    statuses = [each.get("ingress-config.json", "") for each in filter(None, sandbox.secret.history)]
    claimed = [backend for status in statuses for backend in backends if backend in status]
    assert claimed == sorted(claimed) and claimed[-1] == backends[-1]


def test_an_api_server_that_hangs_does_not_keep_a_stop_past_its_deadline(sandbox):
    entrypoint = sandbox.proxy().shorten("shutdown").start()
    with sandbox.api.lock:
        assert entrypoint.stop() == 0
    assert "Could not check the state Secret before stopping: time ran out" in entrypoint.log


def test_each_address_of_the_api_servers_name_is_tried(sandbox):
    sandbox.sidecar().join_cluster().kernel.set_hosts({"kubernetes.default.svc": ["127.0.0.1", "127.0.0.0"]})
    sandbox.start(
        KUBERNETES_SERVICE_HOST="kubernetes.default.svc", TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV="true"
    )
    assert sandbox.secret["device_id"] == sandbox.tailnet.device.id
