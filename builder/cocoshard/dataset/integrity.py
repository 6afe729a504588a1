"""Whether a dataset's files are what its manifest says, and what to do where they are not."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import xxhash

from cocoshard.base.errors import ConflictError, DamageError, DatasetError, MissingFileError
from cocoshard.base.progress import progress
from cocoshard.base.text import counted, flag
from cocoshard.base.values import loads
from cocoshard.base.workers import map_ahead
from cocoshard.dataset import paths
from cocoshard.dataset.history import VersionStore
from cocoshard.dataset.manifest import File, History, Shard
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.pictures import entries_of
from cocoshard.dataset.publish import infos_file, present_files, state_files
from cocoshard.dataset.versions import faulty_manifests, latest_generation, lost_file_error
from cocoshard.storage.store import Store

_VERSION_REMEDY = (
    "Only earlier versions need it. Put back a copy of it, or go on without it: {} --allow-loss"
)


def file_faults(dataset: Dataset) -> Iterator[str]:
    """What is wrong with the files of a dataset and of its versions, each with its remedy."""
    store, manifest = dataset.store, dataset.manifest
    history = manifest.history or History()
    if manifest.history and store.sizes(paths.staging_folder(manifest.generation)):
        yield (
            f"Version {manifest.generation} ({manifest.summary}) did not finish. Run its command "
            "again, and then verify."
        )
        return
    damaged = damaged_files(store, manifest.all_files())
    if isinstance(store, VersionStore):  # The other files are the latest version's.
        remedy = "`cocoshard restore --allow-loss` saves those of its rows that are whole."
        yield from (f"{file.path} {fault}. {remedy}" for file, fault in damaged.items())
        return
    if damaged and latest_generation(store) > manifest.generation:
        raise ConflictError(f"{store.url} changed while it was being read. Run the command again.")
    mend = flag("cocoshard curate", store.url)
    no_loss = f"No row is lost, and `{mend}` mends it."
    remedies = dict.fromkeys(history.files(), _VERSION_REMEDY.format(mend))
    remedies |= dict.fromkeys(history.spares.values(), no_loss)
    for shard in manifest.shards:
        if shard.files and all(file in damaged for file in shard.files.values()):
            remedies |= dict.fromkeys(shard.files.values(), _shard_remedy(dataset, shard, mend))
    yield from (f"{f.path} {fault}. {remedies.get(f, no_loss)}" for f, fault in damaged.items())
    yield from (
        f"{path} is missing or damaged. {no_loss}" for path in faulty_manifests(store, manifest)
    )
    yield from _whole_versions_faults(dataset, mend)
    yield from _publication_faults(dataset, no_loss)


def incomplete_versions(dataset: Dataset) -> Iterator[int]:
    """The earlier versions that had a shard or a picture which was lost, and has been given up."""
    manifest, history = dataset.manifest, dataset.history
    whole = {file.path for file in manifest.files()}
    for path in history.shard_paths():
        with suppress(DatasetError, MissingFileError):  # `file_faults` tells of that.
            if history.pictures.has(entries_of(history.index(path))["hash"]).all():
                whole.add(path)
    for version in manifest.versions if manifest.history else ():
        with suppress(DatasetError, MissingFileError):
            shards = dataset.at(version.number).manifest.shards
            if any(file.path not in whole for shard in shards for file in shard.files.values()):
                yield version.number


def _shard_remedy(dataset: Dataset, shard: Shard, mend: str) -> str:
    again = "build it from its source again, with --allow-loss"
    if dataset.manifest.sources:
        again = f"add {', '.join(shard.source_keys)} again, with --allow-loss"
    return (
        f"It had {counted(shard.rows, 'row')}. Put back a copy of it, or {again}. If that cannot "
        f"be done, `{mend} --allow-loss` saves every row that is whole in any version."
    )


def _whole_versions_faults(dataset: Dataset, mend: str) -> Iterator[str]:
    """The faults of the versions that format 2 keeps."""
    current = set(dataset.manifest.files())
    for version in () if dataset.manifest.history else dataset.manifest.versions:
        with suppress(DatasetError, MissingFileError):  # Without its manifest it is gone.
            if not version.commit:
                earlier = dataset.at(version.number)
                files = [file for file in earlier.manifest.files() if file not in current]
                for file, fault in damaged_files(earlier.store, files).items():
                    yield f"{paths.kept_path(file.path)} {fault}. {_VERSION_REMEDY.format(mend)}"


def _publication_faults(dataset: Dataset, no_loss: str) -> Iterator[str]:
    store, manifest = dataset.store, dataset.manifest
    present = present_files(store, manifest)
    for path in present:
        if paths.marker_generation(path) is not None or path in manifest.retired:
            yield f"{path} is left from a command that did not finish; run it again"
    if paths.UNSQUASHED in present:
        yield "The repo's history has a picture that was erased; run `cocoshard push --squash`"
    card = store.read_if_present(paths.CARD) or b""
    shards = (shard.files[manifest.main_format].path for shard in manifest.shards if shard.rows)
    # YAML escapes a split's name if it is not ASCII, but never the rest of a file's.
    if not all(path[path.index("-") :].encode() in card for path in shards):
        yield f"{paths.CARD} is missing, or does not list the data files. {no_loss}"
    # A repo on the Hub may have another program's file of that name.
    infos = {paths.INFOS: infos_file(manifest)} if manifest.history else {}
    for path, content in (infos | state_files(manifest)).items():
        if not _is_same_json(store.read_if_present(path), content):
            yield f"{path} is missing or has changed. {no_loss}"


def _is_same_json(found: bytes | None, wanted: bytes) -> bool:
    try:
        return bool(loads(found or b"") == loads(wanted))
    except ValueError:
        return False


def damaged_files(store: Store, files: Sequence[File]) -> Mapping[File, str]:
    """Read each file, and give the fault of each that has one."""
    damaged = {}
    with progress("Verifying", sum(file.size for file in files), "B") as advance:
        faults = map_ahead(lambda file: file_fault(store, file), files, min(4, store.threads))
        for file, fault in zip(files, faults, strict=True):
            advance(file.size)
            if fault:
                damaged[file] = fault
    return damaged


def file_fault(store: Store, file: File) -> str | None:
    """How a file differs from its entry in the manifest, if it does."""
    stat = store.stat(file.path)
    if stat is None:
        return "is missing"
    if stat.size != file.size:
        return f"has {stat.size:,} bytes, not {file.size:,}"
    hasher = xxhash.xxh3_128()
    try:
        for block in store.blocks(file.path, 0, file.size):
            hasher.update(block)
    except MissingFileError:
        return "is missing"
    except DamageError:
        return "has lost a part, such as a picture"
    return None if hasher.hexdigest() == file.checksum else "has changed since it was written"


def require_whole(store: Store, file: File) -> None:
    if fault := file_fault(store, file):
        raise lost_file_error(store, file.path, fault)


def require_all_rows(dataset: Dataset) -> None:
    if len(dataset.row_index) != sum(dataset.manifest.rows().values()):
        raise DatasetError(
            f"{dataset.store.url} has lost its row index and some of its shards, so nothing was "
            "changed. `cocoshard verify` names them, and says how to mend it."
        )
