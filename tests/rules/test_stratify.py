"""`--stratify`, judged by counting the classes in the shards."""

import io
import random
from collections import Counter

import pytest
from PIL import Image

import cocoshard
from support.seeds import seeds
from support.sources import annotation, coco, image, write_source
from support.versions import by_split

RATIOS = {"train": 0.7, "validation": 0.15, "test": 0.15}
STRATIFIED = {"split_ratios": RATIOS, "stratify": True}
RARE = [[n] for n in range(12) for _ in range(3)]


def write_labelled(folder, labels, first=0, keys=None):
    """An image for each list of class numbers. Class 3 is named `c3`."""
    ids = range(first, first + len(labels))
    pairs = [(id, label) for id, own in zip(ids, labels, strict=True) for label in own]
    data = coco(
        [image(id, **(keys(id) if keys else {})) for id in ids],
        [annotation(n, id, category_id=label + 1) for n, (id, label) in enumerate(pairs)],
        categories=[{"id": n + 1, "name": f"c{n}"} for n in range(1 + max(n for _, n in pairs))],
    )
    return write_source(folder, data, {f"images/{n}.jpg": noise(n) for n in ids})


def noise(seed):
    """A picture that `add` takes for no other's look-alike."""
    pixels = Image.frombytes("L", (8, 6), random.Random(seed).randbytes(48))
    pixels.resize((40, 30)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def homes(folder):
    return {row["file_name"]: split for split, rows in by_split(folder).items() for row in rows}


def spread(folder, labels):
    """The images in each split: of each class, of none under None, and of any under "all"."""
    found = {}
    for name, split in homes(folder).items():
        for label in {*(labels[int(name[:-4])] or [None]), "all"}:
            found.setdefault(label, Counter())[split] += 1
    return found


def miss(counts):
    return max(abs(counts[split] - share * counts.total()) for split, share in RATIOS.items())


@pytest.mark.parametrize("seed", seeds(8, 2))
def test_every_split_gets_every_rare_class(tmp_path, out, seed):
    labels = RARE + [[12]] * 100 + [[13]] * 24 + [[]] * 40
    random.Random(seed).shuffle(labels)
    cocoshard.build(write_labelled(tmp_path / "s", labels), out, seed=seed, **STRATIFIED)
    found = spread(out, labels)
    assert all(own.keys() == RATIOS.keys() for own in found.values())
    assert miss(found["all"]) <= 1


@pytest.mark.parametrize("seed", seeds(8, 2))
def test_images_with_several_classes_and_with_none(tmp_path, out, seed):
    rng = random.Random(seed)
    weights = [1 / n for n in range(1, 16)]
    labels = [rng.choices(range(15), weights, k=rng.randrange(5)) for _ in range(200)]
    cocoshard.build(write_labelled(tmp_path / "s", labels), out, seed=seed, **STRATIFIED)
    for own in spread(out, labels).values():
        assert len(own) == min(3, own.total())
        assert miss(own) <= max(2, 0.04 * own.total())


@pytest.mark.parametrize("seed", seeds(8, 2))
def test_groups_and_copies_stay_whole(tmp_path, out, seed):
    labels = [[6 if n % 4 or n >= 72 else n // 12] for n in range(200)]
    source = write_labelled(tmp_path / "s", labels, keys=lambda id: {"video": id // 4})
    (source / "images/199.jpg").write_bytes((source / "images/100.jpg").read_bytes())
    cocoshard.build(source, out, group_by="video", seed=seed, **STRATIFIED)
    places, found = homes(out), spread(out, labels)
    assert all(places[f"{n}.jpg"] == places[f"{n - n % 4}.jpg"] for n in range(200))
    assert places["199.jpg"] == places["100.jpg"]
    assert all(own.keys() == RATIOS.keys() for own in found.values())
    assert miss(found["all"]) <= 4


def test_the_sizes_hold_where_not_every_class_fits(tmp_path, out):
    labels = [[n // 3] for n in range(120)]
    cocoshard.build(write_labelled(tmp_path / "s", labels), out, **STRATIFIED)
    found = spread(out, labels)
    assert miss(found["all"]) <= 2
    assert all("train" in own for own in found.values())


@pytest.mark.parametrize("command", ["build", "add"])
@pytest.mark.parametrize("seed", seeds(4, 1))
def test_later_images_go_where_their_class_is_lacking(tmp_path, out, command, seed):
    week, labels = [[n] for n in range(4)] + [[4]] * 36, []
    for number in range(3):
        before, labels = homes(out), labels + week
        options = {"seed": seed, **STRATIFIED} if number == 0 else {}
        if command == "add":
            cocoshard.add(
                out, write_labelled(tmp_path / f"w{number}", week, 40 * number), **options
            )
        else:
            cocoshard.build(write_labelled(tmp_path / "s", labels), out, **options)
        assert before.items() <= homes(out).items()
    found = spread(out, labels)
    assert all(own.keys() == RATIOS.keys() for own in found.values())
    assert miss(found["all"]) <= 2


def test_curating_in_place_spares_a_frozen_split(tmp_path, out):
    labels = RARE + [[12]] * 44 + [[13]] * 2 + [[14]] * 2 + [[12]] * 16
    cocoshard.build(write_labelled(tmp_path / "a", labels[:80]), out, split_ratios=RATIOS)
    cocoshard.curate(out, **STRATIFIED)
    assert all(len(own) == 3 for own in spread(out, labels).values())
    before = homes(out)
    cocoshard.curate(out, freeze="test")
    cocoshard.add(out, write_labelled(tmp_path / "b", labels[80:], 80))
    found = spread(out, labels)
    assert before.items() <= homes(out).items()
    assert found["all"]["test"] == Counter(before.values())["test"]
    assert found[13] == found[14] == {"train": 1, "validation": 1}


@pytest.mark.parametrize("more", [{}, {"max_side": 20, "min_box": 1, "scrub": True}])
def test_the_classes_are_those_that_curation_leaves(tmp_path, out, more):
    source = write_labelled(tmp_path / "s", [[n, 18] for n in range(18)] + [[18]] * 42)
    options = {"rename": {f"c{n}": f"k{n // 3}" for n in range(18)}, **more}
    cocoshard.build(source, out, classes=[f"k{n}" for n in range(6)], **options, **STRATIFIED)
    found = spread(out, [[n // 3] for n in range(18)] + [[]] * 42)
    assert all(own.keys() == RATIOS.keys() for own in found.values())


def test_check_and_the_builder_divide_as_build_does(tmp_path, out):
    source = write_labelled(tmp_path / "s", RARE + [[12]] * 64)
    assert cocoshard.check(source, split_ratios=RATIOS).problems
    assert not cocoshard.check(source, **STRATIFIED).problems
    cocoshard.build(source, out, **STRATIFIED)
    builder = cocoshard.CocoBuilder(data_dir=source, cache_dir=str(tmp_path / "c"), **STRATIFIED)
    builder.download_and_prepare()
    loaded = builder.as_dataset().items()
    assert {name: split for split, rows in loaded for name in rows["file_name"]} == homes(out)


@pytest.mark.parametrize("options", [{}, {"split_column": "country"}])
def test_it_needs_ratios(shared_sample, out, options):
    with pytest.raises(cocoshard.CocoshardError, match="--stratify needs --split-ratios"):
        cocoshard.build(shared_sample, out, stratify=True, **options)
