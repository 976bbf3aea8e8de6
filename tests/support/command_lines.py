"""The command lines that a Pod's tailscaled and CLI are given."""

from tests.lab import parts


def record_command_lines(pod):
    path = pod.directory / "argv"
    for name in ("tailscale", "tailscaled"):
        pod.shim(name, f'echo {name} "$@" >>{path}; exec {parts.tailscale(pod.version)}/{name} "$@"')
    return path
