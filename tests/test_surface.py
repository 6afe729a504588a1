"""The public surface is what `docs/reference.md` shows, and is the same in Python as in a shell."""

import dataclasses
import inspect
import json
import os
import pydoc
import re
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import cocoshard
from cocoshard.base.problems import Code
from cocoshard.cli.main import program
from support import reference
from support.reference import PUBLIC

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_is_current():
    """With COCOSHARD_TEST_REWRITE=1, it is made so."""
    page = DOCS / "reference.md"
    current = page.read_text().partition(reference.MARK)[0] + reference.MARK + reference.generated()
    if os.environ.get("COCOSHARD_TEST_REWRITE"):
        page.write_text(current)
    assert page.read_text() == current, "Run `make docs`."


def test_the_reference_leaves_out_no_name_flag_or_key():
    words = set(re.findall(r"[\w-]+", (DOCS / "reference.md").read_text()))
    flags = {flag for own in program.commands.values() for p in own.params for flag in p.opts}
    results = [kind for name, kind in PUBLIC.items() if name.endswith(("Result", "Problem"))]
    keys = {field.name for kind in results for field in dataclasses.fields(kind)}
    assert words >= {*PUBLIC, *program.commands, *keys, *(f for f in flags if f.startswith("--"))}


def test_the_docs_list_every_code_of_a_problem():
    codes = re.findall(r"^\| `([a-z-]+)` \|", (DOCS / "problems.md").read_text(), re.MULTILINE)
    assert sorted(codes) == sorted(code.value for code in Code)


def test_the_builder_and_its_config_take_the_options_of_check():
    others = {"source", "decode", "quiet", "storage_options", "source_storage_options"}
    options = inspect.signature(cocoshard.check).parameters.keys() - others
    fields = {field.name for field in dataclasses.fields(cocoshard.CocoConfig)}
    assert fields == options | {"name", "version", "data_dir", "data_files", "description"}
    others = {"allow_loss", "storage_options", "source_storage_options"}
    assert inspect.signature(cocoshard.CocoBuilder).parameters.keys() >= options | others


@pytest.mark.parametrize("name", program.commands)
def test_a_command_has_an_example_and_the_parameters_and_defaults_of_its_function(name):
    command = program.commands[name]
    assert f"cocoshard {name} " in command.help
    if function := PUBLIC.get(name.replace("-", "_")):
        parameters = inspect.signature(function).parameters
        assert {parameter.name for parameter in command.params} - {"as_json"} == parameters.keys()
        arguments = [p.name for p in command.params if isinstance(p, click.Argument)]
        assert list(parameters)[: len(arguments)] == arguments
        for option in command.params:
            if isinstance(option.default, str | int) and option.name in parameters:
                assert parameters[option.name].default == option.default


def test_shared_options_show_in_help_and_others_are_refused(shared_sample):
    assert "metadata_key: The table's column" in pydoc.render_doc(cocoshard.check)
    with pytest.raises(TypeError, match="metadata_keys"):
        cocoshard.check(shared_sample, metadata_keys="name")


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example(name):
    assert ">>> " in PUBLIC[name].__doc__


def test_json_holds_a_results_fields(shared_sample):
    printed = CliRunner().invoke(program, ["check", str(shared_sample), "--json"]).stdout
    assert set(json.loads(printed)) == {"files", "rows", "objects", "classes", "problems", "notes"}
