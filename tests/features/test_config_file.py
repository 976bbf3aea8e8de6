"""Reloading the config file, on the real daemon."""

import json

import pytest

from tests.support.waiting import eventually, throughout


def test_a_config_file_is_reloaded_only_when_it_changes(lab, version):
    pod = lab.proxy(version=version)
    container = pod.start()
    pod.config.put("serve-config", "{}")
    pod.configure(AdvertiseServices=["svc:a"])
    container.await_log("Now advertising svc:a").await_ready()
    pod.config.put("serve-config", "{ }")
    throughout(lambda: container.log.count("Config file reloaded") == 1, 1)


@pytest.mark.parametrize("broken", ['{"Version": "alpha0", "Hostn', '{"Version": "alpha0", "NoSuchField": 1}'])
def test_a_broken_config_file_keeps_the_last_good_one_even_through_a_crash(lab, version, broken):
    pod = lab.proxy(version=version)
    container = pod.start()
    pod.configure(AdvertiseServices=["svc:a"])
    container.await_log("Config file reloaded")
    pod.config.put("cap-106.hujson", broken)
    eventually(lambda: "cap-106.hujson" in container.get("/readyz").text)

    container.daemon.kill()
    container.await_log("Startup complete", times=2)
    assert container.advertised == ["svc:a"]
    pod.configure(AdvertiseServices=["svc:b"])
    container.await_log("Now advertising svc:b").await_ready()


def test_a_config_file_with_a_byte_order_mark_boots_and_reloads(lab, version):
    pod = lab.proxy(version=version)
    pod.config.set(
        {"cap-106.hujson": f"\ufeff{json.dumps(pod.config_fields)} // end", "cap-999.hujson": "from the future"}
    )
    container = pod.start()
    pod.config.put("cap-106.hujson", f"\ufeff{json.dumps(pod.config_fields | {'AdvertiseServices': ['svc:a']})}")
    container.await_log("Now advertising svc:a")


def test_a_good_config_that_was_broken_before_its_reload_loads_when_it_is_back(lab):
    pod = lab.proxy()
    container = pod.start()
    container.daemon.suspend()
    pod.configure(AdvertiseServices=["svc:a"])
    eventually(lambda: "has not loaded" in container.get("/readyz").text)
    pod.config.put("cap-106.hujson", "{")
    container.daemon.resume()
    eventually(lambda: "cannot be used" in container.get("/readyz").text)
    pod.configure()
    container.await_log("Now advertising svc:a").await_ready()
