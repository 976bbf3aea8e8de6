"""nftables' own messages, for a small table that must not cost a run of `nft`. The numbers are of nf_tables.h."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from containerboot.forward import netlink
from containerboot.forward.netlink import NESTED, pack, unpack, unpack_list
from containerboot.forward.nft_query import INET

_SUBSYSTEM = 10
_BEGIN, _END = 16, 17
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE = 0xA00, 0xA02, 0xA03, 0xA06
_NEW_SET, _GET_SET, _NEW_KEYS, _GET_KEYS, _DELETE_KEYS = 0xA09, 0xA0A, 0xA0C, 0xA0D, 0xA0E
_CREATE, _APPEND, _ACKNOWLEDGE = 0x400, 0x800, 0x004
_FORWARD_HOOK = 2
_VERDICT_REGISTER, _REGISTER = 0, 1
_RETURN = -5
_FOR_EACH_KEY = 17  # The attribute of a set that gives its keys their counters.
_KEYS_IN_A_MESSAGE = 1000  # An attribute holds less than 64 KiB.
_TRANSACTION_BYTES = 100_000  # Half of a socket's buffer, which a rootless container may not enlarge.


class KeyType(NamedTuple):
    number: int  # Only `nft` reads it, to print a key.
    size: int


IPV4_ADDRESS, IPV6_ADDRESS, PORT = KeyType(7, 4), KeyType(8, 16), KeyType(13, 2)


class Message(NamedTuple):
    kind: int
    flags: int
    attributes: bytes


def commit(messages: Iterable[Message]) -> None:
    """Carry out these messages, in as few transactions as a socket's buffer allows. An error is an OSError."""
    transaction: list[Message] = []
    size = 0
    for message in messages:
        if size + len(message.attributes) > _TRANSACTION_BYTES:
            _commit_one(transaction)
            transaction, size = [], 0
        transaction.append(message)
        size += len(message.attributes)
    if transaction:
        _commit_one(transaction)


def _commit_one(messages: Sequence[Message]) -> None:
    bracket = struct.pack("!2xH", _SUBSYSTEM)
    batch = [netlink.frame(_BEGIN, netlink.ONE, bracket)]
    for number, (kind, flags, attributes) in enumerate(messages, 1):
        asks_for_answer = _ACKNOWLEDGE if number == len(messages) else 0  # Any error comes before that answer.
        batch.append(netlink.frame(kind, netlink.ONE | flags | asks_for_answer, struct.pack("B3x", INET) + attributes))
    batch.append(netlink.frame(_END, netlink.ONE, bracket))
    list(netlink.send(netlink.NETFILTER, b"".join(batch)))


class Table:
    """The messages for one table of the inet family."""

    def __init__(self, name: str) -> None:
        self._naming = pack({1: _text(name)})  # Every kind of message has its table first.

    def create(self) -> Message:
        return Message(_NEW_TABLE, _CREATE, self._naming)

    def delete(self) -> Message:
        return Message(_DELETE_TABLE, 0, self._naming)

    def create_forward_chain(self, chain: str, priority: int) -> Message:
        name, hook, chain_type = 3, 4, 7
        where = pack({1: _number(_FORWARD_HOOK), 2: _number(priority)})
        fields = {name: _text(chain), hook | NESTED: where, chain_type: _text("filter")}
        return Message(_NEW_CHAIN, _CREATE, self._naming + pack(fields))

    def append_rule(self, chain: str, *expressions: bytes) -> Message:
        fields = {2: _text(chain), 4 | NESTED: b"".join(expressions)}
        return Message(_NEW_RULE, _CREATE | _APPEND, self._naming + pack(fields))

    def create_counting_set(self, set_name: str, key: KeyType) -> Message:
        name, key_type, key_size, identifier = 2, 4, 5, 10
        fields = {
            name: _text(set_name),
            key_type: _number(key.number),
            key_size: _number(key.size),
            identifier: _number(0),  # The kernel demands one, but our rules find a set by its name.
            _FOR_EACH_KEY | NESTED: pack({1: _text("counter")}),
        }
        return Message(_NEW_SET, _CREATE, self._naming + pack(fields))

    def has_counters(self, set_name: str) -> bool:
        """Before Linux 5.7 the kernel makes a counting set with no error, and with no counters."""
        (answer,) = netlink.ask(_GET_SET, INET, self._naming + pack({2: _text(set_name)}))
        return _FOR_EACH_KEY in unpack(answer)

    def add_keys(self, set_name: str, keys: Sequence[bytes]) -> Iterator[Message]:
        return self._change_keys(_NEW_KEYS, _CREATE, set_name, keys)

    def delete_keys(self, set_name: str, keys: Sequence[bytes]) -> Iterator[Message]:
        return self._change_keys(_DELETE_KEYS, 0, set_name, keys)

    def read_bytes(self, set_name: str) -> dict[bytes, int]:
        """Return the bytes that each key of a set has counted."""
        elements, key, counter = 3, 1, 7
        counted = {}
        for answer in netlink.ask(_GET_KEYS, INET, self._naming + pack({2: _text(set_name)}), for_all=True):
            for element in map(unpack, unpack_list(unpack(answer).get(elements, b""))):
                if counter in element:
                    figures = unpack(unpack(element[counter])[2])
                    counted[unpack(element[key])[1]] = int.from_bytes(figures[1])
        return counted

    def _change_keys(self, kind: int, flags: int, set_name: str, keys: Sequence[bytes]) -> Iterator[Message]:
        for first in range(0, len(keys), _KEYS_IN_A_MESSAGE):
            elements = _listed(pack({1 | NESTED: _value(key)}) for key in keys[first : first + _KEYS_IN_A_MESSAGE])
            yield Message(kind, flags, self._naming + pack({2: _text(set_name), 3 | NESTED: elements}))


# A rule is a row of these expressions. Each `load` fills the one register, and each `if` tests it or ends the rule.


def load_of_connection(key: int, direction: int | None = None) -> bytes:
    fields = {1: _number(_REGISTER), 2: _number(key)}
    return _expression("ct", fields if direction is None else fields | {3: bytes([direction])})


def if_protocol_is(protocol: int) -> bytes:
    layer_4_protocol = 16
    return _expression("meta", {1: _number(_REGISTER), 2: _number(layer_4_protocol)}) + if_equal(bytes([protocol]))


def if_equal(value: bytes) -> bytes:
    return _expression("cmp", {1: _number(_REGISTER), 2: _number(0), 3 | NESTED: _value(value)})


def if_flag_is_clear(flag: int) -> bytes:
    source, destination, size, mask, xor = 1, 2, 3, 4, 5
    fields = {
        source: _number(_REGISTER),
        destination: _number(_REGISTER),
        size: _number(4),
        mask | NESTED: _value(struct.pack("I", flag)),
        xor | NESTED: _value(bytes(4)),
    }
    return _expression("bitwise", fields) + if_equal(bytes(4))


def if_in_set(set_name: str) -> bytes:
    return _expression("lookup", {1: _text(set_name), 2: _number(_REGISTER)})


def leave_chain() -> bytes:
    verdict = pack({2 | NESTED: pack({1: _number(_RETURN)})})
    return _expression("immediate", {1: _number(_VERDICT_REGISTER), 2 | NESTED: verdict})


def _expression(name: str, fields: dict[int, bytes]) -> bytes:
    return _listed([pack({1: _text(name), 2 | NESTED: pack(fields)})])


def _listed(members: Iterable[bytes]) -> bytes:
    return b"".join(pack({1 | NESTED: member}) for member in members)


def _value(data: bytes) -> bytes:
    return pack({1: data})


def _number(number: int) -> bytes:
    return struct.pack("!i", number)


def _text(text: str) -> bytes:
    return os.fsencode(text) + b"\0"
