"""A mounted file, loaded in one way for the watcher, `check`, `doctor` and the egress hook."""

import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from containerboot.base import files
from containerboot.base.errors import Refused

T = TypeVar("T")

SECOND_LOOK_SECONDS = 0.2


class Condition(Enum):
    UNKNOWN = auto()
    ABSENT = auto()  # Or empty. Its directory is there, so this is what was meant.
    GOOD = auto()
    BROKEN = auto()


class Loaded(NamedTuple, Generic[T]):
    condition: Condition = Condition.UNKNOWN
    value: T | None = None  # While the file is broken, the last good one.
    why: str = ""  # It is absent or broken.


class MountedFile(Generic[T]):
    def __init__(
        self,
        setting: str,
        path: str,
        parse: Callable[[bytes, T | None], T | None],
        *,
        is_required: bool = False,
    ) -> None:
        """`parse` gets the file's bytes, empty if it is absent, and the last good value, which None keeps."""
        self.setting = setting
        self.path = path
        self.loaded: Loaded[T] = Loaded()
        self._parse = parse
        self._is_required = is_required
        self._raw: bytes | None = None

    def load(self) -> Loaded[T]:
        """Read and parse the file if it has changed. This blocks, for ever if the volume has stalled."""
        try:
            return self.take(self._read())
        except Refused as error:
            self._raw = None
            self.loaded = Loaded(Condition.BROKEN, self.loaded.value, str(error))
            return self.loaded

    def take(self, raw: bytes | None) -> Loaded[T]:
        """Parse these bytes as the file's content, wherever they came from."""
        if not raw or raw != self._raw:
            self.loaded = self._decode(raw, self.loaded.value)
            self._raw = raw
        return self.loaded

    def unparsed(self) -> "MountedFile[bytes]":
        return MountedFile(self.setting, self.path, lambda raw, _: raw, is_required=self._is_required)

    def problem(self, why: str) -> str:
        return f"{self.setting}: {self.path} cannot be used: {why}."

    def _read(self) -> bytes | None:
        raw = files.read_file(self.path)
        if not raw and self.loaded.condition in (Condition.GOOD, Condition.BROKEN):
            # Nothing means "no services", but is also how a file looks for a moment while it is replaced.
            time.sleep(SECOND_LOOK_SECONDS)
            raw = files.read_file(self.path)
        if raw is None and (self._is_required or files.why_unmounted(self.path)):
            raise Refused(files.why_absent(self.path))
        return raw

    def _decode(self, raw: bytes | None, last: T | None) -> Loaded[T]:
        try:
            value = self._parse(raw or b"", last)
        except Refused as error:
            return Loaded(Condition.BROKEN, last, str(error))
        if raw and value is not None:
            return Loaded(Condition.GOOD, value)
        why = "it does not exist" if raw is None else "it is empty"
        return Loaded(Condition.ABSENT, last if value is None else value, why)
