"""The public surface, pinned in `surface.json`. Programs rely on every line of it."""

import dataclasses
import inspect
import json
import pydoc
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


def promises(described):
    """What a program can rely on, one fact an item."""
    yield from described["names"].split()
    yield from described["problem codes"]
    for name, signature in described["signatures"].items():
        positional, _, keywords = signature[1:-1].partition("*")
        yield from ((name, *pair) for pair in enumerate(filter(None, positional.split(", "))))
        yield from ((name, word.strip(", *")) for word in keywords.split(", ") if word)
    for name, fields in described["fields"].items():
        yield from ((name, *pair) for pair in enumerate(fields.split()))
    for name, words in described["commands"].items():
        for place, word in enumerate(words.split()):
            flag, _, choices = word.partition("=")
            where = None if flag.startswith("--") else place
            yield from ((name, flag, where, choice) for choice in ["", *choices.split("|")])


def lost(released, present):
    return set(promises(released)) - set(promises(present))


RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def test_all_that_was_released_is_still_there():
    assert lost(RELEASED, surface()) == set()


@pytest.mark.parametrize(
    ("old", "new", "is_a_break"),
    [
        (" write_state", "", True),
        (", decode=False", "", True),
        ("limit=120", "limit=100", True),
        ("(source, output,", "(output, source,", True),
        (" --no-images", "", True),
        ("|roboflow", "", True),
        ("dest rows files notes", "dest files notes", True),
        ('"missing-mask", ', "", True),
        (" write_state", " write_state more", False),
        (", decode=False", ", decode=False, more=None", False),
        ("|roboflow", "|more|roboflow", False),
        (" --no-images", " --more --no-images", False),
        ("counts problems details", "counts problems details more", False),
    ],
)
def test_a_removal_is_noticed_and_an_addition_allowed(old, new, is_a_break):
    text = json.dumps(RELEASED)
    assert old in text
    assert bool(lost(RELEASED, json.loads(text.replace(old, new)))) == is_a_break


def test_shared_options_show_in_help_and_others_are_refused(shared_sample):
    assert "metadata_key: The table's column" in pydoc.render_doc(cocoshard.check)
    with pytest.raises(TypeError, match="metadata_keys"):
        cocoshard.check(shared_sample, metadata_keys="name")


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
    assert {*printed, "details"} == set(surface()["fields"]["CheckResult"].split())
