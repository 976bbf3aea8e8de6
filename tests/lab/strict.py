"""A stand-in for Tailscale v1.104 and later: v1.102.5, behind a relay that refuses what those releases refuse."""

import json
import re
import socket
import threading
from contextlib import suppress

from tests.lab import parts
from tests.support.waiting import eventually

CAPABILITY = 152
INITIAL_NETMAP, RATE_LIMIT, PEER_CHANGES = 8, 256, 4096
REFUSAL = "this watch is not supported"
_NEEDS_LOGIN = 2


def _read_head(stream):
    lines = []
    while (line := stream.readline()) != b"\r\n":
        if not line:
            raise ConnectionError("closed before the end of the head")
        lines.append(line)
    return b"".join(lines)


def _pump(stream, connection):
    with suppress(OSError, ValueError):
        while data := stream.read1():
            connection.sendall(data)
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _watch_mask(request):
    """None for any other call."""
    target = request.split()[1]
    if not target.startswith(b"/localapi/v0/watch-ipn-bus"):
        return None
    return int(found[1]) if (found := re.search(rb"[?&]mask=(\d+)", target)) else 0


def _lines(chunked):
    pending = b""
    while size := int(chunked.readline() or b"0", 16):
        *whole, pending = (pending + chunked.read(size + 2)[:size]).split(b"\n")
        yield from whole


class StrictDaemon:
    """Takes the place of a Pod's tailscaled and CLI. `masks` has every watch that was asked for."""

    def __init__(self, pod, *, capability=CAPABILITY, refuse_every_watch=False):
        assert pod.version == parts.NEW, "an older daemon does not speak the new bus"
        self.masks, self._pod, self._is_deleted = [], pod, False
        self._capability, self._refuse_every_watch = capability, refuse_every_watch
        front, self._behind = pod.directory / "relay.sock", pod.directory / "daemon.sock"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(front))
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

        real = parts.tailscale(pod.version)
        # The last --socket wins, and the path that was asked for leads to the relay.
        pod.shim(
            "tailscaled",
            f'for word; do case $word in --socket=*) ln -sf {front} "${{word#*=}}";; esac; done\n'
            f'exec {real}/tailscaled "$@" --socket={self._behind}',
        )
        pod.shim(
            "tailscale",
            f'case " $* " in *" version "*) ;; *) exec {real}/tailscale "$@";; esac\n'
            f"""{real}/tailscale "$@" | sed -E 's/"cap": *[0-9]+/"cap": {capability}/'""",
        )

    def delete_device(self):
        """As v1.106 tells of it. An expired key gives the real NeedsLogin, and the relay adds the warning."""
        self._is_deleted = True
        self._pod.lab.control.edit(self._pod.device, Expired=True)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        daemon = socket.socket(socket.AF_UNIX)
        with suppress(OSError, AssertionError), client, daemon, client.makefile("rb") as asked:
            request = _read_head(asked)
            # The relay is there before the daemon, which would never accept a connection only to drop it.
            eventually(lambda: daemon.connect_ex(str(self._behind)) == 0, 10, 0.01)
            mask = _watch_mask(request)
            refused = mask is not None and self._refuses(mask)
            if refused:  # A harmless call in its place gives the daemon's own headers.
                request = b"GET /localapi/v0/prefs HTTP/1.1\r\nHost: local-tailscaled.sock\r\n"
            # One request to a connection, so that none passes unread.
            daemon.sendall(request + b"Connection: close\r\n\r\n")
            threading.Thread(target=_pump, args=(asked, daemon), daemon=True).start()
            with daemon.makefile("rb") as answered:
                try:
                    self._answer(client, answered, mask, refused)
                finally:
                    client.shutdown(socket.SHUT_RDWR)

    def _refuses(self, mask):
        self.masks.append(mask)
        return self._refuse_every_watch or bool(mask & (INITIAL_NETMAP | RATE_LIMIT))

    def _answer(self, client, answered, mask, refused):
        head = re.sub(rb"(?m)^Tailscale-Cap: \d+", b"Tailscale-Cap: %d" % self._capability, _read_head(answered))
        if refused:
            own = b"".join(re.findall(rb"(?m)^Tailscale-.*\n", head)).decode()
            plain = f"Content-Type: text/plain\r\nContent-Length: {len(REFUSAL) + 1}\r\nConnection: close\r\n"
            client.sendall(f"HTTP/1.1 400 Bad Request\r\n{own}{plain}\r\n{REFUSAL}\n".encode())
            return
        client.sendall(head + b"\r\n")
        if mask is not None and b"chunked" in head:
            for line in _lines(answered):
                line = self._as_newest(line, mask)
                client.sendall(b"%x\r\n%s\n\r\n" % (len(line) + 1, line))
            client.sendall(b"0\r\n\r\n")
        else:
            _pump(answered, client)

    def _as_newest(self, line, mask):
        """Take away what v1.102.5 still sends and later releases do not, so that nothing can lean on it."""
        message = json.loads(line)
        message.pop("NetMap", None)
        if message.get("InitialStatus"):
            message.pop("SelfChange", None)
            if not mask & PEER_CHANGES:
                message["InitialStatus"]["Peer"] = None
        if self._is_deleted and (message.get("State") == _NEEDS_LOGIN or message.get("Health")):
            message["Health"] = {"Warnings": {"node-removed": {"Text": "This device was removed."}}}
        return json.dumps(message).encode()
