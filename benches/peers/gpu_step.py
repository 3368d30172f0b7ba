"""Times a DETR-R50 training step in PyTorch on a GPU, and prints one JSON line.

eager     the authors' structure: one matching and one loss for each decoder layer
compiled  the same, with the model under torch.compile
graphs    torch.compile with CUDA graphs, and one batched, compiled loss with one transfer

All modes use channels last, autocast, TF32, fused attention and fused AdamW. With
--random-sizes, batches are padded as under the paper's augmentation, loading costs
nothing, and the result is the mean instead of the median.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable

import torch
from gpu_model import CLASS_COUNT, Detr, compute_costs, compute_loss
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

OBJECT_COUNT = 7


def sample_image_size() -> tuple[int, int]:
    """The height and width of a typical COCO image after the paper's augmentation."""
    height, width = random.choices(
        [(480, 640), (427, 640), (640, 480), (640, 427), (612, 612)],
        [30, 43, 11, 11, 5],
    )[0]
    if random.random() < 0.5:
        scale = random.choice([400, 500, 600]) / min(height, width)
        height, width = (
            random.randint(384, min(round(side * scale), 600))
            for side in (height, width)
        )
    scale = min(
        random.randrange(480, 801, 32) / min(height, width), 1333 / max(height, width)
    )
    return int(height * scale), int(width * scale)


def build_step(args: argparse.Namespace) -> Callable[[], None]:
    height, width = (800, 1066) if args.forward else (640, 800)
    model = (
        Detr(args.random_sizes)
        .to("cuda", memory_format=torch.channels_last)
        .train(not args.forward)
    )
    images = torch.randn(args.batch_size, 3, height, width, device="cuda").contiguous(
        memory_format=torch.channels_last
    )
    classes = torch.randint(CLASS_COUNT, (args.batch_size, OBJECT_COUNT), device="cuda")
    target_boxes = (
        torch.rand(args.batch_size, OBJECT_COUNT, 4, device="cuda") * 0.4 + 0.2
    )
    weights = torch.tensor([1.0] * CLASS_COUNT + [0.1], device="cuda")
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)
    is_batched = args.mode == "graphs"
    forward = (
        model
        if args.mode == "eager"
        else torch.compile(model, mode="reduce-overhead" if is_batched else None)
    )
    cost_function = torch.compile(compute_costs) if is_batched else compute_costs
    loss_function = torch.compile(compute_loss) if is_batched else compute_loss

    def match_and_score(logits: Tensor, boxes: Tensor) -> Tensor:
        costs = (
            cost_function(logits.detach(), boxes.detach(), classes, target_boxes)
            .cpu()
            .numpy()
        )
        queries = torch.tensor(
            [
                [linear_sum_assignment(cost.T)[1].tolist() for cost in layer]
                for layer in costs
            ]
        )
        return loss_function(
            logits, boxes, classes, target_boxes, queries.cuda(), weights
        )

    def run_step() -> None:
        nonlocal images
        if args.random_sizes:
            padded_size = [
                max(sides)
                for sides in zip(*(sample_image_size() for _ in range(args.batch_size)))
            ]
            images = torch.randn(
                args.batch_size, *padded_size, 3, device="cuda"
            ).permute(0, 3, 1, 2)
        with (
            torch.set_grad_enabled(not args.forward),
            torch.autocast("cuda", torch.bfloat16, args.precision == "bf16"),
        ):
            logits, boxes = forward(images)
        if args.forward:
            logits[-1].cpu()
            return
        layers = (
            [(logits, boxes)] if is_batched else zip(logits.split(1), boxes.split(1))
        )
        torch.stack([match_and_score(*layer) for layer in layers]).sum().backward()
        nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def time_step(run_step: Callable[[], None]) -> float:
    start = time.perf_counter()
    run_step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["eager", "compiled", "graphs"])
    parser.add_argument("batch_size", type=int)
    parser.add_argument("--precision", default="bf16", choices=["f32", "bf16"])
    parser.add_argument("--forward", action="store_true")
    parser.add_argument("--random-sizes", action="store_true")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = not args.random_sizes
    random.seed(0)
    run_step = build_step(args)
    time_step(run_step)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()  # Excludes the workspaces of cuDNN's search.
    for _ in range(4):
        time_step(run_step)
    seconds = [time_step(run_step) for _ in range(60 if args.random_sizes else 20)]
    milliseconds = 1e3 * (
        statistics.mean(seconds) if args.random_sizes else statistics.median(seconds)
    )
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA]
    ) as profile:
        time_step(run_step)
    kernels = [
        event
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    result = {
        "case": f"{'forward' if args.forward else 'step'} {args.mode} {args.precision} batch {args.batch_size}{', random sizes' * args.random_sizes}",
        "ms": round(milliseconds, 2),
        "kernel_ms": round(sum(event.device_time for event in kernels) / 1e3, 2),
        "kernel_count": len(kernels),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
    }
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
