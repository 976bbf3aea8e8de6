"""Our series, as Prometheus's own parser reads them."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from containerboot.base.converge import Tally
from containerboot.run.metrics import own_metrics
from containerboot.serve.schedule import Certificate


@given(st.text(st.sampled_from('an."\\\n{}=, #é'), min_size=1, max_size=8))
def test_a_domain_stays_text(domain):
    report = SimpleNamespace(
        unhealthy="",
        waiting=(),
        rules=None,
        advertised=(),
        daemon_restarts=2,
        certificates=[Certificate(domain, expires=9)],
    )
    families = {
        each.name: each for each in text_string_to_metric_families(own_metrics(report, {"a": Tally(3)}).decode())
    }
    (expiry,) = families["containerboot_certificate_expiry_timestamp_seconds"].samples
    assert (expiry.labels, expiry.value) == ({"domain": domain}, 9)
    applies = families["containerboot_apply"]
    assert (applies.type, applies.samples[0][:3]) == ("counter", ("containerboot_apply_total", {"applier": "a"}, 3))
