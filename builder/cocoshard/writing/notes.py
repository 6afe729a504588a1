"""What a change tells its user about rows that are not as they may expect."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.joins import is_in, tally
from cocoshard.base.options import SourceOptions
from cocoshard.base.problems import IDENTICAL, Code, Problem, StoredProblem, image_of
from cocoshard.base.text import counted, flag, listed, shown
from cocoshard.dataset.manifest import Origin, Shard, StoredSourceOptions, converted
from cocoshard.dataset.row_index import copies_across_splits, indexed_problem
from cocoshard.dataset.sources import covered_in
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.sources.source import ListedSource


def forgotten_options(origin: Origin, source: ListedSource) -> Iterator[str]:
    """A note on the options that a source's rows were made with, and that this run lacks."""
    options = source.options
    now = [*converted(options, StoredSourceOptions).flags()]
    now += (pair for step in options.curation for pair in step.concealed().flags())
    # Classes that one option renamed say nothing of another's.
    given = {name for name, _ in now} - {"rename"}
    # What a dataset has been through comes with its rows.
    applied = {*now, *(source.history.origin.flags() if source.history else ())}
    forgotten = [f[1] for f in origin.flags() if f[0] not in given and f not in applied]
    if forgotten:
        yield (
            f"The last build had {listed(forgotten)}, and this one does not. `build` does not "
            "remember source options: if that was not meant, build again with them."
        )


def leak_problems(index: pa.Table, origin: Origin | None = None) -> Iterator[Problem]:
    """The images that `train` shares with another split. `origin` is that of a lone source."""
    files = {file.split: file.path for file in reversed(origin.files if origin else ())}
    for copy, first in copies_across_splits(index):
        if "train" in (copy["split"], first["split"]):
            message = f"{shown(copy['path'])}{IDENTICAL}{shown(first['path'])} of {first['split']}"
            yield indexed_problem(Code.IMAGE_IN_TWO_SPLITS, copy, message, files)


def leak_notes(index: pa.Table) -> Iterator[str]:
    """A note on images that other splits share, as COCO's test and test-dev do on purpose."""
    pairs = copies_across_splits(index)
    copies = (pair for pair in pairs if all(row["split"] != "train" for row in pair))
    if first := next(copies, None):
        copy, original = (f"{shown(row['path'])} of {row['split']}" for row in first)
        yield (
            f"{counted(1 + sum(1 for _ in copies), 'image')} also in another split, such as "
            f"{copy}, which is identical to {original}. `cocoshard check` lists them all."
        )


def apart_from_covered(
    problems: list[StoredProblem], index: pa.Table
) -> tuple[list[StoredProblem], list[StoredProblem]]:
    """The problems that are shown, and those of rows that another source overrides."""
    sharing = set(covered_in(index))
    if not any(problem.source in sharing for problem, _ in problems):
        return problems, []
    ids = pc.coalesce(index["source_image_id"], index["image_id"])
    named = pa.array({p.image_id for p, _ in problems if p.source in sharing}, pa.string())
    columns = (
        own.filter(is_in(ids, named)) for own in (index["source_split"], ids, index[SOURCE_NAME])
    )
    owned = set(zip(*(own.to_pylist() for own in columns), strict=True))
    visible: list[StoredProblem] = []
    covered: list[StoredProblem] = []
    for problem, key in problems:
        image = image_of(problem)
        is_covered = problem.source in sharing and image is not None and image not in owned
        (covered if is_covered else visible).append((problem, key))
    return visible, covered


def lost_file_notes(old: pa.Table, new: pa.Table) -> Iterator[str]:
    """What two row indexes show of image files that a rebuilt dataset no longer has."""
    if old["path"].equals(new["path"]):
        return
    lost = old.filter(pc.invert(pc.is_in(old["path"], new["path"].combine_chunks())))
    # A folder of the same names may have taken a lost one's place.
    keys = ["source_split", "file_name", "path", "image_hash"]
    before = {
        (split, name): rest
        for split, name, *rest in zip(*lost.select(keys).to_pydict().values(), strict=True)
    }
    namesakes, changed = (
        new.filter(pc.is_in(new["file_name"], lost["file_name"].combine_chunks())),
        [],
    )
    for split, name, path, content in zip(
        *namesakes.select(keys).to_pydict().values(), strict=True
    ):
        old_path, old_content = before.get((split, name), (path, content))
        if old_content != content:
            changed.append(f"{shown(path)} in place of {shown(old_path)}")
    if changed:
        yield (
            f"{counted(len(changed), 'row')} now took another image from another place, such as "
            f"{changed[0]}. If the first is lost, bring it back and build again."
        )
    # A split's folder takes its annotations with it, so nothing is left to call missing.
    splits = new["source_split"].unique().to_pylist()
    gone = Counter(split for split in lost["source_split"].to_pylist() if split not in splits)
    for split, count in gone.items():
        yield f"The source no longer has the {split} split, so {counted(count, 'row')} went."


def dead_class_notes(
    options: SourceOptions, names: Sequence[str], old: Sequence[Shard], new: Sequence[Shard]
) -> Iterator[str]:
    """A note for each class that a `--rename` emptied. It stays, since `add` moves no index."""
    had, has = ({names[i] for s in shards for i in s.classes} for shards in (old, new))
    for name, other in (pair for step in options.curation for pair in step.rename):
        if name in had - has:
            yield (
                f"The class {shown(name)} has no objects now, and keeps its index. To remove it, "
                "which renumbers the classes after it: cocoshard curate DATASET "
                f"{flag('--rename', f'{name}={other}')}"
            )


def owned_rows(index: pa.Table) -> Counter[str]:
    """How many rows have each source's annotations."""
    return tally(index[SOURCE_NAME])


def left_out_remarks(counts: Mapping[str, int]) -> Iterator[str]:
    """A phrase for the summary, on the images and objects that the rules kept out."""
    if found := [
        counted(counts[noun], noun[:-1]) for noun in ("images", "objects") if counts[noun]
    ]:
        yield f"the rules left out {' and '.join(found)}"
