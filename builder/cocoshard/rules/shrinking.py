"""`--max-side`: smaller, upright images, with all that is measured in their pixels.

The PNG that YOLO may need is made here too, since `add` repeats both to know an export again.
"""

import io
import posixpath
import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import xxhash

from cocoshard.base.errors import DatasetError
from cocoshard.base.text import shown
from cocoshard.base.values import Record
from cocoshard.dataset.features import IMAGE_COLUMNS
from cocoshard.rows.arrays import IMAGE, image_array, with_columns
from cocoshard.rows.coordinates import Scale
from cocoshard.rows.image_header import (
    DECODABLE_PIXELS,
    Header,
    ending_of,
    has_exif_orientation,
    has_same_shape,
    open_any_size,
    read_header,
)
from cocoshard.rows.records import RowExtra
from cocoshard.rows.restore import source_image
from cocoshard.rows.scaling import rescaled

_QUALITY = 90
# Ultralytics sees only images with these endings.
_SEEN_ENDINGS = ".avif .bmp .jp2 .jpeg .jpg .mpo .png .tif .tiff .webp".split()
# These hold one bit a pixel, and a shrunk scan is grey.
_FAX = ("group3", "group4", "tiff_ccitt", "tiff_raw_16")


def shrunk(
    batch: pa.RecordBatch, side: int, on_fault: Callable[[int, str], None]
) -> pa.RecordBatch:
    """Return the rows with no image larger than `side`.

    One that cannot be shrunk without loss stays whole, and `on_fault` is told its row and why.
    """
    sizes = list(zip(batch["width"].to_pylist(), batch["height"].to_pylist(), strict=True))
    if all(max(size) <= side for size in sizes):
        return batch
    files = batch["image"].field("bytes").to_pylist()
    extras, smaller = batch["extra"].to_pylist(), {}
    others = {
        field.name: batch[field.name].to_pylist()
        for field in batch.schema
        if field.name not in IMAGE_COLUMNS and str(IMAGE) in str(field.type)
    }
    for row, size in enumerate(sizes):
        if max(size) <= side:
            continue
        width, height = (max(1, round(length * side / max(size))) for length in size)
        try:
            small, scale = resized(files[row], (width, height)), Scale(size, (width, height))
            cells = {name: _shrunk_cell(own[row], scale) for name, own in others.items()}
        except Exception as error:  # Pillow's readers raise all sorts of errors.
            on_fault(row, str(error))
            continue
        for name, cell in cells.items():
            others[name][row] = cell
        extra = RowExtra.parse(extras[row])
        original = source_image(files[row], extra.exif)
        extra.original = extra.original or (len(original), xxhash.xxh3_128_hexdigest(original))
        extra.exif = None
        files[row], extras[row], smaller[row] = small, extra.encode(), (width, height)
    images = image_array(files, batch["image"].field("path").to_pylist())
    return rescaled(with_columns(batch, {"image": images, "extra": extras, **others}), smaller)


def _shrunk_cell(value: Any, scale: Scale) -> Any:
    """Another column's value, with the pictures that have the shape of the row's scaled like it."""
    if type(value) is list:
        return [_shrunk_cell(item, scale) for item in value]
    if type(value) is not dict:
        return value
    if list(value) != IMAGE.names:
        return {key: _shrunk_cell(item, scale) for key, item in value.items()}
    header = read_header(value["bytes"] or b"")
    if not (header and has_same_shape(header.displayed, scale.old)):
        return value
    sides = zip(header.displayed, scale.factors, strict=True)
    width, height = (max(1, round(side * factor)) for side, factor in sides)
    # It may be a mask or a depth map, whose values must not be blended.
    return value | {"bytes": resized(value["bytes"], (width, height), blends=False)}


def resized(data: bytes, size: tuple[int, int], blends: bool = True) -> bytes:
    """Return an image file in its own format, upright and of this size, with all of its bands."""
    from PIL import Image, ImageOps, ImageSequence

    image, header = open_any_size(data), read_header(data)
    form = "JPEG" if image.format == "MPO" else image.format
    options: Record = {"quality": _QUALITY} if form in ("JPEG", "WEBP", "AVIF") else {}
    if form == "JPEG":
        stored = size[::-1] if header and header.orientation > 4 else size
        # It decodes at a half, a quarter or an eighth of its size in a fraction of the time.
        box = (image.draft(None, stored) or (None, None))[1]
        image = ImageOps.exif_transpose(image.resize(stored, Image.Resampling.BICUBIC, box))
    else:
        whole, pages = image.size, list[Any]()
        for page in ImageSequence.Iterator(image):
            if pages and (form != "TIFF" or page.size != whole):
                raise ValueError("it is an animation, or its pages differ in size")
            _require_all_values(page, data)
            pages.append(_resized_page(ImageOps.exif_transpose(page), size, blends))
            if page.info.get("compression") in _FAX:
                options["compression"] = "tiff_lzw"
        image, *later = pages
        options |= {"save_all": True, "append_images": later} if later else {}
        if form == "WEBP":  # Or it would drop the colours of transparent pixels.
            options |= {"exact": True, "lossless": not blends}
    options |= {key: image.info[key] for key in ("exif", "icc_profile") if image.info.get(key)}
    image.save(file := io.BytesIO(), form, **options)
    if read_header(result := file.getvalue()) != Header(*size):
        raise ValueError("its orientation cannot be undone")
    return result


def _require_all_values(page: Any, data: bytes) -> None:
    """Require that Pillow decodes all that a page holds. It has only 8 bits for each colour."""
    bands, bits = len(page.getbands()), 8
    if page.width * page.height > DECODABLE_PIXELS:
        raise ValueError("it has too many pixels")
    if page.format == "TIFF":
        if page.tag_v2.get(277, 1) > bands:
            raise ValueError("it has a band that Pillow does not read")
        bits = max(page.tag_v2.get(258, [1]))
    elif page.format == "PNG":
        bits = data[24]
    elif page.format == "JPEG2000":
        bits = data[data.index(b"\xff\x4f\xff\x51") + 42] % 128 + 1
    elif page.format == "PPM" and page.tile[0][0] != "raw" and bands > 1:
        bits = page.tile[0][3][-1].bit_length()
    if bands > 1 and bits > 8:
        raise ValueError(f"its colours have {bits} bits, of which Pillow would keep 8")


def _resized_page(image: Any, size: tuple[int, int], blends: bool) -> Any:
    from PIL import Image

    if not blends:
        return image.resize(size, Image.Resampling.NEAREST)
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode in ("P", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif image.mode.startswith("I;16"):
        return image.convert("I").resize(size, Image.Resampling.BILINEAR).convert("I;16")
    if image.mode not in ("RGBA", "LA"):
        return image.resize(size, Image.Resampling.BICUBIC)
    # Pillow would weigh the colours by the last band, which may be infrared and not opacity.
    small = Image.merge(image.mode, [_resized_page(band, size, True) for band in image.split()])
    small.info = image.info
    return small


def trainable(path: str, data: bytes) -> tuple[str, bytes]:
    """Give a path and bytes with which Ultralytics sees an image as the dataset decodes it."""
    (stem, ending), name = posixpath.splitext(path), posixpath.basename(path)
    own = ending_of(data)
    # Ultralytics decodes with OpenCV, which turns only a JPEG, and only by its EXIF.
    header = None if own == ".jpg" and b"tiff:Orientation" not in data else read_header(data)
    is_turned = header is not None and header.orientation != 1
    is_turned = is_turned and not (own == ".jpg" and has_exif_orientation(data))
    if not is_turned and not re.match(rb"GIF|P[1-7fy]", data):
        if ending.lower() in _SEEN_ENDINGS:
            return path, data
        if own in _SEEN_ENDINGS:
            return stem + own, data
    from PIL import Image, ImageOps

    try:
        image, file = ImageOps.exif_transpose(Image.open(io.BytesIO(data))), io.BytesIO()
        (image if image.mode in ("RGBA", "L", "I;16") else image.convert("RGB")).save(file, "PNG")
    except Exception as error:  # Pillow's readers raise all sorts of errors on damaged files.
        raise DatasetError(
            f"The image {shown(name)} must become a PNG for YOLO, and cannot be decoded ({error}). "
            "Replace it in the source."
        ) from None
    return f"{stem}.png", file.getvalue()
