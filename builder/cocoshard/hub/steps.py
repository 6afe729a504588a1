"""A plan as commits that stay within the Hub's limits.

Most pushes are one commit. A larger one first adds its files under names that the card does not
list, then replaces the card and the manifest in one commit, then deletes. Meanwhile `data/` holds
old and new shards, so markers make a glob fail there as they do in a folder.
"""

from collections.abc import Iterator, Mapping

import msgspec

from cocoshard.base.errors import DatasetError
from cocoshard.hub.plan import Plan, is_shard, receipt_path
from cocoshard.hub.snapshot import Snapshot
from cocoshard.output import paths
from cocoshard.output.manifest import File

MOST_IN_COMMIT = 100
MOST_IN_FOLDER = 10_000
MOST_IN_REPO = 100_000
_MARKER_TEXT = (
    b"This is not data. cocoshard is replacing the files in this folder, or was stopped while it "
    b"did,\nand this file keeps a glob from mixing old and new. Push again to finish.\n"
)

# A file of the dataset, the bytes to write, or None to delete.
Change = File | bytes | None
Step = dict[str, Change]


def steps_of(plan: Plan) -> list[Step]:
    whole: Step = {file.path: file for file in plan.additions}
    whole |= plan.switch | dict.fromkeys([*plan.deletions, *plan.markers])
    if len(whole) <= MOST_IN_COMMIT:
        return [whole] if whole else []
    steps: list[Step] = [{}]
    for part in _parts(plan):
        if len(steps[-1]) + len(part) > MOST_IN_COMMIT:
            steps.append({})
        for path, change in part.items():
            if change is None and path in steps[-1]:  # Not needed after all.
                del steps[-1][path]
            else:
                steps[-1][path] = change
    return steps


def _parts(plan: Plan) -> Iterator[Mapping[str, Change]]:
    """In order, the changes that must not be divided between commits."""
    changing = [*(file.path for file in plan.additions), *plan.deletions]
    kinds = {paths.shard_kind(path) for path in changing if is_shard(path)}
    kinds |= {("parquet", split) for split in plan.manifest.splits() if kinds}
    kinds -= set(map(paths.shard_kind, plan.markers))
    markers = sorted(paths.marker_path(*kind, plan.manifest.generation) for kind in kinds if kind)
    yield from ({path: _MARKER_TEXT} for path in markers)
    size, receipts = MOST_IN_COMMIT * 9 // 10, []
    for number, start in enumerate(range(0, len(plan.additions), size), plan.next_receipt):
        files = plan.additions[start : start + size]
        receipts.append(receipt_path(number))
        yield {**{file.path: file for file in files}, receipts[-1]: msgspec.json.encode(files)}
    yield plan.switch
    yield from ({path: None} for path in [*plan.deletions, *receipts, *plan.markers, *markers])


def require_room(hub: Snapshot, steps: list[Step]) -> None:
    in_data, in_repo = len(hub.entries(paths.DATA)), hub.head.file_count
    for step in steps:
        changes = {p: -1 if new is None else int(not hub.stat(p)) for p, new in step.items()}
        growth = sum(change for path, change in changes.items() if is_shard(path))
        in_data, in_repo = in_data + growth, in_repo + sum(changes.values())
        if growth > 0 and (in_data > MOST_IN_FOLDER or in_repo >= MOST_IN_REPO):
            raise DatasetError(
                f"The Hub allows {MOST_IN_FOLDER:,} files in a folder and under {MOST_IN_REPO:,} "
                f"in a repo. {hub.url} would have more, counting the old shards, which stay until "
                "the new ones are in. Build with a larger --max-shard-size, or push to a new repo."
            )
