"""Serve config and advertised Services, on the real daemon."""

import json
import re
import signal
import time

import pytest

from tests.lab import parts
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import Repeating, tcp_name
from tests.support.configs import site
from tests.support.waiting import eventually, throughout

PATH = "/config/serve.json"
HOST = f"sidecar.{DOMAIN}"
FIRST, SECOND = site("127.0.0.1", HOST), site("127.0.0.2", HOST)
WIKI = {"Services": {"svc:wiki": site("127.0.0.1", f"wiki.{DOMAIN}")}}


def serving(lab, config, version=parts.NEW, **env):
    pod = lab.sidecar(version=version, TS_SERVE_CONFIG=PATH, **env)
    pod.files = pod.volume("/config")
    if config is not None:
        pod.files.put("serve.json", config)
    return pod


def await_config(container, config, timeout=15):
    def is_applied():
        assert container.serve_config == config
        return True

    eventually(is_applied, timeout)


def test_a_directory_or_a_missing_parent_is_named_and_the_file_applied_later(lab):
    pod = lab.sidecar(TS_SERVE_CONFIG="/config/sub/serve.json")
    directory = pod.plain_volume("/config")
    container = pod.start().await_log("its directory /config/sub does not exist")
    (directory / "sub/serve.json").mkdir(parents=True)
    container.await_log("it is a directory")
    assert (container.get("/healthz").status, container.get("/readyz").status) == (200, 503)

    (directory / "sub/serve.json").rmdir()
    (directory / "sub/serve.json").write_text(json.dumps(FIRST))
    await_config(container, FIRST)
    container.await_ready()


@pytest.mark.parametrize("way", ["bind-mounted and edited in place", "renamed over", "swapped through ..data"])
def test_each_way_of_saving_is_applied_each_time(lab, version, way):
    pod = lab.sidecar(version=version, TS_SERVE_CONFIG=PATH)
    if way.startswith("bind"):
        file = pod.mounts[PATH] = pod.directory / "serve.json"
        save = file.write_text
    elif way.startswith("renamed"):
        directory = pod.plain_volume("/config")

        def save(text):
            (directory / "new").write_text(text)
            (directory / "new").rename(directory / "serve.json")
    else:
        volume = pod.volume("/config")

        def save(text):
            volume.put("serve.json", text)

    save(json.dumps(FIRST))
    container = pod.start()
    for config in (FIRST, SECOND, FIRST, SECOND):
        save(json.dumps(config))
        await_config(container, config)


def test_half_a_file_leaves_the_good_config_serving(lab):
    backend, client = lab.backend(), lab.node()
    good = json.dumps(site(backend.ipv4), indent=2)
    pod = serving(lab, good)
    container = pod.start()
    pod.files.put("serve.json", good[:40])
    container.await_log("line 4, column 16")
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80, HOST) == "backend")

    container.stop()
    pod.start()
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80, HOST) == "backend")


def test_inline_json_is_applied(lab):
    await_config(lab.sidecar(TS_SERVE_CONFIG=json.dumps(site("127.0.0.1"))).start(), FIRST)


def test_a_file_from_windows_with_comments_means_the_same(lab):
    messy = json.dumps(FIRST, indent=1).replace("true", "true, // plain\n").replace("TCP", "tcp").replace("\n", "\r\n")
    await_config(serving(lab, f"\ufeff/* ours */{messy}").start(), FIRST)


def test_a_config_that_cannot_work_is_applied_and_explained(lab):
    config = {
        "TCP": {"443": {"HTTPS": True}},
        "Web": {"${TS_HOSTNAME}:443": {"Handlers": {"/": {"Proxy": "https-insecure://a:1"}}}},
    }
    container = serving(lab, config).start()
    await_config(container, config)
    assert re.search(r"'\$\{TS_HOSTNAME}:443' cannot match", container.log)
    assert "Write https+insecure://" in container.log


def test_a_port_changes_kind_while_other_sites_keep_serving(lab, version):
    pod = serving(lab, site("127.0.0.1", HOST, 443) | WIKI, version)
    container = pod.start().await_ready()
    forwarding = {"TCP": {"443": {"TCPForward": "127.0.0.1:443"}}} | WIKI
    with Repeating(lambda: container.serve_config.get("Services"), 0) as seen:
        eventually(lambda: seen.results)
        pod.files.put("serve.json", forwarding)
        await_config(container, forwarding)
    assert seen.errors == []
    assert seen.results == [WIKI["Services"]] * len(seen.results) != []

    tun = {"Services": {"svc:wiki": {"Tun": True}}}
    pod.files.put("serve.json", tun)
    await_config(container, tun)


def test_a_config_that_tailscaled_refuses_leaves_the_last_good_one(lab, version):
    pod = serving(lab, FIRST, version)
    container = pod.start().await_ready()
    for times, bad in enumerate(
        ({"TCP": {"80": {"TCPForward": 5}}}, {"TCP": {"80": {"HTTPS": True}}, "AllowFunnel": 7}), 1
    ):
        pod.files.put("serve.json", bad)
        container.await_log("tailscaled refused TS_SERVE_CONFIG", times=times)
        assert container.serve_config == FIRST
    pod.files.put("serve.json", FIRST)
    container.await_ready()


def test_a_restarted_replica_is_never_advertised_with_an_empty_config(lab, version):
    pod = lab.ingress_replica(version=version, CONTAINERBOOT_DRAIN="0")
    pod.configure(AdvertiseServices=["svc:wiki"])
    pod.proxies.put("serve-config.json", WIKI)
    pod.start().await_ready().stop()
    changed = {"Services": {"svc:wiki": site("127.0.0.2", f"wiki.{DOMAIN}")}}
    pod.proxies.put("serve-config.json", changed)

    stored = []
    with pod.secret.watch(
        lambda fields: stored.extend(value for key, value in fields.items() if key.startswith("_serve"))
    ):
        container = pod.start().await_ready()
        eventually(lambda: json.loads(stored[-1]) == changed)
    assert all("svc:wiki" in value for value in stored)
    assert container.advertised == ["svc:wiki"]

    container.stop()
    pod.proxies.set({})
    await_config(pod.start(), {})


def test_https_is_declined_until_the_tailnet_issues_certificates(lab, version):
    lab.control.policy(NoHTTPS=True)
    pod = lab.proxy(version=version, TS_USERSPACE="true", TS_SERVE_CONFIG=PATH)
    pod.volume("/config").put("serve.json", site("127.0.0.1", port=443))
    container = pod.start().await_log("Enable HTTPS")
    eventually(lambda: pod.secret["https_endpoint"] == "no-https")
    assert container.serve_config == {}

    lab.control.policy()
    eventually(lambda: pod.secret["https_endpoint"] == f"proxy.{DOMAIN}")
    assert container.serve_config == site("127.0.0.1", f"proxy.{DOMAIN}", 443)
    container.await_ready()


def test_services_are_advertised_from_the_serve_file_but_not_under_a_config_file(lab, version):
    container = serving(lab, WIKI, version).start().await_log("Now advertising svc:wiki")
    replica = lab.ingress_replica(version=version, TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT=None)
    replica.proxies.put("serve-config.json", WIKI)
    in_group = replica.start().await_ready()
    # Not at once: an edit within our check of the write looks like a write that was dropped.
    container.localapi("prefs", "PATCH", {"AdvertiseServices": ["svc:mine"], "AdvertiseServicesSet": True})
    throughout(lambda: (in_group.advertised, container.advertised) == ([], ["svc:mine"]), 1)


def test_a_config_stored_by_the_cli_is_left_alone_and_advertised_again(lab, version):
    pod = lab.sidecar(version=version, CONTAINERBOOT_DRAIN="0")
    first = pod.start()
    first.localapi("serve-config", "POST", WIKI)
    first.stop()
    assert pod.start().await_log("Now advertising svc:wiki").serve_config == WIKI


def test_outside_kubernetes_the_drain_ends_with_a_clean_daemon_stop(lab, version):
    container = serving(lab, WIKI, version).start().await_log("Now advertising svc:wiki")
    container.signal()
    container.await_log("Withdrew svc:wiki. Serving for")  # What the withdrawal has left of 5 s.
    container.signal(signal.SIGINT)
    throughout(lambda: container.advertised == [] and container.get("/healthz").status == 200, 2)
    assert "stopping" in container.get("/readyz").text
    assert container.wait(10) == 0  # What `docker stop` allows.
    assert "tailscaled got signal terminated" in container.log
    assert "did not stop in time" not in container.log


def test_in_kubernetes_services_are_withdrawn_and_served_for_20_s(lab):
    pod = lab.proxy()
    pod.configure(AdvertiseServices=["svc:wiki"])
    container = pod.start()
    daemon, signalled = container.daemon, time.monotonic()
    container.signal()
    eventually(lambda: not pod.secret.json(pod.secret["_current-profile"])["AdvertiseServices"])
    pod.configure(AdvertiseServices=["svc:wiki", "svc:late"])
    throughout(lambda: daemon.is_running() and container.advertised == [], signalled + 19 - time.monotonic(), 0.5)
    assert container.wait(11) == 0  # The rest of the grace period.


def test_a_refused_serve_file_keeps_the_last_good_one_through_a_crash(lab):
    pod = serving(lab, FIRST, TS_TAILSCALED_EXTRA_ARGS="--state=mem:")
    container = pod.start().await_ready()
    pod.files.put("serve.json", {"TCP": {"80": {"TCPForward": 5}}})
    container.await_log("tailscaled refused").daemon.kill()
    container.await_log("Startup complete", times=2)
    await_config(container, FIRST)
