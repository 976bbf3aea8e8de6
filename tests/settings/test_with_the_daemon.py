"""Our verdicts on the settings, held against the real CLI and daemon."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from containerboot.base.errors import Fatal
from containerboot.settings.model import parse_settings
from tests.lab import parts
from tests.lab.container import AS_USER_1000
from tests.lab.tailnet import AUTH_KEY
from tests.support.waiting import eventually

LABEL = "a" * 63
REFUSED = [
    *(f"--hostname={name}" for name in ("my_app", "-a", "a-", "a..b", ".", "caf\u00e9", f"{LABEL}a", f"{LABEL}." * 4)),
    "--advertise-routes=0.0.0.0/0",
    "--advertise-routes=::/0 --advertise-exit-node",
    "--advertise-routes=10.0.0.1/24",
    "--advertise-routes=fd7a:115c:a1e0:b1a::/64",
    "--advertise-routes=fd7a:115c:a1e0:b1a:1:0:a00:0/120",
    *(f"--advertise-tags={tags}" for tags in ("tag:", "tag:1a", "tag:a_b", "group:a", "TAG:a")),
    "--exit-node-allow-lan-access",
    "--exit-node= --exit-node-allow-lan-access",
    "--exit-node=100.64.9.9 --advertise-exit-node",
    "--exit-node=100.64.9.9 --advertise-routes=0.0.0.0/0,::/0",
    "--netfilter-mode=false",
    "--netfilter-mode=",
    "--host-routes=false",
    "--timeout=30",
    "--client-id=a",
    "--client-id=a?ephemral=true --id-token=a --advertise-tags=tag:a",
    "--client-secret=tskey-client-a?baseURL=CONTROL&ephemral=false --advertise-tags=tag:a",
    "--client-secret=tskey-client-a?baseURL=CONTROL&ephemeral=no --advertise-tags=tag:a",
    "--relay-server-port=70000",
    "--relay-server-static-endpoints=192.0.2.1",
]
# v1.94 leaves these to the API, where the lab's accepts anything.
REFUSED_BY_NEWER = ["--client-secret=tskey-client-a?baseURL=CONTROL", "--client-id=a --id-token=a"]
ACCEPTED = [
    *(f"--hostname={name}" for name in ("", "A-1", "9", "a.b.", ".a", LABEL)),
    "--advertise-routes=0.0.0.0/0,::/0",
    "--advertise-routes=fd7a:115c:a1e0:b1a:0:ffff:a00:0/120",
    "--advertise-tags=container,tag:B-2,",
    "--exit-node-allow-lan-access=false",
    "--netfilter-mode=OFF",
    "--host-routes",
    "--timeout=1m",
    "--client-id=a?ephemeral=false --id-token=a --advertise-tags=a",
    "--relay-server-port=0",
    "--relay-server-static-endpoints=192.0.2.1:1,",
]


def test_we_refuse_the_flags_that_the_cli_refuses_and_it_takes_the_rest(lab, version):
    pod = lab.pod("node", version)
    daemon = pod.run("tailscaled", "--state=mem:", "--tun=userspace-networking", "--socket=/tmp/tailscaled.sock")
    eventually(lambda: daemon.prefs)

    def cli(*flags):
        up = ["up", "--reset", f"--login-server={lab.control.url}"]
        command = ["set"] if any(flag.startswith("--relay") for flag in flags) else up
        return daemon.exec("tailscale", "--socket=/tmp/tailscaled.sock", *command, *flags)

    for typed in REFUSED + (REFUSED_BY_NEWER if version != parts.OLD else []):
        line = typed.replace("CONTROL", lab.control.url)
        with pytest.raises(Fatal, match="TS_EXTRA_ARGS"):
            parse_settings({"TS_EXTRA_ARGS": line})
        assert cli(*line.split()).returncode != 0, line
    for line in ACCEPTED:
        login = parse_settings({"TS_EXTRA_ARGS": line}).login
        flags = {**login.flags, **{flag: each.given.value for flag, each in login.credentials.items()}}
        done = cli(*(f"--{flag}={value}" for flag, value in flags.items()))
        assert done.returncode == 0, (line, done.stderr)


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


def test_a_container_that_ran_in_userspace_with_a_loose_switch_still_runs(lab):
    pod = lab.sidecar(TS_USERSPACE="no", TS_STATE_DIR="/tmp/state")
    container = pod.start(wrap=AS_USER_1000)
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
