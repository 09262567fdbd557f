"""`auto=True` fits real architectures with LoRA in bfloat16, from the first step on."""

import pytest
import torch

import offload
from benchmarks.workloads import Llama, Mixtral, Qwen35, Wan
from tests.harness.extras import require
from tests.harness.fitting import collecting_warnings, in_use

require("transformers", "peft", "diffusers")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("deterministic")]

SIZES = {"batch": 1, "length": 1024, "layers": 3, "width": 64}
LANGUAGE = SIZES | {"heads": 4, "key_value_heads": 2, "vocabulary": 2048, "intermediate": 192, "lora_rank": 4}
WORKLOADS = {
    "dense": Llama(**LANGUAGE),
    "experts": Mixtral(**SIZES),
    "hybrid": Qwen35(**LANGUAGE | {"layers": 4}),
    "video": Wan(**SIZES | {"width": 128, "lora_rank": 4}),
}


@pytest.mark.filterwarnings("ignore::offload.OffloadWarning")
@pytest.mark.parametrize("kind", WORKLOADS)
def test_steps_and_an_evaluation_fit_where_only_tiles_do(tmp_path, plain_cuda, kind):
    torch.manual_seed(0)
    task = WORKLOADS[kind].build()
    model, drawn = task.model.to(plain_cuda, torch.bfloat16).train(), task.draw_batch()

    def step(dtype=torch.bfloat16):
        """Returns the peak of a step and an evaluation, and the gradients."""
        batch = [each.to(plain_cuda, dtype if each.is_floating_point() else None) for each in drawn]
        torch.cuda.reset_peak_memory_stats()
        task.loss(*batch).backward()
        gradients = [each.grad.cpu().flatten() for each in model.parameters() if each.grad is not None]
        model.zero_grad()
        with torch.no_grad():
            task.loss(*batch)
        return torch.cuda.max_memory_allocated(), torch.cat(gradients).float()

    model.float()
    _, exact = step(torch.float32)
    model.bfloat16()
    _, plain = step()
    with offload.attach(model, tmp_path, recompute="all", min_bytes=0):
        untiled_peak, _ = step()
    target = in_use() + int(0.8 * (untiled_peak - in_use()))

    handle = offload.attach(model, tmp_path, auto=True, memory=target, min_bytes=0, stream_weights=False)
    with collecting_warnings() as texts:
        steps = [step() for _ in range(2)]
    assert max(peak for peak, _ in steps) <= target
    assert handle.report.tiled
    assert any("equal only up to rounding" in text for text in texts)
    assert (steps[0][1] - exact).norm() <= 1.5 * (plain - exact).norm()
