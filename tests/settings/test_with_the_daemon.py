"""Our verdicts on the settings, held against the real CLI and daemon."""

import pytest

from containerboot.base.errors import Fatal
from containerboot.settings.read import parse_settings
from tests.lab import parts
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


@pytest.mark.version_matters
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
