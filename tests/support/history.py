"""Looking into a dataset's versions and files, without knowing how the history is laid out."""

import io
import os
import random
import re
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import PIL.Image
import pyarrow.parquet as pq
import pytest

import cocoshard
from support.sources import snapshot, write_files
from support.versions import by_split

JSON = "_annotations.coco.json"
# The dataset of a test that runs `in_a_folder`.
DS = Path("ds")


def add(*sources, **options):
    return cocoshard.add(DS, list(sources), workers=1, **options)


def photo(key):
    """Noise, so that no compression hides a second copy."""
    pixels = PIL.Image.frombytes("RGB", (40, 30), random.Random(key).randbytes(3600))
    pixels.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def export(folder, keys, label="cat", x=1, cells=None):
    """An export with one object on the picture of each key."""
    numbered = list(enumerate(keys, 1))
    document = {
        "images": [
            {"id": n, "file_name": f"{k}.png", "width": 40, "height": 30} for n, k in numbered
        ],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 1, "bbox": [x, 2, 4, 5]} for n, _ in numbered
        ],
        "categories": [{"id": 1, "name": label}],
    }
    files = {JSON: document, **{f"{key}.png": photo(key) for key in keys}}
    if cells:
        files["metadata.csv"] = "filename,site\n" + "".join(f"{k}.png,{cells(k)}\n" for k in keys)
    return write_files(Path(folder), files)


def keys_in(folder):
    """The keys of a folder's rows, each of which must have its own picture."""
    rows = [row for own in by_split(Path(folder)).values() for row in own]
    assert all(row["image"]["bytes"] == photo(Path(row["file_name"]).stem) for row in rows)
    return sorted(Path(row["file_name"]).stem for row in rows)


def version_rows(location, revision, **storage):
    """A version's rows by split, as `by_split` gives a folder's."""
    splits = cocoshard.load_dataset(str(location), revision=revision, streaming=True, **storage)
    tables = {split: own.with_format("arrow").iter(1000) for split, own in splits.items()}
    return {split: [r for table in own for r in table.to_pylist()] for split, own in tables.items()}


def numbers(location, **storage):
    return [version["version"] for version in cocoshard.info(location, **storage).versions]


def timeless(folder):
    """A dataset's files, without the time in its manifests. What holds of it holds of its equal."""
    stamp = re.compile(rb'"format_version":3,"checksum":"\w+"|"time":"[^"]+"')
    return frozenset(
        (path, stamp.sub(b"", data) if "/manifests/" in path else data)
        for path, data in snapshot(folder).items()
    )


def _unpacked(data):
    yield data
    with suppress(zlib.error):
        yield from _unpacked(zlib.decompress(data))
    # Parquet may stand inside another file, and may have lost its pictures.
    if (start := data.find(b"PAR1")) >= 0 and data.endswith(b"PAR1"):
        with suppress(Exception):
            table = pq.ParquetFile(io.BytesIO(data[start:])).read(use_threads=False)
            yield repr(table.to_pylist()).encode()


def holding(folder, needle):
    """The files that have some bytes, also where those are compressed."""
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return sorted(str(f) for f in files if any(needle in own for own in _unpacked(f.read_bytes())))


def copies(folder, picture):
    return sum(f.read_bytes().count(picture) for f in Path(folder).rglob("*") if f.is_file())


def room(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


@contextmanager
def power_cuts(folder):
    """Gives a list that gains the files which a power cut would leave, after each step of a run.

    There are two outcomes of each: every name is there and unflushed files are empty, or only the
    names that were flushed are there too.
    """
    folder, outcomes, contents, listings, held = Path(folder), [], {}, {}, []

    def inode(path):
        # The file is held open, so that no later one gets its number.
        if (number := os.stat(path).st_ino) not in contents:
            held.append(os.open(path, os.O_RDONLY))
            contents[number] = b""
        return number

    def flushed(path):
        if path.is_dir():
            listings[inode(path)] = {own.name: (inode(own), own.is_dir()) for own in path.iterdir()}
        else:
            contents[inode(path)] = path.read_bytes()

    def lasting(number, prefix=""):
        for name, (own, is_folder) in listings.get(number, {}).items():
            yield from (
                lasting(own, f"{prefix}{name}/") if is_folder else [(prefix + name, contents[own])]
            )

    def cut():
        files = filter(Path.is_file, folder.rglob("*"))
        named = {str(path.relative_to(folder)): contents[inode(path)] for path in files}
        for outcome in (named, dict(lasting(inode(folder)))):
            if outcome not in outcomes:
                outcomes.append(outcome)

    def watched(name):
        real = getattr(os, name)

        def step(*arguments, **keywords):
            real(*arguments, **keywords)
            if name == "fsync":
                flushed(Path(os.readlink(f"/proc/self/fd/{arguments[0]}")))
            cut()

        return step

    for path in (folder, *folder.rglob("*")):
        flushed(path)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name in ("fsync", "replace", "link", "remove"):
                patch.setattr(os, name, watched(name))
            yield outcomes
        cut()
    finally:
        for descriptor in held:
            os.close(descriptor)
