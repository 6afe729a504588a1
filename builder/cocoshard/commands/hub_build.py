"""`cocoshard build SOURCE hf://datasets/ORG/NAME`."""

from collections.abc import Callable
from dataclasses import replace

from cocoshard.base.errors import UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.scratch import Scratch
from cocoshard.hub.address import destination, token_in
from cocoshard.hub.draft import Draft
from cocoshard.hub.pushing import create_repo, find_repo, push_dataset
from cocoshard.hub.repo import Repo
from cocoshard.join.source import Source, read_source
from cocoshard.output import paths
from cocoshard.output.reading import Dataset
from cocoshard.shards.pipeline import Outcome, Settings, run_build
from cocoshard.source.listing import Listing
from cocoshard.storage.faults import explained


def build_on_hub(
    list_files: Callable[[], Listing],
    output: PathLike,
    storage_options: StorageOptions,
    settings: Settings,
    read: Callable[[Listing], Source] = read_source,
    quiet: bool = False,
) -> tuple[str, Outcome]:
    """`run_build` on top of the repo's last push, and then a push. Also gives the repo's URL."""
    if settings.formats != ("parquet",):
        raise UsageError("The Hub gets only Parquet. Ask for that format, or build into a folder.")
    repo = Repo(destination(output), token_in(storage_options))
    hub = find_repo(repo)

    def read_and_claim(listing: Listing) -> Source:
        # Late enough that a wrong source leaves no empty repo, and before the long work.
        nonlocal hub
        source = read(listing)
        if hub:
            repo.require_write_access()
        elif not (settings.strict and source.problems):
            hub = create_repo(repo, public=False)
        return source

    with explained("write", "the temporary folder"):
        scratch = Scratch()
    with scratch as folder:
        draft = Draft(folder, hub)
        outcome = run_build(list_files, draft, settings, read_and_claim)
        draft.delete(paths.CARD)  # The repo's own card is the one to update.
        hub = hub or create_repo(repo, public=False)
        pushed = push_dataset(Dataset(draft, outcome.manifest), hub, quiet)
    return repo.address.url, replace(outcome, manifest=pushed.plan.manifest)
