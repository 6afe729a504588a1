"""Images and other files that a row holds only as a path, and embedding their bytes."""

import io
import os
import posixpath
from dataclasses import dataclass

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from cocoshard.base import limits
from cocoshard.base.errors import DatasetError, MissingFileError, StorageError
from cocoshard.base.options import StorageOptions
from cocoshard.base.text import shown
from cocoshard.coco.picture import read_header
from cocoshard.foreign.features import FILE_TYPE, Leaf, Place, place_name
from cocoshard.storage.faults import explained, retrying
from cocoshard.storage.places import protocol_of
from cocoshard.storage.store import Store


def links_in(array: pa.Array) -> dict[int, str]:
    """The path of each file that has no bytes, by its position."""
    if array.type != FILE_TYPE:
        return {}
    contents, names = array.flatten()
    positions = pc.indices_nonzero(pc.and_(contents.is_null(), names.is_valid()))
    return dict(zip(positions.to_pylist(), names.take(positions).to_pylist(), strict=True))


@dataclass
class Embedder:
    store: Store
    storage_options: StorageOptions
    count: int = 0

    def embed(self, leaf: Leaf, array: pa.Array, place: Place, shard: str) -> pa.Array:
        if not (links := links_in(array)):
            return array
        files = array.to_pylist()
        for position, path in links.items():
            about = (
                f"{self.store.locate(shard)} holds only the path {shown(path, 300)} in its column "
                f"{shown(place_name(place))}"
            )
            name = posixpath.basename(path.partition("::")[0])
            files[position] = {"bytes": self._content(leaf, path, about), "path": name}
        self.count += len(links)
        return pa.array(files, FILE_TYPE)

    def local_path(self, path: str) -> str | None:
        """A relative path is read as `datasets` would; failing that, from the output."""
        if protocol_of(path) != "file":
            return None
        path = path.removeprefix("file://")
        return path if os.path.exists(path) else os.path.join(self.store.url, path)

    def _content(self, leaf: Leaf, path: str, about: str) -> bytes:
        try:
            with explained("read", path):
                data = retrying(lambda: self._read(path))
        except MissingFileError:
            raise DatasetError(
                f"{about}, and that file is gone. Put the files back, run this where they are, or "
                'prepare the dataset again with file_format="parquet", which embeds them.'
            ) from None
        except (StorageError, ValueError, ImportError) as error:
            raise StorageError(f"{about}. {error}") from None
        if len(data) > limits.IMAGE_BYTES:
            raise DatasetError(
                f"{about}, and that file is past the limit of {limits.IMAGE_BYTES >> 30} GiB. "
                "Take the row out."
            )
        if leaf.name == "Image" and not _is_image(data):
            raise DatasetError(f"{about}, and that file is not an image. Mend or replace it.")
        return data

    def _read(self, path: str) -> bytes:
        if local := self.local_path(path):
            if not os.path.isfile(local):
                raise FileNotFoundError(path)
            with open(local, "rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, limits.IMAGE_BYTES + 1))
        # The options may hold a secret, so they go only to the kind of store that they are for.
        protocol, own = protocol_of(path.rpartition("::")[2]), protocol_of(self.store.url)
        is_meant = protocol == own or (own == "file" and protocol not in ("http", "https"))
        options = {protocol: dict(self.storage_options or {})} if is_meant else {}
        filesystem, inner = fsspec.core.url_to_fs(path, **options)
        with filesystem.open(inner, "rb") as remote:
            is_large = (getattr(remote, "size", None) or 0) > limits.IMAGE_BYTES
            return bytes(remote.read(limits.IMAGE_BYTES + 1 if is_large else -1))


def _is_image(data: bytes) -> bool:
    try:
        return bool(read_header(data) or Image.open(io.BytesIO(data)))
    except Exception:  # Pillow's readers raise all sorts of errors on other files.
        return False
