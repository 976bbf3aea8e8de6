"""Settings that run under Tailscale's entrypoint, though they are not quite right, run under ours."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.lab import parts
from tests.lab.container import AS_USER_1000
from tests.lab.tailnet import AUTH_KEY


def test_a_key_exported_from_its_file_and_a_needless_firewall_mode_do_not_stop_a_login(lab, version):
    lab.control.policy(AuthKey=AUTH_KEY)
    pod = lab.sidecar(version=version, extra_args="--advertise-tags=container", TS_DEBUG_FIREWALL_MODE="off")
    pod.volume("/run/secrets").put("key", AUTH_KEY)
    container = pod.start(env={"TS_AUTHKEY_FILE": "/run/secrets/key"})
    assert container.prefs["AdvertiseTags"] == ["tag:container"]
    assert "TS_DEBUG_FIREWALL_MODE has no effect" in container.log
    assert AUTH_KEY not in container.log


def test_a_host_name_that_up_refuses_stops_a_first_start_but_not_a_saved_login(lab, version):
    pod = lab.sidecar(version=version, extra_args="--shields-up", TS_AUTH_ONCE="true")
    refused = pod.run(env={"TS_HOSTNAME": "my_app"})
    assert refused.wait() == 1
    assert "TS_HOSTNAME='my_app' is not a host name" in refused.last_line
    assert lab.control.devices() == []

    pod.start().stop()
    container = pod.start(env={"TS_HOSTNAME": "my_app", "TS_EXTRA_ARGS": "--shields-pu"})
    assert (container.prefs["Hostname"], container.prefs["ShieldsUp"]) == ("my_app", True)
    assert "Write --shields-up" in container.log


@pytest.mark.parametrize("wrap", [AS_USER_1000, ["setpriv", "--bounding-set=-mknod"]], ids=["no NET_ADMIN", "no tun"])
def test_a_container_that_ran_in_userspace_with_a_loose_switch_still_runs(lab, wrap):
    pod = lab.sidecar(TS_USERSPACE="no", TS_STATE_DIR="/tmp/state")
    container = pod.start(wrap=wrap)
    assert "--tun=userspace-networking" in container.daemon.cmdline()
    assert "TS_USERSPACE is left at true" in container.log


def test_the_cli_fetches_a_key_that_an_aws_reference_names(lab):
    asked = []

    class ParameterStore(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["Name"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"Parameter": {"Value": AUTH_KEY}}).encode())

    lab.control.policy(AuthKey=AUTH_KEY)
    host = lab.host("store")
    with host.inside():
        store = lab.cleanup.enter_context(HTTPServer((host.ipv4, 4566), ParameterStore))
    threading.Thread(target=store.serve_forever, daemon=True).start()
    lab.cleanup.callback(store.shutdown)
    pod = lab.sidecar(
        version=parts.NEW,
        TS_AUTHKEY="arn:aws:ssm:eu-west-1:000000000000:parameter/lab/key",
        AWS_ENDPOINT_URL=f"http://{host.ipv4}:4566",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="lab",
        AWS_SECRET_ACCESS_KEY="lab",
    )
    container = pod.start()
    assert (asked, container.get("/healthz").status) == (["/lab/key"], 200)
    assert AUTH_KEY not in container.log


@pytest.mark.parametrize(
    "env",
    [{"TS_AUTHKEY": None, "TS_AUTHKEY_FILE": "/run/secrets/key"}, {"TS_AUTHKEY": "file:/run/secrets/key"}],
    ids=str,
)
def test_a_saved_login_runs_when_the_keys_file_is_empty_or_gone(lab, env):
    pod = lab.sidecar(version=parts.NEW, **env)
    secrets = pod.volume("/run/secrets")
    for files in ({"key": AUTH_KEY}, {"key": ""}, {}):
        secrets.set(files)
        container = pod.start().await_ready()
        assert container.stop() == 0
    assert len(lab.control.devices()) == 1
