"""`python old_kernel.py ERRNO FIRST COMMAND...`: run a command with every system call from FIRST on refused."""

import ctypes
import errno
import os
import platform
import struct
import sys

# The first call that Linux 3.10 lacks, as on an old NAS, and the first that Docker 20.10.9's profile does not know.
_FIRST = {"after-3.10": {"x86_64": 314, "aarch64": 274}[platform.machine()], "clone3": 435}
_LOAD_NUMBER, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x35, 0x06
_ERRNO, _ALLOW = 0x00050000, 0x7FFF0000
_SET_SECCOMP, _FILTER = 22, 2


def without_calls(first, error="ENOSYS"):
    """For a container's `wrap`."""
    # OpenSSL does without getrandom only on a kernel that says it is old, and then leaves a mark in shared memory.
    return ["unshare", "--ipc", "setarch", "--uname-2.6", sys.executable, __file__, error, first]


if __name__ == "__main__":
    error, first, *command = sys.argv[1:]
    steps = [(_LOAD_NUMBER, 0, 0, 0), (_JUMP_IF_AT_LEAST, 0, 1, _FIRST[first])]
    steps += [(_RETURN, 0, 0, _ERRNO | getattr(errno, error)), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    assert ctypes.CDLL(None).prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
    os.execvp(command[0], command)
