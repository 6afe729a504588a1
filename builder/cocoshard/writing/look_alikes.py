"""Finding images that are resized or re-encoded copies of one another, by small thumbnails."""

import io
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from cocoshard.base.packed import Indices

SHAPE = (16, 16, 3)
# A thumbnail's coarse form has the colour of each of 4 by 4 squares.
COARSE_BYTES = 48
# In levels of 255. A copy's thumbnail differs from its original's by rounding and little else.
_MOST_MEAN_GAP = 2.5
_MOST_GAP = 14
# Averaging brings two thumbnails no further apart, and rounding by one level at most, so no copy
# is further off than this. A picture with a shorter side than `_SHARP_SIDE` is off in proportion.
_MOST_COARSE_GAP = 4.5
_SHARP_SIDE = 48
# Images with less in them than this, such as blank frames, all look alike.
_LEAST_CONTRAST = 6.0
# A JPEG is decoded at a fraction of its size, but no smaller than this.
_DRAFT = (128, 128)
# The products of this many later and earlier thumbnails fit in a core's cache.
_TILE = (32, 4096)
# Of a coarse form, one colour of each square in turn.
_SIFTED = np.arange(16) * 3 + np.arange(16) % 3

Thumbnail: TypeAlias = npt.NDArray[np.uint8]
# A row for each thumbnail.
Coarse: TypeAlias = npt.NDArray[np.uint8]


def decode_thumbnail(data: bytes) -> Thumbnail | str:
    """The whole image, decoded and shrunk; or why Pillow cannot decode it."""
    from PIL import Image, ImageOps

    from cocoshard.drawing import in_colour

    # Bilinear, so that a shift of half a pixel changes little.
    size, method = SHAPE[:2], Image.Resampling.BILINEAR
    try:
        image: Image.Image = Image.open(io.BytesIO(data))
        if draft := image.draft(None, _DRAFT):
            image = image.resize(size, method, draft[1])
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(in_colour(image).resize(size, method))
    except Exception as error:  # Pillow's readers raise all sorts of errors on damaged files.
        return str(error) or type(error).__name__


def coarse(thumbnails: Sequence[Thumbnail]) -> Coarse:
    sums = np.array(thumbnails, np.uint8).reshape(-1, 4, 4, 4, 4, 3).sum((2, 4), np.uint16)
    return np.asarray((sums + 8) // 16, np.uint8).reshape(-1, COARSE_BYTES)


def near(
    later: Coarse, earlier: Coarse, sides: Indices | None = None
) -> Iterator[tuple[int, Indices]]:
    """For each of `later` that may be a copy, its position and those of its like, nearest first.

    With `sides`, the shorter side of each of `later`, copies of a few pixels are found too.
    """
    blur = np.ones(len(later)) if sides is None else np.maximum(1, _SHARP_SIDE / sides.clip(1))
    reach, most = (
        COARSE_BYTES * _MOST_COARSE_GAP * blur,
        COARSE_BYTES * (_MOST_COARSE_GAP * blur) ** 2,
    )
    # Two that are near are about as bright, so in that order only a stretch need be searched.
    own_sums, sums = (own.sum(1, np.int32) for own in (later, earlier))
    own_order, order = np.argsort(own_sums, kind="stable"), np.argsort(sums)
    sums = sums[order]
    firsts, ends = sums.searchsorted(own_sums - reach), sums.searchsorted(own_sums + reach, "right")
    # A distance over some of the values is no more than the whole one, and rules out most pairs.
    # With half of each square in a last column, one product ranks them all. These numbers are
    # small enough to be exact.
    ours, theirs = (np.ones((len(own), len(_SIFTED) + 1), np.float32) for own in (later, earlier))
    ours[:, :-1], theirs[:, :-1] = later[:, _SIFTED], earlier[:, _SIFTED][order]
    theirs[:, -1] = np.einsum("ij,ij->i", theirs[:, :-1], theirs[:, :-1]) / -2
    least = (((ours[:, :-1] ** 2).sum(1) - most) / 2).astype(np.float32)[:, None]
    for start in range(0, len(later), _TILE[0]):
        rows = own_order[start : start + _TILE[0]]
        span, tile, bounds = slice(firsts[rows].min(), ends[rows].max()), ours[rows], least[rows]
        is_close = np.empty((len(rows), len(stretch := theirs[span])), np.bool_)
        for first in range(0, len(stretch), _TILE[1]):
            columns = slice(first, first + _TILE[1])
            np.greater_equal(tile @ stretch[columns].T, bounds, out=is_close[:, columns])
        for place in np.flatnonzero(is_close.any(1)).tolist():
            row, found = int(rows[place]), np.sort(order[span][is_close[place]])
            gaps = earlier[found].astype(np.int32) - later[row]
            squares = np.einsum("ij,ij->i", gaps, gaps)
            if count := np.count_nonzero(squares <= most[row]):
                yield row, found[np.argsort(squares, kind="stable")[:count]]


def look_alikes(later: Sequence[Thumbnail], earlier: Sequence[Thumbnail]) -> dict[int, int]:
    """For each of `later` that is a copy of one of `earlier`, their positions."""
    found = {}
    for a, others in near(coarse(later), coarse(earlier)):
        copies = (b for b in sorted(others.tolist()) if is_copy(later[a], earlier[b]))
        if _contrast(later[a]) >= _LEAST_CONTRAST and (b := next(copies, None)) is not None:
            found[a] = b
    return dict(sorted(found.items()))


def is_copy(a: Thumbnail, b: Thumbnail) -> bool:
    gaps, contrast = a.astype(np.float64) - b, _contrast(a)
    return bool(
        np.abs(gaps).max() <= _MOST_GAP
        # In a faint image a small gap says more.
        and np.sqrt((gaps**2).mean()) <= min(_MOST_MEAN_GAP, contrast / 8)
        and min(contrast, _contrast(b)) >= _LEAST_CONTRAST
    )


def _contrast(thumbnail: Thumbnail) -> float:
    return float(thumbnail.std((0, 1)).max())
