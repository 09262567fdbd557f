"""A sample of what scripts/supported_models.py checks."""

import pytest

supported_models = pytest.importorskip("scripts.supported_models")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("library", "name", "whole_layers"),
    [
        ("transformers", "lfm2", 4),
        ("transformers", "nemotron_h", 4),
        ("transformers", "gemma3n_text", 0),
        ("transformers", "megatron-bert", 0),
        ("diffusers", "Wan", 4),
        ("timm", "ConvNeXt", 0),
    ],
)
@pytest.mark.slow
def test_it_is_exact_recomputed_and_no_larger_than_with_its_own_checkpointing(
    tmp_path, library, name, whole_layers
):
    result = supported_models.check(supported_models.FAMILIES[library][name], str(tmp_path))
    assert result.memory is not None
    assert result.faults == []
    assert result.whole_layers == whole_layers
