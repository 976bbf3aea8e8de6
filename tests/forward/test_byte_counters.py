"""The table that counts bytes, in a real kernel."""

import pytest

from containerboot.forward import netlink, nft_wire
from containerboot.forward.byte_counters import ByteCounters, elements_of
from containerboot.forward.nft_query import nft_is_unused
from containerboot.forward.ruleset import Forward, Ruleset
from tests.lab.traffic import PORT, request, udp_name
from tests.support.waiting import eventually

SERVICE = {4: "100.100.9.9", 6: "fd7a:115c:a1e0::9:9"}


def many(count):
    forwards = (Forward(f"svc:{n}", "fd00::1", f"fd7a:115c:a1e0::{n + 1:x}") for n in range(count))
    return elements_of(Ruleset("tailscale0", tuple(forwards)))


@pytest.mark.parametrize("family", [4, 6])
@pytest.mark.parametrize("kind", ["service", "port", "target"])
def test_each_kind_of_forward_is_counted_each_way_and_other_traffic_is_not(lab, kind, family):
    router, client, backend = lab.host(), lab.host(), lab.backend()
    here, to, ip = router.address(family), backend.address(family), {4: "ip", 6: "ip6"}[family]
    router.sh(
        "sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1; nft add table inet test;"
        " nft add chain inet test in '{ type nat hook prerouting priority -100; }';"
        " nft add chain inet test out '{ type nat hook postrouting priority 100; }';"
        f" nft add rule inet test in {ip} daddr {here} th dport {PORT} dnat {ip} to {to};"
        f" nft add rule inet test out th dport {PORT} masquerade"
    )
    forwards = {
        "service": [Forward("web", to, here), Forward("idle", to, SERVICE[family])],
        "port": [Forward("web", to, None, "tcp", PORT, PORT), Forward("idle", to, None, "sctp", PORT, PORT)],
        "target": [Forward("web", to), Forward("idle", SERVICE[family])],
    }[kind]
    names = elements_of(Ruleset("tailscale0", (*forwards, Forward("udp", to, None, "udp", PORT, PORT))))
    counters = ByteCounters("tailscale0")
    with router.inside():
        counters.write(names, None)
    eventually(lambda: request(client, here, PORT, "/blob", timeout=30).status == 200)
    assert udp_name(client, here) == "backend"
    client.sh(f"ip route add {to} via {here}")
    assert request(client, to, PORT, "/blob", timeout=30).status == 200  # Routed, with no forward.
    with router.inside():
        counts = counters.read(names)
    assert 10e6 < counts["web", "from_backend"] < 12e6 and 0 < counts["web", "to_backend"] < 1e6
    assert counts["idle", "from_backend"] == counts["idle", "to_backend"] == 0
    assert (0 < counts["udp", "to_backend"] < 1000) == (kind != "service")  # A Service takes every protocol.


def test_more_forwards_than_a_message_holds_are_added_and_deleted(lab):
    host, counters = lab.host(), ByteCounters("tailscale0")
    with host.inside():
        counters.write(many(5000), None)
        assert len(counters.read(many(5000))) == 10_000
        counters.write(many(2), many(5000))
        assert len(counters.read(many(5000))) == 4
        counters.remove()
        with pytest.raises(FileNotFoundError):
            counters.write(many(3), many(2))


def test_a_kernel_that_makes_sets_with_no_counters_is_an_error_and_keeps_no_table(lab, monkeypatch):
    create = nft_wire.Table.create_counting_set

    def as_linux_5_4_reads_it(*arguments):
        message = create(*arguments)
        known = {kind: data for kind, data in netlink.unpack(message.attributes).items() if kind < 17}
        return message._replace(attributes=netlink.pack(known))

    monkeypatch.setattr(nft_wire.Table, "create_counting_set", as_linux_5_4_reads_it)
    host = lab.host()
    with host.inside(), pytest.raises(OSError, match="sets have no counters"):
        ByteCounters("tailscale0").write(many(2), None)
    assert host.sh("nft list tables") == ""


def test_a_saved_ruleset_loads_again_and_the_table_alone_needs_no_audit(lab):
    host, counters = lab.host(), ByteCounters("tunnel-2")
    with host.inside():
        counters.write(many(2), None)
        assert nft_is_unused()
    saved = host.sh("nft list ruleset")
    assert "fd7a:115c:a1e0::2 counter" in saved
    host.sh(f"nft flush ruleset; nft -f - <<'END'\n{saved}\nEND\nnft add table ip other")
    with host.inside():
        assert len(counters.read(many(2))) == 4
        assert not nft_is_unused()
