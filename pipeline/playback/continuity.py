"""Continuity counters that run on from one MPEG-TS segment to the next, as RFC 8216 asks in section 3.

Segments are made apart and in any order. So each gets a multiple of 16 packets of every PID, counted from 0.
"""

from collections import Counter, defaultdict

_PACKET_BYTES, _HEADER_BYTES = 188, 4
_COUNTER_VALUES = 16
_STARTS_UNIT, _HAS_ADAPTATION_FIELD, _HAS_PAYLOAD = 0x40, 0x20, 0x10
# FFmpeg's PAT, SDT and PMT. Each fits one packet.
_TABLE_PIDS = (0, 0x11, 0x1000)


def with_whole_counter_cycles(segment: bytes) -> bytes:
    """Return a segment of FFmpeg's with the same content, and counters that begin at 0 and end at 15."""
    packets = [segment[start : start + _PACKET_BYTES] for start in range(0, len(segment), _PACKET_BYTES)]
    numbers_by_pid = defaultdict(list)
    for number, packet in enumerate(packets):
        if packet[3] & _HAS_PAYLOAD:  # no other packet is counted
            numbers_by_pid[_pid(packet)].append(number)
    for pid, numbers in numbers_by_pid.items():
        if missing := -len(numbers) % _COUNTER_VALUES:
            fullest = min(numbers, key=lambda number: _payload_start(packets[number]))
            packet = packets[fullest]
            packets[fullest] = packet * (1 + missing) if pid in _TABLE_PIDS else _split(packet, missing)
    data, counts = bytearray().join(packets), Counter[int]()
    for start in range(0, len(data), _PACKET_BYTES):
        pid, flags = _pid(data[start : start + _HEADER_BYTES]), data[start + 3]
        counts[pid] += bool(flags & _HAS_PAYLOAD)
        data[start + 3] = flags & 0xF0 | (counts[pid] - 1) % _COUNTER_VALUES
    return bytes(data)


def _pid(packet: bytes | bytearray) -> int:
    return int.from_bytes(packet[1:3]) & 0x1FFF


def _payload_start(packet: bytes) -> int:
    return _HEADER_BYTES + (1 + packet[_HEADER_BYTES] if packet[3] & _HAS_ADAPTATION_FIELD else 0)


def _split(packet: bytes, count: int) -> bytes:
    """Move each of a packet's last `count` bytes into a packet of its own."""
    start = _payload_start(packet)
    first = _stuffed(packet[:3], packet[_HEADER_BYTES + 1 : start], packet[start:-count])
    continuing = bytes([packet[0], packet[1] & ~_STARTS_UNIT, packet[2]])
    return first + b"".join(_stuffed(continuing, b"", bytes([byte])) for byte in packet[-count:])


def _stuffed(front: bytes, adaptation_field: bytes, payload: bytes) -> bytes:
    """Make a packet from its first three bytes and a short payload. The adaptation field takes up the rest."""
    length = _PACKET_BYTES - _HEADER_BYTES - 1 - len(payload)
    field = (adaptation_field or b"\0").ljust(length, b"\xff")[:length]
    return front + bytes([_HAS_ADAPTATION_FIELD | _HAS_PAYLOAD, length]) + field + payload
