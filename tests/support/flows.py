"""A running UDP flow through an ingress replica."""

from tests.lab.traffic import ask, assert_reaches, udp_flow
from tests.support.configs import ingress_entry
from tests.support.waiting import eventually

SERVICE = "100.100.9.9"


def assert_moves_a_flow(lab, pod, client, first, second):
    """The replica runs, and sends svc:db at SERVICE to the backend `first`."""
    lab.control.approve_routes(pod.device, services={"svc:db": [SERVICE]})
    assert_reaches(client, SERVICE, first)
    with udp_flow(client, SERVICE) as flow:
        eventually(lambda: ask(flow) == first.name)
        pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, second.ipv4))})
        eventually(lambda: ask(flow) == second.name)
