"""Every Python example in the docs runs as it is printed, apart from the directory."""

import re
import sys
from pathlib import Path

import pytest
import torch

from tests.integrations.conftest import contained  # noqa: F401
from tests.integrations.extras import require

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.filterwarnings("ignore:`tile` found nothing")
@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example(code, tmp_path, monkeypatch):
    require("transformers", "trl", "lightning")
    import transformers

    import offload
    from tests.integrations import language_model

    flags = ["--max_steps", "1", "--use_cpu", "--save_strategy", "no"]
    monkeypatch.setattr(sys, "argv", ["train.py", *flags, "--offload_dir", str(tmp_path)])
    variables = {
        "__name__": __name__,
        "offload": offload,
        "model": language_model.llama(layers=2),
        "tokens": torch.tensor([row["input_ids"] for row in language_model.rows()]),
        "dataset": language_model.rows(),
        "args": transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(
            flags
        )[0],
    }
    exec(code.replace("/mnt/", f"{tmp_path}/"), variables)
    if "backward()" in code:
        assert variables["model"].lm_head.weight.grad.any()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
