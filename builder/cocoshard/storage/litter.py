"""What killed runs leave behind in a folder that is not a dataset of cocoshard's."""

from cocoshard.storage.local import is_partial
from cocoshard.storage.store import Store


def clear_litter(store: Store, folder: str = "") -> None:
    """Remove the unfinished files and workspaces that are directly in a folder."""
    workspaces: set[str] = set()

    def note(subfolder: str) -> bool:
        if is_partial(subfolder):
            workspaces.add(subfolder)
        return False

    for path in [path for path, _ in store.walk(folder, note) if is_partial(path)]:
        store.delete(path)
    for workspace in workspaces:
        store.delete_folder(workspace)
