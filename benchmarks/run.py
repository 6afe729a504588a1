"""Run the checkout, a release and their rivals in turn, and print the medians as Markdown."""

import argparse
import compileall
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import label_formats
import reading
from measure import Figures, files_of, measure, warm
from slow_s3 import slow_s3

import cocoshard
from cocoshard.base.process import available_workers

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))
from support.history import export  # noqa: E402
from support.release import CHECKOUT, RELEASE, unpack  # noqa: E402

COCOSHARD = (sys.executable, "-m", "cocoshard")
BUILD = (*COCOSHARD, "build")
BASELINE = (sys.executable, HERE / "baselines.py")
PREPARE = (
    sys.executable,
    "-c",
    "import sys, cocoshard; builder = cocoshard.load_dataset_builder(sys.argv[1]); "
    "builder.download_and_prepare(sys.argv[2], file_format='parquet')",
)
# What two cores give at best: the same work on each, with nothing to share or wait for.
TWO_AT_ONCE = (
    "sh",
    "-c",
    'b() { "$0" -m cocoshard build --workers 1 "$@"; }; b "$1" "$2/1" & b "$1" "$2/2" && wait $!',
    sys.executable,
)
# The number of images in each source, and its maker's other arguments.
SOURCES = {
    "photographs": (5000, ""),
    "annotations": (118_287, "--tiny"),
    "rich annotations": (118_287, "--tiny --rich"),
    "50,000 photographs": (50_000, ""),
    "a week": (1183, "--tiny --week 1"),
    "another week": (1183, "--tiny --week 3"),
    "a week with a new class": (1183, "--tiny --week 2 --classes 81"),
    "12-megapixel photographs": (60, "--large"),
    "400 images of 25 MB": (400, "--megabytes 25"),
    "one image of 1,070 MB": (1, "--megabytes 1070"),
}
MANY = {
    "100,000 images": (100_000, "--wrong-sizes"),
    "a million images": (1_000_000, "--wrong-sizes"),
    "1,000 more": (1000, "--week 1"),
    "another 1,000": (1000, "--week 2"),
    "10,000 more": (10_000, "--week 1"),
    "another 10,000": (10_000, "--week 2"),
    "Objects365's size": (1_700_000, "--objects 15 --corners 27"),
}
LANES = (
    "photographs",
    "annotations",
    "growth",
    "history",
    "shrinking",
    "yolo",
    "many",
    "weeks",
    "huge",
    "large",
    "s3",
    "reading",
)
# Each side runs in a folder of its own, so a relative path names that side's files.
OUT = Path("out")


class Side(NamedTuple):
    """What runs a command: the checkout, the release, or the rivals."""

    name: str
    # Holds the `builder/` that is imported.
    root: Path


OURS, RIVAL = Side("checkout", CHECKOUT), Side("rival", CHECKOUT)


class Run(NamedTuple):
    figures: Figures
    output_megabytes: float | None


def median(runs: Sequence[Run]) -> Figures:
    columns = zip(*(run.figures for run in runs), strict=True)
    return Figures(*map(statistics.median, columns))


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.work, self.scale, self.converters = (
            args.work.resolve(),
            args.scale,
            args.converters.absolute(),
        )
        self.repeats, self.has_rivals = args.repeats, not args.no_rivals
        self.release = None if args.no_release else Side(args.revision, unpack(args.revision))
        self.sides = [OURS, self.release] if self.release else [OURS]
        self.runs: dict[str, dict[Side, list[Run]]] = {}

    def source(self, name: str) -> Path:
        images, arguments = (SOURCES | MANY)[name]
        folder = self.work / re.sub("[,']", "", name.replace(" ", "-"))
        if self.scale != 1:
            folder = folder.with_name(f"{folder.name}-x{self.scale:g}")
            images = math.ceil(images * self.scale)
            if images == 1:
                arguments = arguments.replace("1070", str(math.ceil(1070 * self.scale)))
        if not (folder / "world_annotations.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            maker = HERE / ("make_many.py" if name in MANY else "make_source.py")
            command = [sys.executable, maker, folder, "--images", str(images), *arguments.split()]
            subprocess.run(command, check=True, stdout=sys.stderr)
        return folder

    def folder(self, side: Side) -> Path:
        return self.work / "runs" / side.name

    def run(self, side: Side, command: Sequence[object]) -> Figures:
        self.folder(side).mkdir(parents=True, exist_ok=True)
        environment = os.environ | {"PYTHONPATH": str(side.root / "builder")}
        return measure(command, cwd=self.folder(side), env=environment)

    def time(
        self,
        title: str,
        command: Sequence[object],
        reads: Sequence[Path] = (),
        writes: Path | None = None,
        keep: bool = False,
        sides: Sequence[Side] = (),
    ) -> None:
        """Time a command on each side. What it `writes` is removed, unless a later one needs it."""
        if not sides:
            self.sides.reverse()  # Neither side is always the first.
        for side in sides or self.sides:
            folder, size = self.folder(side), None
            if writes:
                shutil.rmtree(folder / writes, ignore_errors=True)
            os.sync()
            for path in reads:
                warm(folder / path)
            figures = self.run(side, command)
            if writes:
                size = sum(map(os.path.getsize, files_of(folder / writes))) / 1e6
                if not keep:
                    shutil.rmtree(folder / writes)
            said = f"{figures.seconds:.1f} s, {figures.megabytes:.0f} MB"
            print(f"{title}, {side.name}: {said}", file=sys.stderr)
            self.runs.setdefault(title, {}).setdefault(side, []).append(Run(figures, size))

    def build(self, title: str, program: Sequence[object], source: Path, **how: Any) -> None:
        self.time(title, (*program, source, OUT), [source], OUT, **how)

    def report(self, lane: str) -> None:
        """Print a table. "Ratio" is a time over the first line's, and "x" over the release's."""
        headings = [lane, "Seconds", "Range", "Ratio", "Processor", "Peak MB", "Output MB"]
        if self.release:
            name = self.release.name
            headings += [f"Seconds, {name}", f"Peak MB, {name}", "Seconds x", "Processor x"]
        print(f"\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
        first = None
        for title, by_side in self.runs.items():
            runs = by_side.get(OURS) or by_side[RIVAL]
            ours, size = median(runs), runs[-1].output_megabytes
            times, first = [run.figures.seconds for run in runs], first or ours.seconds
            cells = [title, f"{ours.seconds:.1f}", f"{min(times):.1f}-{max(times):.1f}"]
            cells += [f"{ours.seconds / first:.2f}", f"{ours.processor_seconds:.1f}"]
            cells += [f"{ours.megabytes:,.0f}", f"{size:,.0f}" if size else ""]
            if self.release in by_side:
                old = median(by_side[self.release])
                cells += [f"{old.seconds:.1f}", f"{old.megabytes:,.0f}"]
                cells.append(f"{ours.seconds / old.seconds:.2f}")
                cells.append(f"{ours.processor_seconds / old.processor_seconds:.2f}")
            cells += [""] * (len(headings) - len(cells))
            print(f"| {' | '.join(cells)} |", flush=True)
        self.runs.clear()

    def other_ways(self, source: Path) -> None:
        if self.has_rivals:
            # The machine's speed drifts, so `build` also runs straight after each of the two.
            for title, way in (("textbook builder", "generator"), ("one-off script", "script")):
                self.build(title, (*BASELINE, way), source, sides=[RIVAL])
                self.build("`build`", BUILD, source)
            self.build("plain copy", (*BASELINE, "copy"), source, sides=[RIVAL])
        self.build("`download_and_prepare`", PREPARE, source)
        master = (*COCOSHARD, "master", "--src_root", source, "--out_dir", OUT)
        self.time("`master`", master, [source], OUT)

    def photographs(self) -> None:
        source = self.source("photographs")
        for _ in range(self.repeats):
            self.build("`build`", BUILD, source)
            self.other_ways(source)
            if self.has_rivals:
                self.build("the floor", (*BASELINE, "floor"), source, sides=[RIVAL])
        self.report("Photographs")

    def annotations(self) -> None:
        source, rich = self.source("annotations"), self.source("rich annotations")
        verify, back = (*COCOSHARD, "verify", OUT), Path("back")
        for _ in range(self.repeats):
            self.build("`build`", BUILD, source, keep=True)
            self.time("`build` again, no change", (*BUILD, source, OUT), [source])
            self.time("`export`", (*COCOSHARD, "export", OUT, back), [OUT], back)
            self.time("`verify`", verify, [OUT])
            self.time("`verify --against`", (*verify, "--against", source), [OUT, source])
            self.time("`write-state`", (*COCOSHARD, "write-state", OUT), [OUT])
            self.build("`build --workers 1`", (*BUILD, "--workers", "1"), source)
            if self.has_rivals:
                self.build("two builds of one worker at once", TWO_AT_ONCE, source, sides=[RIVAL])
            self.other_ways(source)
            self.build("`build`, rich variant", BUILD, rich)
        # Amdahl's law, solved for the part that the other cores cannot share.
        cores, builds = available_workers(), [run.figures for run in self.runs["`build`"][OURS]]
        idle = statistics.median(cores * f.seconds / f.processor_seconds - 1 for f in builds)
        self.report("Annotations")
        if cores > 1:
            print(f"\nThe serial part of `build`: {idle / (cores - 1):.0%} of its processor time.")
        sizes = [sum(f.stat().st_size for f in s.glob("*.json")) / 1e6 for s in (source, rich)]
        print(f"\nJSON: {sizes[0]:.0f} MB, and {sizes[1]:.0f} MB in the rich variant.")

    def growth(self) -> None:
        source, week, novel = map(self.source, ("annotations", "a week", "a week with a new class"))
        add, another = (*COCOSHARD, "add", "--quiet", OUT), self.source("another week")
        for _ in range(self.repeats):
            self.build("`build`", BUILD, source, keep=True)
            self.time(
                "1% more, into what `build` made, with the first search", (*add, week), [OUT, week]
            )
            self.time("the first `add`", (*add, source), [source], OUT, keep=True)
            self.time("1% more, with the first search for look-alikes", (*add, week), [OUT, week])
            self.time("1% more", (*add, another), [another])
            self.time("1% more, with a new class", (*add, novel), [OUT, novel])
        self.report("Growth")

    def history(self) -> None:
        source, dataset = self.source("photographs"), self.folder(OURS) / OUT
        add, curate = (*COCOSHARD, "add", "--quiet", OUT), (*COCOSHARD, "curate", "--quiet", OUT)
        for _ in range(self.repeats):
            self.time("the first `add`", (*add, source), [source], OUT, keep=True)
            first, *_ = names = list(cocoshard.info(dataset).classes)
            self.time("a rename", (*BUILD, OUT, OUT, "--rename", f"{first}=other"), [OUT])
            self.time("`restore`", (*COCOSHARD, "restore", OUT), [OUT])
            week = self.source("a week")
            self.time("a second source, with the first search", (*add, week), [OUT, week])
        self.report("History")

        def shards() -> list[str]:
            return sorted(sha256(f.read_bytes()).hexdigest() for f in dataset.glob("data/*"))

        def room() -> int:
            return sum(map(os.path.getsize, files_of(dataset)))

        shutil.rmtree(dataset)
        self.run(OURS, (*add, source))
        seen, start = [shards()], room()
        for number in range(10):  # Every other one gives a class's objects to another.
            new = names[number + 20] if number % 2 else f"renamed{number}"
            self.run(OURS, (*curate, "--rename", f"{names[number]}={new}"))
            seen.append(shards())
        print(f"\nEleven versions take {room() / start:.3f} times the room of the first.")
        for number, wanted in enumerate(seen, 1):
            cocoshard.restore(dataset, version=number, quiet=True)
            assert shards() == wanted, f"version {number} came back with other bytes"
        print("Each came back byte for byte.\n\n| Small adds | Shards | Data MB | History MB |")
        print("|--:|--:|--:|--:|")
        shutil.rmtree(dataset)
        for week in range(1, math.ceil(300 * self.scale) + 1):
            keys = [f"{week}-{number}" for number in range(3)]
            cocoshard.add(dataset, export(self.folder(OURS) / f"w{week}", keys), quiet=True)
            if week % 100 == 0:
                size, count = cocoshard.info(dataset).size, len(shards())
                print(f"| {week} | {count} | {size / 1e6:.1f} | {(room() - size) / 1e6:.1f} |")

    def shrinking(self) -> None:
        source = self.source("12-megapixel photographs")
        build = (*BUILD, "--quiet", "--max-side", "1024")
        for _ in range(self.repeats):
            self.build("`build --max-side 1024`", build, source)
            self.build("the same with one worker", (*build, "--workers", "1"), source)
            if self.has_rivals:
                title = "Pillow's `open`, `resize` and `save`"
                self.build(title, (*BASELINE, "shrink"), source, sides=[RIVAL])
        self.report("Shrinking")

    def yolo(self) -> None:
        label_formats.Lane(self, OURS, RIVAL).run()

    def many(self) -> None:
        wrong = (*BUILD, "--annotations", "wrong-sizes.txt", "--source-format", "coco")
        for _ in range(self.repeats):
            for name in ("100,000 images", "a million images"):
                self.build(name, BUILD, self.source(name))
                self.build(f"{name}, each with a problem", wrong, self.source(name))
        self.report("Many images: `build`")

    def weeks(self) -> None:
        add, curate = (*COCOSHARD, "add", "--quiet", OUT), (*COCOSHARD, "curate", "--quiet", OUT)
        export = (*COCOSHARD, "export", "--quiet", "--layout", "yolo", "--no-images", OUT, "yolo")
        ratios = (*BUILD, "--quiet", "--split-ratios", "train=80,val=10,test=10")
        # The release takes several gigabytes here, and has no `curate`.
        ours = {"sides": [OURS]}
        for name, count in (("100,000 images", "1,000"), ("a million images", "10,000")):
            source, week, another = map(self.source, (name, f"{count} more", f"another {count}"))
            for _ in range(self.repeats):
                self.build("`build --split-ratios`", ratios, source, **ours)
                self.time("the first `add`", (*add, source), [source], OUT, keep=True, **ours)
                self.time("1% more, with the first search", (*add, week), [OUT, week], **ours)
                self.time("1% more", (*add, another), [another], **ours)
                self.time("a rename", (*curate, "--rename", "class 0=other"), [OUT], **ours)
                self.time("`export --layout yolo --no-images`", export, [OUT], Path("yolo"), **ours)
            self.report(name.capitalize())

    def huge(self) -> None:
        self.build("`build`", BUILD, self.source("Objects365's size"), sides=[OURS])
        self.report("Objects365's size")

    def large(self) -> None:
        names = (
            "photographs",
            "50,000 photographs",
            "400 images of 25 MB",
            "one image of 1,070 MB",
        )
        for name in names:  # One source at a time, since the page cache cannot hold them all.
            for _ in range(self.repeats):
                self.build(name, BUILD, self.source(name))
        self.report("Many bytes: `build`")

    def s3(self) -> None:
        import s3fs

        minio = os.environ.get("MINIO") or shutil.which("minio")
        if not minio:
            raise SystemExit("The s3 lane needs MinIO: put `minio` on PATH, or its path in MINIO.")
        source, buckets = self.source("photographs"), self.work / "runs/buckets"
        with slow_s3(minio, buckets) as endpoint:
            fs = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
            fs.mkdir("bench")
            fs.put(str(source), "bench/source", recursive=True, batch_size=16)
            for _ in range(self.repeats):
                self.sides.reverse()
                for side in self.sides:
                    build = (*BUILD, "s3://bench/source", "s3://bench/out")
                    self.time("`build`", build, [buckets], sides=[side])
                    fs.rm("bench/out", recursive=True)
                if self.has_rivals:
                    fetch = (*BASELINE, "fetch", "s3://bench/source")
                    self.time("fetching the images one by one", fetch, [buckets], sides=[RIVAL])
        self.report("S3 to S3, 20 ms a request")

    def reading(self) -> None:
        reading.lane(self, OURS, RIVAL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lanes", nargs="*", default=LANES, help=f"any of {', '.join(LANES)}")
    parser.add_argument("--repeats", type=int, default=3, help="rounds; default: %(default)s")
    parser.add_argument("--work", type=Path, default=Path(".bench"), help="needs 80 GB for all")
    parser.add_argument("--revision", default=RELEASE, help="default: %(default)s, release 1.1")
    parser.add_argument("--no-release", action="store_true", help="do not time the release")
    parser.add_argument("--no-rivals", action="store_true", help="time only cocoshard")
    parser.add_argument("--scale", type=float, default=1, help="shrink the sources, as by 0.01")
    parser.add_argument("--sources-only", action="store_true", help="make them all, and stop")
    parser.add_argument(
        "--converters",
        type=Path,
        default=Path(sys.prefix),
        help="a venv with hotcoco, panlabel and Pillow",
    )
    args = parser.parse_args()
    if unknown := set(args.lanes) - set(LANES):
        parser.error(f"there is no lane called {min(unknown)}")
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
    )
    bench = Bench(args)
    if args.sources_only:
        for name in SOURCES | MANY:
            bench.source(name)
        return
    for side in bench.sides:
        compileall.compile_dir(side.root / "builder", quiet=1)  # As installing a wheel does.
    for lane in args.lanes:
        shutil.rmtree(bench.work / "runs", ignore_errors=True)
        getattr(bench, lane)()
    shutil.rmtree(bench.work / "runs", ignore_errors=True)


if __name__ == "__main__":
    main()
