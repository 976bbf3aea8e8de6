"""Reading the real kernel's flows."""

import pytest

from containerboot.features.kill_switch.nat import NatWriter, Redirect
from containerboot.features.kill_switch.plan import KillSwitchRules
from containerboot.forward import flow_table
from containerboot.forward.flow_table import Which, list_flows
from containerboot.forward.flows_plan import Flow
from containerboot.forward.group_keeper import GroupKeeper
from containerboot.forward.netfilter import Nftables

FLOWS = """
conntrack -I -p udp -s 10.0.0.1 -d 10.0.0.2 --sport 1 --dport 53 -t 60
conntrack -I -p udp -s 10.0.0.3 -d 10.0.0.2 --sport 2 --dport 54 -t 60 -u SEEN_REPLY --dst-nat 10.0.0.9
conntrack -I -p udp -s fd00::1 -d fd00::2 --sport 3 --dport 53 -t 60 -u SEEN_REPLY
conntrack -I -p tcp -s 10.0.0.1 -d 10.0.0.2 --sport 4 --dport 80 -t 60 -u SEEN_REPLY --state ESTABLISHED -n 10.0.0.8:9
conntrack -I -p tcp -s 10.0.0.1 -d 10.0.0.2 --sport 5 --dport 80 -t 60 -u SEEN_REPLY --state TIME_WAIT
"""


def no_such_file(path):
    raise FileNotFoundError(path)


@pytest.mark.parametrize("way", ["many", "many, before Linux 5.8", "few", "few, with no procfs"])
def test_only_the_flows_that_are_asked_for_come_and_of_many_the_kernel_sends_no_other(lab, monkeypatch, way):
    host, sent, ask, is_filtered = lab.host(), [], flow_table.ask, way == "many"
    monkeypatch.setattr(flow_table, "FEW_FLOWS", 0 if "many" in way else 100)
    if "no procfs" in way:
        monkeypatch.setattr(flow_table, "open", no_such_file, raising=False)
    host.sh(FLOWS)

    def counting(question, family, attributes=b"", **options):
        sent.extend(answers := list(ask(question, family, attributes if is_filtered else b"", **options)))
        return answers

    def source_ports(*arguments, **ends):
        sent.clear()
        found = sorted(flow.source_port for flow in list_flows(*arguments, **ends))
        assert len(sent) == len(found) or not is_filtered
        return found

    monkeypatch.setattr(flow_table, "ask", counting)
    with host.inside():
        assert source_ports("udp") == [1, 2, 3]
        assert source_ports("udp", port=53) == [1, 3]
        assert (source_ports("udp", Which.UNANSWERED), source_ports("udp", Which.REDIRECTED)) == ([1], [2])
        assert (source_ports("udp", source="10.0.0.3"), source_ports("udp", destination="fd00::2")) == ([2], [3])
        assert source_ports("udp", destination="10.0.0.1") == []
        assert {flow.source_port: flow.is_open for flow in list_flows("tcp")} == {4: True, 5: False}
        masqueraded = Flow("10.0.0.1", 4, "10.0.0.2", 80, "10.0.0.2", 80, "10.0.0.8", True, True, 9)
        assert [*list_flows("tcp", Which.MASQUERADED)] == [masqueraded]


def test_a_change_of_published_ports_reads_none_of_the_apps_own_6000_flows(lab, monkeypatch):
    host, sent, ask = lab.host(), [], flow_table.ask
    host.add_flows(f"-p udp -s 100.64.0.1 -d 198.18.0.1 --sport {port} --dport 9 -t 60" for port in range(1, 6001))
    host.add_flows([f"-p udp -s 198.18.0.1 -d {host.ipv4} --sport 9 --dport 7000 -t 60"])
    monkeypatch.setattr(
        flow_table, "ask", lambda *words, **options: [sent.append(each) or each for each in ask(*words, **options)]
    )
    switch, published = KillSwitchRules("tailscale0", (), (), None), Redirect(host.ipv4, 7000, "100.64.0.1")
    monkeypatch.setenv("PATH", lab.world.path)
    with host.inside():
        NatWriter(GroupKeeper(Nftables())).keep(switch, frozenset({published}))
    assert (len(sent), host.sh("conntrack -C")) == (1, "6000\n")
