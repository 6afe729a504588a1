"""What the command prints, where, and with which exit status."""

import json
import os
import pty
import subprocess
import sys

import pytest

from support.readers import run
from support.sources import coco, image, write_source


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
        ("build DATASET OUT", 1),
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
