"""The README works as written, and the docs name everything that is public."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.hub import hub_server
from test_surface import surface

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readmes_commands_and_code_run(tmp_path):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    assert len(blocks) >= 4
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    for language, code in blocks:
        program = ["sh", "-ec"] if language == "sh" else [sys.executable, "-c"]
        done = subprocess.run(
            [*program, code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


def test_everything_public_is_documented():
    public, reference = surface(), (ROOT / "docs/reference.md").read_text()
    words = [f"cocoshard {name}" for name in public["commands"]] + public["names"].split()
    words += re.findall(r"--[\w-]+", " ".join(public["commands"].values()))
    fields = " ".join(public["fields"].values()).split()
    words += [name for name in fields if f"--{name.replace('_', '-')}" not in words]
    assert [word for word in words if not re.search(rf"`{word}(?![\w-])", reference)] == []
    problems = (ROOT / "docs/problems.md").read_text()
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", problems, re.MULTILINE)) == sorted(
        public["problem codes"]
    )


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
