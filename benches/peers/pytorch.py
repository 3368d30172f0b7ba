"""One workload of `detr-train bench` in PyTorch on a CPU, with channels last and fused AdamW."""

import argparse
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from models import AuxiliaryOutputDetr, SegmentationDetr, ShapesDetr, load_detector
from set_loss import (
    Target,
    compute_detection_loss,
    compute_mask_loss,
    match_queries,
    solve_assignments,
    to_corners,
)
from timing import Workload, get_image_size, parse_arguments, run_benchmark
from torch import Tensor, nn

# The default batch size and (height, width) of the training workloads.
BATCH_SHAPES = {
    "shapes-step": (16, (64, 64)),
    "train-step": (2, (640, 800)),
    "mask-step": (2, (640, 800)),
}
INFERENCE_BATCH_SHAPE = (1, (800, 1066))


def generate_boxes(*shape: int) -> Tensor:
    """Returns random boxes `[*shape, 4]`, as normalised (cx, cy, w, h)."""
    centres, sizes = torch.rand(2, *shape, 2)
    return torch.cat([0.25 + 0.5 * centres, 0.05 + 0.45 * sizes], -1)


def generate_targets(
    batch_size: int, object_count: int, class_count: int
) -> list[Target]:
    classes = torch.randint(class_count, (batch_size, object_count))
    boxes = generate_boxes(batch_size, object_count)
    return [Target(*fields) for fields in zip(classes, boxes)]


def generate_inputs(
    batch_size: int, height: int, width: int, is_mixed: bool
) -> list[Tensor]:
    """Returns the pixels `[batch, 3, H, W]` and, if `is_mixed`, a mask `[batch, H, W]`.

    A mixed batch alternates landscape and portrait images. The mask is 0 on padding.
    """
    padded_height = width if is_mixed else height
    pixels = (torch.rand(batch_size, 3, padded_height, width) - 0.45) / 0.225
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    pixel_mask = torch.ones(batch_size, width, width, dtype=torch.long)
    pixel_mask[0::2, height:] = pixel_mask[1::2, :, height:] = 0
    return [pixels, pixel_mask] if is_mixed else [pixels]


def build_training_step(model: Any, compute_loss: Callable[[], Tensor]) -> Workload:
    """Returns a workload of forward, backward, gradient clipping and an AdamW update."""
    parameters = {
        name: parameter
        for name, parameter in model.train().named_parameters()
        if parameter.requires_grad
    }
    groups = [
        {
            "params": [
                parameter
                for name, parameter in parameters.items()
                if ("backbone" in name) == is_backbone
            ],
            "lr": learning_rate,
        }
        for is_backbone, learning_rate in [(False, 1e-4), (True, 1e-5)]
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(compute_loss())
        nn.utils.clip_grad_norm_(list(parameters.values()), 0.1)
        optimizer.step()

    return run_step


def build_checkpoint_workload(model: Any) -> Workload:
    """Returns a workload that saves the weights, then weights and AdamW state, with fsync."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, fused=True)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    directory = tempfile.TemporaryDirectory()

    def save_checkpoint() -> None:
        weights = model.state_dict()
        files = [("last", weights), ("state", [weights, optimizer.state_dict()])]
        for name, contents in files:
            with open(f"{directory.name}/partial", "wb") as file:
                torch.save(contents, file)
                os.fsync(file)
            os.replace(file.name, f"{directory.name}/{name}")

    return save_checkpoint


def build_matcher_workload(batch_size: int, object_count: int) -> Workload:
    logits = 6 * torch.rand(batch_size, 100, 92) - 3
    boxes = generate_boxes(batch_size, 100)
    targets = generate_targets(batch_size, object_count, 91)
    return lambda: solve_assignments(logits, boxes, targets)


def build_workload(args: argparse.Namespace) -> Workload:
    name = args.workload
    if name.startswith("matcher-"):
        batch_size, object_count = map(int, name.removeprefix("matcher-").split("x"))
        return build_matcher_workload(batch_size, object_count)

    default_batch_size, default_size = BATCH_SHAPES.get(name, INFERENCE_BATCH_SHAPE)
    batch_size = args.batch_size or default_batch_size
    height, width = get_image_size(args, default_size)
    inputs = generate_inputs(batch_size, height, width, args.mixed)
    model: Any
    if name == "shapes-step":
        model = ShapesDetr(token_count=-(-height // 8) * -(-width // 8))
        targets = generate_targets(batch_size, 3, 3)
    else:
        model = load_detector(args.weights, args.set)
        targets = generate_targets(batch_size, 7, 91)
    if name.startswith("mask-"):
        model = SegmentationDetr(model)
    elif name == "train-step":
        model = AuxiliaryOutputDetr(model)
    elif name == "checkpoint":
        return build_checkpoint_workload(model)
    elif name == "attention-maps":
        model.set_attn_implementation("eager")
        model.config.output_attentions = True
    model = model.to(memory_format=torch.channels_last)
    forward = torch.compile(model) if args.mode == "compiled" else model

    def run_forward() -> list[Tensor]:
        with torch.autocast("cpu", torch.bfloat16, args.precision == "bf16"):
            outputs = forward(*inputs)
        if name == "forward":
            outputs = outputs.logits, outputs.pred_boxes
        elif name == "attention-maps":
            outputs = outputs.encoder_attentions + outputs.cross_attentions
        return [output.float() for output in outputs]

    def sum_layer_losses() -> Tensor:
        losses = [
            compute_detection_loss(logits, boxes, targets)
            for logits, boxes in zip(*run_forward())
        ]
        return torch.stack(losses).sum()

    if name.endswith(("forward", "maps")):
        model.eval()
        return torch.inference_mode()(run_forward)
    if name != "mask-step":
        return build_training_step(model, sum_layer_losses)

    target_masks = torch.zeros(7 * batch_size, height, width)
    corners = to_corners(torch.cat([target.boxes for target in targets]))
    for mask, (x0, y0, x1, y1) in zip(target_masks, corners.tolist()):
        mask[int(height * y0) : int(height * y1), int(width * x0) : int(width * x1)] = 1

    def compute_matched_mask_loss() -> Tensor:
        logits, boxes, mask_logits = run_forward()
        matches = match_queries(logits, boxes, targets)
        return compute_mask_loss(
            mask_logits[matches.image_indices, matches.query_indices],
            target_masks[matches.target_indices],
        )

    return build_training_step(model, compute_matched_mask_loss)


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    run_benchmark(build_workload(args), args.repeats)


if __name__ == "__main__":
    main()
