"""Which version of a file is the newest: the one from the API server, or the one on the volume.

A volume does not say which version it holds, but it only moves forward. So we keep a digest of each version that it may
still show, oldest first, and content that is not among those is newer than all of them.
"""

from hashlib import sha256
from typing import NamedTuple

MOST_VERSIONS = 200


def digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:16]


class History(NamedTuple):
    newest: bytes | None = None  # None at a start, even if `digests` come from the run before.
    digests: tuple[str, ...] = ()  # The last is the newest version's.

    def knows(self, content: bytes) -> bool:
        return digest(content) in self.digests

    def after_server(self, content: bytes) -> "History":
        if self.digests[-1:] == (new := digest(content),):
            return History(content, self.digests)
        # The first stays however many follow, since a volume that is stuck shows that one.
        return History(content, (*self.digests[:1], *self.digests[1:][2 - MOST_VERSIONS :], new))

    def with_missed(self, content: bytes) -> "History":
        """Add a version that no watch showed us, and that is known to be older than the newest."""
        return self if self.knows(content) else self._replace(digests=(digest(content), *self.digests))

    def after_volume(self, content: bytes) -> "History":
        if (shown := digest(content)) not in self.digests:
            return History(content, (shown,))
        newest = content if shown == self.digests[-1] else self.newest
        return History(newest, self.digests[self.digests.index(shown) :])
