"""The workloads of `detr-train bench` with deformable attention, in transformers on a CPU."""

import argparse
from typing import Any

import torch
import transformers
from pytorch import build_training_step, generate_inputs, generate_targets
from timing import Workload, get_image_size, parse_arguments, run_benchmark

LIBRARY: Any = transformers
STRIDES = [8, 16, 32, 64]


def build_attention_workload(batch_size: int, height: int, width: int) -> Workload:
    """Returns the softmax, the sampling locations and the op, forward and backward."""
    module = LIBRARY.models.deformable_detr.modeling_deformable_detr
    shapes = [(-(-height // stride), -(-width // stride)) for stride in STRIDES]
    references = module.DeformableDetrEncoder.get_reference_points(
        shapes, torch.ones(batch_size, len(shapes), 2), "cpu"
    )[:, :, None, :, None]
    level_sizes = torch.tensor(shapes).flip(-1)[:, None]
    heads = (batch_size, references.shape[1], 8)
    values, logits = torch.randn(*heads, 32), torch.randn(*heads, 16)
    offsets = 2 * torch.randn(*heads, 4, 4, 2)
    inputs = [tensor.requires_grad_() for tensor in [values, logits, offsets]]
    attend = module.MultiScaleDeformableAttention()

    def run_passes() -> None:
        weights = logits.softmax(-1).view(*heads, 4, 4)
        locations = references + offsets / level_sizes
        output = attend(values, None, shapes, None, locations, weights, 64)
        torch.autograd.grad(output, inputs, torch.ones_like(output))

    return run_passes


def build_model(workload: str) -> Any:
    """Returns the model of the recipe `deformable-detr` or `rf-detr`, with random weights."""
    if workload == "deformable-step":
        config = LIBRARY.DeformableDetrConfig(num_labels=91, auxiliary_loss=True)
        return LIBRARY.DeformableDetrForObjectDetection(config)
    backbone = {
        "model_type": "rf_detr_dinov2",
        "hidden_size": 384,
        "num_attention_heads": 6,
        "num_hidden_layers": 11,
        "out_indices": [2, 5, 8, 11],
        "image_size": 518,
        "use_mask_token": False,
    }
    config = LIBRARY.RfDetrConfig(
        num_labels=91, dropout=0.0, decoder_n_points=2, backbone_config=backbone
    )
    return LIBRARY.RfDetrForObjectDetection(config)


def build_workload(args: argparse.Namespace) -> Workload:
    default_size = (560, 560) if args.workload == "rf-detr-step" else (640, 800)
    batch_size, size = args.batch_size or 2, get_image_size(args, default_size)
    if args.workload == "deformable-attention":
        return build_attention_workload(batch_size, *size)
    inputs = generate_inputs(batch_size, *size, args.mixed)
    labels = [
        {"class_labels": target.classes, "boxes": target.boxes}
        for target in generate_targets(batch_size, 7, 91)
    ]
    model = build_model(args.workload).to(memory_format=torch.channels_last)
    forward = torch.compile(model) if args.mode == "compiled" else model

    def compute_loss() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, args.precision == "bf16"):
            loss: torch.Tensor = forward(*inputs, labels=labels).loss
        return loss

    return build_training_step(model, compute_loss)


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    run_benchmark(build_workload(args), args.repeats)


if __name__ == "__main__":
    main()
