"""A backend in any form that tailscaled takes: a port, a host and port, a URL or a Unix socket."""

from typing import NamedTuple
from urllib.parse import urlsplit


class BackendAddress(NamedTuple):
    scheme: str  # http, https, https+insecure or tcp.
    host: str  # For a Unix socket, its path.
    port: int  # 0 for a Unix socket.
    path: str = ""


def parse_backend(backend: str) -> BackendAddress:
    """Raises ValueError."""
    if (path := backend.removeprefix("tcp://")).startswith("unix:"):
        return BackendAddress("http" if path == backend else "tcp", path.removeprefix("unix:"), 0)
    url = f"http://127.0.0.1:{backend}" if backend.isdigit() else backend if "://" in backend else f"http://{backend}"
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme.startswith("https") else 80)
    return BackendAddress(parts.scheme, parts.hostname or "127.0.0.1", port, parts.path)
