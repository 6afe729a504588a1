"""Committing a version's rows again as they are: the latest with other settings, or an earlier."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec

from cocoshard.base.errors import DamageError, DatasetError, MissingFileError
from cocoshard.base.problems import Problems
from cocoshard.base.progress import progress
from cocoshard.base.text import counted, listed
from cocoshard.base.values import without
from cocoshard.base.workers import map_ahead
from cocoshard.dataset import paths
from cocoshard.dataset.changes import Changes, compare, differences
from cocoshard.dataset.integrity import require_whole
from cocoshard.dataset.manifest import COPIES, THUMBNAILS, File, Format, Manifest, NextIds, Shard
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import SCHEMA
from cocoshard.dataset.shards import measure, write_batches
from cocoshard.rules.lasting import Rules
from cocoshard.storage.faults import explained
from cocoshard.writing.output import Outcome, Output

# How many shards are copied at a time.
_THREADS = 4


def recommit(output: Output, problems: Problems, summary: str | None = None) -> Outcome:
    """Keep the rows, and commit only if the settings ask for something new, such as a format."""
    old = output.old
    assert old is not None
    output.require_no_problems(problems)
    changes = _no_changes(old.manifest)
    manifest = msgspec.structs.replace(old.manifest, restored=None, **output.remembered())
    if set(Rules.of(old).items) - set(output.rules.items):
        # What a lifted rule kept out comes with the next add, so no source counts as unchanged.
        sources = tuple(msgspec.structs.replace(s, fingerprint="") for s in manifest.sources)
        manifest = msgspec.structs.replace(manifest, sources=sources)
    action = f"{output.decision.action}: " if output.decision else ""
    manifest = msgspec.structs.replace(manifest, summary=summary or action + changes.summary())
    return _commit(output, old, manifest, changes, problems)


def restore(output: Output, revision: int | str | None) -> Outcome:
    """Bring back a version; with no number or tag, the one before the latest."""
    latest = output.old
    # A restore that was stopped is run again to finish it, and must not undo itself.
    is_rerun = revision is None and output.transaction.found_unfinished
    number = output.tags.get(revision) if isinstance(revision, str) else revision
    if latest and latest.manifest.restored and (is_rerun or number == latest.manifest.restored):
        outcome = output.finish(latest.manifest, _no_changes(latest.manifest), Problems(), 0)
        return replace(outcome, restored=latest.manifest.restored)
    earlier = output.version(revision)
    assert latest is not None
    if output.settings.allow_loss:
        output.transaction.check(latest.manifest.files())
        earlier = output.saved(earlier)
    now, then = latest.manifest, earlier.manifest
    rules = Rules.of(earlier)
    # Only a repo's history can still have such a version.
    if output.is_repo and output.rules.erased.keys() - rules.erased.keys():
        raise DatasetError(
            f"Version {then.generation} is from before an erasure, so it cannot be restored."
        )
    output.rules = replace(rules, made=max(now.rules_made, then.rules_made))
    changes = replace(differences(latest, earlier), remarks=tuple(_rule_remarks(now, then)))
    manifest = msgspec.structs.replace(
        then,
        formats=tuple(sorted({*now.formats, *then.formats}, reverse=True)),
        keep=now.keep,
        tags=now.tags,
        request="",
        # An id that the undone versions gave out is not given again.
        next_ids=NextIds.after([then.next_ids, now.next_ids]),
        summary=f"restore {then.generation}: {changes.summary()}",
        restored=then.generation,
        **output.rules.fields(),
    )
    output.claim(may_create=False)
    try:
        outcome = _commit(output, earlier, manifest, changes, Problems())
    except DamageError as error:
        output.transaction.discard()
        raise DatasetError(
            f"Version {then.generation} cannot be restored whole, so nothing was changed. "
            f"--allow-loss brings back every row of it that is whole. {error}"
        ) from None
    if revision is None and now.restored:
        hint = "This undid the last restore. To go further back, give --version; see `info`."
        outcome = replace(outcome, notes=(*outcome.notes, hint))
    return replace(outcome, restored=then.generation)


def _rule_remarks(now: Manifest, then: Manifest) -> Iterator[str]:
    """Phrases for the rules that a restore lifts or brings back, since no row may show that."""
    for verb, own, others in (("lifted", now, then), ("back", then, now)):
        if rules := [str(rule) for rule in own.rules or () if rule not in (others.rules or ())]:
            yield f"{counted(len(rules), 'rule')} {verb}: {listed(rules, 4)}"


def _no_changes(manifest: Manifest) -> Changes:
    return compare(SCHEMA.empty_table(), SCHEMA.empty_table(), None, manifest.features)


def _commit(
    output: Output, version: Dataset, manifest: Manifest, changes: Changes, problems: Problems
) -> Outcome:
    """Commit a manifest that has this version's rows, after staging the files that it lacks."""
    transaction = output.transaction
    assert transaction.previous is not None
    transaction.require_room(manifest.splits(), manifest.formats)
    current = {(s.split, s.label, s.digest): s.files for s in transaction.previous.shards}

    def in_place(shard: Shard) -> dict[Format, File]:
        files = current.get((shard.split, shard.label, shard.digest), {})
        return {form: file for form, file in files.items() if transaction.is_in_place(file)}

    def completed(shard: Shard) -> Shard:
        if shard not in lacking:
            return msgspec.structs.replace(shard, files=in_place(shard))
        files = {
            form: in_place(shard).get(form) or _stage(output, version, shard, form)
            for form in manifest.formats
        }
        advance(shard.rows)
        return msgspec.structs.replace(shard, files=files)

    lacking = [s for s in manifest.shards if s.rows and len(in_place(s)) < len(manifest.formats)]
    is_earlier = version is not output.last
    if lacking or is_earlier:
        transaction.lease.take()
    with progress("Copying", sum(shard.rows for shard in lacking)) as advance:
        shards = tuple(map_ahead(completed, manifest.shards, _THREADS))
    manifest = msgspec.structs.replace(
        manifest,
        generation=transaction.generation,
        shards=tuple(_with_claims(output, version, shard) for shard in shards),
        attachments=_attachments(output, version),
    )
    index = version.row_index if is_earlier else None
    return output.finish(manifest, changes, problems, len(lacking), index)


def _attachments(output: Output, version: Dataset) -> dict[str, File]:
    """A version's attachments, in place or staged. Those that no row depends on may be lost."""
    transaction, found = output.transaction, without(version.manifest.attachments, ["pictures"])
    if version is output.last and all(map(transaction.is_in_place, found.values())):
        return found | output.attach_pictures()
    files = {"problems": transaction.attach("problems", "jsonl", b"")}
    for kind, file in found.items():
        if not kind.startswith(("rows", COPIES, THUMBNAILS)):
            with suppress(*(() if kind == "tables" else (DatasetError, MissingFileError))):
                data = version.attachment(kind)
                files[kind] = transaction.attach(kind, file.path.rpartition(".")[2], data)
    return files | output.attach_for(version.row_index)


def _with_claims(output: Output, version: Dataset, shard: Shard) -> Shard:
    """A version's shard with its claims at hand, or without them if they are lost."""
    file, transaction = shard.claims, output.transaction
    assert transaction.previous is not None
    if file is None or (transaction.is_in_place(file) and file in transaction.previous.files()):
        return shard
    copy = None
    with suppress(DatasetError, MissingFileError):
        name = partial(paths.attachment_path, "claims", "history", transaction.generation)
        copy = output.stage_copy(version, file, name)
    return msgspec.structs.replace(shard, claims=copy)


def _stage(output: Output, version: Dataset, shard: Shard, form: Format) -> File:
    """Stage a version's shard in one format, under a new name: a slow run may delete the old."""
    transaction, store = output.transaction, output.store
    path = paths.shard_path(form, shard.split, shard.label, transaction.generation, shard.digest)
    if version is not output.last and (file := shard.files.get(form)):
        return output.stage_copy(version, file, lambda _: path)
    # A copy of a damaged file would get a checksum that vouches for the damage.
    require_whole(version.store, shard.files[version.manifest.main_format])
    with store.workspace(paths.staging_folder(transaction.generation)) as folder:
        local = os.path.join(folder, form)
        with explained("write", store.locate(path)):
            write_batches(form, local, version.schema(), version.batches(shard))
            with open(local, "rb") as written:
                copy = File(path, *measure(written))
        transaction.put(local, copy)
    return copy
