"""Xet's two upload formats, read far enough to put an uploaded file together again.

A xorb is a run of compressed chunks. A shard says which chunks of which xorbs make each file.
"""

import io
import struct

import pyarrow as pa

_RECORD = 48
_HAS_CHECKS, _HAS_SHA256 = 1 << 31, 1 << 30


def chunks_of(xorb):
    chunks, stream = [], io.BytesIO(xorb)
    # Some clients add a footer, which does not start with the chunks' version, 0.
    while (header := stream.read(8))[:1] == b"\0":
        stored, size = (int.from_bytes(header[n : n + 3], "little") for n in (1, 5))
        data, scheme = stream.read(stored), header[4]
        if scheme:
            data = pa.decompress(data, size, "lz4", asbytes=True)
        if scheme == 2:  # Every fourth byte was grouped before compressing.
            groups, data = io.BytesIO(data), bytearray(size)
            for n in range(4):
                data[n::4] = groups.read(len(range(n, size, 4)))
        chunks.append(bytes(data))
    return chunks


def files_of(shard, xorbs):
    """Each file's chunks. `xorbs` holds each xorb's, by the hash in its URL."""
    stream = io.BytesIO(shard[_RECORD:])
    while not (header := stream.read(_RECORD)).startswith(b"\xff" * 32):
        flags, count = struct.unpack_from("<II", header, 32)
        chunks = []
        for _ in range(count):
            *words, start, end = struct.unpack("<4Q8xII", stream.read(_RECORD))
            chunks += xorbs["".join(f"{word:016x}" for word in words)][start:end]
        stream.read(_RECORD * (count * bool(flags & _HAS_CHECKS) + bool(flags & _HAS_SHA256)))
        yield chunks
