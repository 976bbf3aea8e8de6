"""As much of a DNS message as a forwarder must read or write. Answers pass through it unread.

It is written by hand, since dnspython adds 7 MiB to the entrypoint. The tests hold it to that library.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

Name = tuple[bytes, ...]  # Its labels, in lower case.

HEADER_BYTES = 12
LONGEST_QUERY_BYTES = 4096
_PLAIN_UDP_BYTES = 512
_LONGEST_NAME_BYTES = 255
_POINTER = 0xC0
_TO_QUESTION = b"\xc0\x0c"  # A pointer to the question's name.
_IS_ANSWER = 0x8000
_OPCODE = 0x7800
_IS_TRUNCATED = 0x0200
_WANTS_RECURSION = 0x0100
_HAS_RECURSION = 0x0080
_INTERNET = 1
_ANY_CLASS = 255


class Type(IntEnum):
    A = 1
    NS = 2
    SOA = 6
    AAAA = 28
    OPT = 41
    DS = 43
    DNSKEY = 48
    TSIG = 250


class Code(IntEnum):
    OK = 0
    MALFORMED = 1
    FAILED = 2
    NO_SUCH_NAME = 3


class Query(NamedTuple):
    message: bytes
    name: Name
    type: int
    question_end: int
    udp_bytes: int  # The longest datagram that its sender takes.
    has_edns: bool

    @property
    def question(self) -> bytes:
        return self.message[HEADER_BYTES : self.question_end]


class _Record(NamedTuple):
    type: int
    start: int  # After its name.
    end: int


def as_name(text: str) -> Name:
    return tuple(label for label in text.encode(errors="replace").lower().split(b".") if label)


def parse_query(message: bytes) -> Query:
    """Raise ValueError for anything but a whole query with one question."""
    try:
        flags, questions, *counts = struct.unpack_from("!2x5H", message)
        if flags & (_IS_ANSWER | _OPCODE) or questions != 1 or len(message) > LONGEST_QUERY_BYTES:
            raise ValueError("it is not a query with one question")
        labels = []
        at = HEADER_BYTES
        while size := message[at]:
            if size & _POINTER or at + size + 2 - HEADER_BYTES > _LONGEST_NAME_BYTES:
                raise ValueError("its name is too long, or points elsewhere")
            labels.append(message[at + 1 : at + 1 + size].lower())
            at += size + 1
        kind, _ = struct.unpack_from("!2H", message, at + 1)
        records = _records(message, at + 5, sum(counts))
        sizes = [struct.unpack_from("!2xH", message, each.start)[0] for each in records if each.type == Type.OPT]
    except (IndexError, struct.error):
        raise ValueError("it breaks off") from None
    return Query(message, tuple(labels), kind, at + 5, max((_PLAIN_UDP_BYTES, *sizes)), bool(sizes))


def _records(message: bytes, at: int, count: int) -> Iterator[_Record]:
    for _ in range(count):
        while (size := message[at]) and not size & _POINTER:
            at += size + 1
        start = at + (2 if size else 1)
        kind, data_bytes = struct.unpack_from("!H6xH", message, start)
        at = start + 10 + data_bytes
        if at > len(message):
            raise IndexError
        yield _Record(kind, start, at)


def code_of(answer: bytes) -> int:
    return answer[3] & 0xF


def is_answer_to(answer: bytes, query: Query) -> bool:
    """Judge by the question, since the caller knows the ID. A server may leave the question out of an error."""
    if len(answer) < HEADER_BYTES or not int.from_bytes(answer[2:4]) & _IS_ANSWER:
        return False
    is_bare_error = answer[4:6] == bytes(2) and code_of(answer) != Code.OK
    return is_bare_error or answer[HEADER_BYTES : query.question_end].lower() == query.question.lower()


def complaint(message: bytes) -> bytes:
    """Return the reply to what is no good query. An answer gets none, or two servers could play for ever."""
    if len(message) < HEADER_BYTES or int.from_bytes(message[2:4]) & _IS_ANSWER:
        return b""
    return message[:2] + struct.pack("!H8x", _IS_ANSWER | int.from_bytes(message[2:4]) & _OPCODE | Code.MALFORMED)


def reply(query: Query, code: int, records: tuple[bytes, ...] = (), *, is_truncated: bool = False) -> bytes:
    flags = _IS_ANSWER | _HAS_RECURSION | int.from_bytes(query.message[2:4]) & _WANTS_RECURSION | code
    head = struct.pack("!5H", flags | is_truncated * _IS_TRUNCATED, 1, len(records), 0, query.has_edns)
    edns = struct.pack("!x2H6x", Type.OPT, LONGEST_QUERY_BYTES) if query.has_edns else b""
    return b"".join((query.message[:2], head, query.question, *records, edns))


def fit_for_udp(answer: bytes, query: Query) -> bytes:
    """Replace an answer that is too long by the sign to ask again over TCP."""
    return answer if len(answer) <= query.udp_bytes else reply(query, code_of(answer), is_truncated=True)


def ask_for(name: Name, kind: int) -> Query:
    """Raise ValueError if the name is too long."""
    labels = b"".join(bytes([len(label)]) + label for label in name)
    return parse_query(struct.pack("!2x2H6x", _WANTS_RECURSION, 1) + labels + struct.pack("!x2H", kind, _INTERNET))


def with_unknown_signature(query: Query) -> Query:
    """Return the question with a TSIG record. Docker answers for its containers, and cannot sign it to pass it on."""
    signature = b"\x0bhmac-sha256\0" + bytes(16)
    record = b"\x0dcontainerboot\0" + struct.pack("!2H4xH", Type.TSIG, _ANY_CLASS, len(signature)) + signature
    return query._replace(message=query.message[:4] + struct.pack("!H4xH", 1, 1) + query.question + record)


def reply_with_records_of(query: Query, other: Query, answer: bytes) -> bytes:
    """Answer a query for addresses with those that `answer` gives for another name."""
    try:
        found = _records(answer, other.question_end, int.from_bytes(answer[6:8]))
        records = tuple(_TO_QUESTION + answer[each.start : each.end] for each in found if each.type == query.type)
    except (IndexError, struct.error):
        return reply(query, Code.FAILED)
    return reply(query, Code.OK, records)
