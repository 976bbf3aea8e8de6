"""The first step of `make engine-test`: fetch the engines, and build the images once for all workers."""

import sys

from tests.engines import registry
from tests.engines.machine import machine_state
from tests.lab import parts

try:
    before = machine_state()
    registry.fill()
    assert machine_state() == before, "THE MACHINE'S SYSCTLS OR CGROUPS HAVE CHANGED"
except parts.Missing as error:
    sys.exit(str(error))
