"""A change to a dataset, and the one way from it to a commit. Every command that writes is one.

What only some changes need is imported where it is needed, since a small build is mostly imports.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from cocoshard.base.errors import SourceError
from cocoshard.base.joins import is_in
from cocoshard.base.options import Curation, PathLike, StorageOptions
from cocoshard.base.packed import end_step
from cocoshard.base.problems import Problems
from cocoshard.base.values import digest
from cocoshard.dataset.changes import Changes
from cocoshard.dataset.manifest import History, Manifest
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import claimed_beyond
from cocoshard.rows.arrays import InexactError
from cocoshard.sources.built import ListedDataset
from cocoshard.sources.files.tree import require_unchanged
from cocoshard.sources.source import ListedSource
from cocoshard.writing.by_id import ById, Subclassing
from cocoshard.writing.guards import (
    require_apart,
    require_decided,
    require_frozen_stay,
    require_outside,
)
from cocoshard.writing.output import Contents, Outcome, Output, Settings, change_output
from cocoshard.writing.placing import Placing
from cocoshard.writing.runners import write_shards

if TYPE_CHECKING:
    from cocoshard.rules.deciding import Decision
    from cocoshard.writing.by_hash import Put


@dataclass(frozen=True)
class Change:
    """What a command asks for. One with no field set keeps the rows, and applies the settings."""

    # Lists the sources that join the dataset's own, by name. They are placed by their images'
    # hashes. It is called with the dataset once that is open, so that a wrong bucket shows before
    # any long work.
    put: Callable[[Dataset | None], Mapping[str, Put]] | None = None
    # Lists one source that takes the place of all that the dataset has, and is placed by id.
    put_alone: Callable[[], ListedSource] | None = None
    # A `CocoBuilder` subclass that its rows go through.
    subclass: Subclassing | None = None
    # Makes or lifts rules, where that source is the dataset itself. By default its curation does.
    decide: Callable[[Dataset], Decision] | None = None
    # Whether to bring back an earlier version, and which; None is the one before the latest.
    restores: bool = False
    version: int | str | None = None
    # Gives the dataset's tags, as they are to be.
    tag: Callable[[Manifest], dict[str, int]] | None = None

    @classmethod
    def build(
        cls,
        list_source: Callable[[], ListedSource],
        subclass: Subclassing | None = None,
        decide: Callable[[Dataset], Decision] | None = None,
    ) -> Change:
        return cls(put_alone=list_source, subclass=subclass, decide=decide)


def apply(
    change: Change, location: PathLike, storage_options: StorageOptions, settings: Settings
) -> Outcome:
    """Make the change in one commit: on a disk, in a store or on the Hub."""
    work = partial(_apply, change)
    return change_output(location, storage_options, settings, work, bool(change.put))


def _apply(change: Change, output: Output) -> Outcome:
    placing: Placing | None = None
    if change.put:
        from cocoshard.writing.by_hash import ByHash

        given = change.put(output.old)
        shards = output.last.manifest.shards if output.last and output.settings.allow_loss else ()
        theirs = (s for s in shards if not s.source_keys or given.keys() & s.source_keys.keys())
        output.mend(file for shard in theirs for file in shard.all_files())
        placing = ByHash(output, given)
    elif change.put_alone:
        placing = _placing_alone(change, change.put_alone(), output)
    if placing and (outcome := _put(placing, output)):
        return outcome
    from cocoshard.writing.recommit import recommit, restore

    if placing:
        assert output.old is not None
        problems, notes = placing.earlier_findings(output.old)
        output.notes += notes
        return recommit(output, problems)
    if change.restores:
        return restore(output, change.version)
    summary = "write-state"
    if change.tag and output.last:
        output.tags, before = change.tag(output.last.manifest), output.tags
        names = "".join(output.tags.keys() ^ before.keys())
        summary = f"{'tag' if names in output.tags else 'untag'} {names}"
    return recommit(output, Problems(), summary)


def _placing_alone(change: Change, listed: ListedSource, output: Output) -> Placing:
    """A dataset that is its own source is curated in place, and gains rules by that."""
    last, allow_loss = output.last, output.settings.allow_loss
    if not (isinstance(listed, ListedDataset) and listed.is_at(output.home) and last):
        if last and allow_loss:  # What is damaged is then written again.
            output.transaction.check(last.manifest.files())
        if isinstance(listed, ListedDataset) and allow_loss:
            listed = replace(listed, opened=output.saved(listed.opened))
        return ById(output, listed, change.subclass)
    from cocoshard.rules.deciding import Decision, curating

    (curation,) = listed.options.curation or [Curation()]
    decide = change.decide or partial(curating, curation=curation)
    _mend_in_place(output, last, is_thorough=allow_loss or not (curation or change.decide))
    is_open = output.home is output.store and not output.is_repo and listed.history == last.manifest
    if output.old and (is_open or output.old is not last):  # Its row index is then read once.
        listed = replace(listed, opened=output.old)
    decision = decide(listed.opened)
    output.request = digest(repr(decision.curation)) if decision.curation else ""
    # A run that was stopped after its commit has been finished, and must not be done twice.
    if (
        output.transaction.found_unfinished
        and output.request
        and output.request == last.manifest.request
    ):
        decision = Decision(output.rules)
    output.decision = decision
    output.rules = decision.rules
    output.notes += decision.notes
    if decision.dropped_sources:
        from cocoshard.writing.by_hash import ByHash

        return ByHash(output, {}, decision.dropped_sources)
    options = replace(listed.options, curation=(decision.curation,) if decision.curation else ())
    return ById(output, replace(listed, options=options), change.subclass)


def _mend_in_place(output: Output, last: Dataset, is_thorough: bool) -> None:
    """Only --allow-loss gives up a lost file of the history, which may yet be put back."""
    manifest = last.manifest
    files = [*manifest.files(), *(manifest.history or History()).spares.values()]
    if output.settings.allow_loss:
        files = manifest.all_files()
    output.mend(files if is_thorough else ())
    output.accept_loss(output.lost, output.old)
    output.lost = output.lost.slice(0, 0)


def _put(placing: Placing, output: Output) -> Outcome | None:
    """Read, place, write and commit the sources. None if the dataset has them as they are."""
    if not placing.place():
        return None
    _check_before_writing(placing, output)
    end_step()
    output.transaction.lease.take()
    written = None
    while written is None:
        try:
            written = write_shards(output, placing.plan())
        except InexactError as error:  # Only the values show that a column must be text.
            placing.keep_as_text(error)
    contents = placing.contents(written)
    end_step()
    changes = output.compare(contents)
    _check_before_commit(placing, contents, changes, output)
    if placing.changes_nothing(contents):
        output.transaction.discard()
        return None
    end_step()
    outcome = output.commit(contents, changes)
    placing.committed(outcome.manifest)
    return outcome


def _check_before_writing(placing: Placing, output: Output) -> None:
    # A repo is made only now, so that a wrong source leaves no empty one behind.
    output.claim(may_create=not (output.settings.strict and placing.problems))
    output.require_no_problems(placing.problems)
    output.transaction.require_room(placing.splits, output.formats)
    for listed, source in placing.sources():
        require_outside(listed, output.home, source)
        if "arrow" in output.formats:
            require_apart(listed, output.home, placing.splits)


def _check_before_commit(
    placing: Placing, contents: Contents, changes: Changes, output: Output
) -> None:
    output.accept_loss(_still_lost(output.lost, contents.written.index, placing.names))
    try:
        output.require_no_problems(contents.own_problems)
        placing.require_rows(contents)
        require_decided(contents.written.overlaps, output.settings.allow_loss)
        require_frozen_stay(output, contents, changes)
        if output.old and not output.settings.allow_loss:
            placing.require_no_loss(output.old, contents)
    except SourceError:
        output.transaction.discard()  # What is refused is of no use to the next run.
        raise
    for _, source in placing.sources():
        require_unchanged(source.inputs)


def _still_lost(lost: pa.Table, index: pa.Table, given: Collection[str]) -> pa.Table:
    """The lost rows that a new row index lacks, or that a source has which was not given again."""
    is_back = is_in(lost["image_hash"], index["image_hash"])
    return lost.filter(~is_back | claimed_beyond(lost, [*given, None]))
