"""Fine-tunes a small video transformer with LoRA, with whole layers in tiles, and prints the report.

Needs `pip install diffusers peft`. The model has Wan's shape and random weights, and learns to take the noise
out of a clip of moving waves. For a real one, use `from_pretrained` and a VAE's latents.
"""

import argparse

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig

import offload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dir", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
parser.add_argument("--frames", type=int, default=12, help="of 256 tokens each (default: 12)")
parser.add_argument("--steps", type=int, default=5, help="default: 5")
arguments = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = WanTransformer3DModel(
    num_attention_heads=2, attention_head_dim=64, ffn_dim=512, num_layers=4, text_dim=64, in_channels=16
)
model.add_adapter(LoraConfig(r=8, target_modules="all-linear"))
model.to(device).train()
model.enable_gradient_checkpointing()  # As your script may already have. `recompute` takes over from it.
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)

time, height, width = torch.meshgrid(*map(torch.arange, (arguments.frames, 32, 32)), indexing="ij")
clip = torch.sin((time + height + width) / 4).expand(1, 16, -1, -1, -1).to(device)
prompt = torch.randn(1, 16, 64, device=device)

# For a real model, `auto=True` is enough. This one fits as it is, so the options are set by hand.
with offload.attach(model, arguments.dir, recompute="all_but_attention", tile_layers=True) as handle:
    for step in range(arguments.steps):
        noise, share = torch.randn_like(clip), torch.rand(1, device=device)
        velocity = model(torch.lerp(clip, noise, share), 1000 * share, prompt).sample
        loss = torch.nn.functional.mse_loss(velocity, noise - clip)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")
print(handle.report)
