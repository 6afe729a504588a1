"""How each class is drawn: its name, its colour and its skeleton."""

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cocoshard.base.values import Record
from cocoshard.coco.labels import declared_categories, name_of

Colour: TypeAlias = tuple[int, int, int]
Bones: TypeAlias = list[tuple[int, int]]

_GOLDEN_TURN = 0.381966


@dataclass(frozen=True)
class Legend:
    names: Sequence[str]
    # By class name: the keypoints to join, counted from 0.
    skeletons: Mapping[str, Bones]
    # Panoptic classes such as sky, round which a box would say nothing.
    stuff: frozenset[str]

    @classmethod
    def of(cls, names: Sequence[str], tables: Mapping[str, Record]) -> "Legend":
        """`tables` holds each source file's `categories` and other tables."""
        skeletons: dict[str, Bones] = {}
        stuff = set()
        for file_tables in tables.values():
            for category_id, category in declared_categories(file_tables):
                name = name_of(category_id, category)
                if bones := _bones(category):
                    skeletons.setdefault(name, bones)
                if category.get("isthing") == 0:
                    stuff.add(name)
        return cls(names, skeletons, frozenset(stuff))


def colour_of(label: int) -> Colour:
    """Neighbouring classes are far apart in hue, and all are light enough for black text."""
    hue, lightness = (0.47 + label * _GOLDEN_TURN) % 1, (0.58, 0.7, 0.64)[label % 3]
    red, green, blue = colorsys.hls_to_rgb(hue, lightness + 0.08 * (0.6 < hue < 0.78), 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)


def _bones(category: Record) -> Bones:
    skeleton, names = category.get("skeleton"), category.get("keypoints")
    if type(skeleton) is not list:
        return []
    pairs = [pair for pair in skeleton if type(pair) is list and len(pair) == 2]
    numbered = [(a, b) for a, b in pairs if type(a) is type(b) is int and min(a, b) >= 0]
    # COCO counts from 1, and some tools from 0.
    first = 0 if any(0 in pair for pair in numbered) else 1
    known = names if type(names) is list else []
    named = [(a, b) for a, b in pairs if type(a) is str and a in known and b in known]
    return [(a - first, b - first) for a, b in numbered] + [
        (known.index(a), known.index(b)) for a, b in named
    ]
