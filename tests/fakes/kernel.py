"""The files that stand for the container's kernel and mounts. seams/sitecustomize.py sends the entrypoint here."""

import json
import os
import shutil
import socket

NET_ADMIN, NET_RAW, MKNOD = 12, 13, 27
FORWARDING = {4: "net.ipv4.ip_forward", 6: "net.ipv6.conf.all.forwarding"}


class Kernel:
    def __init__(self, root):
        self.root = root
        for name in (*FORWARDING.values(), "net.ipv6.conf.all.disable_ipv6"):
            self.set_sysctl(name, 0)
        self.grant(NET_ADMIN, NET_RAW, MKNOD)
        self.set_hosts({})
        self.set_flows()
        self.add_link("eth0")
        self.write("/dev/termination-log", "")
        self.write("/proc/self/mounts", f"overlay / overlay rw 0 0\n/dev/sda1 {root.parent}/state ext4 rw 0 0\n")

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def write(self, inside, text, mode=0o644):
        path = self.path(inside)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_name(f"{path.name}~")
        staged.write_text(text)
        staged.chmod(mode)
        staged.replace(path)

    def sysctl(self, name):
        return self.path(f"/proc/sys/{name.replace('.', '/')}").read_text().strip()

    def set_sysctl(self, name, value, *, read_only=False):
        self.write(f"/proc/sys/{name.replace('.', '/')}", f"{value}\n", 0o444 if read_only else 0o644)

    def grant(self, *capabilities):
        self.write(
            "/proc/self/status", f"Name:\tcontainerboot\nCapEff:\t{sum(1 << bit for bit in capabilities):016x}\n"
        )

    def set_hosts(self, addresses_by_name):
        self.write("/hosts.json", json.dumps(addresses_by_name))

    def add_link(self, name, mtu=1500):
        self.write(f"/sys/class/net/{name}/mtu", f"{mtu}\n")

    def leave_bare(self, name):
        """With no address, until it is removed. No kernel has this file: it is for seams/sitecustomize.py."""
        self.write(f"/sys/class/net/{name}/bare", "")

    def remove_link(self, name):
        shutil.rmtree(self.path(f"/sys/class/net/{name}"), ignore_errors=True)

    def set_routing_rules(self, *, present):
        """tailscaled's. No kernel has this file: it is for seams/pyroute2.py."""
        path = self.path("/run/routing-rules")
        path.touch() if present else path.unlink(missing_ok=True)

    @property
    def kill_switch_actions(self):
        """The action of each of its routing rules. 7 is "unreachable"."""
        return [bytes.fromhex(rule)[7] for rule in json.loads(self.path("/run/kill-switch-rules.json").read_text())]

    def is_bound(self, abstract_name):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            return probe.connect_ex(str(self.path(f"/run/{abstract_name}"))) == 0

    @property
    def has_tun(self):
        return os.path.lexists(self.path("/dev/net/tun"))

    def set_flows(self, *flows):
        """Answered UDP flows to port 53, as (client, destination, backend)."""
        listed = [(client, 4000, destination, 53, backend, 53, client) for client, destination, backend in flows]
        self.write("/run/flows.json", json.dumps(listed))

    @property
    def flow_clients(self):
        return [flow[0] for flow in json.loads(self.path("/run/flows.json").read_text())]
