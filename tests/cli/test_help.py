"""Each command's `--help`."""

import shlex

import pytest

from offload.cli import main, parse_command_line
from offload.cli.help import EXAMPLES


def help_of(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split()[1:], "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", EXAMPLES)
def test_the_examples_come_first_and_parse(command, capsys):
    top = help_of(command, capsys).partition("\noptions:")[0]
    examples = [line.strip() for line in top.splitlines() if line.startswith(f"  {command} ")]
    assert examples
    for example in examples:
        assert parse_command_line(shlex.split(example)[1:]).run


@pytest.mark.parametrize(
    ("command", "first", "later"),
    [
        ("offload run", ["--auto", "--memory", "--dir"], ["--recompute", "--min-bytes"]),
        ("offload plan", ["--model", "--seq", "--lora", "--gpu"], ["--tile", "--optimizer", "--json"]),
        ("offload bench train", ["--model", "--variant"], ["--keep", "--threads"]),
        ("offload bench io", ["--size"], ["--backend", "--json"]),
    ],
)
def test_the_options_that_matter_have_the_first_group(command, first, later, capsys):
    group, _, rest = help_of(command, capsys).partition("\noptions:")[2].partition("\n\n")
    assert all(f"  {flag} " in group for flag in first)
    assert all(f"  {flag} " in rest and f"  {flag} " not in group for flag in later)
