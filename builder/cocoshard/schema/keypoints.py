"""An object's `keypoints` and `num_keypoints`."""

from cocoshard.base.values import Record
from cocoshard.schema.fields import INT, Field, Float, to_floats
from cocoshard.schema.masks import box_around, flatten_numbers

FIELDS = {
    "keypoints": Field(list[Float], lambda value: to_floats(value) or flatten_numbers(value)),
    "num_keypoints": INT,
}


def is_implied(record: Record) -> bool:
    """Whether the columns alone give back the record's two keys, or their absence."""
    if "keypoints" in record:
        return bool(record["keypoints"]) and "num_keypoints" in record
    return "num_keypoints" not in record


def settle(cell: Record) -> None:
    """Make an object what the columns imply: both keys, or neither if it has no keypoints."""
    if points := cell.get("keypoints"):
        if "num_keypoints" not in cell:
            cell["num_keypoints"] = sum(visibility > 0 for visibility in points[2::3])
    else:
        cell.pop("keypoints", None)
        cell.pop("num_keypoints", None)


def box_of(points: list[float]) -> list[float] | None:
    labelled = [start for start in range(0, len(points) - 2, 3) if points[start + 2] > 0]
    if not labelled:
        return None
    return box_around([points[i] for i in labelled], [points[i + 1] for i in labelled])
