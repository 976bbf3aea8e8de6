"""Reading tailscaled's routing rules from a real kernel."""

from containerboot.forward.routing_rules import has_tailscale_routes


def test_a_rule_for_ipv6_alone_does_not_count_for_the_routes_of_ipv4(lab):
    host = lab.host()
    host.sh("ip route add 100.64.0.9 dev eth0 table 52; ip -6 rule add pref 5270 lookup 52")
    with host.inside():
        assert not has_tailscale_routes("eth0")
    host.sh("ip rule add pref 5270 lookup 52")
    with host.inside():
        assert has_tailscale_routes("eth0")
