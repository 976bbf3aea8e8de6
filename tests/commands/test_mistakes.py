"""`check` and a start say the same about a mistake, and name the setting that holds it."""

import json

from tests.lab import parts
from tests.lab.container import CONTROL
from tests.lab.tailnet import DOMAIN
from tests.support.configs import site
from tests.support.waiting import eventually

OWN = "${TS_CERT_DOMAIN}"


def check(pod, env=None):
    container = pod.run(CONTROL, "check", "--json", env=env)
    status, verdict = container.wait(), json.loads(container.log)
    assert status == (0 if verdict["ok"] else 1)
    return verdict


def assert_both_refuse(pod, said, env=None):
    (problem,) = check(pod, env)["problems"]
    assert said in problem
    container = pod.run(env=env)
    assert container.wait() == 1
    assert problem in container.last_line


def test_a_value_that_the_cli_would_refuse_is_named_before_a_login(lab):
    pod = lab.sidecar()
    lan_access = f"{pod.login_server} --exit-node-allow-lan-access"
    for name, value, said in (
        ("TS_HOSTNAME", "my_app", "TS_HOSTNAME='my_app' is not a host name"),
        ("TS_HOSTNAME", "My App", "such as my-app"),
        ("TS_ROUTES", "0.0.0.0/0", "TS_ROUTES='0.0.0.0/0' offers an exit node for one family only"),
        ("TS_EXTRA_ARGS", lan_access, "--exit-node-allow-lan-access in TS_EXTRA_ARGS needs --exit-node"),
    ):
        assert_both_refuse(pod, said, {name: value})
    assert lab.control.devices() == []


def test_a_tag_without_its_prefix_is_named_and_gets_it(lab):
    pod = lab.sidecar(extra_args="--advertise-tags=container")
    (warning,) = check(pod)["warnings"]
    assert "--advertise-tags='container' in TS_EXTRA_ARGS lacks the prefix tag:" in warning
    container = pod.start()
    assert warning in container.log
    assert container.prefs["AdvertiseTags"] == ["tag:container"]


def test_a_misspelt_field_of_a_config_file_is_named(lab, version):
    pod = lab.pod("node", version).use_config_file()
    pod.configure(Hostname=None, Hostnme="app")
    assert_both_refuse(pod, "'Hostnme', which this tailscaled does not know. Write Hostname")


def handled_by(handler):
    return site("127.0.0.1") | {"Web": {f"{OWN}:80": {"Handlers": {"/": handler}}}}


SERVE_MISTAKES = {
    "its name is empty": site("127.0.0.1", ""),
    "TCP does not open port 80 ": {"Web": site("127.0.0.1")["Web"]},
    "TCP does not open port 8080": site("127.0.0.1") | {"Web": site("127.0.0.1", port=8080)["Web"]},
    "Write Proxy": handled_by({"Porxy": "http://127.0.0.1:8080"}),
    "has no target": handled_by({}),
    "is the node's name, not the Service's": {"Services": {"svc:a": site("127.0.0.1")}},
    "AllowFunnel in the top level is true or false": site("127.0.0.1") | {"AllowFunnel": True},
}


def test_a_part_of_a_serve_config_that_cannot_answer_is_explained(lab):
    pod = lab.sidecar(version=parts.NEW, TS_SERVE_CONFIG="/config/serve.json", CONTAINERBOOT_DRAIN="0")
    volume = pod.volume("/config")
    volume.put("serve.json", site("127.0.0.1", f"other.{DOMAIN}"))
    container = pod.start()
    container.await_log(f"cannot match any request to this node, whose name is sidecar.{DOMAIN}")

    for said, document in SERVE_MISTAKES.items():
        volume.put("serve.json", document)
        verdict = check(pod)
        (message,) = [each for each in verdict["problems"] + verdict["warnings"] if said in each]
        assert message.startswith("TS_SERVE_CONFIG")
        eventually(lambda message=message: message in container.log)
    assert container.get("/healthz").status == 200
