"""A tailscaled that cannot store its list of profiles drops new prefs, and reports success all the same.

With a config file, that list changes twice at each start: with the first prefs, and with the first map.
"""

import json

from tests.lab.api_relay import ApiRelay
from tests.support.configs import site
from tests.support.waiting import eventually


def restarted_with_its_list_turned_away(lab, pod, **env):
    relay, writes = lab.own(ApiRelay(lab, pod)), []
    pod.configure(Locked=False)
    assert pod.start().stop() == 0

    def fault(call):
        if call.is_ours or "/data/_profiles" not in call.body:
            return None
        writes.append(call)
        return (429, {}) if len(writes) > 1 else None  # Without the first, it would not start.

    relay.fault = fault
    return pod.start(env=env), relay


def test_a_config_file_that_was_dropped_is_loaded_again(lab, version):
    pod = lab.proxy(version=version)
    container, relay = restarted_with_its_list_turned_away(lab, pod)
    pod.configure(AdvertiseServices=["svc:a"])
    eventually(lambda: "not fully in force" in container.get("/readyz").text)
    assert container.advertised == []
    relay.fault = lambda call: None
    assert container.await_ready().advertised == ["svc:a"]
    assert pod.secret.json(pod.secret["_current-profile"])["AdvertiseServices"] == ["svc:a"]


def test_a_config_file_that_was_dropped_in_an_outage_is_loaded_again_whatever_changed_in_it(lab, version):
    pod = lab.proxy(version=version)
    container, relay = restarted_with_its_list_turned_away(lab, pod)
    with lab.world.outage(relay.port, source=pod):
        relay.fault = lambda call: None
        pod.configure(AcceptRoutes=True)
        container.await_log("not fully in force")
        assert not container.prefs["RouteAll"]
    assert container.await_ready().prefs["RouteAll"]


def test_services_that_were_dropped_are_advertised_again(lab, version):
    pod = lab.proxy(version=version)
    serve = {"Services": {"svc:wiki": site("10.43.0.30", "wiki.lab.ts.net")}}
    env = {"TS_SERVE_CONFIG": json.dumps(serve), "TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT": "true"}
    container, relay = restarted_with_its_list_turned_away(lab, pod, **env)
    eventually(lambda: "not advertised as the serve config says yet" in container.get("/readyz").text)
    relay.fault = lambda call: None
    assert container.await_ready().advertised == ["svc:wiki"]
