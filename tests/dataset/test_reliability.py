"""A reader gets the old data, the new data or an error, wherever a build stops."""

import itertools
import json
import math
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import cocoshard
from cocoshard.base.errors import StorageError
from cocoshard.storage.local import LocalStore
from cocoshard.storage.s3 import S3Store
from support.history import holding, numbers, timeless, version_rows
from support.proxy import flaky_proxy
from support.readers import command, run
from support.s3 import IS_MINIO
from support.sources import edit_json, picture, snapshot
from support.versions import SHARD_SIZE, assert_finished, assert_no_mixture, by_split, write_version
from support.weeks import Shot, png, seen_in, write_week

OPTIONS = {"format": "both", "max_shard_size": SHARD_SIZE}
FLAGS = ["--format", "both", "--max-shard-size", SHARD_SIZE]
WRITES = ("write", "create", "put", "move", "copy", "delete", "delete_folder")
READS = ("walk", "stat", "read", "open", "workspace")
IS_EXHAUSTIVE = bool(os.environ.get("COCOSHARD_TEST_EXHAUSTIVE"))


def kills_wanted(bucket, most):
    return most if IS_EXHAUSTIVE else max(2, most // (5 if bucket else 2))


class Place:
    """An output on disk or in a bucket, with two versions of its source and their clean rows."""

    def __init__(self, tmp_path, bucket, count=4):
        self.tmp_path, self.bucket = tmp_path, bucket
        self.url = bucket.url("out") if bucket else str(tmp_path / "out")
        self.storage = {"storage_options": bucket.options} if bucket else {}
        self.flags = [*FLAGS, *(bucket.flags if bucket else ())]
        self.sources = [write_version(tmp_path / f"v{v}", v, count) for v in (0, 1)]
        for version, source in enumerate(self.sources):
            cocoshard.build(source, tmp_path / f"clean{version}")
        self.rows = [by_split(tmp_path / f"clean{version}") for version in (0, 1)]

    def build(self, version, **options):
        return cocoshard.build(self.sources[version], self.url, **OPTIONS | self.storage | options)

    def set_to(self, folder):
        """Give the output a folder's files; none, if there is no such folder."""
        shutil.rmtree(self.tmp_path / "out", ignore_errors=True)
        if self.bucket:
            self.bucket.mirror(folder, "out")
        elif folder.exists():
            shutil.copytree(folder, self.url)

    def folder(self):
        """A bucket is copied, since `load_from_disk` keeps its first download for the process."""
        if self.bucket:
            shutil.rmtree(self.tmp_path / "out", ignore_errors=True)
            self.bucket.download("out", self.tmp_path / "out")
        return self.tmp_path / "out"

    def has(self, path):
        if self.bucket:
            return self.bucket.fs.exists(f"{self.url}/{path}")
        return (self.tmp_path / "out" / path).exists()


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.s3)])
def where(request):
    return request.getfixturevalue("bucket") if request.param == "s3" else None


def state_of(folder):
    """What tells two stops apart. Of the files that no reader sees, only every third counts."""
    files = {path: data for path, data in snapshot(folder).items() if "lease-" not in path}
    staged = [path for path in files if "/staging/" in path]
    seen = (p for p in files if p not in staged and not p.startswith(".cocoshard/kept-"))
    kept = sum(path.startswith(".cocoshard/kept-") for path in files)
    states = ((path, len(files[path]) if "/manifests/" in path else files[path]) for path in seen)
    return frozenset(states), len(staged) // 3, kept // 3


def fail_from(patch, place, k):
    """The output's k-th operation and all later ones fail. Returns the operations' names."""
    kind, names, lock = S3Store if place.bucket else LocalStore, [], threading.Lock()

    def failing(name, real):
        def operation(store, *arguments, **keywords):
            with lock:
                names.extend([name] * (store.url == place.url))
                if store.url == place.url and len(names) >= k:
                    raise StorageError("the store is gone")
            return real(store, *arguments, **keywords)

        return operation

    for name in WRITES + READS + ("sizes", "subfolders") * bool(place.bucket):
        patch.setattr(kind, name, failing(name, getattr(kind, name)))
    return names


def stops(place, first, act):
    """Make `act` fail at each point in turn, from the files of `first`, and yield at new states.

    Nothing works after the failure, so a read that fails leaves what the write before it left. Only
    an exhaustive run tries those too. A bucket goes through a folder's steps, but slowly.
    """
    place.set_to(first)
    with pytest.MonkeyPatch.context() as patch:
        names = fail_from(patch, place, math.inf)
        act()
    assert len(names) > 30
    # A move is made of other writes.
    points = [k for k, name in enumerate(names, 2) if name in WRITES and name != "move"]
    stride, judged = 6 if place.bucket and not IS_EXHAUSTIVE else 1, set()
    for k in range(1, len(names) + 1) if IS_EXHAUSTIVE else [*points[::stride], len(names)]:
        place.set_to(first)
        with pytest.MonkeyPatch.context() as patch, suppress(cocoshard.CocoshardError):
            operations = fail_from(patch, place, k)
            act()
            assert len(operations) < k, "a failure was swallowed"
        if (state := state_of(place.folder())) not in judged:
            judged.add(state)
            yield
    assert len(judged) > 15 // stride


@pytest.mark.slow
@pytest.mark.parametrize("change", ["first build", "rebuild", "write_state"])
def test_a_store_that_fails_at_any_operation(tmp_path, where, change):
    if where and not IS_MINIO:
        pytest.skip("takes minutes on moto; .ci/run does it on MinIO")
    place, judged = Place(tmp_path, where, count=2 if where else 4), set()
    old, new = place.rows
    act = {"write_state": lambda: cocoshard.write_state(place.url, **place.storage)}.get(
        change, lambda: place.build(1, workers=1)
    )
    # Copying the first state into place costs a fraction of building it again.
    first = tmp_path / "first"
    if change != "first build":
        version, form = (0, "both") if change == "rebuild" else (1, "parquet")
        cocoshard.build(place.sources[version], first, **OPTIONS | {"format": form})
    for _ in stops(place, first, act):
        assert_no_mixture(tmp_path / "out", new, *[old] * (change == "rebuild"))
        act()
        if (state := state_of(place.folder())) not in judged:
            judged.add(state)
            assert_finished(tmp_path / "out", new)


def start(place, words, until):
    process = subprocess.Popen(
        words,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        # A shell starts its background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not place.has(until):
        time.sleep(0.02 if place.bucket else 0.001)
    return process


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_build_that_is_killed(tmp_path, where, sent, status):
    place, rng = Place(tmp_path, where, count=16), random.Random(0)
    wanted = kills_wanted(where, 20 if sent == signal.SIGKILL else 3)
    kills, window = 0, [0.15, 0.3 if where else 0.01]
    for generation in range(1, 200):
        version, phase = (generation - 1) % 2, (kills + 1) // 2 % 2
        # Publishing is brief, so half of the kills are timed from the commit.
        signs = (f".cocoshard/staging/{generation}", f".cocoshard/manifests/{generation:08d}.json")
        words = command("build", place.sources[version], place.url, *place.flags)
        with start(place, words, signs[phase]) as process:
            time.sleep(rng.uniform(0, window[phase]))
            process.send_signal(sent)
            errors = process.stderr.read()
        is_late = not place.has(signs[0]) and place.has(signs[1])
        if is_late:
            window[phase] /= 2
        else:
            assert (process.returncode, b"Traceback" in errors) == (status, False)
            kills += 1
        assert_no_mixture(place.folder(), *place.rows[:generation])
        place.build(version)
        assert_finished(place.folder(), place.rows[version])
        if kills == wanted:
            break
    assert kills == wanted


class Growing(Place):
    """A change to a dataset whose earlier weeks are deleted, so that it has the only copy."""

    def __init__(self, tmp_path, bucket, change):
        self.tmp_path, self.bucket, self.change = tmp_path, bucket, change
        self.url = bucket.url("out") if bucket else str(tmp_path / "out")
        self.storage = {"storage_options": bucket.options} if bucket else {}
        self.flags = bucket.flags if bucket else []
        week = write_week(tmp_path / "w2", [Shot(2, [("owl", 5)]), Shot(3)])
        self.start = tmp_path / "start"
        cocoshard.add(self.start, write_week(tmp_path / "w1", [Shot(1), Shot(2)]), format="both")
        shutil.rmtree(tmp_path / "w1")
        if change == "join":
            for shade in range(4, 8):
                cocoshard.add(self.start, write_week(tmp_path / f"w{shade}", [Shot(shade)]))
            week = write_week(week, [Shot(3)])
        elif change != "add":
            cocoshard.add(self.start, week)
        self.words = {
            "add": ["add", week],
            "join": ["add", week],
            "restore": ["restore", "--version", 1],
            "curate": ["curate", "--rename", "cat=owl", "--rename", "owl=cat"],
            "expire": ["remove", "--image", 3, "--keep", 1],
            "erase": ["remove", "--image", 1, "--erase"],
        }[change]
        self.act(done := shutil.copytree(self.start, tmp_path / "done"))
        self.old, self.new = by_split(self.start), by_split(done)
        assert self.old != self.new
        assert change != "join" or len(list(done.glob("data/*"))) == 2
        self.versions = {number: version_rows(done, number) for number in numbers(done)[1:]}
        self.generation, self._judged = numbers(done)[0], set()

    def reset(self):
        self.set_to(self.start)

    def command(self):
        return command(self.words[0], self.url, *self.words[1:], *self.flags)

    def act(self, folder=None):
        place, options = (folder, {}) if folder else (self.url, self.storage)
        if self.change == "restore":
            return cocoshard.restore(place, version=1, **options)
        options = options | {"workers": 1}
        if self.change == "curate":
            return cocoshard.curate(place, rename={"cat": "owl", "owl": "cat"}, **options)
        if self.change == "expire":
            return cocoshard.remove(place, image=3, keep=1, **options)
        if self.change == "erase":
            return cocoshard.remove(place, image=1, erase=True, **options)
        return cocoshard.add(place, self.words[1], **options)

    def finish(self):
        """Run it again, unless it was stopped only once it was done: a swap would swap back."""
        folder, number = self.folder(), self.generation
        is_committed = (folder / f".cocoshard/manifests/{number:08d}.json").exists()
        is_done = is_committed and not any(folder.glob(f".cocoshard/staging/{number}/*"))
        if not (is_done and self.change == "curate"):
            self.act()

    def assert_done_and_undoable(self):
        if (state := timeless(folder := self.folder())) in self._judged:
            return
        self._judged.add(state)
        assert_finished(folder, self.new)
        assert {n: version_rows(folder, n) for n in numbers(folder)[1:]} == self.versions
        assert self.change != "erase" or holding(folder, png(1)) == []


CHANGES = ["add", "restore", "curate", "expire", "join", "erase"]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_store_that_fails_at_any_operation_of_a_change(tmp_path, where, change):
    if where and not IS_MINIO:
        pytest.skip("takes minutes on moto; .ci/run does it on MinIO")
    place = Growing(tmp_path, where, change)
    for _ in stops(place, place.start, place.act):
        assert_no_mixture(tmp_path / "out", place.old, place.new)
        place.finish()
        place.assert_done_and_undoable()


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_is_killed(tmp_path, where, change):
    place, rng, kills = Growing(tmp_path, where, change), random.Random(0), 0
    wanted = kills_wanted(where, 6)
    number, window = place.generation, [0.05, 0.2 if where else 0.005]
    signs = (f".cocoshard/staging/{number}", f".cocoshard/manifests/{number:08d}.json")
    for _ in range(60):
        place.reset()
        phase = kills % 2
        with start(place, place.command(), signs[phase]) as process:
            time.sleep(rng.uniform(0, window[phase]))
            process.kill()
        if place.has(signs[0]):
            kills += 1
        else:
            window[phase] /= 2
        assert_no_mixture(place.folder(), place.old, place.new)
        place.finish()
        place.assert_done_and_undoable()
        if kills == wanted:
            break
    assert kills == wanted


def interrupt():
    raise KeyboardInterrupt


def test_a_stopped_restore_that_is_run_again_does_not_undo_itself(tmp_path, monkeypatch):
    place = Growing(tmp_path, None, "restore")
    place.reset()
    before(monkeypatch, "move", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cocoshard.restore(place.url)
    assert cocoshard.restore(place.url).version == 3
    place.assert_done_and_undoable()


def test_of_two_adds_at_once_one_wins_and_the_other_can_be_run_again(tmp_path, where, monkeypatch):
    place, barrier = Growing(tmp_path, where, "add"), threading.Barrier(2, timeout=60)
    place.reset()
    weeks = [write_week(tmp_path / f"w{n}", [Shot(n)]) for n in (4, 5)]
    kind = S3Store if where else LocalStore
    real = kind.create
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(kind, "create", lambda *given: (barrier.wait(), real(*given))[1])
        adds = [pool.submit(cocoshard.add, place.url, week, **place.storage) for week in weeks]
        errors = [future.exception() for future in adds]
    loser = 1 - errors.index(None)
    assert "Conflict" in str(errors[loser])
    assert seen_in(place.folder()).keys() == {1, 2, 5 - loser}
    cocoshard.add(place.url, weeks[loser], **place.storage)
    assert seen_in(place.folder()).keys() == {1, 2, 4, 5}


def before(patch, operation, action, when=lambda path: True):
    """Act once, just before a folder's store does something to a path."""
    real = getattr(LocalStore, operation)

    def preceded(store, path, *more):
        if when(path):
            patch.undo()
            action()
        return real(store, path, *more)

    patch.setattr(LocalStore, operation, preceded)


@pytest.mark.libraries
def test_a_resumed_build_reuses_every_finished_shard(tmp_path, monkeypatch):
    place, begun = Place(tmp_path, None), itertools.count(1)
    real = LocalStore.workspace

    def dying(*arguments):
        if next(begun) > 4:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalStore, "workspace", dying)
        place.build(0, workers=1)
    result = place.build(0)
    assert (result.shards_reused, result.shards_written) == (4, 2)
    assert_finished(place.folder(), place.rows[0])


def test_a_full_disk_leaves_the_old_data(tmp_path):
    place = Place(tmp_path, None)
    place.build(0)
    done = run(
        *("build", place.sources[1], place.url),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # Python would keep a cut-off file.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)),
    )
    assert (done.returncode, "disk is full" in done.stderr) == (1, True)
    assert_finished(place.folder(), place.rows[0])
    place.build(1)
    assert_finished(place.folder(), place.rows[1])


@pytest.mark.slow
def test_dropped_connections_and_503s_are_ridden_out(tmp_path, bucket):
    place = Place(tmp_path, bucket, count=8)
    sources = [bucket.upload(source, source.name) for source in place.sources]
    with flaky_proxy(bucket.endpoint, rate=0.06) as (endpoint, counts):
        for version, source in enumerate(sources):
            cocoshard.build(
                source, place.url, **OPTIONS, storage_options={"endpoint_url": endpoint}
            )
            assert_finished(place.folder(), place.rows[version])
    assert min(counts["drop"], counts["busy"], counts["lose reply"]) > 0


def test_of_two_builds_at_once_one_wins(tmp_path, where, monkeypatch):
    place, barrier = Place(tmp_path, where), threading.Barrier(2, timeout=60)
    kind = S3Store if where else LocalStore
    real = kind.create
    monkeypatch.setattr(kind, "create", lambda *given: (barrier.wait(), real(*given))[1])
    with ThreadPoolExecutor() as pool:
        errors = [future.exception() for future in [pool.submit(place.build, v) for v in (0, 1)]]
    winner = errors.index(None)
    assert "Conflict: another build" in str(errors[1 - winner])
    assert_finished(place.folder(), place.rows[winner])


def test_a_build_that_is_overtaken_while_it_writes_gets_a_conflict(tmp_path, monkeypatch):
    place = Place(tmp_path, None)
    before(monkeypatch, "read_unchanged", lambda: place.build(1))
    with pytest.raises(cocoshard.CocoshardError, match="Conflict"):
        place.build(0, workers=1)
    assert_finished(place.folder(), place.rows[1])


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("operation", "path"),
    [
        ("write", "unfinished"),
        ("move", ""),
        ("read", "state.json"),
        ("write", "README.md"),
        ("subfolders", "staging"),
    ],
)
def test_a_slow_publisher_does_not_undo_a_newer_commit(tmp_path, monkeypatch, operation, path):
    place = Place(tmp_path, None)
    before(monkeypatch, operation, lambda: place.build(1), lambda touched: path in touched)
    place.build(0)
    assert_finished(place.folder(), place.rows[1])


@pytest.mark.parametrize(
    "upset",
    [
        lambda source: (source / "val/1003.jpg").unlink(),
        lambda source: (source / "val/1003.jpg").write_bytes(picture(7)),
        lambda source: (source / "val/_annotations.coco.json").write_text("{}"),
        lambda source: edit_json(
            source / "val/_annotations.coco.json", lambda d: d["images"].reverse()
        ),
        lambda source: edit_json(
            source / "train/_annotations.coco.json", lambda d: d.update(info=1)
        ),
        shutil.rmtree,
    ],
)
def test_a_source_that_changes_during_a_build_is_an_error(tmp_path, monkeypatch, upset):
    place = Place(tmp_path, None)
    place.build(0)
    before(monkeypatch, "read_unchanged", lambda: upset(place.sources[1]))
    with pytest.raises(cocoshard.CocoshardError, match="changed or vanished"):
        place.build(1, workers=1)
    assert by_split(place.folder()) == place.rows[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda text: text.replace('"format_version":3', '"format_version":4'),
            "Upgrade cocoshard",
        ),
        (lambda text: text[:200], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: json.dumps({**json.loads(text), "shards": []}), "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_changes_nothing(tmp_path, out, damage, message):
    place = Place(tmp_path, None)
    place.build(0)
    for manifest in out.glob(".cocoshard/manifests/00000001.*"):
        manifest.write_text(damage(manifest.read_text()))
    before = snapshot(out)
    for act in (
        lambda: place.build(1),
        lambda: cocoshard.write_state(out),
        lambda: cocoshard.verify(out),
    ):
        with pytest.raises(cocoshard.CocoshardError, match=message):
            act()
    assert snapshot(out) == before


@pytest.mark.parametrize(
    "lost",
    [
        "data/train-00001*",
        "test/*.arrow",
        "train/state.json",
        "README.md",
        ".cocoshard/problems*",
        ".cocoshard/contact*",
    ],
)
def test_a_rebuild_restores_a_lost_file(tmp_path, out, lost):
    place = Place(tmp_path, None)
    place.build(0)
    next(out.glob(lost)).unlink()
    assert not cocoshard.verify(out)
    assert place.build(0).shards_written <= 1
    assert cocoshard.verify(out, against=place.sources[0])
    assert_finished(out, place.rows[0])
