"""Building for a repo, in a temporary folder that stands for the repo's last push."""

from collections.abc import Callable, Iterator

from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.dataset import paths
from cocoshard.dataset.commits import commit, read_latest
from cocoshard.dataset.manifest import Manifest
from cocoshard.dataset.opening import Dataset
from cocoshard.hub.push_plan import is_shard, parquet_only
from cocoshard.hub.pushing import create_repo, find_repo, push_dataset
from cocoshard.storage.hub_address import destination, token_in
from cocoshard.storage.hub_repo import Repo
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Stat


class Draft(LocalStore):
    """Lists the repo's shards without having them: a build keeps a shard without reading it."""

    def __init__(self, path: str, output: PathLike, storage_options: StorageOptions) -> None:
        super().__init__(path)
        self.repo = Repo(destination(output), token_in(storage_options))
        self._hub = hub = find_repo(self.repo)
        self._on_hub: dict[str, Stat] = {}
        if hub and (previous := read_latest(hub)) and "parquet" in previous.formats:
            manifest = parquet_only(previous)
            commit(self, manifest)
            for file in manifest.files():
                if (stat := hub.stat(file.path)) and is_shard(file.path):
                    self._on_hub[file.path] = stat
                elif stat:
                    self.write(file.path, hub.read(file.path))

    def claim_repo(self, may_create: bool) -> None:
        """Fail now, and not after the long work, if the repo cannot be written."""
        if self._hub:
            self.repo.require_write_access()
        elif may_create:
            self._hub = create_repo(self.repo, public=False)

    def push(self, manifest: Manifest, quiet: bool) -> Manifest:
        """Gives the manifest that the repo then has."""
        self.delete(paths.CARD)  # The repo's own card is the one to update.
        hub = self._hub or create_repo(self.repo, public=False)
        return push_dataset(Dataset(self, manifest), hub, quiet).plan.manifest

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        if folder == paths.DATA:
            yield from list(self._on_hub.items())
        yield from super().walk(folder, enter)

    def delete(self, path: str) -> None:
        self._on_hub.pop(path, None)
        super().delete(path)
