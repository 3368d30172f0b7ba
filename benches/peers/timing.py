"""The command-line options and the output format of `detr-train bench`, for the peers."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

Workload = Callable[[], object]
WARMUP_ITERATIONS = 2
MIN_TOTAL_SECONDS = 0.7


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    for option in ["mode", "weights", "precision", "data"]:
        parser.add_argument(f"--{option}")
    for option in ["threads", "repeats", "image-size", "batch-size"]:
        parser.add_argument(f"--{option}", type=int)
    parser.add_argument("--mixed", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    return parser.parse_args()


def get_image_size(
    args: argparse.Namespace, default_size: tuple[int, int]
) -> tuple[int, int]:
    """Returns (height, width): 3:4 with `--image-size` as height, or `default_size`."""
    short_side = args.image_size
    return (short_side, 4 * short_side // 3) if short_side else default_size


def run_benchmark(workload: Workload, min_iterations: int) -> None:
    """Warms `workload` up, times it, and prints the median duration as JSON."""
    for _ in range(WARMUP_ITERATIONS):
        workload()
    durations: list[float] = []
    while len(durations) < min_iterations or sum(durations) < MIN_TOTAL_SECONDS:
        start_time = time.perf_counter()
        workload()
        durations.append(time.perf_counter() - start_time)
    print(json.dumps({"workloads": [{"seconds": statistics.median(durations)}]}))
