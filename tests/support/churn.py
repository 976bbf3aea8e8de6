"""A file that never stops changing."""

import itertools
import json

from tests.lab.traffic import Repeating
from tests.support.configs import many_ingress


class Churn:
    """Gives an ingress replica a file of 4,000 or 4,001 services."""

    def __init__(self, pod):
        self._directory = pod.plain_volume("/etc/proxies")
        for count in (4000, 4001):
            (self._directory / str(count)).write_text(json.dumps(many_ingress(count)))
        self.swap_in(4000)

    def swap_in(self, count):
        (self._directory / "next").symlink_to(str(count))
        (self._directory / "next").rename(self._directory / "ingress-config.json")

    def swapping(self):
        counts = itertools.cycle((4001, 4000))
        return Repeating(lambda: self.swap_in(next(counts)), 1 / 330, most=10_000)
