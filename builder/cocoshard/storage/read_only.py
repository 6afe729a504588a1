"""A Hub repo as a store: each write would be a commit that readers see, so none is allowed."""

from typing import Any, NoReturn

from cocoshard.base.errors import UsageError
from cocoshard.storage.remote import RemoteStore


class ReadOnly:
    url: str

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(
            f"{self.url} is on the Hub, where only `cocoshard push` and `cocoshard build` write. "
            "Write to a folder or a bucket instead."
        )

    write = create = workspace = put = move = delete = delete_folder = _refuse


class HubFolder(ReadOnly, RemoteStore):
    """Any folder of any repo, such as one that holds a COCO source."""

    def _ls(self, full: str) -> list[dict[str, Any]]:
        try:
            return super()._ls(full)
        except OSError as error:
            if type(error).__name__ == "EntryNotFoundError":  # From clients before 1.0.
                return []
            raise
