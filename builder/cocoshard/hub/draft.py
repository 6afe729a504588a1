"""Building for a repo, in a temporary folder that stands for the repo's last push."""

from collections.abc import Callable, Iterator

from cocoshard.hub.plan import is_shard, parquet_only
from cocoshard.hub.snapshot import Snapshot
from cocoshard.output import paths
from cocoshard.output.commits import commit, read_latest
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Stat


class Draft(LocalStore):
    """Lists the repo's shards without having them: a build keeps a shard without reading it."""

    def __init__(self, path: str, hub: Snapshot | None) -> None:
        super().__init__(path)
        self._on_hub: dict[str, Stat] = {}
        if hub and (previous := read_latest(hub)) and "parquet" in previous.formats:
            manifest = parquet_only(previous)
            commit(self, manifest)
            for file in manifest.files():
                if (stat := hub.stat(file.path)) and is_shard(file.path):
                    self._on_hub[file.path] = stat
                elif stat:
                    self.write(file.path, hub.read(file.path))

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        if folder == paths.DATA:
            yield from list(self._on_hub.items())
        yield from super().walk(folder, enter)

    def delete(self, path: str) -> None:
        self._on_hub.pop(path, None)
        super().delete(path)
