"""Subclasses of `CocoBuilder`, as users of `datasets` write them."""

import dataclasses
import importlib
import os
import sys
import threading

import pytest

import cocoshard
from support.sources import coco, image, write_files, write_source


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source", coco([image(n) for n in (1, 2, 3)]))


def cached(builder):
    builder.download_and_prepare()
    return builder.as_dataset("train")


class Fewer(cocoshard.CocoBuilder):
    def __init__(self, without=2, **options):
        super().__init__(**options)
        self.without = without

    def _generate_examples(self, **pieces):
        examples = super()._generate_examples(**pieces)
        yield from ((key, row) for key, row in examples if row["image_id"] != self.without)


def test_each_subclass_and_setting_has_a_cache_of_its_own(source):
    builders = [Fewer(data_dir=source), Fewer(3, data_dir=source)]
    builders.append(cocoshard.CocoBuilder(data_dir=source))
    assert [list(cached(b)["image_id"]) for b in builders] == [[1, 3], [1, 2], [1, 2, 3]]
    assert [row["image_id"] for row in builders[0].as_streaming_dataset("train")] == [1, 3]
    file = builders[0].as_dataset("train").cache_files[0]["filename"]
    os.utime(file, (0, 0))
    assert cached(Fewer(data_dir=source)).cache_files[0]["filename"] == file
    assert os.path.getmtime(file) == 0


MODULE = """
import functools, os, datasets, cocoshard
import tag_helper

SUFFIX = "a"

@functools.cache
def local():
    return "b"

class Tagged(cocoshard.CocoBuilder):
    MARK = "c"

    @property
    def mark(self):
        return "d"

    def _info(self):
        info = super()._info()
        info.features["tag"] = datasets.Value("string")
        return info

    def _generate_examples(self, pieces, end="e"):
        from tag_late import LATE
        for key, row in super()._generate_examples(pieces):
            tag = SUFFIX + local() + self.MARK + self.mark + end + "f" + tag_helper.tag() + LATE
            yield key, {**row, "tag": os.path.basename(tag)}
"""
FILES = {"tagged.py": MODULE, "tag_helper.py": 'tag = lambda: "g"', "tag_late.py": 'LATE = "h"'}


@pytest.fixture
def tagged(tmp_path, monkeypatch):
    """Imports the user's modules afresh, with some of their letters made capitals."""
    monkeypatch.syspath_prepend(write_files(tmp_path / "code", FILES))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(letters=""):
        for name, text in FILES.items():
            for letter in letters:
                text = text.replace(f'"{letter}"', f'"{letter.upper()}"')
            write_files(tmp_path / "code", {name: text})
            sys.modules.pop(name.removesuffix(".py"), None)
        return importlib.import_module("tagged").Tagged

    return load


def test_changed_code_is_never_served_from_the_cache(source, tmp_path, tagged):
    letters, cache = "abcdefgh", tmp_path / "cache"
    for count in range(len(letters) + 1):
        rows = cached(tagged(letters[:count])(data_dir=source, cache_dir=cache))
        assert list(rows["tag"]) == [letters[:count].upper() + letters[count:]] * 3
    (file,) = cache.rglob("*.arrow")
    os.utime(file, (0, 0))
    cached(tagged(letters)(data_dir=source, cache_dir=cache))
    assert file.stat().st_mtime == 0


def test_what_cannot_be_hashed_is_generated_every_time(source, tmp_path, caplog):
    builder = Fewer(data_dir=source, cache_dir=tmp_path / "cache")
    builder.lock = threading.Lock()
    assert list(cached(builder)["image_id"]) == [1, 3]
    builder.without = 1
    assert list(cached(builder)["image_id"]) == [2, 3]
    assert "cannot tell whether Fewer has changed" in caplog.text
    assert len(list(tmp_path.rglob("*.arrow"))) == 1


@dataclasses.dataclass
class ShiftConfig(cocoshard.CocoConfig):
    shift: int = 0


class Shifted(cocoshard.CocoBuilder):
    BUILDER_CONFIG_CLASS = ShiftConfig
    BUILDER_CONFIGS = (
        ShiftConfig(name="whole"),
        ShiftConfig(name="halves", shift=10, split_ratios="train=0.67,test=0.33"),
    )
    DEFAULT_CONFIG_NAME = "whole"

    def _generate_examples(self, pieces):
        for key, row in super()._generate_examples(pieces):
            yield key, {**row, "width": row["width"] + self.config.shift}


def test_a_subclass_has_configs(source):
    assert list(cached(Shifted(data_dir=source))["width"]) == [40] * 3
    assert list(cached(Shifted(data_dir=source, shift=1))["width"]) == [41] * 3
    assert list(cached(Shifted(data_dir=source, config_name="halves"))["width"]) == [50] * 2
