"""What a change refuses to do: write into a source, or lose rows that exist nowhere else."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.errors import DatasetError, MissingFileError, SourceError, UsageError
from cocoshard.base.joins import is_in
from cocoshard.base.options import Curation
from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Problem, Problems
from cocoshard.base.text import counted, flag, listed, shown
from cocoshard.dataset import paths
from cocoshard.dataset.changes import Changes
from cocoshard.dataset.manifest import AddedSource
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.rows.claims import Overlap
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rules.lasting import Rules
from cocoshard.sources.built import real_url
from cocoshard.sources.source import ListedSource, Source
from cocoshard.storage.store import Store
from cocoshard.writing.output import Contents, Output
from cocoshard.writing.places import Arrival, Places

# The problems that cost an image its row though its source still lists it.
_LOSSES = (Code.MISSING_IMAGE, Code.AMBIGUOUS_IMAGE, Code.UNREADABLE_IMAGE, Code.UNREADABLE_PATH)
_LABEL_LOSSES = (Code.UNREADABLE_ANNOTATION, Code.UNLABELLED_IMAGE)


def require_apart(listed: ListedSource, store: Store, arrow_splits: Iterable[str] | None) -> None:
    """Refuse an output that writes in the source's folder. An export has None for its splits."""
    folders = [""] if arrow_splits is None else ["", paths.DATA, *arrow_splits]
    written = [real_url(store.locate(folder), store) for folder in folders]
    if listed.root_url and real_url(listed.root_url, store) in written:
        raise _in_the_source(store, "the source folder")


def require_outside(listed: ListedSource, store: Store, source: Source) -> None:
    """Refuse an output in a folder whose files are read. Elsewhere in the source is fine."""
    root, output = (
        real_url(url, store).replace(os.sep, "/") + "/" for url in (listed.root_url, store.url)
    )
    if listed.root_url and output.startswith(root):
        inside = output[len(root) :]
        for path in chain((e.path for e in source.inputs), source.images.paths):
            if path.startswith(inside):
                raise _in_the_source(store, f"the source folder that holds {path}")


def _in_the_source(store: Store, where: str) -> UsageError:
    return UsageError(
        f"The output {store.url} would write in {where}, and cocoshard never does. Choose "
        "another output, such as a new folder inside or beside the source."
    )


def require_nothing_added(old: Dataset | None, is_copy: bool) -> None:
    """Refuse to build over added sources. A copy may be made anew until one is added to it."""
    if old and old.manifest.sources and not (is_copy and old.manifest.fingerprint):
        names = listed((source.name for source in old.manifest.sources), 4)
        raise DatasetError(
            f"{old.store.url} was made with `cocoshard add`, and a build would replace all of its "
            f"sources ({names}). Use `cocoshard add` to add a source or to replace one, or build "
            "into a new folder."
        )


def require_splits_stay(old: Dataset, index: pa.Table, problems: Problems) -> None:
    """Refuse to lose over half of a split to files that the source should have, and does not.

    Rows that the source no longer lists go on purpose.
    """
    if not any(problems.having(_LOSSES)):
        return
    is_kept = pc.is_in(old.row_index["path"], index["path"].combine_chunks())
    gone = old.row_index.select(["split", "source_split"]).filter(pc.invert(is_kept))
    seen = set()
    with suppress(DatasetError, MissingFileError):
        if len(gone):
            seen = {(p.code, p.split, p.id or p.file) for p in old.problem_log().having(_LOSSES)}
    for split, count in old.manifest.rows().items():
        own = gone.filter(pc.equal(gone["split"], split))["source_split"]
        if 2 * len(own) <= count:
            continue
        sources = {None, *own.unique().to_pylist()}
        causes = [
            p
            for p in problems.having(_LOSSES)
            if p.split in sources and (p.code, p.split, p.id or p.file) not in seen
        ]
        lost = len(own) if any(p.split is None for p in causes) else min(len(own), len(causes))
        if 2 * lost > count:
            raise SourceError(
                f"The {split} split would lose {lost:,} of its {counted(count, 'row')}, so "
                f"nothing was changed. The first cause is in {causes[0]}. Mend the source, or go "
                "on with --allow-loss."
            )


def require_source_stays(
    old: Dataset,
    places: Places,
    arrival: Arrival,
    earlier: AddedSource,
    source: AddedSource,
    index: pa.Table,
    causes: Sequence[Problem],
) -> None:
    """Refuse a source that would lose much of what it said, as when two exports share a name.

    `index` is the next commit's, and `causes` are the problems that the dataset did not know.
    """
    name = arrival.name
    rows = np.flatnonzero(is_own := places.had(name))

    def owned_objects(rows: Indices) -> int:
        owned = rows[pc.equal(places.index[SOURCE_NAME].take(rows), name).to_numpy()]
        batches = StoredRows.of(old).take(owned).batches(["objects.id"])
        return sum(len(batch["objects"].field("id").flatten()) for batch in batches)

    # What a curation or a rule leaves out goes on purpose, so all is counted as before those.
    lost = places.index.select(["file_name", "image_hash"]).take(rows)
    lost = lost.filter(~is_in(lost["image_hash"], arrival.dropped_hashes))
    gone = lost["file_name"].filter(~is_in(lost["image_hash"], index["image_hash"])).to_pylist()
    lost_images, objects = len(lost) - int(is_own[arrival.places].sum()), source.objects or 0
    had_objects = None if earlier.has_unlisted_rows or arrival.keeps_unlisted else earlier.objects
    had_objects = owned_objects(rows) if had_objects is None else had_objects
    if arrival.keeps_unlisted:
        lost_images, objects = 0, objects + owned_objects(np.setdiff1d(rows, arrival.places))
    losses = (problem for problem in causes if problem.code in (*_LOSSES, *_LABEL_LOSSES))
    if gone and (cause := next(losses, None)):
        raise SourceError(
            f"{name} would lose {counted(len(gone), 'row')}, such as {shown(gone[0])}, and the "
            "dataset may hold the only copy, so nothing was changed. The first cause is in "
            f"{cause}. Mend the source, or go on with --allow-loss."
        )
    if 2 * lost_images > len(rows):
        example = f", such as {shown(gone[0])}" if gone else ""
        loss = f"lose {lost_images:,} of its {counted(len(rows), 'image')}{example}"
    elif 2 * objects < had_objects:
        loss = f"have {counted(objects, 'object')} in place of {had_objects:,}"
    else:
        return
    raise SourceError(
        f"The dataset has a source called {name} already, and that would {loss}, so nothing was "
        "changed. If this is another export, give it a name of its own: "
        f"{flag('--name', f'{name}-2')}. If it is meant to replace that one, go on with "
        "--allow-loss."
    )


def require_decided(overlaps: Sequence[Overlap], allow_loss: bool) -> None:
    """Refuse to lose annotations that a later source does not speak of, unless told to."""
    lines = []
    for found in overlaps:
        objects, images = counted(found.objects, "object"), counted(found.images, "image")
        where, names = f"on {images}, such as {shown(found.example)}", listed(sorted(found.names))
        if found.kind == "unknown" and not allow_loss:
            raise SourceError(
                f"Without {found.source}, the annotations of {found.other} would come back "
                f"{where}. "
                "The dataset does not have them, since a copy leaves them behind and a turned "
                f"picture cannot take them, so nothing was changed. Add {found.other} again first, "
                "or remove those images too with --allow-loss."
            )
        if found.kind == "everything":
            lines.append(
                f"{found.source} has no objects {where}, where {found.other} has {objects}."
            )
        elif found.kind == "classes":
            lines.append(
                f"{found.source} does not have the classes of {objects} of {found.other} ({names}) "
                f"{where}."
            )
        elif found.kind == "shapes":
            lines.append(
                f"{found.source} has no {names}, which {objects} of {found.other} have {where}."
            )
    if lines:
        raise SourceError(
            "\n".join(lines[:10]) + "\nThose would be lost, so nothing was changed. To keep them "
            "beside the new annotations, add --on-overlap merge; --on-overlap replace lets them go."
        )


def require_frozen_stay(output: Output, contents: Contents, changes: Changes) -> None:
    """Refuse to add to, change or remove a row of a frozen split. Renaming and erasing may."""
    if output.last is None:
        return
    # One that is frozen by this run, or in the dataset that this one copies, is not held yet.
    held = {
        r.split for r in Rules.of(output.last).items if r in output.rules.items and not r.pictures
    }
    held -= {r.split for r in output.rules.items if r.is_inherited and contents.action == "build"}
    curation = output.decision.curation if output.decision else Curation()
    is_renaming = bool(curation.rename) and curation == Curation(curation.rename)
    old, new = output.last.row_index, contents.written.index
    erased = pa.array([bytes.fromhex(own.content) for own in output.rules.erased], pa.binary(16))
    is_erased = pc.is_in(old["image_hash"].take(changes.removed), erased).to_numpy()
    for verb, index, rows in (
        ("add", new, np.concatenate([changes.added, changes.moved[:, 1]])),
        ("remove", old, np.concatenate([changes.removed[~is_erased], changes.moved[:, 0]])),
        ("change", old, changes.changed[: 0 if is_renaming else None, 0]),
    ):
        for split in filter(None, held):
            found = index.select(["split", "file_name"]).take(rows)
            if names := found.filter(pc.equal(found["split"], split))["file_name"].to_pylist():
                is_arriving = verb == "add" and contents.action.startswith("add")
                elsewhere = (
                    "To put new images elsewhere, give --to-split train. " if is_arriving else ""
                )
                raise SourceError(
                    f"The {split} split is frozen, and this would {verb} "
                    f"{counted(len(names), 'image')} there, such as {shown(names[0])}, so nothing "
                    f"was changed. {elsewhere}To allow that: cocoshard curate DATASET "
                    f"{flag('--unfreeze', split)}"
                )
