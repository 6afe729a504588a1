"""`CocoBuilder`: the join, as a `datasets` builder.

`datasets` swaps `open` and `os.path` in a builder's own module, so this one does no I/O.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import datasets
from typing_extensions import Unpack

from cocoshard.base.errors import UsageError
from cocoshard.base.options import (
    PathLike,
    RowKeywords,
    SourceOptions,
    SplitOptions,
    StorageOptions,
    declared_options,
    parse_size,
    require_choice,
    takes_options,
    worker_count,
)
from cocoshard.base.temp_folder import TempFolder
from cocoshard.base.values import Record, digest
from cocoshard.dataset.opening import open_dataset
from cocoshard.dataset.stock import cache_fault, load_built
from cocoshard.pipeline.examples import LiveSource, Piece, examples, own_errors
from cocoshard.pipeline.updating import BuildSettings

_Parent = datasets.GeneratorBasedBuilder


class _BuilderKeywords(RowKeywords, total=False):
    """With what any `datasets` builder takes."""

    cache_dir: Any
    config_name: Any
    dataset_name: Any
    base_path: Any
    data_files: Any
    description: Any
    features: Any
    hash: Any
    info: Any
    repo_id: Any
    token: Any
    version: Any
    writer_batch_size: Any


class CocoBuilder(_Parent):  # type: ignore[misc,valid-type]
    """Yields a COCO source's joined rows, with `Image` and `ClassLabel` features.

    Args:
        data_dir: The source, as for `cocoshard.build`.
        builder_options: What any builder takes, such as `cache_dir`.

    Example:
        >>> builder = cocoshard.CocoBuilder(data_dir="my-coco")
        >>> builder.download_and_prepare("s3://bucket/coco", file_format="parquet")
    """

    VERSION = datasets.Version("1.0.0")

    @takes_options
    def __init__(
        self,
        *,
        data_dir: PathLike | None = None,
        strict: bool = False,
        allow_loss: bool = False,
        storage_options: StorageOptions = None,
        **builder_options: Unpack[_BuilderKeywords],
    ) -> None:
        """The options are those of `cocoshard.build`."""
        if data_dir is None:
            raise UsageError("CocoBuilder needs data_dir: the folder or zip with the COCO files.")
        options = SourceOptions.parse(builder_options)
        splitting = SplitOptions.parse(builder_options)
        self._source = LiveSource(data_dir, options, splitting, strict, storage_options)
        ours = declared_options(RowKeywords)
        self._builder_options: dict[str, Any] = {
            k: v for k, v in builder_options.items() if k not in ours
        }
        self._allow_loss = allow_loss
        self._built: tuple[PathLike, StorageOptions] | None = None
        self._start()

    def _start(self) -> None:
        # The parent's cache goes by `hash`, and otherwise knows nothing of the source's contents.
        # 3.6 cannot read a cache that a later version wrote.
        version = [self._source.fingerprint, datasets.__version__]
        own = {"dataset_name": "cocoshard", "hash": digest(version)}
        defaults = {"writer_batch_size": self._source.rows_per_batch()}
        self._cache_fault = cache_fault(self._builder_options.get("cache_dir"))
        # The parent makes its folder at once, though streaming and `output_dir` need none.
        with TempFolder() if self._cache_fault else nullcontext() as spare:
            own |= {"cache_dir": spare} if spare else {}
            super().__init__(**defaults | self._builder_options | own)
        self._started_with = self._source.fingerprint

    def _follow_source(self) -> None:
        self._source.refresh()
        if self._source.fingerprint != self._started_with:
            self._start()

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(
            features=datasets.Features.from_dict(self._source.prepared.features())
        )

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        pieces = self._source.pieces()
        return [datasets.SplitGenerator(split, {"pieces": pieces[split]}) for split in pieces]

    def _generate_examples(self, pieces: list[Piece]) -> Iterator[tuple[str, Record]]:
        for piece in pieces:
            yield from examples(piece)

    @functools.wraps(_Parent.download_and_prepare, assigned=())
    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        """With `output_dir`, do what `cocoshard.build` does; without, fill the cache.

        Unlike the parent's method, this deletes no folder, keeps no stale shard and embeds every
        image. With no `file_format` it writes Arrow, which `load_from_disk` opens at once.

        Example:
            >>> builder.download_and_prepare("out", file_format="parquet", max_shard_size="200MB")
        """
        call = inspect.signature(super().download_and_prepare).bind(*args, **kwargs)
        given = call.arguments
        output, self._built = given.get("output_dir"), None
        if output is None:
            self._follow_source()
            if self._cache_fault:
                raise self._cache_fault
            if not self._source.is_local():
                # Forked workers hang on a remote client, and its reads are concurrent anyway.
                given["num_proc"] = None
            with own_errors():
                super().download_and_prepare(*call.args, **call.kwargs)
            return
        form: Any = given.get("file_format") or "arrow"
        size = given.get("max_shard_size")
        require_choice("file_format", form, ("arrow", "parquet"))
        storage = given.get("storage_options") or self._source.storage
        limit = None if size is None else parse_size(size)
        settings = BuildSettings(
            (form,), worker_count(given.get("num_proc")), limit, allow_loss=self._allow_loss
        )
        manifest = self._source.build(output, storage, settings)
        self.info.features = datasets.Features.from_dict(manifest.features)
        self.info.splits = datasets.SplitDict()
        for split, rows in manifest.rows().items():
            self.info.splits.add(datasets.SplitInfo(split, num_examples=rows))
        self._built = (output, storage)

    @functools.wraps(_Parent.as_dataset, assigned=())
    def as_dataset(self, *args: Any, **kwargs: Any) -> Any:
        """What `download_and_prepare` last wrote: also Parquet, and also on S3.

        Example:
            >>> builder.download_and_prepare()
            >>> image = builder.as_dataset("train")[0]["image"]
        """
        if self._built is None:
            return super().as_dataset(*args, **kwargs)
        given = inspect.signature(super().as_dataset).bind(*args, **kwargs).arguments
        more = {
            "keep_in_memory": given.get("in_memory"),
            "cache_dir": self._builder_options.get("cache_dir"),
        }
        return load_built(
            open_dataset(*self._built), given.get("split"), False, self._built[1], **more
        )

    @functools.wraps(_Parent.as_streaming_dataset, assigned=())
    def as_streaming_dataset(self, *args: Any, **kwargs: Any) -> Any:
        """The rows straight from the source as it is now, with nothing written.

        Example:
            >>> row = next(iter(builder.as_streaming_dataset("train")))
        """
        self._follow_source()
        return super().as_streaming_dataset(*args, **kwargs)
