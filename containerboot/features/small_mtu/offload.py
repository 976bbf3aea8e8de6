"""Turning off one of a link's offloads, as ethtool would. The image has no ethtool."""

import ctypes
import fcntl
import os
import socket
import struct

_SIOCETHTOOL = 0x8946
_GET_STRINGS = 0x1B
_GET_SET_SIZES = 0x37
_SET_FEATURES = 0x3B
_FEATURE_NAMES = 4
_NAME_BYTES = 32


def turn_off(link: str, feature: bytes) -> None:
    """Do as `ethtool --features LINK FEATURE off`, if the kernel has that feature."""
    (count,) = struct.unpack_from("16xI", _ethtool(link, struct.pack("IIQ4x", _GET_SET_SIZES, 0, 1 << _FEATURE_NAMES)))
    listed = _ethtool(link, struct.pack("III", _GET_STRINGS, _FEATURE_NAMES, count) + bytes(count * _NAME_BYTES))
    names = [name.rstrip(b"\0") for (name,) in struct.iter_unpack(f"{_NAME_BYTES}s", listed[12:])]
    if feature in names:
        block, bit = divmod(names.index(feature), 32)
        blocks = [struct.pack("II", (number == block) << bit, 0) for number in range((count + 31) // 32)]
        _ethtool(link, struct.pack("II", _SET_FEATURES, len(blocks)) + b"".join(blocks))


def _ethtool(link: str, question: bytes) -> bytes:
    buffer = ctypes.create_string_buffer(question, len(question))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        fcntl.ioctl(probe, _SIOCETHTOOL, struct.pack("16sP16x", os.fsencode(link), ctypes.addressof(buffer)))
    return buffer.raw
