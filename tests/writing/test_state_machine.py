"""Seeded runs of every command that changes a dataset, against the model of `support/model.py`.

Each step is tried on the model first. The dataset must then stop where the model stops, or have
its rows. A failing run prints its steps.
"""

import copy
import errno
import itertools
import os
import random
import shutil
import uuid
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import pytest

import cocoshard
from support.history import holding, numbers
from support.model import (
    OBJECTS,
    SHAPES,
    Erased,
    Export,
    Image,
    Model,
    Object,
    Stop,
    Unsettled,
    changes_between,
)
from support.model_files import (
    PICTURES,
    WIDTH,
    Style,
    own_name,
    png,
    read_dataset,
    read_version,
    table_text,
    write_export,
)
from support.seeds import seeds
from support.sources import edit_json, snapshot, write_files

STEPS = 12
CLASSES = ("cat", "dog", "owl", "yak")
CELLS = {"site": ["pier", "pier", "hill", None], "depth": [1, 2, 2, 0.5, "dry", None]}
# Objects are 2 or 12 pixels wide, so this drops the same ones from a picture of half the size.
MIN_BOX = 4


@pytest.mark.parametrize("seed", seeds(20, quick=2))
def test_a_dataset_is_what_its_sources_and_rules_say(tmp_path, out, seed):
    def copy_out():
        return cocoshard.build(out, tmp_path / uuid.uuid4().hex, workers=1).output

    Machine(tmp_path, out, seed, copy_out).run()


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_so_is_its_repo_on_the_hub(tmp_path, out, hub, client, repo_id, seed):
    def copy_out():
        client.push(str(out), repo_id)
        files = hub.repos[repo_id].files
        assert not [path for path in files if "kept" in path]
        return write_files(tmp_path / uuid.uuid4().hex, files)

    Machine(tmp_path, out, seed, copy_out).run()


class Tool:
    """A labelling project, whose exports differ a little from one to the next."""

    def __init__(self, rng):
        self.rng, self.images = rng, {}
        self.style = Style(rng.choice(["coco", "coco", "yolo"]), rng.choice([0, 1, 7]))
        self.style = self.style._replace(renumbers=rng.random() < 0.25)
        self.classes = rng.sample(CLASSES, rng.choice([1, 2, 4, 4]))
        self.splits = rng.choice([[None], ["train", "train", "test"]])
        is_coco = self.style.format == "coco"
        if is_coco:
            self.shapes = [shape for shape in SHAPES if rng.random() < 0.3]
        else:
            self.shapes = rng.choice([[], [], ["mask"], ["keypoints"]])
        self.has_captions = is_coco and rng.random() < 0.3

    def export(self, rows):
        """The next export. Some of its labels start from those that the dataset's `rows` have."""
        rng = self.rng
        share = rng.choice([1, 1, 0.8, 0.8, 0.3])
        kept = [picture for picture in self.images if rng.random() < share]
        others = [picture for picture in PICTURES if picture not in kept]
        new = rng.sample(others, min(len(others), rng.randrange(2) if kept else 5))
        columns = [column for column in CELLS if rng.random() < 0.4]
        has_captions = self.has_captions and rng.random() < 0.8
        images = {}
        for picture in rng.sample(kept + new, len(kept + new)):
            image = self.images.get(picture) or Image(split=rng.choice(self.splits))
            if picture in new or rng.random() < 0.3:
                start = rows[picture].objects if picture in rows and rng.random() < 0.6 else ()
                image = replace(image, objects=self.objects(start))
            if rng.random() < 0.1:
                image = replace(image, split=rng.choice(self.splits))
            cells = some_cells(rng, columns, image.cells) if rng.random() < 0.85 else None
            captions = image.captions
            if not captions or rng.random() < 0.2:
                captions = tuple(rng.sample(["A pier.", "Two birds."], rng.randrange(2)))
            images[picture] = replace(image, cells=cells, captions=captions if has_captions else ())
        if not any(image.objects for image in images.values()):
            images[picture] = replace(images[picture], objects=(self.object(0),))
        self.images = images
        return Export(images, frozenset(self.classes))

    def objects(self, start):
        rng = self.rng
        slots = {int(found.box[0] // 16): found for found in start if rng.random() < 0.9}
        for slot in rng.sample(range(4), rng.choice([0, 1] if start else [0, 1, 1, 2, 2, 3])):
            slots[slot] = None
        return tuple(self.object(slot, like) for slot, like in slots.items())

    def object(self, slot, like=None):
        rng = self.rng
        box = (16 * slot + rng.choice([1, 1, 1.25, 3]), 4, rng.choice([2, 12, 12, 12]), 16)
        x, y, width, height = box = like.box if like else box
        name = like.name if like and like.name in self.classes else rng.choice(self.classes)
        values = {
            "mask": (x, y, x + width, y, x + rng.choice([0, width]), y + height),
            "keypoints": (x + 1, y + rng.choice([2, 4]), 2),
            "crowd": rng.random() < 0.5,
        }
        is_plain = self.style.format == "coco" and rng.random() < 0.2
        return Object(name, box, **{shape: values[shape] for shape in self.shapes if not is_plain})


def some_cells(rng, columns, before=None):
    cells = {column: rng.choice(CELLS[column]) for column in columns}
    if before and rng.random() < 0.7:
        cells |= {column: before[column] for column in cells.keys() & before.keys()}
    return cells or None


def keeps_ids(old, new):
    """Whether an object that a row has before and after a step must have been there all along.

    A source that leaves uncovers another's, and one of a run may delete what the next one draws.
    """
    turns = [claim.changed_at.get(OBJECTS) for claim in old.values()]
    changed = [claim for claim in new.values() if claim.changed_at.get(OBJECTS) not in turns]
    return old.keys() <= new.keys() and len(changed) < 2


def without_object(image_id, gone, document):
    """An export may number its objects anew, so the object is known by its box."""
    scales = {image["id"]: WIDTH / image["width"] for image in document["images"]}
    document["annotations"] = [
        own
        for own in document["annotations"]
        if own["image_id"] != image_id or [n * scales[image_id] for n in own["bbox"]] != [*gone.box]
    ]


@contextmanager
def failing_store(folder, after):
    """The disk fails for good after so many renames and deletions in the folder."""
    calls = itertools.count()

    def failing(operation):
        def run(*paths, **options):
            if str(paths[-1]).startswith(f"{folder}/") and next(calls) >= after:
                raise OSError(errno.EIO, "The disk is gone")
            return operation(*paths, **options)

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", failing(os.replace))
        patch.setattr(os, "remove", failing(os.remove))
        yield


class Machine:
    def __init__(self, folder, dataset, seed, copy_out):
        """`copy_out` publishes the dataset somewhere, and gives a folder with what arrived."""
        self.folder, self.dataset, self.copy_out = folder, dataset, copy_out
        self.rng = random.Random(seed)
        self.model, self.tools = Model(), {}
        # The exports that are on the disk, by name.
        self.exports = {}
        # The dataset as it was last read, and the model and the rows of each version.
        self.stored, self.class_names, self.version, self.versions = {}, [], 0, {}
        self.id_owners = {}
        # The version that each tag names, the last `keep`, and the pictures that no file may have.
        self.tags, self.keep, self.erased = {}, "all", set()
        # The versions that have expired, and those that the model could not go on from.
        self.gone, self.unknown = set(), set()
        self.format = self.rng.choice(["parquet", "parquet", "parquet", "both"])
        self.shard_size = self.rng.choice([5000, None, None])

    def run(self):
        weights = {
            self.add_new_exports: 10,
            self.add_the_same_exports: 3,
            self.add_a_table: 1.5,
            self.add_labels_alone: 1.5,
            self.export_and_add_back: 1.5,
            self.curate: 5,
            self.remove_a_source: 1,
            self.remove_pictures: 1,
            self.move: 1,
            self.lift_a_rule: 1,
            self.restore: 1.5,
            self.tag: 1,
            self.expire: 1,
            self.erase: 1.5,
            self.publish: 0.5,
        }
        for _ in range(STEPS):
            [step] = self.rng.choices(list(weights), list(weights.values()))
            with suppress(Unsettled):
                step() if self.stored else self.add_new_exports()
            self.check_versions()
        self.check_files()
        self.publish()
        self.check_the_sources_come_back()

    # The steps

    def add_new_exports(self):
        names = self.rng.sample("abcd", self.rng.choice([1, 1, 2]))
        for name in names:
            if name not in self.tools or self.rng.random() < 0.1:
                self.tools[name] = Tool(self.rng)
            tool = self.tools[name]
            self.exports[name] = tool.export(self.model.rows())
            self.write(name, self.exports[name], tool.style)
        self.add({name: self.exports[name] for name in names}, self.some_options(names))

    def add_the_same_exports(self):
        names = self.rng.sample(sorted(self.exports), min(len(self.exports), 2))
        # An untouched export is passed over, also if it has a picture that a rule would now let in.
        is_judged = self.model.ruled("where") or self.model.ruled("drop_empty")
        for name in (name for name in names if is_judged or self.rng.random() < 0.5):
            print(f"  {name} is touched")
            for file in (self.folder / name).rglob("*"):
                os.utime(file, (0, file.stat().st_mtime + 5))
        self.add({name: self.exports[name] for name in names}, self.some_options(names))

    def add_a_table(self):
        rng, names = self.rng, self.unique_names()
        columns, rows = rng.sample(sorted(CELLS), rng.choice([1, 2])), self.model.rows()
        pictures = rng.sample(sorted(names), min(len(names), 3))
        if table := {p: some_cells(rng, columns, rows[p].cells) for p in pictures}:
            text = table_text({names[picture]: cells for picture, cells in table.items()})
            write_files(self.folder, {"fixed.csv": text})
            run = partial(cocoshard.add, sources=self.folder / "fixed.csv", name="fixed")
            self.step(
                f"add table {table}", run, partial(Model.add_table, name="fixed", table=table)
            )

    def add_labels_alone(self):
        tool, names, rows = Tool(self.rng), self.unique_names(), self.model.rows()
        pictures = self.rng.sample(sorted(names), min(len(names), 3))
        images = {picture: Image(tool.objects(rows[picture].objects)) for picture in pictures}
        widths = [found.box[2] for image in images.values() for found in image.objects]
        kinds = [kind for kind, _ in self.model.rules if kind in ("min_box", "max_side")]
        is_shrunk_since = ("min_box", "max_side") in itertools.pairwise(kinds)
        if tool.style.format == "yolo" and is_shrunk_since and any(n < MIN_BOX for n in widths):
            raise Unsettled("YOLO has no pixels, and the size that the rule judged by is gone.")
        if widths:
            export = Export(images, frozenset(tool.classes), "labels")
            self.write("labels", export, tool.style, names)
            self.add({"labels": export}, {}, labels_only=True)

    def export_and_add_back(self):
        """Nothing may change but what was edited, whatever the export did to the rows."""
        rng, folder, rows = self.rng, self.folder / "back", self.model.rows()
        if "back" in self.model.sources:
            return self.remove_a_source("back")
        layout = rng.choice(["coco", "coco", "roboflow", "yolo"])
        max_side = rng.choice([None, None, WIDTH // (2 if layout == "yolo" else 4)])
        print(f"  exported as {layout}, with max_side {max_side}")
        shutil.rmtree(folder, ignore_errors=True)
        cocoshard.export(self.dataset, folder, layout=layout, max_side=max_side, workers=1)
        if layout == "coco":
            picture = rng.choice([picture for picture, row in rows.items() if row.objects])
            stored = self.stored[picture]
            _, gone = rng.choice(sorted(stored.objects.items()))
            print(f"  {picture} loses {gone}")
            for path in folder.glob("annotations/*.json"):
                if not path.name.startswith("captions"):
                    edit_json(path, partial(without_object, stored.image_id, gone))
            objects = tuple(found for found in rows[picture].objects if found != gone)
            rows[picture] = rows[picture]._replace(objects=objects)
        images = {
            picture: Image(row.objects, None, row.cells, row.captions)
            for picture, row in rows.items()
        }
        self.add({"back": Export(images, frozenset(self.class_names), "echo")}, {})
        # The model does not know what the other layouts leave out, so they go for good at once.
        if layout != "coco" and "back" in self.model.sources:
            self.unknown.add(self.version)
            self.remove_a_source("back")
        return None

    def write(self, name, export, style, names=None):
        print(f"  {name}: {style} {sorted(export.classes)}")
        for picture, image in export.images.items():
            print(f"    {picture}: {image}")
        write_export(self.folder / name, export, style, names)

    def some_options(self, names):
        rng, exports = self.rng, [self.exports[name] for name in names]
        classes = sorted(exports[0].classes)
        choices = [
            {"on_overlap": rng.choice(["merge", "replace"])},
            {"reset": True},
            {"to_split": rng.choice(["test", "validation"])},
            {"min_box": MIN_BOX},
            {"drop_empty": True},
            {"classes": rng.sample(classes, 1 + len(classes) // 2)},
            {"rename": {rng.choice(classes): "elk"}},
        ]
        return rng.choice(choices) if rng.random() < 0.35 else {}

    def add(self, exports, options, **more):
        """Add the exports. After a stop, mostly do what the error says."""
        names = list(exports)
        run = partial(
            cocoshard.add,
            sources=[self.folder / name for name in names],
            max_shard_size=self.shard_size,
            format=self.format,
            crowds="crowd",  # Otherwise an export with nothing but crowds has painted objects.
            **more,
        )
        while stop := self.step(f"add {names}", run, partial(Model.add, exports=exports), options):
            if stop == "--unfreeze" or self.rng.random() < 0.15:
                break
            if stop == "--allow-loss":
                options = options | {"allow_loss": True}
            else:
                options = options | {"on_overlap": self.rng.choice(["merge", "merge", "replace"])}

    def curate(self):
        rng, rows = self.rng, self.model.rows().values()
        classes = sorted(self.model.classes)
        one, other = rng.choice(classes), rng.choice([*CLASSES, "elk"])
        choices = [
            {"classes": [name for name in classes if name != one] or classes},
            {"min_box": MIN_BOX},
            {"drop_empty": True},
            # The model does not know a picture's size, and so not that a frozen one would change.
            {"drop_empty": True} if self.model.ruled("freeze") else {"max_side": WIDTH // 2},
            {"freeze": rng.choice([row.split for row in rows])},
        ]
        if one != other:
            choices += [{"rename": {one: other}}] * 2
        if one != other and other in classes:
            choices.append({"rename": {one: other, other: one}})
        if any("site" in row.cells for row in rows):
            choices += [{"where": "site!=hill"}, {"where": "site=pier"}]
        for split in self.model.ruled("freeze"):
            choices += [{"unfreeze": split}] * 4
        option = rng.choice(choices)
        is_swap = len(option.get("rename", ())) == 2
        self.step("curate", cocoshard.curate, Model.curate, option, can_repeat=not is_swap)

    def remove_a_source(self, name=None):
        name = name or self.rng.choice(sorted(self.model.sources))
        run = self.rng.choice(
            [
                partial(cocoshard.remove, source=name),
                partial(cocoshard.curate, where=f"source_name!={name}"),
            ]
        )
        self.step(f"remove source {name}", run, partial(Model.remove_source, name=name))

    def some_pictures(self):
        """One or two pictures, and the name or else the id of each."""
        pictures = self.rng.sample(sorted(self.stored), min(len(self.stored), 2))
        pictures = pictures[: self.rng.choice([1, 2])]
        names = self.unique_names()
        return pictures, [names.get(p, self.stored[p].image_id) for p in pictures]

    def unique_names(self):
        names = [stored.file_name for stored in self.stored.values()]
        return {p: s.file_name for p, s in self.stored.items() if names.count(s.file_name) == 1}

    def remove_pictures(self):
        pictures, names = self.some_pictures()
        run = partial(cocoshard.remove, image=names)
        if self.rng.random() < 0.3:
            where = [f"image_id!={self.stored[picture].image_id}" for picture in pictures]
            run = partial(cocoshard.curate, where=where)
        self.step(f"remove {pictures}", run, partial(Model.remove_pictures, pictures=pictures))

    def move(self):
        pictures, names = self.some_pictures()
        run = partial(cocoshard.move, image=names)
        if self.rng.random() < 0.3:
            split = self.stored[pictures[0]].row.split
            pictures = [p for p, stored in self.stored.items() if stored.row.split == split]
            run = partial(cocoshard.move, split=split)
        to = {"to": self.rng.choice(["train", "test", "validation"])}
        self.step(f"move {pictures}", run, partial(Model.move, pictures=pictures), to)

    def lift_a_rule(self):
        rules = cocoshard.info(self.dataset).rules
        if rules:
            place = self.rng.randrange(len(rules))
            run = partial(cocoshard.remove, rule=rules[place]["number"])
            _, value = self.model.rules[place]
            self.step(f"lift {rules[place]}", run, partial(Model.lift, place=place))
            self.erased -= value if isinstance(value, Erased) else set()

    def restore(self):
        if earlier := [n for n in numbers(self.dataset)[1:] if n not in self.unknown]:
            number, before = self.rng.choice(earlier), self.model.rows()
            print(f"restore {number}")
            result = cocoshard.restore(self.dataset, version=number)
            self.model, self.stored = self.versions[number]
            self.check_changes(result, before, self.model.rows())
            stored, self.class_names = read_dataset(self.dataset)
            assert stored == self.stored
            self.remember(result)

    def tag(self):
        name, number = self.rng.choice(["paper", "v1.0"]), self.rng.choice(numbers(self.dataset))
        print(f"tag {name} {number}, beside {self.tags}")
        if name in self.tags:
            del self.tags[name]
            result = cocoshard.tag(self.dataset, name, delete=True)
        else:
            self.tags[name] = number
            result = cocoshard.tag(self.dataset, name, version=number)
        assert result.tags == self.tags
        self.remember(cocoshard.info(self.dataset))

    def expire(self):
        self.keep = self.rng.choice([0, 1, 2, "all"])
        print(f"keep {self.keep}")
        self.remember(cocoshard.curate(self.dataset, keep=self.keep, workers=1))
        self.check_files()

    def erase(self):
        """The picture may be one that only an earlier version has."""
        kept = {number: self.versions[number] for number in numbers(self.dataset)}
        ids = {p: own.image_id for _, stored in kept.values() for p, own in stored.items()}
        picture = self.rng.choice(sorted(ids))
        for number, (model, stored) in kept.items():
            (model := copy.deepcopy(model)).erase({picture})
            kept[number] = model, {p: own for p, own in stored.items() if p != picture}
        run = partial(cocoshard.remove, image=ids[picture], erase=True)
        self.step(f"erase {picture}", run, partial(Model.erase, pictures={picture}))
        self.versions |= kept
        self.erased.add(picture)
        self.check_files()

    def publish(self):
        if self.stored:
            assert read_dataset(self.copy_out()) == (self.stored, self.class_names)

    # What every step must do

    def step(self, title, command, in_model, options=None, can_repeat=True):
        """Run a command on the model and the dataset. Gives the option that a stop names."""
        options, model = options or {}, copy.deepcopy(self.model)
        run = partial(command, self.dataset, workers=1, quiet=True, **options)
        how = self.rng.choice(["plain"] * 6 + ["dry run", "failing store"])
        try:
            in_model(model, **options)
        except Stop as stop:
            print(f"{title} {options}: must stop for {stop.args}")
            return self.check_stop(partial(run, dry_run=how == "dry run"), stop.args)
        print(f"{title} {options}: {how}")
        results = []
        if how == "dry run":
            with self.nothing_written():
                results.append(run(dry_run=True))
        if was_stopped := how == "failing store" and can_repeat:
            with (
                failing_store(self.dataset, after=self.rng.randrange(12)),
                suppress(OSError, cocoshard.CocoshardError),
            ):
                run()
        results.append(run())
        self.check_rows(model, keeps_classes=title.startswith("add"))
        if not was_stopped:
            self.check_results(results, model, was_erased=title.startswith("erase"))
        self.model = model
        self.remember(results[-1])
        rules = cocoshard.info(self.dataset).rules
        if len(rules) == len(model.rules) - 1:  # One that said nothing new need not be listed.
            model.rules.pop()
        assert len(rules) == len(model.rules), (rules, model.rules)
        if can_repeat:
            self.check_repeat(run, is_add=title.startswith("add"))
        return None

    def check_repeat(self, run, is_add):
        if is_add:
            with self.nothing_written():
                run()
            return
        rules = cocoshard.info(self.dataset).rules
        self.remember(run())
        assert read_dataset(self.dataset) == (self.stored, self.class_names)
        assert cocoshard.info(self.dataset).rules == rules

    @contextmanager
    def nothing_written(self):
        before = snapshot(self.dataset)
        yield
        after = snapshot(self.dataset)
        assert [path for path in before | after if before.get(path) != after.get(path)] == []

    def check_stop(self, run, options):
        with self.nothing_written(), pytest.raises(cocoshard.CocoshardError) as error:
            run()
        named = [option for option in sorted(options) if option in str(error.value)]
        assert named, error.value
        return named[0]

    def check_rows(self, model, keeps_classes):
        stored, names = read_dataset(self.dataset)
        rows = model.rows()
        for picture in stored.keys() | rows.keys():
            found = stored[picture].row if picture in stored else None
            assert found == rows.get(picture), f"{picture} is {found}\nand not {rows.get(picture)}"
        if keeps_classes:
            assert names[: len(self.class_names)] == self.class_names, "a class index moved"
        assert set(names) <= model.classes
        model.classes = set(names)
        for picture, now in stored.items():
            assert now.width == WIDTH // 2 or not model.ruled("max_side")
            for own in [("image", now.image_id), *now.objects]:
                assert self.id_owners.setdefault(own, picture) == picture, "an id was given twice"
            if was := self.stored.get(picture):
                assert now.image_id == was.image_id
            if was and keeps_ids(self.model.claims[picture], model.claims[picture]):
                ids = {found: number for number, found in was.objects.items()}
                assert all(ids.get(found, n) == n for n, found in now.objects.items()), picture
        self.stored, self.class_names = stored, names

    def check_results(self, results, model, was_erased):
        before, after = self.model.rows(), model.rows()
        gain = sum(len(r.objects) for r in after.values()) - sum(
            len(r.objects) for r in before.values()
        )
        for result in results:
            assert result.objects_added - result.objects_removed == gain
            self.check_changes(result, before, after)
        if 0 < self.version != result.version and self.keep != 0 and not was_erased:
            assert cocoshard.diff(self.dataset).changes == result.changes

    def check_changes(self, result, before, after):
        changes = changes_between(before, after)
        if self.was_shrunk:  # The model does not know a picture's size, and another is a change.
            changes["changed"] = result.changes["changed"]
        assert result.changes == changes

    @property
    def was_shrunk(self):
        rows = (row for _, stored in self.versions.values() for row in stored.values())
        return any(row.width < WIDTH for row in [*rows, *self.stored.values()])

    def remember(self, result):
        self.version = result.version
        self.versions[self.version] = self.model, self.stored

    def check_versions(self):
        """Each version that must be kept is, and has the rows that it had."""
        if not self.stored:
            return
        kept = numbers(self.dataset)
        for number in kept:
            assert read_version(self.dataset, number)[0] == self.versions[number][1], number
        gone = self.versions.keys() - kept
        assert gone.isdisjoint(self.tags.values())
        if self.keep == "all":
            assert gone == self.gone
        else:
            assert len({*kept[1:]} - {*self.tags.values()}) <= self.keep + (self.keep > 0)
        self.gone = gone

    def check_files(self):
        """No file has a picture that no version has, nor an erased one's name."""
        if not self.stored:
            return
        kept = [self.versions[number][1] for number in numbers(self.dataset)]
        files = snapshot(self.dataset).values()
        for picture in PICTURES:
            if picture in self.erased or not any(picture in stored for stored in kept):
                assert not any(png(picture) in data for data in files), picture
        for picture in self.erased:
            assert holding(self.dataset, own_name(picture).encode()) == []

    def check_the_sources_come_back(self):
        if not self.stored:
            return
        cocoshard.export(self.dataset, self.folder / "export", workers=1)
        assert cocoshard.verify(self.dataset).differences == ()
