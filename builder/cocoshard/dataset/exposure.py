"""The stop before a dataset goes to a public repo with what `--scrub` would take out of it."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa

from cocoshard.base.errors import DatasetError
from cocoshard.base.problems import Problems
from cocoshard.base.progress import progress
from cocoshard.base.text import counted, shown
from cocoshard.base.values import loads
from cocoshard.dataset.manifest import COVERED_PROBLEMS, File
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.stored_rows import read_claims
from cocoshard.rows.scrubbing import GPS, HOME, Scrubber


def require_nothing_private(dataset: Dataset, uploads: Iterable[File], url: str) -> None:
    """Refuse to publish GPS coordinates or a home folder's path. Only `uploads` are read."""
    counts, examples = Counter[str](), dict[str, str]()
    for where, scrubber in _findings(dataset, set(uploads)):
        counts += scrubber.found
        for kind in +scrubber.found:
            path = f"{shown(scrubber.last_home)} in " if kind == HOME else ""
            examples.setdefault(kind, path + where)
    what = {
        GPS: f"GPS coordinates in {counted(counts[GPS], 'image')}",
        HOME: f"a home folder's path in {counted(counts[HOME], 'place')}",
    }
    if counts:
        found = "; and ".join(f"{what[kind]}, such as {examples[kind]}" for kind in sorted(counts))
        raise DatasetError(
            f"This would publish {found}. {url} would show that to everyone, so nothing was "
            "uploaded. --scrub takes it out and keeps the pixels: give it to `build` or `add`, or "
            "run `cocoshard curate DATASET --scrub`. To publish it as it is, have the dataset in "
            "a folder, and run `cocoshard push --as-is`."
        )


def _findings(dataset: Dataset, uploads: set[File]) -> Iterator[tuple[str, Scrubber]]:
    """What scrubbing finds in each part of these files, after a name for that part."""
    manifest, named = dataset.manifest, set[str]()
    shards = [shard for shard in manifest.shards if shard.files.get("parquet") in uploads]
    with progress("Looking for GPS", sum(shard.rows for shard in shards)) as advance:
        for batch in (batch for shard in shards for batch in dataset.batches(shard)):
            found = _scrubbed(batch)
            if (+found.found).keys() <= named:
                yield "", found
            else:  # It has the first of a kind, whose row is wanted as the example.
                names = batch["file_name"].to_pylist() if "file_name" in batch.schema.names else []
                for row in range(len(batch)):
                    where = f"the row of {shown(names[row])}" if names else "a row"
                    yield where, _scrubbed(batch.slice(row, 1))
                named.update(+found.found)
            advance(len(batch))
    if manifest.attachments["tables"] in uploads:
        (found := Scrubber()).value(dataset.tables())
        yield "the source's tables and shared files", found
    # A repo that is changed directly also gets what its rows no longer say.
    found = Scrubber()
    for file in uploads.intersection(shard.claims for shard in manifest.shards):
        for _, claims in read_claims(dataset.store, file):
            for claim in loads(claims):
                found.row(claim["row"])
    yield "overridden annotations", found
    found = Scrubber()
    if manifest.attachments["problems"] in uploads:
        for problem in dataset.problem_log():
            found.problem(problem)
    if manifest.attachments.get(COVERED_PROBLEMS) in uploads:
        for problem in Problems.parse(dataset.covered_problems().splitlines()):
            found.problem(problem)
    yield "the list of problems", found


def _scrubbed(batch: pa.RecordBatch) -> Scrubber:
    (scrubber := Scrubber()).rows(batch)
    return scrubber
