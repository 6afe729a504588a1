"""The cases. Each is a function of a `Recorder`, and runs in an empty folder of its own."""

import json
import random
import shutil
import subprocess
import sys
from functools import cache, partial
from itertools import islice
from pathlib import Path

import cocoshard
import fuzz
from release import inputs
from support.labels import FORMATS, pictures
from support.sources import CORPUS, edit_json, picture, write_files, write_source
from support.weeks import write_week

CASES = {}


def case(name, variants=None):
    """Register a case, or one for each of its variants: a range of seeds, or values by name."""

    def register(function):
        if variants is None:
            CASES[name] = function
            return function
        named = variants if isinstance(variants, dict) else {seed: seed for seed in variants}
        for variant, value in named.items():
            CASES[f"{name}-{variant}"] = partial(function, variant=value)
        return function

    return register


def write(name, files):
    return str(write_files(Path(name), files))


def write_sample():
    subprocess.run([sys.executable, "-m", "cocoshard", "sample", "sample", "--quiet"], check=True)
    return "sample"


def export_all(run, dataset):
    for layout in ("source", "coco", "roboflow", "yolo"):
        run.export(dataset, layout=layout)
    for task in ("segment", "pose", "obb"):
        run.export(dataset, layout="yolo", task=task, no_images=True)


def there_and_back(run, source, curation=None, **options):
    """Check, build, verify, export and add a source, and repeat that on the release's datasets."""
    both = options | (curation or {})
    run.call("check", source, **both)
    if not run.call("build", source, "out", **both):
        return
    run.dataset("out")
    run.call("verify", "out", against=source, **options)
    export_all(run, "out")
    if isinstance(source, str):
        run.repeat("build", "out", source, **both)
    if run.call("add", "added", source, **both):
        run.dataset("added")
        if isinstance(source, str):
            run.repeat("add", "added", source, **both)


def real_cases(folder, special):
    """Every folder of real data, with the options that `special` gives it, or else with none."""
    found = {}
    for path in sorted(folder.glob("*/")):
        if path.is_dir():
            for suffix, options in special.get(path.name, {"": {}}).items():
                found[path.name + suffix] = path, options
    return found


NO_PICTURES = ("lvis-val100", "taco", "mixed-id-types", "surfnet-csv", "sahi-terrain")
CORPUS_OPTIONS = {
    "surfnet-csv": {"": {"metadata": "images_for_labelling_202201241120.csv"}},
    "sahi-terrain": {
        "-combined": {"annotations": "combined_coco.json"},
        "-all": {"annotations": "terrain_all_coco.json"},
        "-unchosen": {},
    },
    "mmpose-wholebody": {
        "-plain": {"annotations": "test_coco.json"},
        "-whole": {"annotations": "test_coco_wholebody.json"},
        "-unchosen": {},
    },
}
FORMAT_OPTIONS = {
    "four-formats": {f"-{f}": {"source_format": f} for f in ("coco", "yolo", "voc", "labelme")},
    "voc-with-twin": {"-voc": {"source_format": "voc"}, "-unchosen": {}},
}


@case("corpus", real_cases(CORPUS, CORPUS_OPTIONS))
@case("formats", real_cases(FORMATS, FORMAT_OPTIONS))
def real(run, variant):
    folder, options = variant
    files = {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    if folder.name in NO_PICTURES:
        stand_in = cache(inputs.stand_in)
        for path in sorted(folder.glob("*.json")):
            for image in json.loads(path.read_bytes())["images"]:
                parts = image["file_name"].replace("\\", "/").split("/")
                name = Path(*(part for part in parts if part not in ("", ".", "..")))
                size = (int(image.get(side) or 4096) for side in ("width", "height"))
                files.setdefault(name, stand_in(*size))
    there_and_back(run, write("source", files), **options)


@case("sample")
def sample(run):
    there_and_back(run, write_sample())
    run.call("build", "sample", "both", format="both", max_shard_size="60kB", workers=2)
    run.dataset("both")
    run.call("info", "both")
    run.call("verify", "both", against="sample", workers=2)
    run.export("both", workers=2)
    run.export("out", layout="roboflow", split="train", where="country=KE")
    run.export("sample", layout="coco", classes="star,circle", max_side=100)
    run.call("check", "sample", decode=True)


@case("coco", range(8))
def coco(run, variant):
    there_and_back(run, write("source", inputs.coco_files(variant)))


@case("yolo", range(4))
def yolo(run, variant):
    there_and_back(run, write("source", inputs.yolo_files(variant)))


@case("voc", range(2))
def voc(run, variant):
    there_and_back(run, write("source", inputs.voc_files(variant)))


@case("labelme", range(2))
def labelme(run, variant):
    there_and_back(run, write("source", inputs.labelme_files(variant)))


@case("zip", {"coco": inputs.coco_files, "yolo": inputs.yolo_files})
def zipped(run, variant):
    shutil.make_archive("source", "zip", write("files", variant(1)))
    there_and_back(run, "source.zip")


@case("mutated", {reader: reader for reader in fuzz.SEEDS})
def mutated(run, variant):
    for number, (name, data) in enumerate(islice(fuzz.inputs(variant, 0), 15)):
        source, out = f"source-{number}", f"out-{number}"
        if variant in fuzz._AROUND:
            around = pictures("images/1.jpg", "images/2.jpg") | fuzz._AROUND[variant]
            write(source, around | {name: data})
        else:
            write_source(Path(source), files={name: data})
        if run.call("build", source, out):
            run.dataset(out)
            run.call("verify", out, against=source)
            run.export(out)
            run.export(out, layout="coco")


SOURCE_OPTIONS = {
    "stored": {"exif": "stored"},
    "displayed": {"exif": "displayed"},
    "corners": {"bbox_format": "xyxy"},
    "listed": {"only_listed": True, "metadata_key": "file_name"},
    "chosen": {"annotations": {"test": "valid/_annotations.coco.json"}},
}
CURATIONS = {
    "rename": {"rename": {"cat": "dog", "owl": "bird"}},
    "classes": {"classes": "owl,cat", "drop_empty": True, "min_box": 4},
    "where": {"where": ["zone!=001", "category=dog"]},
    "shrink": {"max_side": 20},
    "ratios": {"split_ratios": "train=0.5,test=0.5", "seed": 3},
    "groups": {"split_ratios": "train=0.6,validation=0.4", "group_by": "zone"},
    "column": {"split_column": "checked"},
}


@case("options", SOURCE_OPTIONS)
def source_options(run, variant):
    there_and_back(run, write("source", inputs.coco_files(1)), **variant)


@case("curated", CURATIONS)
def curated(run, variant):
    there_and_back(run, write("source", inputs.coco_files(3)), variant)


@case("curated", {"yolo": inputs.yolo_files, "voc": inputs.voc_files})
def curated_labels(run, variant):
    there_and_back(run, write("source", variant(1)), {"rename": "cat=owl", "max_side": 30})


@case("dataset-source", CURATIONS | {"copy": {}})
def dataset_as_source(run, variant):
    run.call("build", write("source", inputs.coco_files(5)), "first", max_shard_size=9000)
    there_and_back(run, "first", variant)
    shutil.copytree("first", "in-place")
    run.call("build", "in-place", "in-place", **variant)
    run.dataset("in-place")
    run.call("diff", "in-place")
    run.call("verify", "in-place", against="source")


@case("errors")
def errors(run):
    source = write("source", inputs.coco_files(1))
    wrong = [
        *({"strict": True}, {"classes": "cta"}, {"where": "zoen=1"}, {"where": "zone=77"}),
        *({"split_ratios": "train=2"}, {"group_by": "zone"}, {"max_shard_size": "much"}),
        *({"annotations": "none.json"}, {"metadata_key": "none"}, {"source_format": "yolo"}),
        *({"images": "none"}, {"format": "csv"}, {"max_side": 0}, {"keep": -1}),
    ]
    for options in wrong:
        run.call("build", source, "out", **options)
        run.call("add", "out", source, **options)
    run.call("build", "none", "out")
    run.call("build", write("empty", {"a.jpg": picture()}), "out")
    run.call("build", source, write("taken", {"README.md": "Mine"}))
    for name in ("info", "diff", "restore", "verify", "write_state"):
        run.call(name, source)
    run.call("add", "grown", source)
    run.call("build", source, "grown")
    run.call("restore", "grown", version=7)
    run.call("info", "grown@7")
    for path in Path(source).glob("train/*.jpg"):
        path.unlink()
    run.call("add", "grown", source)
    run.call("add", "grown", source, allow_loss=True)
    run.dataset("grown")


@case("rebuilds", {"plain": {}, "divided": CURATIONS["ratios"], "shrunk": CURATIONS["shrink"]})
def rebuilds(run, variant):
    source = write("source", inputs.coco_files(3))
    folder = Path(source)
    edit = partial(edit_json, folder / "coco.json")
    new_image = {"id": 77, "file_name": "77.jpg", "width": 40, "height": 30}
    edits = [
        lambda: None,
        lambda: edit(lambda data: data["annotations"][0].update(bbox=[1, 1, 9, 9])),
        lambda: write(source, {"images/2.jpg": picture(50), "images/77.jpg": picture(77)}),
        lambda: run.take_over("out", source),
        lambda: edit(lambda data: data["images"].append(new_image)),
        lambda: edit(lambda data: data["images"].pop(0)),
        lambda: edit(lambda data: data["categories"].insert(0, {"id": 9, "name": "yak"})),
        lambda: (folder / "metadata.csv").unlink(),
        lambda: [path.unlink() for path in sorted(folder.glob("images/*"))[1:]],
    ]
    for step in edits:
        step()
        run.call("verify", "out", against=source)
        run.call("build", source, "out", max_shard_size=7000, keep=2, **variant)
        run.dataset("out")
        run.call("diff", "out")
    run.call("build", source, "out", allow_loss=True)
    run.call("info", "out")


@case("weeks", range(8))
def weeks(run, variant):
    """Overlapping exports, curations and restores. Odd seeds go on from the release's dataset."""
    rng, shots, latest = random.Random(variant), {}, {}
    usual = {"keep": 2, "max_shard_size": 5000}
    adding = [{}] * 5 + [{"max_side": 20}, {"to_split": "test"}, {"rename": "Owl=owl"}]
    adding += [{"split_ratios": "train=0.5,test=0.5"}]
    curating = [{"rename": "cat=dog"}, {"where": "source_name!=b"}, {"max_side": 20}]
    curating += [{"classes": "dog,owl", "drop_empty": True}, {"split_ratios": "train=0.5,val=0.5"}]
    for step in range(12):
        choice = rng.random() if step > 2 else 0
        if choice < 0.55:
            names, options = rng.sample("abcd", rng.choice([1, 1, 2])), rng.choice(adding)
            for name in names:
                shots[name] = inputs.some_shots(rng, shots.get(name, ()))
                folder = Path(f"step-{step}", name)
                latest[name] = str(write_week(folder, shots[name], rng.choice([0, 1, 7])))
            if step == 0 and variant % 4 == 2:
                run.call("build", latest[names[0]], "out", **usual)
            else:
                run.call("add", "out", [latest[n] for n in names], **usual, **options)
                # The sides pair their repeats by number, so neither may skip one after an error.
                if step % 4 == 2:
                    run.repeat("add", "out", latest[names[0]], **usual, **options)
        elif choice < 0.72:
            run.call("build", "out", "out", **rng.choice(curating))
        elif choice < 0.84:
            run.call("restore", "out")
        elif choice < 0.92:
            run.call("write_state", "out")
        elif exported := run.export("out", layout=rng.choice(["coco", "yolo"])):
            run.call("add", "out", exported)
        run.dataset("out")
        run.call("diff", "out")
        if variant % 2 and step == 5:
            run.take_over("out")
    run.call("info", "out")
    for source in latest.values():
        run.call("verify", "out", against=source)
    export_all(run, "out")
    run.call("check", "out")
    for name, arguments in (("build", ("out", "copy")), ("add", ("joined", "out"))):
        run.call(name, *arguments)
    run.dataset("copy")
    run.dataset("joined")


@case("mixed-formats")
def mixed_formats(run):
    """Sources of every format, which label the same pictures."""
    makers = (inputs.coco_files, inputs.yolo_files, inputs.voc_files, inputs.labelme_files)
    sources = [write(maker.__name__, maker(1)) for maker in makers]
    inputs.foreign_rows(0).to_parquet("rows.parquet")
    for source in [*sources, "rows.parquet"]:
        run.call("add", "out", source)
        run.dataset("out")
    export_all(run, "out")
    for source in [*sources, "rows.parquet"]:
        run.call("verify", "out", against=source)
        run.repeat("add", "out", source)


def saved_as(route, splits):
    """`datasets` rows as a source: the object itself, or the name of what it was saved as."""
    import datasets

    if route == "object":
        return datasets.DatasetDict(splits)
    if route == "stream":
        return next(iter(splits.values())).to_iterable_dataset()
    if route == "arrow":
        datasets.DatasetDict(splits).save_to_disk("source")
    else:
        for split, rows in splits.items():
            rows.to_parquet(f"source/data/{split}-00000-of-00001.parquet")
    return "source"


ROUTES = ("parquet", "arrow", "object", "stream")


@case("foreign", {f"{ROUTES[seed % 4]}-{seed}": seed for seed in (0, 1, 2, 3, 4, 5, 8)})
def foreign(run, variant):
    splits = {"train": inputs.foreign_rows(variant), "val": inputs.foreign_rows(variant, 6)}
    curation = {"max_side": 20, "where": "weight>0.2"} if variant == 8 else None
    there_and_back(run, saved_as(ROUTES[variant % 4], splits), curation)


@case("foreign-bare")
def bare(run):
    there_and_back(run, write("source", {"rows.parquet": inputs.bare_parquet()}))


@case("foreign-imagefolder")
def imagefolder(run):
    there_and_back(run, write("source", inputs.imagefolder_files()))


@case("own-rows", {route: route for route in ROUTES[:3]})
def own_rows(run, variant):
    """cocoshard's own rows, edited with `datasets`, as a new dataset and added to the old."""
    import datasets

    def edit(objects):
        boxes = [[x, y, w / 2, h] for x, y, w, h in objects["bbox"]]
        labels = [min(label, 1) for label in objects["category"]]
        return {"objects": objects | {"bbox": boxes, "category": labels}}

    run.call("build", write("coco", inputs.coco_files(5)), "first", format="both")
    splits = {}
    for split, rows in datasets.load_from_disk("first", keep_in_memory=variant != "object").items():
        kept = rows.filter(lambda id: id % 4, input_columns="image_id", new_fingerprint="kept")
        splits[split] = kept.map(edit, input_columns="objects", new_fingerprint="edited")
    source = saved_as(variant, splits)
    there_and_back(run, source)
    run.call("add", "first", source, name="edited")
    run.call("diff", "first")
    run.export("first")


def subclass(kind):
    import datasets

    class Changed(cocoshard.CocoBuilder):
        def _info(self):
            info = super()._info()
            info.features["count"] = datasets.Value("int32")
            return info

        def _generate_examples(self, pieces):
            for key, row in super()._generate_examples(pieces):
                row = {**row, "count": len(row["objects"]["bbox"])}
                if kind == "changes":
                    row["width"] += 1
                if kind != "drops" or row["count"]:
                    yield key, row
                if kind == "repeats":
                    yield f"{key}-again", row

    return cocoshard.CocoBuilder if kind == "plain" else Changed


@case("builder", {kind: kind for kind in ("plain", "adds", "drops", "changes", "repeats")})
def builder(run, variant):
    source = write("source", inputs.coco_files(5))

    def prepare(*output, **options):
        made = subclass(variant)(data_dir=source, cache_dir="cache", rename="cat=lion")
        made.download_and_prepare(*output, **options)
        info = made.info
        return {
            "rows": {split: rows.data.to_pylist() for split, rows in made.as_dataset().items()},
            "info": [info.description, info.features.to_dict(), info.dataset_size],
            "splits": {name: [s.num_examples, s.num_bytes] for name, s in info.splits.items()},
        }

    def stream():
        made = subclass(variant)(data_dir=source, cache_dir="cache")
        return list(made.as_streaming_dataset("train").decode(False))

    run.attempt("in the cache", prepare)
    run.attempt("streamed", stream)
    for _ in range(2):
        run.attempt("in a folder", partial(prepare, "out", file_format="both", num_proc=1))
        run.dataset("out")
        run.take_over("out", source)
    run.call("info", "out")
    run.call("verify", "out", against=source)
    run.export("out")
    run.call("add", "out", write("more", inputs.yolo_files(0)))
    run.call("build", "out", "copy", classes="dog")
    run.dataset("copy")
