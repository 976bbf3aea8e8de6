"""Which version of a file is the newest: the one from the API server, or the one on the volume.

A volume does not say which version it holds, but it only moves forward, and a reading of the API server is never older
than what a volume showed before it. Where there is no such reading, we go by a digest of each version that the volume
may still show: content that is not among those is newer than all of them.
"""

from hashlib import sha256
from typing import NamedTuple

MOST_VERSIONS = 200


def digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:16]


class History(NamedTuple):
    newest: bytes | None = None
    digests: tuple[str, ...] = ()  # Oldest first: from the volume's version to the newest.

    @property
    def is_ahead_of_volume(self) -> bool:
        return self.digests[:1] != self.digests[-1:]

    def after_server(self, content: bytes) -> "History":
        if content == self.newest:
            return self
        # The first stays however many follow, since a volume that is stuck shows that one.
        return History(content, (*self.digests[:1], *self.digests[1:][2 - MOST_VERSIONS :], digest(content)))

    def after_volume(self, content: bytes, *, is_confirmed: bool) -> "History":
        """`is_confirmed` says that `newest` was read from the server after the volume had shown this content."""
        shown = digest(content)
        if shown in self.digests:
            return History(self.newest, self.digests[self.digests.index(shown) :])
        if is_confirmed:  # We have missed that version.
            return History(self.newest, (shown, *self.digests[1:-1], self.digests[-1]))
        return History(content, (shown,))
