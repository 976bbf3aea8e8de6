"""Our records as files. One must last as long as the state that it tells of, so it lies beside the state file."""

import os
from contextlib import suppress

from containerboot.base import files
from containerboot.base.errors import Refused
from containerboot.settings.model import Settings

_USUAL_STATE_FILE = "tailscaled.state"


class RecordFiles:
    """Every call blocks."""

    def __init__(self, settings: Settings) -> None:
        self._is_beside_state = bool(settings.state_file)
        self._directory = settings.daemon_directory
        self._prefix = ""
        if settings.state_file:
            self._directory, name = os.path.split(os.path.abspath(settings.state_file))
            self._prefix = "" if name == _USUAL_STATE_FILE else f"{name}."  # Nodes may share a directory.
        # Version 0.1.0 kept them in these. A record beside a state file of the usual name is that node's.
        self._older_directories = [
            directory
            for directory in (settings.state_dir, settings.daemon_directory, self._directory)
            if directory and not os.path.exists(os.path.join(directory, _USUAL_STATE_FILE))
        ]

    def read(self, name: str) -> bytes | None:
        """Return a record, which is empty if nothing was set. None means that it may have been lost."""
        for path in (self._path(name), *self._older_paths(name)):
            try:
                if (content := files.read_file(path)) is not None:
                    return content
            except Refused:
                if os.path.exists(path):
                    return None
        return b"" if self._is_beside_state else None

    def write(self, name: str, content: bytes) -> None:
        """Replace a record. Raises Refused if there is no room for it."""
        path = self._path(name)
        if not files.can_write_in(self._directory):
            return  # Either tailscaled can store no change here, or the next start finds no record.
        if content or not self._is_beside_state:  # Away from the state, an absent file is a lost one.
            files.replace_file(path, content)
        elif os.path.exists(path):
            files.replace_file(path, None)
        for older in self._older_paths(name):
            with suppress(OSError):
                os.unlink(older)

    def _path(self, name: str) -> str:
        return os.path.abspath(os.path.join(self._directory, self._prefix + name))

    def _older_paths(self, name: str) -> list[str]:
        paths = (os.path.abspath(os.path.join(directory, name)) for directory in self._older_directories)
        return [path for path in paths if path != self._path(name)]
