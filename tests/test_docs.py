"""The README, the guide and the recipes work as written, and so do the links and docstrings."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from support.hub import hub_server

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def followed(page, folder, bucket):
    """The page as it would be with the real output of its examples."""
    with hub_server() as hub:
        stand_ins = {
            "/home/me": folder.resolve(),
            "my-bucket": bucket.name,
            "http://localhost:9000": bucket.endpoint,
            "https://huggingface.co": hub.endpoint,
        }
        environment = {
            **hub.environment(),
            "AWS_ENDPOINT_URL": bucket.endpoint,
            "HF_HOME": str(folder / ".huggingface"),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUTF8": "1",
        }
        script = Path(__file__).with_name("support") / "manual.py"
        done = subprocess.run(
            [sys.executable, script, page, *(f"{a}={b}" for a, b in stand_ins.items())],
            cwd=folder,
            env=environment,
            capture_output=True,
            encoding="utf-8",
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


def steady(text):
    """Without sizes, which follow the libraries' versions, and hashes, addresses and times."""
    return re.sub(r"\b([\d.]+ [kM]?B|[0-9a-f]{12,}|0x[0-9A-F]+|[\d-]{10}T[\d:]{8}Z)\b", "...", text)


@pytest.mark.parametrize("name", ["README.md", "docs/guide.md", "docs/recipes.md"])
def test_the_examples_run_and_print_what_is_shown(name, bucket, tmp_path):
    """With COCOSHARD_TEST_REWRITE=1, the page is given the real output."""
    page = ROOT / name
    real = followed(page, tmp_path, bucket)
    if os.environ.get("COCOSHARD_TEST_REWRITE"):
        page.write_text(real)
    assert steady(page.read_text()) == steady(real)
    # A command outside a block would not have been run.
    assert re.findall(r"`cocoshard [a-z][^`]*`", re.sub(r"(?s)```.*?```", "", real)) == []


def test_stock_load_dataset_gives_a_coco_folder_no_boxes(shared_sample):
    """As the README warns."""
    train = datasets.load_dataset(str(shared_sample), split="train")
    assert (len(train), {*train.column_names} - {"label"}) == (24, {"image"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


DOCTESTS = """
import doctest, inspect, sys
import cocoshard, dask.dataframe, datasets, pandas

datasets.config.USE_PARQUET_EXPORT = False
cocoshard.build("my-coco", "out")
cocoshard.build("my-coco", "s3://bucket/coco")
pandas.read_parquet("out/data").to_parquet("filtered/0.parquet")
names = {"cocoshard": cocoshard, "dask": dask, "datasets": datasets}
names["builder"] = cocoshard.load_dataset_builder("my-coco")
runner = doctest.DocTestRunner()
for name in cocoshard.__all__:
    value = getattr(cocoshard, name)
    for test in doctest.DocTestFinder().find(value, name, False, names):
        if "." not in test.name or test.name.rpartition(".")[2] in vars(value):
            runner.run(test)
sys.exit(runner.failures or runner.tries < len(cocoshard.__all__))
"""


def test_the_docstrings_examples_run(shared_sample, bucket, tmp_path):
    """They take the sample as `my-coco`, built as `out` and as `s3://bucket/coco`."""
    shutil.copytree(shared_sample, tmp_path / "my-coco")
    (tmp_path / "filtered").mkdir()
    bucket.fs.makedirs("bucket", exist_ok=True)
    with hub_server() as hub:
        environment = {**hub.environment(), "AWS_ENDPOINT_URL": bucket.endpoint}
        done = subprocess.run(
            [sys.executable, "-c", DOCTESTS],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
    bucket.fs.rm("bucket", recursive=True)
    assert done.returncode == 0, done.stdout + done.stderr
