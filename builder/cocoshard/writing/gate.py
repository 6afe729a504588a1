"""What a source's own options and the dataset's rules let in of it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base.joins import is_in
from cocoshard.base.packed import Mask
from cocoshard.dataset.row_index import claimed_beyond
from cocoshard.rows.columns import ROW_COLUMNS
from cocoshard.rules.editing import Curator
from cocoshard.rules.image_hashes import ImageHashes
from cocoshard.rules.selecting import Ruling, curate_source, without_rows
from cocoshard.sources.pictureless import Pictureless
from cocoshard.sources.source import ListedSource, Source
from cocoshard.writing.before import Before
from cocoshard.writing.output import Output


class Admitted(NamedTuple):
    source: Source
    curators: tuple[Curator, ...]
    # How many of those, at the end, are rules.
    ruled: int
    # Whether its rows are the dataset's own, come back.
    is_echo: bool


class Gate:
    def __init__(
        self,
        output: Output,
        before: Before,
        hashes: ImageHashes,
        given: Mapping[str, ListedSource],
        known: Sequence[str],
    ) -> None:
        """`given` are the sources of this run, and `known` the classes that options may name."""
        self._output, self._before, self._hashes = output, before, hashes
        self._given, self._known = given, known

    def admit(
        self, name: str, whole: Source, class_names: Sequence[str], beside: Sequence[pa.Array]
    ) -> Admitted:
        """`beside` has the pictures that the other sources of the run bring."""
        rules, exports = self._output.rules, self._output.own_exports
        (files,) = self._hashes.of([whole.rows], with_copies=False)
        has_pictures = not isinstance(self._given[name], Pictureless)
        if has_pictures:
            is_alone = {*self._before.sources, *self._given} - self._before.lone_tables == {name}
            files = exports.look_at(whole, files, is_alone, self._output.version)
            self._hashes.remember(whole.rows, files)
        hashes = exports.originals(files)
        # YOLO's labels alone take the stored picture's size, which is no sign that they saw it.
        is_sized = has_pictures or whole.origin.format != "yolo"
        is_echo = exports.is_echo(name, whole, files if is_sized else hashes)
        gone = {row for row, split in rules.fates(whole.images, hashes).items() if not split}
        if (is_failing := rules.still_failing(whole, hashes)).any():
            is_failing &= ~is_in(hashes, self._before.index["image_hash"], *beside)
            gone.update(np.flatnonzero(is_failing).tolist())
        steps = list(rules.steps())
        for number, step in enumerate(steps if is_echo else ()):
            # An echo has had the renames. Such a name is that of a class again, as after a swap.
            renames = tuple(pair for pair in step.rename if pair[0] not in class_names)
            steps[number] = msgspec.structs.replace(step, rename=renames)
        has_our_sizes = is_echo or not hashes.equals(files)
        scales = partial(exports.box_scales, whole.images, files) if has_our_sizes else None
        have_passed = partial(self._have_passed, name, beside)
        ruling = Ruling(tuple(filter(None, steps)), name, have_passed, scales, has_pictures)
        source = without_rows(whole, gone)
        # The rules may have kept out the very images that have its objects.
        may_be_bare = len(self._given) > 1 or source is not whole
        source, curators = curate_source(source, self._known, None, may_be_bare, ruling)
        return Admitted(source, curators, len(ruling.steps), is_echo)

    def pictures(self, source: Source) -> pa.Array:
        (hashes,) = self._hashes.of([source.rows], with_copies=False)
        return self._output.own_exports.originals(hashes)

    def _have_passed(
        self, name: str, beside: Sequence[pa.Array], source: Source, tested: set[str]
    ) -> Mask:
        """Which rows are of images that the rules have judged by more than this source says."""
        index = self._before.index
        judged = index["image_hash"]
        if tested <= set(source.schema.names):
            tables = (self._before.sources[table] for table in self._before.lone_tables)
            silent = {name} | {
                t.name
                for t in tables
                if tested.isdisjoint((t.features | t.former_features).keys() - ROW_COLUMNS)
            }
            judged = judged.filter(claimed_beyond(index, silent))
        return is_in(self.pictures(source), judged, *beside)
