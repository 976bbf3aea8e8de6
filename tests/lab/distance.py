"""Distance between two hosts, for a kernel that has no netem: a third host holds their frames back."""

import select
import socket
import threading
import time
from collections import deque

_EVERY_PROTOCOL = 0x0003
_SOL_PACKET, _PACKET_VNET_HDR = 263, 15
_OFFLOAD_HEADER_BYTES = 10  # With it, a frame that the kernel has not yet split or checksummed can be sent on.
_SO_RCVBUFFORCE = 33
_LARGEST_FRAME_BYTES = 2**17


def _hardware_address(host):
    return host.sh("ip -brief link show eth0").split()[2]


class Distance:
    """What `sender` sends to `receiver` comes `seconds` late. The other way keeps its speed and its bursts."""

    def __init__(self, lab, sender, receiver, seconds):
        between = lab.host("distance")
        own = _hardware_address(between)
        self._seconds, self._is_closed = seconds, False
        self._addresses = bytes.fromhex(f"{_hardware_address(receiver)}{own}".replace(":", ""))
        with between.inside():
            self._link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._link.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        self._link.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**25)
        self._link.bind(("eth0", _EVERY_PROTOCOL))
        self._thread = threading.Thread(target=self._pass_on)
        self._thread.start()
        for address in (receiver.ipv4, receiver.ipv6):
            sender.sh(f"ip neigh replace {address} lladdr {own} dev eth0")

    def _pass_on(self):
        held = deque()
        while not self._is_closed:
            wait = max(held[0][0] - time.monotonic(), 0) if held else self._seconds
            if select.select([self._link], [], [], wait)[0]:
                frame, (_, _, kind, *_) = self._link.recvfrom(_LARGEST_FRAME_BYTES)
                if kind == socket.PACKET_HOST:
                    held.append((time.monotonic() + self._seconds, frame))
            while held and held[0][0] <= time.monotonic():
                _, frame = held.popleft()
                header, rest = frame[:_OFFLOAD_HEADER_BYTES], frame[_OFFLOAD_HEADER_BYTES + len(self._addresses) :]
                self._link.send(header + self._addresses + rest)

    def close(self):
        self._is_closed = True
        self._thread.join()
        self._link.close()
