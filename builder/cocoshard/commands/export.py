"""`cocoshard export`."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from typing_extensions import Unpack

from cocoshard.base.errors import UsageError
from cocoshard.base.options import (
    AnySource,
    Curation,
    Layout,
    PathLike,
    ReadKeywords,
    SourceOptions,
    StorageOptions,
    YoloTask,
    choices_of,
    require_choice,
    takes_options,
    worker_count,
)
from cocoshard.base.problems import Problem, count_by_code
from cocoshard.base.process import TempFolder
from cocoshard.base.progress import silenced
from cocoshard.base.workers import workers as pool_of
from cocoshard.dataset.opening import open_dataset
from cocoshard.exporting.destination import Destination
from cocoshard.exporting.export import LAYOUTS, Export
from cocoshard.sources.opening import open_source
from cocoshard.storage.faults import explained
from cocoshard.storage.locations import open_store
from cocoshard.writing.guards import require_apart


@dataclass(frozen=True)
class ExportResult:
    """What `export` did.

    Attributes:
        dest: Where the files are.
        rows: The number of images exported from each split.
        files: The number of JSON files, images, masks and tables in the export.
        notes: Advice, which fails nothing.
        counts: For YOLO: the `objects` that were written, and how many of each kind were left
            out or changed, such as `crowds` and `clipped`.
        problems: The number of problems with each code, in a source that was read for this.
        details: Every problem. Not in `--json`.

    Example:
        >>> cocoshard.export("out", "restored").rows
        {'train': 24, 'validation': 8, 'test': 8}
    """

    dest: str
    rows: dict[str, int]
    files: int
    notes: tuple[str, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)
    problems: dict[str, int] = field(default_factory=dict)
    details: tuple[Problem, ...] = field(default=(), repr=False)


@takes_options
def export(
    dataset: AnySource,
    dest: PathLike,
    *,
    layout: Layout = "source",
    task: YoloTask | None = None,
    split: str | None = None,
    no_images: bool = False,
    workers: int | None = None,
    strict: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
    **keywords: Unpack[ReadKeywords],
) -> ExportResult:
    """Write a dataset back as its source's files, from the dataset alone, or convert any source.

    Args:
        dataset: A dataset, or any source as for `build`, which is built in a temporary folder.
        dest: A folder or an fsspec URL. Only an earlier export's files are replaced or removed.
        layout: The source's own files, normalised COCO laid out as COCO or Roboflow does, or YOLO.
        task: What YOLO's rows hold. By default `detect`, which is boxes.
        split: Export only this split.
        no_images: Write only the JSON and the table, and read no image.
        workers: How many cores to use; all by default.
        strict: Make any problem of a source an error.
        storage_options: Passed to fsspec.
        quiet: Show no progress bars.

    Example:
        >>> result = cocoshard.export("out", "kenya", where={"country": "KE"}, layout="roboflow")
    """
    require_choice("layout", layout, LAYOUTS)
    if task is not None:
        require_choice("task", task, choices_of(YoloTask))
        if layout != "yolo":
            raise UsageError("--task is for --layout yolo.")
    options, store = SourceOptions.parse(keywords), open_store(dest, storage_options)
    cores = worker_count(workers)
    where = options.curation[0].where if options.curation else ()
    notes: list[str] = []
    problems: list[Problem] = []
    with silenced(quiet), ExitStack() as stack:
        listing = open_source(dataset, options, storage_options)
        require_apart(listing, store, None)
        destination = Destination(store)
        only_chooses_rows = options.curation in ((), (Curation(where=where),))
        if listing.dataset and only_chooses_rows:
            opened = listing.dataset
        else:
            # A dataset's export need not import all that a build takes.
            from cocoshard.writing.change import Change, apply
            from cocoshard.writing.output import Settings

            with explained("write", "the temporary folder"):
                folder = stack.enter_context(TempFolder())
            settings = Settings(workers=cores, strict=strict, quiet=quiet)
            built = apply(Change.build(lambda: listing), folder, None, settings)
            opened, where = open_dataset(folder, None), ()
            notes, problems = list(built.notes), list(built.problems)
        job = Export(
            opened, destination, layout, task or "detect", split, where, not no_images, notes.append
        )
        with pool_of(cores):
            job.run()
    return ExportResult(
        store.url,
        dict(job.rows),
        destination.count,
        tuple(notes),
        dict(job.counts),
        count_by_code(problems),
        tuple(problems),
    )
