"""What stays in force when a serve file is missing, refused, stalled or emptied."""

from tests.features.test_serve_file import FIRST, HOST, PATH, SECOND, WIKI, await_config, serving
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import tcp_name
from tests.support.churn import Churn
from tests.support.configs import ingress_entry, many_ingress, site
from tests.support.waiting import eventually, throughout

STALL = (
    "mknod /dev/fuse c 10 229; exec 3<>/dev/fuse;"
    " mount -ci -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 x /config; sleep 120 >/dev/null 2>&1 &"
)


def test_a_restart_without_the_files_directory_keeps_the_stored_config(lab, version):
    pod = lab.sidecar(version=version, TS_SERVE_CONFIG="/etc/sites/serve.json")
    pod.volume("/etc/sites").put("serve.json", FIRST)
    pod.start().await_ready().stop()
    del pod.mounts["/etc/sites"]
    container = pod.start().await_log("its directory /etc/sites does not exist")
    eventually(lambda: container.status()["served"] == [[f"{HOST}:80/", "http://127.0.0.1:8080/"]])
    assert container.serve_config == FIRST
    assert container.get("/readyz").status == 503


def test_a_restart_with_a_refused_file_advertises_the_stored_service_again(lab, version):
    pod = serving(lab, WIKI, version, CONTAINERBOOT_DRAIN="0")
    pod.start().await_log("Now advertising svc:wiki").stop()
    pod.files.put("serve.json", {"TCP": {"80": {"TCPForward": 5}}})
    container = pod.start().await_log("tailscaled refused")
    eventually(lambda: container.advertised == ["svc:wiki"])
    assert container.serve_config == WIKI


def test_a_service_that_leaves_the_file_is_withdrawn(lab, version):
    pod = serving(lab, WIKI, version)
    container = pod.start().await_log("Now advertising svc:wiki")
    pod.files.put("serve.json", {})
    eventually(lambda: container.advertised == [])

    pod.files.put("serve.json", WIKI)
    container.await_log("Now advertising svc:wiki", times=2).kill()
    pod.files.put("serve.json", {})
    container = pod.start()
    eventually(lambda: container.advertised == [])


def test_a_serve_file_is_applied_once_the_config_is_unlocked(lab, version):
    pod = lab.proxy(version=version, TS_USERSPACE="true", TS_SERVE_CONFIG=PATH)
    pod.configure(Locked=True)
    pod.volume("/config").put("serve.json", WIKI)
    container = pod.start().await_log('Set "Locked": false')
    pod.configure(Locked=False)
    await_config(container, WIKI)
    container.await_ready()


def test_http_is_served_under_the_nodes_name_in_a_tailnet_without_https(lab, version):
    lab.control.policy(NoHTTPS=True)
    backend, client = lab.backend(), lab.node()
    pod = serving(lab, site(backend.ipv4), version)
    container = pod.start().await_ready()
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80, HOST) == "backend")

    pod.files.put("serve.json", site(backend.ipv4, f"another.{DOMAIN}"))
    container.await_log(f"cannot match any request to this node, whose name is {HOST}")


def test_the_status_makes_room_for_sites_and_grows_again(lab):
    pod = lab.ingress_replica("ingress-1")
    pod.proxies.put("ingress-config.json", many_ingress(12_000))
    container = pod.start().await_log("does not fit")

    def claimed():
        return len(pod.secret.json("ingress-config.json")["configs"])

    at_first = claimed()
    sites = {"Services": {f"svc:site-{n}": site("10.43.0.30", f"site-{n}.{DOMAIN}") for n in range(300)}}
    pod.proxies.put("serve-config.json", sites)
    await_config(container, sites, 45)
    assert claimed() < at_first - 300
    pod.proxies.put("serve-config.json", {})
    eventually(lambda: claimed() >= at_first - 1)


def test_during_the_drain_services_show_as_withdrawn_and_rules_are_repaired(lab):
    pod = lab.ingress_replica(CONTAINERBOOT_DRAIN="20s")
    pod.configure(AdvertiseServices=["svc:db"])
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", "10.43.0.30"))})
    container = pod.start().await_ready()
    container.signal()
    container.await_log("Serving for 20 s more")
    eventually(lambda: container.status()["advertised"] == [])
    pod.sh("iptables -t nat -F CB-DNAT")
    eventually(lambda: pod.mentions("10.43.0.30"), 20, 0.25)
    assert container.wait() == 0


def test_a_volume_that_stalls_holds_up_neither_probes_nor_the_stop(lab):
    container = serving(lab, FIRST).start().await_ready()
    mounted = container.exec("sh", "-ec", STALL)
    assert mounted.returncode == 0, mounted.stderr
    container.await_log("its volume has not answered")
    assert (container.get("/healthz").status, container.get("/readyz").status) == (200, 503)
    assert container.serve_config == FIRST
    container.signal()
    assert container.wait(10) == 0  # What `docker stop` allows.


def test_a_log_that_nobody_reads_holds_up_neither_probes_nor_the_stop(lab):
    pod = serving(lab, SECOND)
    container = pod.run(
        "sh", "-c", "mkfifo /tmp/log; sleep 120 </tmp/log & exec containerboot 2>/tmp/log"
    ).await_ready()
    container.exec("sh", "-c", "timeout 1 cat /dev/zero >/tmp/log")
    pod.files.put("serve.json", "{broken")
    eventually(lambda: "cannot be used" in container.get("/readyz").text)
    assert container.get("/healthz").status == 200
    container.signal()
    assert container.wait(11) == 0


def test_probes_are_answered_while_a_large_file_is_swapped_300_times_a_second(lab):
    pod = lab.ingress_replica()
    churn, container = Churn(pod), pod.start()
    with churn.swapping():
        throughout(lambda: container.get("/healthz").status == 200, 5)
    churn.swap_in(4001)
    eventually(lambda: len(pod.secret.json("ingress-config.json")["configs"]) == 4001)
