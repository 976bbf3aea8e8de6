"""Files that settings name, read within limits."""

import errno
import os
import stat
from contextlib import suppress

from containerboot.base import limits
from containerboot.base.errors import Refused

_SHARED_MEMORY = "/dev/shm"


def read_file(path: str, limit_bytes: int = limits.FILE_BYTES) -> bytes | None:
    """Return the file's bytes, or None if it is absent. Raises Refused if it cannot be read."""
    try:
        # Non-blocking, so that a named pipe is refused and not waited for.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISDIR(mode):
                raise Refused(
                    "it is a directory. Docker makes one for a missing host file: create the file and mount it again"
                )
            if not stat.S_ISREG(mode):
                raise Refused("it is not a regular file")
            chunks = []
            size = 0
            while size <= limit_bytes and (chunk := os.read(descriptor, 256 * limits.KIB)):
                chunks.append(chunk)
                size += len(chunk)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return None
    except PermissionError:
        raise Refused(f"user {os.geteuid()} may not read it. Change its mode or owner") from None
    except OSError as error:
        raise Refused(f"it cannot be read: {error.strerror}") from None
    if size > limit_bytes:
        raise Refused(f"it is larger than the limit of {limit_bytes // limits.KIB:,} KiB")
    return b"".join(chunks)


def why_absent(path: str) -> str:
    return why_unmounted(path) or "it does not exist"


def why_unmounted(path: str) -> str:
    """Return why an absent file's volume or directory is gone too, or nothing if only the file is."""
    parent = os.path.dirname(path) or "."
    with suppress(OSError):
        # A mounted directory that was deleted on the host is still there, with no links.
        if os.stat(parent).st_nlink:
            return "it is a link to nothing. Check the mount" if os.path.islink(path) else ""
    return f"its directory {parent} does not exist. Check the mount"


def replace_file(path: str, content: bytes | None) -> None:
    """Write or remove a file so that a crash leaves the old one or the new one."""
    try:
        if content is None:
            os.unlink(path)
            return
        with open(f"{path}.new", "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.new", path)
    except OSError as error:
        raise Refused(f"{path} cannot be written: {error.strerror}") from None


def leave_note(path: str, content: bytes | None) -> None:
    """Write or remove a file that we can do without, in a directory that others may write to."""
    with suppress(OSError):
        os.unlink(path)
    if content is not None:
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)


def read_note(path: str) -> bytes:
    """Return a file's bytes if our own user left it, and otherwise nothing."""
    with suppress(OSError, Refused):
        if os.lstat(path).st_uid == os.geteuid():
            return read_file(path, 64 * limits.KIB) or b""
    return b""


def can_write_in(directory: str) -> bool:
    """Return whether the directory takes new files, or can be made."""
    directory = os.path.abspath(directory)
    while not os.path.lexists(directory):
        directory = os.path.dirname(directory)
    return os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)


def _nameless_descriptor() -> int:
    try:
        return os.memfd_create("containerboot")
    except (AttributeError, OSError):  # Linux before 3.17, a strict sandbox, or a Python built for an old C library.
        import tempfile

        with tempfile.TemporaryFile(dir=_SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None) as file:
            return os.dup(file.fileno())


class MemoryFile:
    """Bytes that a child reads by path, in a file with no name, so that they are on no command line."""

    def __init__(self, content: bytes) -> None:
        self.descriptor = _nameless_descriptor()
        self.inherited_path = f"/proc/self/fd/{self.descriptor}"
        # For a child that must not inherit it, since its own children would too.
        self.path = f"{os.path.realpath('/proc/self')}/fd/{self.descriptor}"
        self.write(content)

    def write(self, content: bytes) -> None:
        os.pwrite(self.descriptor, content, 0)
        os.ftruncate(self.descriptor, len(content))

    def close(self) -> None:
        os.close(self.descriptor)


def is_full(directory: str, needed_bytes: int) -> bool:
    """Return whether a directory's volume has no room for that much. Only a write tells, since quotas may apply."""
    path = os.path.join(directory, "containerboot-room")
    try:
        with open(path, "wb") as file:
            file.write(os.urandom(needed_bytes))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    finally:
        with suppress(OSError):
            os.unlink(path)
    return False
