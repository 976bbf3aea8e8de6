"""Proxies under real load. The site and its clients are in Go, so that they leave the proxy its share of two cores."""

import json
import subprocess

from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, request
from tests.lab.world import end
from tests.support.configs import site
from tests.support.waiting import eventually

SERVICE = "100.100.9.9"
LOADS = {
    "requests": {"Clients": 20, "Requests": 5000, "Down": 100},
    "downloads": {"Clients": 4, "Requests": 4, "Down": 50_000_000},
    "uploads": {"Clients": 4, "Requests": 4, "Up": 50_000_000},
    "connections": {"Clients": 500, "Requests": 500, "Down": 100_000},
}


def run_site(lab):
    host = lab.host("site")
    lab.cleanup.callback(end, host.spawn([parts.control(), f"--site=:{PORT}"], lab.directory / "site.log"))
    eventually(lambda: request(host, "127.0.0.1", PORT).status == 200)
    return host


def answered(client, url, address, load):
    """How many of a load's requests get their whole answer."""
    argv = [*client.enter(), parts.control(), f"--load={json.dumps({'URL': url, 'Address': address, **load})}"]
    return int(subprocess.run(argv, capture_output=True, check=True, timeout=150).stdout)


class LoadedProxy:
    """An "ingress" is a plain one, over HTTPS. A "replica" serves a Service over HTTP. A "forward" is at layer 3."""

    def __init__(self, lab, kind, **env):
        self._lab, self._kind, self.site, self.client = lab, kind, run_site(lab), lab.node()
        if kind == "ingress":
            lab.control.call("dns", {"CertDomains": [f"proxy.{DOMAIN}"]})
            env = {"TS_USERSPACE": "true", "TS_SERVE_CONFIG": "/etc/serve/config", **env}
            self.pod = lab.proxy(**lab.own(CertificateAuthority(lab)).env, **env)
            self.pod.volume("/etc/serve").put("config", site(self.site.ipv4, port=443))
        elif kind == "replica":
            self.pod = lab.ingress_replica(CONTAINERBOOT_DRAIN="0", **env)
            self.pod.configure(AdvertiseServices=["svc:web"])
            self.pod.proxies.put("serve-config.json", {"Services": {"svc:web": site(self.site.ipv4, f"web.{DOMAIN}")}})
        else:
            self.pod = lab.proxy(TS_DEST_IP=self.site.ipv4, **env)

    def await_traffic(self):
        device = self.pod.device
        if self._kind == "replica":
            self._lab.control.approve_routes(device, services={"svc:web": [SERVICE]})
        self._url, address, port = {
            "ingress": (f"https://proxy.{DOMAIN}", device.ipv4, 443),
            "replica": (f"http://web.{DOMAIN}", SERVICE, 80),
            "forward": ("http://site", device.ipv4, PORT),
        }[self._kind]
        self._address = f"{address}:{port}"
        eventually(lambda: self.client.connect(address, port, timeout=0.5)).close()
        eventually(lambda: self.carries({"Clients": 1, "Requests": 1, "Down": 1}), 60)
        eventually(lambda: self.client.daemon.tailscale("ping", device.ipv4))  # Until the path is direct.

    def answered(self, load):
        return answered(self.client, self._url, self._address, load)

    def carries(self, load):
        return self.answered(load) == load["Requests"]
