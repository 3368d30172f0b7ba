"""Prints the weights after three steps of torch.optim.Muon, for the test of our Muon.

python benches/peers/muon.py > crates/detr-train/tests/fixtures/muon.json
"""

import json

import torch
from torch import Tensor

SHAPES = [(6, 10), (10, 6), (8, 8)]
STEP_COUNT, LEARNING_RATE, WEIGHT_DECAY = 3, 0.03, 0.5


def sample_matrix(shape: tuple[int, int]) -> Tensor:
    """Returns multiples of 1/64, which are short in decimal and exact in f32."""
    return torch.randn(shape).mul(64).round().div(64)


def run_case(shape: tuple[int, int]) -> dict[str, object]:
    initial = sample_matrix(shape)
    gradients = [sample_matrix(shape) for _ in range(STEP_COUNT)]
    weight = torch.nn.Parameter(initial.clone())
    optimizer = torch.optim.Muon(
        [weight], LEARNING_RATE, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
    )
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    return {
        "learning_rate": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "initial": initial.tolist(),
        "gradients": [gradient.tolist() for gradient in gradients],
        "expected": weight.detach().double().round(decimals=6).tolist(),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps([run_case(shape) for shape in SHAPES], separators=(",", ":")))
