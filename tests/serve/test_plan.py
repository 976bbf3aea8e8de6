"""Planning what is served, and when each certificate is asked for."""

import asyncio
import json
import socket
import time

from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.converge import Tally
from containerboot.base.facts import Fact
from containerboot.base.http_client import Response
from containerboot.base.http_server import Server
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Troubles
from containerboot.features.certificates import keeper as certificates
from containerboot.features.certificates.facts import CertificateFacts
from containerboot.features.certificates.keeper import CertificateKeeper, shared_domains
from containerboot.features.certificates.schedule import Certificate, Schedule
from containerboot.serve.load import parse_serve
from containerboot.serve.plan import Served, certificate_domains, plan_serve
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.tailnet import Dns, Node, Tailnet
from tests.support.configs import site

NODE = Node("n1", "me.ts.net.", ("100.64.0.1",))
MINUTE, HOUR, DAY = 60, 3600, 86400
NOW = 1_800_000_000
NEW = Schedule(Certificate("a"))


@given(st.lists(st.sampled_from(["a.ts.net", "b.ts.net"]), unique=True), st.sampled_from([80, 443]))
def test_a_site_gets_the_first_cert_domain_and_without_one_only_http_is_served(domains, port):
    config = parse_serve(json.dumps(site("10.0.0.1", port=port)).encode())
    planned = plan_serve(config, NODE, Dns(tuple(domains)), is_blank=False)
    assert planned.https_endpoint == [*domains, "no-https"][0]
    assert (planned.config and planned.config.document) == (
        site("10.0.0.1", [*domains, "me.ts.net"][0], port) if domains or port == 80 else None
    )


def test_a_file_that_ends_tls_is_applied_with_no_certificates_but_the_node_is_not_ready():
    config = parse_serve(b'{"TCP": {"993": {"TCPForward": "mail:143", "TerminateTLS": "${TS_CERT_DOMAIN}"}}}')
    without, with_one = (plan_serve(config, NODE, Dns(each), is_blank=False) for each in ((), ("me.ts.net",)))
    assert without.config == with_one.config
    assert ("TerminateTLS on port 993, but this tailnet issues no" in without.declined, with_one.declined) == (True, "")


def test_only_services_on_443_or_with_tls_need_certificates_and_port_80_does_without():
    services = {
        "a": site("x", "a.ts.net", 443),
        "b": site("x", "b.ts.net"),
        "c": {"TCP": {"5": {"TerminateTLS": "c.ts.net"}, "80": {"HTTP": True}}},
    }
    config = parse_serve(json.dumps(site("x", "top.ts.net", 443) | {"Services": services}).encode())
    assert certificate_domains(config) == {"a.ts.net": True, "c.ts.net": False}
    assert certificate_domains(config, among={"b", "c"}) == {"c.ts.net": False}


def waits(schedule, fail, count):
    for _ in range(count):
        now = max(NOW, schedule.certificate.next_attempt)
        schedule = fail(schedule, now)
        yield schedule.certificate.next_attempt - now


def refuse(schedule, now):
    return schedule.after_refusal(now, None)


def test_refusals_back_off_fast():
    assert list(waits(NEW, refuse, 5)) == [MINUTE, 10 * MINUTE, 100 * MINUTE, DAY, DAY]


def test_the_wait_for_a_ca_that_is_away_stays_under_15_minutes():
    assert max(waits(NEW, Schedule.after_outage, 100)) < 15 * MINUTE


def test_a_certificate_with_12_hours_left_is_renewed_at_once_and_tried_often_before_it_ends():
    schedule = NEW.after_success(NOW, 1, (NOW - 90 * DAY, NOW + 12 * HOUR))
    assert schedule.certificate.next_attempt == NOW
    assert schedule.min_validity_seconds(NOW) > 12 * HOUR
    assert sum(waits(schedule, refuse, 8)) < 12 * HOUR


@given(st.sampled_from([6 * HOUR, 6 * DAY, 45 * DAY, 90 * DAY]), st.floats(0.01, 1))
def test_a_certificate_never_expires_and_is_not_ordered_more_often_than_its_life_needs(lifetime, share_left):
    validity = (NOW - lifetime * (1 - share_left), NOW + lifetime * share_left)
    schedule, now, orders = NEW, NOW, 0
    for _ in range(60):
        demanded = schedule.min_validity_seconds(now)
        assert now < validity[1]
        if validity[1] - now < demanded:
            validity, orders = (now, now + lifetime), orders + 1
        schedule = schedule.after_success(now, demanded, validity)
        assert schedule.certificate.next_attempt - now <= 5 * MINUTE
        now = max(now, min(schedule.renew_at, now + lifetime / 10))  # The polls in between change nothing.
    assert 1 <= orders <= 1 + (now - NOW) / (lifetime / 2)


class LikeTcp(socket.socket):
    """A Unix socket with the addresses that our HTTP server asks for."""

    def accept(self):
        return LikeTcp(fileno=super().accept()[0].detach()), None

    def getsockname(self):
        return "127.0.0.1", 0

    getpeername = getsockname


def keep(tmp_path, daemon, domains, is_over):
    """The schedules that a keeper has once `is_over` takes them, with `daemon` answering its requests."""
    sites = {"Services": {"svc:a": {"Web": {f"{domain}:443": {} for domain in domains}}}}
    served, tailnet = Served(parse_serve(json.dumps(sites).encode())), Tailnet(node=NODE, dns=Dns(domains))
    path, facts = str(tmp_path / "s"), CertificateFacts()
    schedules = facts.schedules

    async def script():
        with LikeTcp(fileno=socket.create_server(path, family=socket.AF_UNIX).detach()) as listener:
            await Server(daemon).start(listener)
            keeper = CertificateKeeper(
                LocalApi(path), facts, Troubles(), Tally(), directory="", report=lambda *said: None
            )
            await first_to_end(
                keeper.keep_all(shared_domains, Fact(served), Fact(tailnet), Fact(0.0)),
                schedules.until(lambda known: known and is_over(known)),
            )

    asyncio.run(asyncio.wait_for(script(), 30))
    return schedules.value


def test_a_rate_limited_certificate_waits_as_long_as_the_ca_says_and_holds_up_no_other(tmp_path):
    asked = []

    async def daemon(request, hangup):
        asked.append((request.target.split("/")[-1].partition("?")[0], time.time()))
        if "/hangs" in request.target:
            await hangup()
        return Response(429, b"rate limited", [(b"Retry-After", b"1" if len(asked) <= 2 else b"7200")])

    schedules = keep(tmp_path, daemon, ("hangs", "limited"), lambda known: known["limited"].certificate.failures == 2)
    first, second = (at for domain, at in asked if domain == "limited")
    assert second - first >= 0.99
    assert schedules["limited"].certificate.next_attempt >= second + 7200


def test_many_certificates_are_looked_up_a_few_at_a_time(tmp_path):
    under_way, crowds = set(), []

    async def daemon(request, hangup):
        under_way.add(request.target)
        crowds.append(len(under_way))
        await asyncio.sleep(0.005)
        under_way.remove(request.target)
        return Response(200)

    domains = tuple(f"site-{number}" for number in range(60))
    keep(tmp_path, daemon, domains, lambda known: all(each.certificate.next_attempt for each in known.values()))
    assert (len(crowds), max(crowds)) == (len(domains), certificates.MOST_LOOKS_AT_ONCE)


def test_orders_that_take_long_leave_their_places_to_other_domains(tmp_path, monkeypatch):
    monkeypatch.setattr(certificates, "LOOKUP_SECONDS", 0.05)
    domains, ordered = tuple(f"site-{number}" for number in range(3 * certificates.MOST_LOOKS_AT_ONCE)), []

    async def daemon(request, hangup):
        ordered.append(request.target)
        if len(ordered) < len(domains):
            await hangup()
        return Response(200)

    keep(tmp_path, daemon, domains, lambda known: any(each.certificate.next_attempt for each in known.values()))
    assert len(set(ordered)) == len(domains)
