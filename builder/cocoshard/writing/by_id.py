"""Placing by id, for `build`: the dataset becomes one source, and each shard has a range of ids."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base import VERSION
from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.joins import is_in
from cocoshard.base.options import SplitOptions
from cocoshard.base.packed import Texts
from cocoshard.base.problems import Note, Problems
from cocoshard.base.values import digest, dumps, id_text
from cocoshard.dataset.manifest import (
    Manifest,
    NextIds,
    Shard,
    checksum,
    class_counts,
    converted,
    encode_manifest,
)
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import covered_in, to_read_again
from cocoshard.rules.lasting import Rules
from cocoshard.rules.prepare import Prepared, prepare, with_curation
from cocoshard.rules.selecting import shrinking_notes
from cocoshard.rules.splits import missing_classes
from cocoshard.sources.files.cache import is_known_as_same, remember_as_same
from cocoshard.sources.source import ListedSource, Rows, Source, no_rows_error
from cocoshard.writing.cutting import cut_split, row_weights, shard_limit
from cocoshard.writing.guards import require_apart, require_nothing_added, require_splits_stay
from cocoshard.writing.ids import ids_after
from cocoshard.writing.notes import (
    forgotten_options,
    leak_notes,
    leak_problems,
    left_out_remarks,
    lost_file_notes,
    owned_rows,
)
from cocoshard.writing.output import Contents, Output
from cocoshard.writing.placing import Placing
from cocoshard.writing.shards import ShardPlan, ShardResult, Written

# Puts a subclass's rows in place of a source's own. It is given the dataset's last commit.
Subclassing: TypeAlias = Callable[[Prepared, Manifest | None, Note], Prepared]


class ById(Placing):
    def __init__(self, output: Output, listed: ListedSource, subclass: Subclassing | None) -> None:
        self._output, self._listed, self._subclass = output, listed, subclass
        self._decision, self._is_in_place = output.decision, output.decision is not None
        require_apart(listed, output.home, [])
        output.notes[:0] = listed.notes
        if listed.history:
            output.inherit(listed.history)
        # The rules that a source's rows have been through are not applied again.
        self._steps = () if self._is_in_place else output.rules.steps()
        if listed.dataset and not self._is_in_place:
            inherited = (rule.number for rule in output.rules.items if rule.is_inherited)
            self._steps = output.rules.without(inherited).steps()
            output.rules = output.rules.inheriting(Rules.of(listed.dataset))
        self._ruled = len(listed.options.curation if self._is_in_place else self._steps)
        if output.old and not self._is_in_place:
            require_nothing_added(output.old, is_copy=bool(listed.history))
            output.notes += forgotten_options(output.old.manifest.origin, listed)
        about = [VERSION, listed.fingerprint(), output.max_shard_size, repr(output.splitting)]
        self._fingerprint = digest([*about, *map(repr, output.rules.items)])

    @cached_property
    def _old_problems(self) -> Problems | None:
        """The last commit's problems, if all that its shards gave beside their files is whole.

        Otherwise every shard is encoded again to find that.
        """
        with suppress(DatasetError, MissingFileError):
            if (old := self._output.old) and old.stored_index is not None:
                old.contact_sheet()
                return old.stored_problems()
        return None

    def place(self) -> bool:
        output = self._output
        if self._is_unchanged():
            return False
        source = self._listed.read(output.old.manifest.origin if output.old else None)
        # Only several sources need the rows that a curation leaves out, which may be many.
        self._uncurated = source.rows if source.members else None
        source = source.with_history() if self._is_in_place else source
        prepared = prepare(source, output.splitting, output.old, output.rules, self._steps)
        if self._subclass:
            prepared = self._subclass(prepared, output.transaction.previous, output.notes.append)
        self._prepared, self.splits = prepared, prepared.splits
        self.problems = Problems.of(prepared.problems)
        return True

    def _is_unchanged(self) -> bool:
        output, previous = self._output, self._output.transaction.previous
        if previous is None or self._subclass or previous.origin.subclass:
            return False
        if self._decision:
            is_same = (
                not (self._decision.curation or self._decision.has_new_pictures)
                and self._listed.history == previous
                and previous.max_shard_size == output.max_shard_size
                and converted(previous.splitting, SplitOptions) == output.splitting
            )
        else:
            is_same = previous.fingerprint == self._fingerprint or is_known_as_same(
                checksum(encode_manifest(previous)), self._fingerprint
            )
        return is_same and output.is_whole() and self._old_problems is not None

    def sources(self) -> Iterator[tuple[ListedSource, Source]]:
        yield self._listed, self._prepared.source

    def plan(self) -> list[ShardPlan | ShardResult]:
        source = self._prepared.source
        plans = [plan for split in self.splits for plan in self._plan_split(split)]
        # A drawing could misread the columns that a subclass has changed.
        can_draw = not (source.origin.subclass and source.origin.subclass.changed_columns)
        plans[0] = plans[0].illustrating(source.tables if can_draw else {})
        old = {(s.split, s.label, s.key): s for s in self._old_shards}
        return [self._kept(old.get((p.split, p.label, p.key))) or p for p in plans]

    @property
    def _old_shards(self) -> Sequence[Shard]:
        return self._output.old.manifest.shards if self._output.old else ()

    def _plan_split(self, split: str) -> Iterator[ShardPlan]:
        output, prepared, source = self._output, self._prepared, self._prepared.source
        positions, previous = prepared.splits[split], output.transaction.previous
        old = {}
        if previous and previous.max_shard_size == output.max_shard_size:
            old = {shard.label: shard for shard in previous.shards if shard.split == split}
        ids = source.images.ids.take(positions)
        cuts = source.own_shards(positions, split, output.max_shard_size)
        if not cuts:
            # The ids of several sources' rows are in no order, and so give no ranges.
            has_ranges = not (source.members or (previous and previous.sources))
            limit = shard_limit(output.max_shard_size, prepared.class_names)
            weights = row_weights(source.images)[positions]
            cuts = cut_split(ids, weights, list(old.values()) if has_ranges else [], limit)
        indexing, features_key = prepared.indexing(), digest(prepared.features)
        for label, start, end in cuts:
            rows = prepared.rows(split, positions[start:end])
            key = rows.key()
            yield ShardPlan(
                split=split,
                label=label,
                first_id=ids[start],
                key=digest([key, features_key]) if key else "",
                arriving={None: rows},
                features=prepared.features,
                indexing=indexing,
                formats=output.formats,
                generation=output.transaction.generation,
            ).in_place_of(old.get(label), output.transaction)

    def _kept(self, shard: Shard | None) -> ShardResult | None:
        """A shard of the last commit that has a plan's key, if it can stay as it is."""
        if not (shard and shard.key) or self._old_problems is None:
            return None
        if not self._output.transaction.has_shard(shard, self._output.formats):
            return None
        return ShardResult(shard, self._old_problems.found_by(shard.key))

    def contents(self, written: Written) -> Contents:
        output, prepared, source = self._output, self._prepared, self._prepared.source
        old, curation, problems = output.old, source.options.curation, self.problems
        counts = class_counts(written.shards, prepared.class_names)
        problems.extend(missing_classes(counts, output.splitting, source.origin.files[0].path))
        for shard, found in zip(written.shards, written.problems, strict=True):
            # Those of several sources are found again when their source is, and not by a shard.
            problems.extend(found, None if source.members else shard.key)
        index, notes = written.index, list[str]()
        problems.extend(leak_problems(index, source.origin))
        if old and self._old_problems is not None and not (curation or output.rules.items):
            notes += lost_file_notes(old.row_index, index)
        contents = Contents(
            action=self._decision.action if self._decision else "build",
            written=written,
            features=prepared.features,
            origin=prepared.origin(
                [*prepared.notes, *shrinking_notes(curation, index), *leak_notes(index)],
                self._ruled,
            ),
            tables=source.tables,
            groups=prepared.groups,
            problems=problems,
            own_problems=problems,
            fingerprint=self._fingerprint,
            remarks=() if self._is_in_place else tuple(left_out_remarks(source.left_out)),
            notes=tuple(notes),
        )
        if source.members:
            return self._with_members(contents)
        if old and self._is_in_place:  # The ids of the rows that go are not given out again.
            return replace(contents, next_ids=old.manifest.next_ids or ids_after(old))
        return contents

    def _with_members(self, contents: Contents) -> Contents:
        """Keep the sources of a source that has several apart, so that the copy takes an `add`."""
        source, previous = self._prepared.source, self._output.transaction.previous
        old = self._output.old
        written, start, shards = contents.written, 0, []
        for shard in written.shards:
            part, start = written.index.slice(start, shard.rows), start + shard.rows
            names = {*owned_rows(part), *covered_in(part)}
            # No source has these keys, so one that is added again replaces all of its rows.
            keys = dict.fromkeys(sorted(names), shard.digest)
            shards.append(msgspec.structs.replace(shard, source_keys=keys))
        assert self._uncurated is not None
        overruled = _overruled(self._uncurated, written.index)
        members = tuple(
            msgspec.structs.replace(
                member,
                origin=with_curation(member.origin, source.options.curation, self._ruled),
                overruled=(*member.overruled, *overruled[member.name]),
            )
            for member in source.members
        )
        return replace(
            contents,
            written=replace(written, shards=tuple(shards)),
            fingerprint=previous.fingerprint
            if previous and self._is_in_place
            else self._fingerprint,
            sources=members if self._is_in_place else to_read_again(members, written.index),
            next_ids=NextIds.after([source.next_ids, previous.next_ids if previous else None]),
            text_columns=source.text_columns,
            covered_problems=old.covered_problems() if old and self._is_in_place else b"",
        )

    def require_rows(self, contents: Contents) -> None:
        if not len(contents.written.index):
            raise no_rows_error(self._listed.location, contents.problems)

    def require_no_loss(self, old: Dataset, contents: Contents) -> None:
        require_splits_stay(old, contents.written.index, contents.problems)

    def changes_nothing(self, contents: Contents) -> bool:
        """Whether a curation in place was done before, and has found nothing more to do."""
        output, old = self._output, self._output.old
        if not (old and self._is_in_place and output.is_whole() and output.rules == Rules.of(old)):
            return False
        new, had = contents.written.shards, self._old_shards
        return (
            [shard.all_files() for shard in new] == [shard.all_files() for shard in had]
            and contents.groups == old.groups()
            and dumps(contents.tables) == dumps(old.tables())
        )

    def committed(self, manifest: Manifest) -> None:
        if manifest is self._output.transaction.previous and not self._output.settings.dry_run:
            # The manifest keeps its old fingerprint, so this machine remembers the new one.
            remember_as_same(checksum(encode_manifest(manifest)), self._fingerprint)

    def earlier_findings(self, old: Dataset) -> tuple[Problems, Sequence[str]]:
        notes = leak_notes(old.row_index) if self._is_in_place else old.manifest.origin.notes
        return self._old_problems or Problems(), list(notes)


def _overruled(rows: Rows, index: pa.Table) -> dict[str, list[str]]:
    """By source, the hashes of its images that a curation removed for what a later source said."""
    found: dict[str, list[str]] = defaultdict(list)
    if len(index) == len(rows):
        return found
    claims, ids = rows.images.claims, Texts.of(map(id_text, rows.images.ids))
    assert claims is not None
    gone = np.flatnonzero(~is_in(ids.array, index["image_id"].cast(ids.array.type)))
    covered = claims["covered"].take(gone).to_pylist()
    for content, names in zip(rows.image_hashes(gone), covered, strict=True):
        for name in names or ():
            found[name].append(content.hex())
    return found
