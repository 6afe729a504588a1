"""What a preview holds, whether it is of a source or of a dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cocoshard.base.problems import Problem
from cocoshard.base.values import Record
from cocoshard.drawing.legend import Legend
from cocoshard.gallery.scan import Scan


class Shown(NamedTuple):
    split: str
    row: Record


@dataclass(frozen=True)
class Contents:
    location: str
    is_dataset: bool
    legend: Legend
    rows: Mapping[str, int]
    # By split, then by class index: for all of a dataset, and for what was scanned of a source.
    classes: Mapping[str, Mapping[int, int]]
    problems: Sequence[Problem]
    scan: Scan
    count: int
    # Read as they are drawn, so that only a few pictures are held at their full size.
    shown: Iterator[Shown]
