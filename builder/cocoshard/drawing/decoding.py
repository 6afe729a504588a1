"""Small copies of a row's pictures, as `datasets` would show them."""

import io

import numpy as np
from PIL import Image, ImageOps

from cocoshard.coco.picture import read_header
from cocoshard.coco.records import Indices

# Just under the size at which Pillow warns.
MOST_PIXELS = 89_000_000


def thumbnail(data: bytes, size: tuple[int, int], most_pixels: int) -> Image.Image | None:
    """None if the file is damaged, or if more than `most_pixels` would have to be decoded."""
    try:
        if (image := _decoded(data, most_pixels, size)) is None:
            return None
        small = _in_colour(image).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
        small.info = {}  # Or the file's comment would be saved with it.
        return small
    except Exception:  # Pillow's readers raise all sorts of errors on damaged files.
        return None


def segment_ids(data: bytes, size: tuple[int, int], most_pixels: int) -> Indices | None:
    """The id at each pixel of a panoptic PNG."""
    try:
        if (image := _decoded(data, most_pixels, None)) is None:
            return None
        small = image.resize(size, Image.Resampling.NEAREST)
        if small.mode == "L" or small.mode.startswith("I"):
            return np.asarray(small).astype(np.int64)
        ids: Indices = np.asarray(small.convert("RGB")) @ np.array([1, 1 << 8, 1 << 16])
        return ids
    except Exception:
        return None


def _decoded(data: bytes, most_pixels: int, draft: tuple[int, int] | None) -> Image.Image | None:
    header = read_header(data)
    if header is None or header.width * header.height > MOST_PIXELS:
        return None
    image = Image.open(io.BytesIO(data))
    if draft:
        image.draft(None, (draft[1], draft[0]) if header.orientation > 4 else draft)
    if image.width * image.height > most_pixels:
        return None
    image.load()
    return (ImageOps.exif_transpose(image) or image) if header.orientation != 1 else image


def _in_colour(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # Thermal and medical pictures use a small part of their range, and would clip to white.
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        values -= values.min()
        image = Image.fromarray((values * (255 / (values.max() or 1))).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
