"""The public surface, pinned in `surface.json`. Programs rely on every line of it."""

import dataclasses
import inspect
import json
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import cocoshard
from cocoshard.base.problems import Code
from cocoshard.cli.main import program
from cocoshard.commands.master import MasterResult
from cocoshard.commands.sample import SampleResult

PUBLIC = {name: getattr(cocoshard, name) for name in cocoshard.__all__}


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def spelling(parameter):
    choices = getattr(parameter.type, "choices", ())
    name = parameter.opts[0] if isinstance(parameter, click.Option) else parameter.name.upper()
    return name + f"={'|'.join(choices)}" * bool(choices)


def surface():
    results = [*filter(dataclasses.is_dataclass, PUBLIC.values()), MasterResult, SampleResult]
    callables = [name for name, value in PUBLIC.items() if inspect.isfunction(value)]
    return {
        "names": " ".join(cocoshard.__all__),
        "signatures": {name: bare_signature(PUBLIC[name]) for name in [*callables, "CocoBuilder"]},
        "fields": {
            kind.__name__: " ".join(f.name for f in dataclasses.fields(kind)) for kind in results
        },
        "commands": {
            name: " ".join(map(spelling, c.params)) for name, c in program.commands.items()
        },
        "problem codes": [code.value for code in Code],
    }


def test_the_surface_is_as_released():
    assert surface() == json.loads(Path(__file__).with_name("surface.json").read_text())


@pytest.mark.parametrize("name", program.commands)
def test_a_command_has_an_example_and_the_keywords_of_its_function(name):
    command = program.commands[name]
    assert f"cocoshard {name} " in command.help
    if function := PUBLIC.get(name.replace("-", "_")):
        keywords = inspect.signature(function).parameters.keys()
        assert {parameter.name for parameter in command.params} - {"as_json"} == keywords


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example(name):
    assert ">>> " in PUBLIC[name].__doc__


def test_json_holds_a_results_fields(shared_sample):
    printed = json.loads(
        CliRunner().invoke(program, ["check", str(shared_sample), "--json"]).stdout
    )
    assert [*printed, "details"] == surface()["fields"]["CheckResult"].split()
