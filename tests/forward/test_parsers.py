"""The files of services."""

import json

import pytest
from hypothesis import given

from containerboot.base import limits
from containerboot.base.errors import Refused
from containerboot.forward.services import parse_egress, parse_ingress
from tests.support.configs import egress_entry, ingress_entry, many_egress, many_ingress
from tests.support.strategies import damaged

INGRESS = ingress_entry(("100.100.0.1", "10.0.0.1"), ("fd7a::1", "fd00::1"))


EGRESS = egress_entry(10001, fqdn="db.ts.net")


def encoded(value):
    return json.dumps(value).encode()


@given(damaged(INGRESS), damaged(EGRESS))
def test_a_damaged_entry_never_harms_its_neighbour(ingress, egress):
    for parse, good, other in ((parse_ingress, INGRESS, ingress), (parse_egress, EGRESS, egress)):
        services = parse(encoded({"other": other, "good": good}))
        assert services.good["good"] == parse(encoded({"good": good})).good["good"]
        assert ("other" in services.good) != ("other" in services.bad)
        assert parse(encoded({"other": other, "good": good}), parse(encoded({"other": good, "good": good}))) == services


@pytest.mark.parametrize(("parse", "entry"), [(parse_ingress, INGRESS), (parse_egress, EGRESS)])
def test_bad_entries_are_set_aside_up_to_a_limit_and_then_the_file_is_refused(parse, entry):
    def with_bad(count):
        return encoded({f"{number:x}": 0 for number in range(count)} | {"good": entry})

    services = parse(with_bad(limits.BAD_ENTRIES))
    assert (list(services.good), len(services.bad)) == (["good"], limits.BAD_ENTRIES)
    with pytest.raises(Refused, match=r"more than 1,000 of its entries are bad\. The first is '0': .* not a number"):
        parse(with_bad(limits.BAD_ENTRIES + 1))
    with pytest.raises(Refused, match="limit of 300,000 values"):
        parse(with_bad(700_000))


def test_twenty_thousand_services_are_within_the_limits():
    assert len(parse_ingress(encoded(many_ingress(20_000, dual_stack=True))).good) == 20_000
    assert len(parse_egress(encoded(many_egress(20_000))).good) == 20_000
