"""The `offload_` arguments, from flags and from YAML."""

import dataclasses
import json
import shlex
from pathlib import Path

import pytest

from tests.harness.extras import require

# ruff: noqa: E402
require("transformers", "accelerate")

from transformers import HfArgumentParser

from offload import OffloadError, OffloadWarning
from offload.integrations.transformers import (
    OffloadArgumentsMixin,
    OffloadTrainer,
    OffloadTrainingArguments,
)
from offload.options import ALL_OPTIONS, Config
from tests.harness import language_model


def from_flags(flags):
    return HfArgumentParser(OffloadTrainingArguments).parse_args_into_dataclasses(shlex.split(flags))[0]


def from_yaml(text):
    Path("settings.yaml").write_text(text)
    return HfArgumentParser(OffloadTrainingArguments).parse_yaml_file("settings.yaml")[0]


def test_each_option_has_a_field():
    names = {field.name for field in dataclasses.fields(OffloadArgumentsMixin)}
    assert names == {f"offload_{name}" for name in ["dir", "report", *ALL_OPTIONS]}


@pytest.mark.parametrize(
    ("parse", "typed", "directories", "options"),
    [
        (from_flags, "--offload_dir a --offload_keep 8GiB", ["a"], {"keep": 8 << 30}),
        (from_flags, "--offload-dir a b --offload_disk '8 gb'", ["a", "b"], {"disk": 8 * 10**9}),
        (from_flags, "--offload_dir=./a,./b --offload_checksum", ["a", "b"], {"checksum": True}),
        (from_flags, "--offload_enabled --offload_checksum no", None, {"checksum": False}),
        (from_yaml, "offload_dir: a{rank}\noffload_keep: 8e9", ["a0"], {"keep": 8 * 10**9}),
        (from_yaml, "offload_dir: [a, b]\noffload_keep: 8.0e+9", ["a", "b"], {"keep": 8 * 10**9}),
        (from_yaml, "offload_dir:\n- a\noffload_checksum: off\noffload_keep:", ["a"], {"checksum": False}),
    ],
)
def test_what_is_typed_reaches_the_offloader(parse, typed, directories, options):
    trainer = OffloadTrainer(language_model.llama(), parse(typed))
    assert trainer._offload_session.offloader._config == Config.parse(directories, options)


@pytest.mark.parametrize(
    ("parse", "typed", "message"),
    [
        (
            from_flags,
            "--offload_dir a --offload_keep '1,5 GB'",
            "offload_keep='1,5 GB': a comma is ambiguous",
        ),
        (from_yaml, "offload_dir: a\noffload_disk: 1,5 GB", "offload_disk='1,5 GB': a comma is ambiguous"),
        (from_flags, "--offload_dir a --offload_kepp 1G", "offload_kepp"),
        (from_yaml, "offload_dir: a\noffload_kepp: 1G", "offload_kepp"),
        (from_yaml, "offload_dir: true", "offload_dir=True: expected a directory"),
        (from_flags, "--offload_dir '/nvme{rnak}'", "offload_dir='/nvme{rnak}': unknown placeholder"),
    ],
)
def test_a_mistake_is_named(parse, typed, message):
    with pytest.raises(ValueError, match=message):
        parse(typed)


def test_an_option_without_the_directory_warns():
    with pytest.warns(OffloadWarning, match="Without offload_dir, offload_keep has no effect"):
        from_flags("--offload_keep 1G")


def test_a_directory_that_cannot_be_used_fails_before_training():
    Path("file").touch()
    with pytest.raises(OffloadError, match="found a file"):
        OffloadTrainer(language_model.llama(), from_flags("--offload_dir file"))


def test_paths_can_be_written_as_json():
    arguments = OffloadTrainingArguments(offload_dir=[Path("a")], offload_trace=Path("step.json"))
    written = json.loads(arguments.to_json_string())
    assert (written["offload_dir"], written["offload_trace"]) == (["a"], "step.json")
