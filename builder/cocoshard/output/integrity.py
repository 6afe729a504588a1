"""Whether a dataset's files are what its manifest says."""

from collections.abc import Iterator

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.progress import progress
from cocoshard.base.values import loads
from cocoshard.output import paths
from cocoshard.output.publish import present_files
from cocoshard.output.reading import Dataset, file_fault
from cocoshard.output.state import state_files


def file_faults(dataset: Dataset) -> Iterator[str]:
    store, manifest = dataset.store, dataset.manifest
    files = list(manifest.files())
    with progress("Verifying", sum(file.size for file in files), "B") as advance:
        faults = map_ahead(lambda file: file_fault(store, file), files, min(4, store.threads))
        for file, fault in zip(files, faults, strict=True):
            advance(file.size)
            if fault:
                yield f"{file.path} {fault}"
    for path in present_files(store, manifest):
        if paths.marker_generation(path) is not None or path in manifest.retired:
            yield f"{path} is left from a build that did not finish; run it again"
    card = store.read_if_present(paths.CARD) or b""
    listed = (shard.files[manifest.main_format].path for shard in manifest.shards if shard.rows)
    # YAML escapes a split's name if it is not ASCII, but never the rest of a file's.
    if not all(path[path.index("-") :].encode() in card for path in listed):
        yield f"{paths.CARD} is missing, or does not list the data files; run the build again"
    for path, content in state_files(manifest).items():
        if not _is_same_json(store.read_if_present(path), content):
            yield f"{path} is missing or has changed; run the build again"


def _is_same_json(found: bytes | None, wanted: bytes) -> bool:
    try:
        return bool(loads(found or b"") == loads(wanted))
    except ValueError:
        return False
