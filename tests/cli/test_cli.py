"""What the command prints, where, and with which exit status."""

import json
import os
import pty
import re
import resource
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

import cocoshard
from cocoshard.cli.main import program
from support.readers import command, run
from support.sources import annotation, coco, image, write_files, write_source
from support.weeks import class_names


def test_build_prints_its_result_and_groups_its_warnings(tmp_path, out):
    source = write_source(
        tmp_path / "s", coco([image(n, f"\x1b[2J{n}.jpg", width=1) for n in range(50)])
    )
    done = run("build", source, out, "--json")
    result = json.loads(done.stdout)
    assert (result["rows"], result["problems"]) == ({"train": 50}, {"size-mismatch": 50})
    assert (result["shards_written"], result["shards_reused"]) == (1, 0)
    assert len(done.stderr.splitlines()) == 5
    assert "\x1b" not in done.stderr
    with open(result["problems_file"]) as file:
        assert [json.loads(line)["id"] for line in file] == [str(n) for n in range(50)]
    done = run("build", source, out, "--quiet")
    assert ("50 rows" in done.stdout, "50 problems" in done.stdout, done.stderr) == (True, True, "")


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("check SOURCE", 0),
        ("verify DATASET --against SOURCE", 0),
        ("verify DATASET --against OTHER", 1),
        ("verify SOURCE", 1),
        ("build nowhere OUT", 1),
        ("build DATASET OUT", 0),
        ("restore DATASET", 1),
        ("sample OTHER --json", 0),
        ("build SOURCE", 2),
        ("build SOURCE OUT --max-shard-size huge", 2),
        ("build SOURCE OUT --storage-option anon", 2),
    ],
)
def test_exit_status(shared_sample, shared_dataset, tmp_path, out, words, status):
    places = {
        "SOURCE": shared_sample,
        "DATASET": shared_dataset,
        "OUT": out,
        "OTHER": write_source(tmp_path / "s"),
    }
    assert run(*(places.get(word, word) for word in words.split())).returncode == status


def test_a_table_of_another_name_is_mentioned(tmp_path):
    source = write_source(tmp_path / "s", files={"sites.csv": "filename,v\n1.jpg,a\n2.jpg,b\n"})
    assert "'sites.csv'. To add a table's columns" in run("check", source).stderr
    assert run("check", source, "--metadata", "sites.csv").stderr == ""
    assert run("check", source, "--quiet").stderr == ""


def imported_by(*words):
    command = [sys.executable, "-X", "importtime", "-m", "cocoshard", *map(str, words)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_heavy_libraries_are_imported_only_when_needed(shared_sample, out):
    assert not imported_by("--help") & {"datasets", "pyarrow", "numpy"}
    assert imported_by("build", shared_sample, out) & {"datasets", "pyarrow"} == {"pyarrow"}


def test_long_work_shows_a_bar_on_a_terminal():
    script = (
        "import time; from cocoshard.base.progress import progress\n"
        "with progress('Writing', 2) as advance: time.sleep(0.6); advance(1)"
    )
    screen, terminal = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", script],
        stderr=terminal,
        env={**os.environ, "TQDM_NCOLS": "80", "TQDM_NROWS": "24"},
        check=True,
    )
    assert b"Writing:  50%" in os.read(screen, 1000)


def test_build_says_what_it_took(shared_sample, out):
    for _ in range(2):
        assert run("build", shared_sample, out).stdout.splitlines()[3] == (
            "  validation: annotations/instances_val.json, annotations/person_keypoints_val.json "
            "and 1 more; images in val/; table metadata.csv"
        )


@pytest.mark.parametrize(
    ("flag", "advises"),
    [("--split-column=fold", False), ("--split-ratios=train=0.9,test=0.1", True)],
)
def test_missing_classes_take_a_line_a_split(tmp_path, out, flag, advises):
    images = [image(n, fold="test" if n == 9 else "train") for n in range(10)]
    categories = [{"id": n, "name": f"class {n}"} for n in range(10)]
    data = coco(images, [annotation(n, n, category_id=n) for n in range(10)], categories=categories)
    title, *lines = run("build", write_source(tmp_path / "s", data), out, flag).stderr.splitlines()
    assert (title, [line.split()[1] for line in lines]) == (
        "class-missing-from-split: 10",
        ["train", "test"],
    )
    assert ("and 5 more" in lines[1], "--stratify" in lines[1]) == (True, advises)


def test_a_name_that_stdout_cannot_encode(tmp_path):
    source = write_source(tmp_path / "s", coco(categories=[{"id": 1, "name": "杯"}]))
    done = run("check", source, env={**os.environ, "PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, "\\u676f" in done.stdout) == (0, True)


def test_paths_that_are_not_unicode(tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    source = write_source(odd / "s")
    write_files(source, {os.fsdecode(b"\xff.csv"): "", os.fsdecode(b"images/\xfe.jpg"): ""})
    for words in (
        ["build", source, odd / "out", "--format", "both"],
        ["verify", odd / "out", "--against", source],
        ["export", odd / "out", odd / "back"],
        ["preview", odd / "out", odd / "page.html"],
        ["check", shutil.make_archive(odd / "s", "tar", source), "--json"],
    ):
        assert run(*words).returncode == 0, words


def test_a_full_stdout_and_no_memory_get_a_sentence(tmp_path, out):
    source = write_source(tmp_path / "s")
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            command("check", source), stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr) == (
        1,
        "Error: The work is done, but its result cannot be printed: No space left on device.\n",
    )
    os.truncate(source / "images/1.jpg", 1 << 30)
    done = run(
        "build",
        source,
        out,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (900 << 20,) * 2),
    )
    assert (done.returncode, "ran out of memory" in done.stderr) == (1, True)


def test_an_export_that_is_terminated_leaves_no_spool(shared_dataset, out):
    script = (
        "import os, signal, sys; from cocoshard.cli.main import main\n"
        "def hook(event, about):\n"
        "    if event == 'open' and '.cocoshard-partial-' in os.path.dirname(str(about[0])):\n"
        "        os.kill(os.getpid(), signal.SIGTERM)\n"
        "sys.addaudithook(hook); main()"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, "export", shared_dataset, out]).returncode
        == 143
    )
    assert not list(out.glob(".cocoshard-partial-*"))


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("undo out", "cocoshard restore"),
        ("rename out a b", "--rename OLD=NEW"),
        ("build out --rename a=b", "cocoshard curate"),
        ("export out back --format yolo", "its --layout"),
        ("build in out --rename a=b,c=d", "once for each class"),
    ],
)
def test_a_near_miss_is_told_the_right_words(words, hint):
    done = CliRunner().invoke(program, words.split())
    assert (done.exit_code, hint in done.output) == (2, True)


def test_a_repeated_option_adds_up_or_says_that_it_does_not(shared_sample, out):
    words = "--classes star --classes square,sun --workers 2 --workers 1 --rename".split()
    done = CliRunner().invoke(
        program, ["build", str(shared_sample), str(out), *words, "circle = sun"]
    )
    assert class_names(out) == ["star", "square", "sun"]
    assert re.findall(r"(\S+) is repeated", done.output) == ["--workers"]


@pytest.mark.parametrize(("keep", "can_be_undone"), [("1", True), ("0", False)])
def test_a_removal_points_to_restore_only_if_that_would_work(tmp_path, out, keep, can_be_undone):
    build = ["build", str(write_source(tmp_path / "s")), str(out), "--keep", keep]
    assert "restore" not in CliRunner().invoke(program, build).output
    last_line = (
        CliRunner().invoke(program, [*build, "--where", "image_id=1"]).output.splitlines()[-1]
    )
    assert "1 removed" in last_line
    assert last_line.endswith("(cocoshard restore undoes this)") == can_be_undone


def test_diff_shows_twenty_images_of_a_kind_and_json_has_all(tmp_path, out):
    source = write_source(tmp_path / "s", coco([image(n) for n in range(23)]))
    cocoshard.build(source, out)
    cocoshard.curate(out, rename={"cat": "fox"})
    lines = CliRunner().invoke(program, ["diff", str(out)]).stdout.splitlines()
    described = [f"  {n}.jpg (id {n}, train): 1 object relabelled (cat to fox)" for n in range(20)]
    assert lines[3:] == ["Changed", *described, "  ... and 3 more; --json lists all"]
    done = CliRunner().invoke(program, ["diff", str(out), "--json"])
    assert [own["image_id"] for own in json.loads(done.stdout)["images"]] == [*range(23)]


@pytest.mark.parametrize(
    ("command", "unneeded"),
    [
        ("build {source} out", "sources.yolo sources.voc sources.arrow.source writing.merging"),
        ("build {source} out", "writing.erasing writing.thumbnails exporting gallery hub"),
        ("curate {dataset} --rename star=sun", "sources.join sources.coco.survey writing.matching"),
        ("info {dataset}", "writing sources.join rules.editing"),
    ],
)
def test_a_command_imports_only_what_it_needs(command, unneeded, shared_sample, tmp_path):
    cocoshard.build(shared_sample, tmp_path / "ds", workers=1)
    words = command.format(source=shared_sample, dataset="ds").split()
    program = [sys.executable, "-X", "importtime", "-m", "cocoshard", *words]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert "cocoshard.dataset.manifest" in imported
    assert not imported & {"datasets", *(f"cocoshard.{n}" for n in unneeded.split())}
