"""Values as trainers hold them."""

from collections.abc import Mapping
from typing import Any

from cocoshard.base.values import is_int_text
from cocoshard.coco.images import derived_id


def plain(value: Any) -> Any:
    """Arrays and tensors of any library, at any depth, as Python's lists and numbers."""
    if type(value) in (int, float, str) or value is None:
        return value
    if hasattr(value, "tolist"):
        # Only an array of objects, such as ragged polygons, can have more arrays in it.
        is_ragged = getattr(getattr(value, "dtype", None), "kind", "") == "O"
        return plain(value.tolist()) if is_ragged else value.tolist()
    if hasattr(value, "numpy"):
        return plain(value.numpy())
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def id_number(image_id: int | str) -> int:
    """An image's id as a tensor can hold it."""
    if isinstance(image_id, str):
        return int(image_id) if is_int_text(image_id) else derived_id(image_id)
    return image_id
