import re

import pytest
import typer

from shoal.cli import _app
from support.bench import refusal, shoal

# How versions of Typer show a type, a range and a required argument.
TYPERS_NOTATION = (
    r"<[a-z][^<>]*>|\[[^\]]*x[<>]=?[^\]]*\]|\{\S+\}|\b(INTEGER|FLOAT|TEXT|RANGE)\b|\.\.\.\]?\]\.\.\."
)


def walk(command, path=()):
    yield pytest.param(path, command, id=" ".join(("shoal", *path)))
    context = typer.Context(command)
    for name in command.list_commands(context) if isinstance(command, typer.core.TyperGroup) else ():
        yield from walk(command.get_command(context, name), (*path, name))


def help_of(*path):
    result = shoal(*path, "--help", COLUMNS="200")
    assert result.code == 0, result
    return result.out


@pytest.mark.parametrize(("path", "command"), list(walk(typer.main.get_command(_app))))
def test_every_commands_help_has_its_options_in_their_panels_and_no_python_types(path, command):
    text = help_of(*path)
    assert not re.search(TYPERS_NOTATION, text)
    for option in command.params:
        if option.param_type_name == "option" and not option.hidden:
            assert option.help
            assert option.opts[0] in text.partition(f"─ {option.rich_help_panel or 'Options'} ─")[2]


def test_help_shows_placeholders_and_defaults():
    text = help_of("diagnose")
    assert "Usage: shoal diagnose [OPTIONS] PATH...\n" in text
    assert re.search(r"--stall-after SECONDS +Count .* Default: 300\. ", text)
    assert re.search(r"--follow +Keep", text)
    assert "-n, --ranks N " in help_of("report")


def test_help_leaves_out_the_old_spellings():
    assert not re.search(r"(?m)^\W*replay\b", help_of())
    assert not re.search(r"--as\b|--replay", help_of("diagnose") + help_of("watch"))


def test_ranges_are_still_checked():
    assert re.search(r"(?s)--stall-after.*0\.1", refusal("diagnose", ".", "--stall-after", 0))
    assert re.search(r"(?s)--ranks.*16777216", refusal("report", ".", "-n", 1 << 25))
