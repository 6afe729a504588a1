"""COCO's run-length masks, between their list and compressed forms.

Not pycocotools, whose C code trusts its input and offers no way back to the list.
"""

from typing import Any

import numpy as np

from cocoshard.base.packed import Indices

MAX_RUN = 2**32 - 1
# A character carries five bits of a signed number, and a sixth that says more follow.
_SHIFTS = np.arange(0, 35, 5)


def compress(counts: Any) -> str:
    runs = np.array(counts, np.int64)
    runs[3:] = runs[3:] - runs[1:-2]
    bits = np.frexp(runs ^ (runs >> 63))[1]
    last = (bits - bits % 5)[:, None]
    characters = (((runs[:, None] >> _SHIFTS) & 31) + 48 + 32 * (last > _SHIFTS))[last >= _SHIFTS]
    return str(characters.astype(np.uint8).tobytes(), "ascii")


def decompress(text: str) -> Indices | None:
    """The runs, or None if the text is not compressed counts."""
    if not text:
        return np.zeros(0, np.int64)
    codes = np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int64) - 48
    if codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        return None
    ends = np.flatnonzero(codes < 32) + 1
    widths = np.diff(ends, prepend=0)
    if widths.max() > len(_SHIFTS):
        return None
    shifts = 5 * (np.arange(len(codes)) - np.repeat(ends - widths, widths))
    runs: Indices = np.add.reduceat((codes & 31) << shifts, ends - widths)
    runs -= (codes[ends - 1] >> 4 & 1) << 5 * widths
    runs[1::2] = np.cumsum(runs[1::2])
    runs[2::2] = np.cumsum(runs[2::2])
    return runs if runs.min() >= 0 else None


def runs_of(counts: str | list[int]) -> Indices | None:
    return decompress(counts) if isinstance(counts, str) else np.array(counts, np.int64)


def box_and_area(runs: Indices, height: int) -> tuple[list[float], float] | None:
    """The xywh box and the pixel count of a mask, whose runs go down the columns."""
    lengths = runs[1::2]
    last = (np.cumsum(runs)[1::2] - 1)[lengths > 0]
    if not len(last) or height <= 0:
        return None
    first = last + 1 - lengths[lengths > 0]
    left, right = int(first[0]) // height, int(last[-1]) // height
    if (first // height != last // height).any():
        top, bottom = 0, height - 1
    else:
        top, bottom = int((first % height).min()), int((last % height).max())
    box = (left, top, right - left + 1, bottom - top + 1)
    return [float(value) for value in box], float(lengths.sum())
