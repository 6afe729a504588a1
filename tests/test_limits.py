"""Input past a limit is refused, under a memory cap; and mutated input never crashes a reader."""

import itertools
import json
import resource
import zipfile

import pytest

import fuzz
from support.readers import run
from support.roundtrip import round_trip
from support.sources import annotation, coco, image, write_source


def refusal(source, out):
    cap = (2 * 10**9,) * 2
    done = run(
        "build", source, out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, cap)
    )
    assert (done.returncode, out.exists()) == (1, False)
    return done.stderr


def nested(levels):
    """A file whose deepest value is at this level."""
    value = "[" * (levels - 3) + "]" * (levels - 3)
    return json.dumps(coco([image(1)], [annotation(1, 1, deep="?")])).replace('"?"', value)


def test_nesting_at_the_limit_is_kept(tmp_path):
    assert "deep" in round_trip(tmp_path, files={"coco.json": nested(100)}).objects["extra"][0]


@pytest.mark.parametrize("levels", [101, 10**7])
def test_deeper_nesting(tmp_path, out, levels):
    source = write_source(tmp_path / "s", files={"coco.json": nested(levels)})
    assert "coco.json is nested past the limit of 100" in refusal(source, out)


@pytest.mark.parametrize(("name", "gib"), [("images/1.jpg", 1), ("coco.json", 64)])
@pytest.mark.parametrize("packing", ["folder", "zip"])
def test_a_file_that_is_too_large(tmp_path, out, name, gib, packing):
    source = write_source(tmp_path / "s")
    if packing == "folder":
        with open(source / name, "r+b") as file:
            file.truncate((gib << 30) + 1)
    else:
        with zipfile.ZipFile(tmp_path / "s.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in source.rglob("*.*"):
                archive.write(path, path.relative_to(source))
            archive.getinfo(name).file_size = (gib << 30) + 1
        source = tmp_path / "s.zip"
    message = refusal(source, out)
    assert name in message
    assert f"limit of {gib} GiB" in message


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.slow
@pytest.mark.parametrize("reader", fuzz.SEEDS)
def test_mutated_input_gives_rows_or_our_error(tmp_path, reader):
    cases = itertools.islice(
        fuzz.inputs(reader, seed=1), 60 if reader in ("json", "csv", "image") else 15
    )
    assert any([fuzz.try_input(tmp_path / "case", *case) for case in cases])  # noqa: C419
