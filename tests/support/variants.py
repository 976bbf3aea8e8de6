"""Cases that repeat a test on another version, firewall backend or control server. `make test` leaves them out."""

import pytest

from tests.lab import parts


def variant(*values):
    return pytest.param(*values, marks=pytest.mark.variant)


def first_and_variants(first, *others):
    return [first, *map(variant, others)]


def versions_since(oldest):
    return [version if version == parts.NEW else variant(version) for version in parts.versions_since(oldest)]


VERSIONS = versions_since(parts.OLD)
