"""Switching off an image's EXIF orientation by changing a few bytes, and switching it back on."""

import re
import zlib
from itertools import islice
from typing import TypeAlias

from cocoshard.coco.picture import PNG_SIGNATURE, Header, png_chunks, read_header

# Offsets into the file, each with the bytes that the source has there, in hex.
Edits: TypeAlias = list[tuple[int, str]]

# The orientation's value in a TIFF directory entry (as a short or a long, in either byte order,
# classic or BigTIFF), or in XMP. Every container that has EXIF uses these.
_ORIENTATION = re.compile(
    rb"\x12\x01[\x03\x04]\x00\x01\x00\x00\x00(?:\x00{4})?([\x02-\x08])"
    rb"|\x01\x12\x00\x03(?:\x00{4})?\x00\x00\x00\x01\x00([\x02-\x08])"
    rb"|\x01\x12\x00\x04(?:\x00{4})?\x00\x00\x00\x01\x00\x00\x00([\x02-\x08])"
    rb"|tiff:Orientation(?:=\"|>)([2-8])"
)


def without_orientation(data: bytes, header: Header) -> tuple[bytes, Edits] | None:
    """The image with orientation 1, or None if its tag is not where bytes can be changed."""
    for match in islice(_ORIENTATION.finditer(data), 8):
        offset = match.start(match.lastindex or 0)
        changed = bytearray(data)
        changed[offset] = 1 if data[offset] <= 8 else ord("1")
        edits = [(offset, data[offset : offset + 1].hex())]
        for _, start, end in png_chunks(data) if data.startswith(PNG_SIGNATURE) else ():
            if start <= offset < end <= len(data) - 4:
                changed[end : end + 4] = zlib.crc32(changed[start - 4 : end]).to_bytes(4, "big")
                edits.append((end, data[end : end + 4].hex()))
        # A match may be a thumbnail's tag, or chance: only reading the result tells.
        if read_header(result := bytes(changed)) == header._replace(orientation=1):
            return result, edits
    return None


def with_orientation(data: bytes, edits: Edits) -> bytes:
    restored = bytearray(data)
    for offset, original in edits:
        restored[offset : offset + len(original) // 2] = bytes.fromhex(original)
    return bytes(restored)
