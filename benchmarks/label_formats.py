"""The yolo lane: YOLO out, and YOLO, VOC and LabelMe in, beside hotcoco and panlabel."""

import math
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

COCOSHARD = (sys.executable, "-m", "cocoshard")
BUILD, TO_YOLO = (*COCOSHARD, "build"), (*COCOSHARD, "export", "--quiet", "--layout", "yolo")
OUT = Path("out")
# How many of the annotations source's images each has. LabelMe's files hold polygons and pictures.
IMAGES = {"voc": 80_000, "labelme": 40_000}
TITLES = {"yolo": "YOLO in", "voc": "VOC in", "labelme": "LabelMe in"}
HOTCOCO_OUT = "import sys, hotcoco; hotcoco.COCO(sys.argv[1]).to_yolo(sys.argv[2])"
HOTCOCO_IN = "import sys, hotcoco; hotcoco.COCO.from_{}(*sys.argv[1:]).save('coco.json')"


class Lane:
    def __init__(self, bench: Any, ours: Any, rival: Any) -> None:
        """Takes the `Bench` of `run.py`, and its sides for the checkout and for the rivals."""
        self.bench, self.ours, self.rival = bench, ours, rival
        self.source = bench.source("annotations")
        self.python, panlabel = bench.converters / "bin/python", bench.converters / "bin/panlabel"
        self.convert = (panlabel, "convert", "--allow-lossy")
        self.has_rivals = bench.has_rivals and panlabel.exists()
        if bench.has_rivals and not self.has_rivals:
            print("The yolo lane has no rivals: they need `pip install hotcoco panlabel`.")

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        """A folder beside the annotations source, which is made from it on first use."""
        folder = self.source.with_name(f"{self.source.name}-{name}")
        if not folder.exists():
            shutil.rmtree(partial := folder.with_name(f"{folder.name}-partial"), ignore_errors=True)
            make(partial)
            partial.rename(folder)
        return folder

    def dataset(self) -> Path:
        """Both sides read the dataset that the older of them wrote."""
        side = self.bench.release or self.ours
        return self.kept(side.name, lambda out: self.bench.run(side, (*BUILD, self.source, out)))

    def labelled(self, form: str) -> Path:
        def make(out: Path) -> None:
            if form == "yolo":
                self.bench.run(self.ours, (*TO_YOLO, self.dataset(), out))
            else:
                count = str(math.ceil(IMAGES[form] * self.bench.scale))
                maker = Path(__file__).with_name("make_labels.py")
                subprocess.run([sys.executable, maker, form, self.source, out, count], check=True)

        return self.kept(form, make)

    def time_rival(self, title: str, command: Sequence[object], *paths: Any) -> None:
        if self.has_rivals:
            self.bench.time(title, command, *paths, sides=[self.rival])

    def time_export(self) -> None:
        dataset, coco = self.dataset(), self.source / "world_annotations.json"
        for _ in range(self.bench.repeats):
            labels = (*TO_YOLO, "--no-images", dataset, OUT)
            self.bench.time("`export --no-images`", labels, [dataset], OUT)
            self.time_rival(
                "hotcoco", (self.python, "-c", HOTCOCO_OUT, coco, OUT), [self.source], OUT
            )
            to_yolo = (*self.convert, "-f", "coco", "-t", "yolo", "-i", coco, "-o", OUT)
            self.time_rival("panlabel", to_yolo, [self.source], OUT)
        self.bench.report("YOLO out")

    def time_build(self, form: str) -> None:
        folder = self.labelled(form)
        # hotcoco reads no LabelMe, and YOLO only with its labels and their YAML in one folder.
        inputs = [folder] if form == "voc" else []
        if form == "yolo" and self.has_rivals:
            export = (self.python, "-c", HOTCOCO_OUT, self.source / "world_annotations.json")
            flat = self.kept("hotcoco", lambda out: self.bench.run(self.rival, (*export, out)))
            inputs = [flat, self.source / "world_images"]
        for _ in range(self.bench.repeats):
            self.bench.build("`build`, which also stores the images", BUILD, folder)
            if inputs:
                hotcoco = (self.python, "-c", HOTCOCO_IN.format(form), *inputs)
                self.time_rival("hotcoco", hotcoco, inputs)
            to_coco = (*self.convert, "-f", form, "-t", "coco", "-i", folder, "-o", "coco.json")
            self.time_rival("panlabel", to_coco, [folder])
        self.bench.report(TITLES[form])

    def run(self) -> None:
        self.time_export()
        for form in TITLES:
            self.time_build(form)
