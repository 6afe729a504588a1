"""Sending a dataset's files to the Hub ahead of the commits that name them."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.errors import DatasetError
from cocoshard.base.progress import Advance
from cocoshard.base.scratch import Scratch
from cocoshard.hub.repo import Repo
from cocoshard.output.manifest import File
from cocoshard.output.reading import file_fault, require_whole
from cocoshard.storage.faults import explained, retrying
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store

# A batch costs a few of the requests that the Hub rations, and its size in temporary files.
_BATCH_FILES = 100
_BATCH_BYTES = 2 << 30
_THREADS = 4


def upload(
    store: Store, files: Sequence[File], repo: Repo, advance: Advance
) -> Iterator[tuple[File, CommitOperationAdd]]:
    for batch in _batches(files):
        additions = _upload_batch(store, batch, repo)
        yield from zip(batch, additions, strict=True)
        advance(sum(file.size for file in batch))


def _batches(files: Sequence[File]) -> Iterator[list[File]]:
    batch: list[File] = []
    for file in files:
        if len(batch) == _BATCH_FILES or sum(f.size for f in batch) + file.size > _BATCH_BYTES:
            yield from [batch] if batch else []
            batch = []
        batch.append(file)
    yield from [batch] if batch else []


def _upload_batch(store: Store, files: list[File], repo: Repo) -> list[CommitOperationAdd]:
    with explained("push", store.url), Scratch() as folder:

        def prepare(file: File) -> CommitOperationAdd:
            return CommitOperationAdd(file.path, _checked_path(store, file, folder))

        additions = list(map_ahead(prepare, files, _THREADS))
        repo.upload(additions)
        for addition in additions:
            # The Hub wants this one inside the commit, and its temporary copy is about to go.
            if isinstance(addition.path_or_fileobj, str):
                addition.path_or_fileobj = Path(addition.path_or_fileobj).read_bytes()
        return additions


def _checked_path(store: Store, file: File, folder: str) -> str:
    """A local path to the file, which is known to be what the manifest says.

    Given a remote file object, the client would download it twice, and older ones would skip Xet.
    """
    if isinstance(store, LocalStore):
        require_whole(store, file)
        return store.locate(file.path)
    path = os.path.join(folder, file.path)
    os.makedirs(os.path.dirname(path), exist_ok=True)

    def download() -> None:
        with store.open(file.path) as source, open(path, "wb") as target:
            shutil.copyfileobj(source, target, 16 << 20)

    with explained("copy", store.locate(file.path)):
        retrying(download)
    if file_fault(LocalStore(folder), file):
        raise DatasetError(
            f"{store.locate(file.path)} has changed since it was written. "
            "Delete it, and build the dataset again."
        )
    return path
