"""A Service's address becomes its endpoint's inside each socket, as under Cilium: BPF, on a cgroup that this makes."""

import ctypes
import os
import platform
import socket
import struct
from pathlib import Path

from tests.support.waiting import eventually

_BPF = {"x86_64": 321, "aarch64": 280}[platform.machine()]
_LOAD, _ATTACH = 5, 8
_SOCKET_ADDRESS_PROGRAM = 18
_CONNECT4, _GETPEERNAME4 = 10, 29
_ADDRESS = 4  # Its offset in what a program is given.


def _bpf(command, fields):
    libc = ctypes.CDLL(None, use_errno=True)
    result = libc.syscall(_BPF, command, ctypes.create_string_buffer(fields, 128), 128)
    if result < 0:
        raise OSError(ctypes.get_errno(), "the kernel refuses our BPF program")
    return result


def _replacing(old, new):
    old, new = (struct.unpack("i", socket.inet_aton(each))[0] for each in (old, new))
    instructions = [
        (0x61, 0x12, _ADDRESS, 0),  # Load the address.
        (0x56, 0x02, 2, old),  # Skip two if it is another.
        (0xB4, 0x02, 0, new),
        (0x63, 0x21, _ADDRESS, 0),  # Store the new one.
        (0xB7, 0x00, 0, 1),  # Allow the call.
        (0x95, 0x00, 0, 0),
    ]
    return b"".join(struct.pack("BBhi", *each) for each in instructions)


class SocketBalancer:
    def __init__(self, lab, service, endpoint):
        (own,) = (line[3:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::"))
        root = next(line.split()[1] for line in Path("/proc/mounts").read_text().splitlines() if " cgroup2 " in line)
        self._path = Path(f"{root}{own}/containerboot-lab-{os.getpid()}-{lab.world.number()}")
        self._path.mkdir()
        self.enter = ["sh", "-c", f'echo 0 >{self._path}/cgroup.procs; exec "$@"', "sh"]  # Begins a command line.
        self._attach(_CONNECT4, _replacing(service, endpoint))
        self._attach(_GETPEERNAME4, _replacing(endpoint, service))

    def _attach(self, hook, code):
        instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"")
        places = ctypes.addressof(instructions), ctypes.addressof(licence)
        program = _bpf(_LOAD, struct.pack("IIQQ44xI", _SOCKET_ADDRESS_PROGRAM, len(code) // 8, *places, hook))
        cgroup = os.open(self._path, os.O_RDONLY)
        try:
            _bpf(_ATTACH, struct.pack("III", cgroup, program, hook))
        finally:
            os.close(cgroup)
            os.close(program)

    def close(self):
        (self._path / "cgroup.kill").write_text("1")
        eventually(lambda: self._path.rmdir() is None)
