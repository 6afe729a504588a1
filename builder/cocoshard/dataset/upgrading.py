"""Formats 1 and 2, read as format 3: with curations in place as rules, and claims apart."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from cocoshard.base.options import Curation
from cocoshard.base.values import Record
from cocoshard.dataset.features import schema_of
from cocoshard.dataset.manifest import Manifest, Origin, Rule
from cocoshard.dataset.row_index import original_of
from cocoshard.rows.arrays import OBJECT_LISTS, rows_of, with_columns
from cocoshard.rows.claims import Claim, history_of, stubs_of, typed_row, without_picture
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.merged import to_merged, to_own
from cocoshard.rows.records import RowExtra


def upgraded(manifest: Manifest, predecessors: Iterable[Manifest]) -> Manifest:
    """Only the manifests before it, the latest first, tell a source's own option from a rule."""
    if manifest.rules is not None:
        return manifest
    lists = [origin.curation for origin in manifest.origins.values() if origin.curation]
    firsts = list(_first_steps_in_place(chain([manifest], predecessors))) if lists else []
    steps: list[Curation] = []
    for own in sorted(lists, key=len, reverse=True):
        steps += [step for step in (own if own[0] in firsts else own[1:]) if step not in steps]
    # The dropped classes were not recorded.
    lasting = (replace(without_merged_columns(step, manifest), classes=()) for step in steps)
    curations = (single for step in lasting for single in step.singly())
    rules = tuple(Rule(number, curation) for number, curation in enumerate(curations, 1))

    def counted(origin: Origin) -> Origin:
        has_own = bool(origin.curation) and origin.curation[0] not in firsts
        return replace(origin, ruled=len(origin.curation) - has_own)

    return replace(
        manifest,
        rules=rules,
        rules_made=len(rules),
        origin=counted(manifest.origin),
        sources=tuple(
            replace(
                own, origin=counted(own.origin), may_lack_claims=own is not manifest.sources[-1]
            )
            for own in manifest.sources
        ),
    )


def _first_steps_in_place(manifests: Iterable[Manifest]) -> Iterator[Curation]:
    """Curations that were done in place, though they may stand first in a source's list."""
    for manifest, earlier in pairwise(chain(manifests, [None])):
        assert manifest is not None
        steps = manifest.origin.curation
        if manifest.sources:
            yield from steps
        # Only a build in place gave a dataset of one source its `next_ids`.
        elif manifest.next_ids and (not earlier.origin.curation if earlier else len(steps) == 1):
            yield from steps[:1]


def without_merged_columns(step: Curation, manifest: Manifest) -> Curation:
    """Without the conditions that may be about the dataset's columns, and not a source's.

    A source that was taken out may be added again, and the ids that `add` gave out say nothing of
    images that are yet to come.
    """
    unusable = (SOURCE_NAME, "image_id") if manifest.sources else ()
    return replace(step, where=tuple(own for own in step.where if own.column not in unusable))


def has_inline_claims(index: pa.Table) -> bool:
    """Whether some of these rows still publish what earlier sources said, as format 2 did."""
    return bool(pc.any(pc.and_(index["covered"].is_valid(), index["borrowed"].is_null())).as_py())


def with_claims_apart(
    batch: pa.RecordBatch, features: Mapping[str, Record], class_names: Sequence[str]
) -> tuple[pa.RecordBatch, dict[int, str | None]]:
    """The rows without `covered` in their `extra`, and by position the claims that it held."""
    extras, histories = batch["extra"].to_pylist(), {}
    for row, text in enumerate(extras):
        if text and '"covered"' in text and (extra := RowExtra.parse(text)).covered:
            rows = list(_claimed_rows(batch.slice(row, 1), extra.covered, features))
            claims = [Claim.of(without_picture(own), n) for n, own in enumerate(rows[::-1], 1)]
            for claim in claims:  # What the latest source left blank stays so.
                claim.turns = {p: n for p, n in claim.turns.items() if p in claims[-1].turns}
            # The image was known by what the earliest source had made of it.
            stored = rows[0]["image"]["bytes"]
            originals = (original_of(RowExtra.parse(own["extra"]), stored) for own in rows[::-1])
            if not original_of(extra, stored) and (original := next(filter(None, originals), None)):
                extra.original = original[0], original[1].hex()
                claims[-1].row["extra"] = _without_covered(extra)
            extra.claims = stubs_of(claims, class_names)
            extras[row], histories[row] = _without_covered(extra), history_of(claims)
    return with_columns(batch, {"extra": extras}) if histories else batch, histories


def _without_covered(extra: RowExtra) -> str | None:
    return replace(extra, covered=None).encode()


def _claimed_rows(
    merged: pa.RecordBatch, covered: Sequence[Record], features: Mapping[str, Record]
) -> Iterator[Record]:
    """Each source's row of one image, the latest first. Each was kept as a difference."""
    (top,) = rows_of(merged)
    yield top | {"extra": _without_covered(RowExtra.parse(top["extra"]))}
    (own,) = rows_of(to_own(merged, schema_of(features[top[SOURCE_NAME]])))
    for entry in covered:
        own = {name: value for name, value in own.items() if name not in entry.get("drop", ())}
        for name, value in entry["row"].items():
            if name in (*OBJECT_LISTS, "image") and name in own:
                value = {k: v for k, v in (own[name] | value).items() if v is not None}
            own[name] = value
        schema = schema_of(features[entry["source"]])
        batch = pa.RecordBatch.from_pylist([typed_row(own, schema)], schema)
        ids = [top["image_id"]], [entry["ids"]]
        yield from rows_of(to_merged(batch, entry["source"], merged.schema, *ids))
