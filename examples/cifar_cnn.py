"""A CIFAR-shaped CNN that offloads inside its own `forward`, checked against a twin that doesn't.

MaxPool saves int64 indices among the float32 activations. The first layer sets this model's peak memory, so
the example shows correctness rather than savings. The images are synthetic.
"""

import argparse
import sys

import torch
from torch import Tensor, nn

import offload


class Cnn(nn.Module):
    def __init__(self, ssd: offload.Offloader) -> None:
        super().__init__()
        self.ssd = ssd
        self.layers = nn.Sequential()
        for inputs, outputs in (3, 32), (32, 32), (32, 64):
            self.layers.extend([nn.Conv2d(inputs, outputs, 5, padding=2), nn.MaxPool2d(2)])
        self.layers.extend([nn.Flatten(), nn.Linear(64 * 4 * 4, 64), nn.Linear(64, 10)])

    def forward(self, images: Tensor) -> Tensor:
        with self.ssd:
            logits: Tensor = self.layers(images)
        return logits


def train(ssd: offload.Offloader, batch: int, steps: int) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Cnn(ssd).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    pattern_of_class = torch.randn(10, 3, 32, 32)
    losses = []
    for step in range(1, steps + 1):
        labels = torch.randint(10, (batch,))
        images = pattern_of_class[labels] + torch.randn(batch, 3, 32, 32)
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"  step {step}  loss {losses[-1]:.7f}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--batch", type=int, default=2560)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.steps) < 1:
        parser.error("--batch and --steps must be at least 1")
    ssd = offload.to_ssd(arguments.dir, backend=arguments.backend)
    torch.backends.cudnn.deterministic = True  # Or two runs on a GPU differ anyway.

    print("Without offloading")
    expected = train(offload.to_ssd(enabled=False), arguments.batch, arguments.steps)
    print("With offloading")
    losses = train(ssd, arguments.batch, arguments.steps)
    print(ssd.stats)
    if losses != expected:
        sys.exit("The losses differ.")
    print("The losses are identical.")


if __name__ == "__main__":
    main()
