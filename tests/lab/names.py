"""DNS servers that note what they are asked, and clients."""

import selectors
import socket
from contextlib import suppress

import dns.exception
import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.lab.traffic import PortServer


class DnsServer(PortServer):
    """Answers over UDP and TCP. `records` has each name's IPv4 address, or a list such as ["TXT a"]. "*" is any.

    A name with nothing but names below it exists, unless `denies_parents`, which is how kube-dns behaves.
    """

    _passing_errors = (OSError, dns.exception.DNSException)

    def __init__(self, network, address, records=None, *, denies_parents=False):
        self.address, self.records, self._denies_parents = address, dict(records or {}), denies_parents
        self.asked, self.last_answer, self.is_silent = [], b"", False  # Each name, with its client.
        super().__init__(network, [address], 53)

    @property
    def names(self):
        return {name for name, _ in self.asked}

    def askers(self, label):
        return {client for name, client in self.asked if label in name}

    def _take_datagram(self, server):
        message, client = server.recvfrom(65535)
        if answer := self._answer(message, client, over_tcp=False):
            server.sendto(answer, client)

    def _accept(self, server):
        self._selector.register(server.accept()[0], selectors.EVENT_READ, self._take_from_stream)

    def _take_from_stream(self, connection):
        message = b""
        with suppress(OSError):
            message = connection.recv(int.from_bytes(connection.recv(2)), socket.MSG_WAITALL)
        if not message:
            self._selector.unregister(connection)
            connection.close()
        elif answer := self._answer(message, connection.getpeername(), over_tcp=True):
            connection.sendall(len(answer).to_bytes(2) + answer)

    def _answer(self, message, client, *, over_tcp):
        query = dns.message.from_wire(message)
        (question,) = query.question
        name = question.name.to_text(omit_final_dot=True).lower()
        self.asked.append((name, client[0]))
        if self.is_silent:
            return None
        reply = dns.message.make_response(query, recursion_available=True, our_payload=1232)
        found = self.records.get(name) or self.records.get("*", [])
        is_parent = any(each.endswith(f".{name}") for each in self.records) and not self._denies_parents
        if not (found or is_parent):
            reply.set_rcode(dns.rcode.NXDOMAIN)
        for record in [f"A {found}"] if isinstance(found, str) else found:
            kind, _, data = record.partition(" ")
            is_signature = kind == "RRSIG" and query.ednsflags & dns.flags.DO
            if kind == dns.rdatatype.to_text(question.rdtype) or is_signature:
                reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", kind, data))
        room = 65535 if over_tcp else max(query.payload, 512)
        self.last_answer = reply.to_wire(max_size=room, prefer_truncation=True, want_shuffle=False)
        return self.last_answer


def exchange(network, server, message, *, over_tcp=False, timeout=5):
    """One message's answer, as it came."""
    kind = socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM
    with network.connect(server, 53, kind=kind, timeout=timeout) as connection:
        if not over_tcp:
            connection.send(message)
            return connection.recv(65535)
        connection.sendall(len(message).to_bytes(2) + message)
        with connection.makefile("rb") as stream:
            return stream.read(int.from_bytes(stream.read(2)))


def ask(network, server, name, kind="A", **options):
    """The data of the answer's records, or else its code, such as "NXDOMAIN"."""
    query = dns.message.make_query(name, kind)
    answer = dns.message.from_wire(exchange(network, server, query.to_wire(), **options))
    assert query.is_response(answer)
    return " ".join(str(record) for each in answer.answer for record in each) or dns.rcode.to_text(answer.rcode())


def look_up(container, name):
    """As an app does, with the container's resolv.conf and its search domains. Empty if there is no address."""
    return container.exec("getent", "ahostsv4", name).stdout.partition(" ")[0]


def resolv_conf(*lines):
    """Shell that gives a container these lines."""
    return "printf '%s\\n' " + " ".join(f"'{line}'" for line in lines) + " >/etc/resolv.conf"
