"""The public names, as an editor and a type checker see them."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import offload
from offload.options import ALL_OPTIONS, OPTIONS

ROOT = Path(__file__).parent.parent
FUNCTIONS = [offload.to_ssd, offload.attach, offload.verify, offload.plan]


def keywords_of(function):
    parameters = inspect.signature(function).parameters.values()
    assert all(each.kind is not each.VAR_KEYWORD for each in parameters)
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def test_the_signatures_have_the_declared_options():
    assert keywords_of(offload.to_ssd) == OPTIONS.keys()
    assert keywords_of(offload.attach) == keywords_of(offload.verify) == ALL_OPTIONS.keys()
    assert keywords_of(offload.plan) == {*ALL_OPTIONS, "drive_speed", "tbw"}


def test_the_trainers_have_them():
    transformers = pytest.importorskip("offload.integrations.transformers")
    lightning = pytest.importorskip("offload.integrations.lightning")
    for callback in (transformers.OffloadCallback, lightning.OffloadCallback):
        assert keywords_of(callback) == {*ALL_OPTIONS, "report"}
        assert all(name in callback.__doc__ for name in ALL_OPTIONS)
    fields = {each.name for each in dataclasses.fields(transformers.OffloadArgumentsMixin)}
    assert fields == {f"offload_{name}" for name in (*ALL_OPTIONS, "dir", "report")}


def test_the_reference_has_them():
    table = (ROOT / "docs/reference.md").read_text().partition("## Options")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == ALL_OPTIONS.keys()


@pytest.mark.parametrize(
    "function", [*FUNCTIONS, offload.tiled_loss, offload.load_to_ssd], ids=lambda function: function.__name__
)
def test_each_argument_result_and_error_is_documented(function):
    arguments, returns, _ = inspect.getdoc(function).partition("Args:")[2].partition("Returns:")
    documented = ", ".join(re.findall(r"^    ([\w, ]+): ", arguments, re.MULTILINE)).split(", ")
    assert sorted(documented) == sorted(inspect.signature(function).parameters)
    assert returns
    assert "Raises:" in function.__doc__


@pytest.mark.parametrize("name", offload.__all__)
def test_each_public_name_and_method_has_a_docstring(name):
    public = getattr(offload, name)
    members = [member for key, member in vars(public).items() if not key.startswith("_")]
    assert all(each.__doc__ for each in [public, *members] if callable(each) or isinstance(each, property))


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_a_misspelt_keyword_gets_a_suggestion(function):
    with pytest.raises(offload.ConfigError, match="did you mean memory"):
        function(None, memroy="1GiB")


def test_mypy_rejects_a_misspelt_or_mistyped_option():
    pytest.importorskip("mypy")
    program = (
        "import offload\noffload.to_ssd(memory='1GiB')\noffload.to_ssd(memroy=1)\noffload.to_ssd(keep=[])"
    )
    # Without torch, which would take a minute.
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--follow-imports=silent", "-c", program]
    output = subprocess.run(
        [*command, "--config-file=", "--cache-dir=/dev/null"], cwd=ROOT, capture_output=True
    )
    assert re.findall(r"<string>:(\d): error", output.stdout.decode()) == ["3", "4"]
