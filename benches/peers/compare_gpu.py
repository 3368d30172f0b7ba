"""Times a DETR-R50 step of `detr-train` and of PyTorch on one GPU, and prints a table.

python benches/peers/compare_gpu.py [--binary PATH] [CASE...]

A case is the arguments of gpu_step.py, in quotes, such as "eager 4 --random-sizes".
"""

import argparse
import json
import sys
from pathlib import Path

from processes import run

CASES = [
    "eager 2",
    "eager 4 --random-sizes",
    "eager 16",
    "graphs 16",
    "eager 2 --precision f32",
    "eager 1 --forward",
]


def compare_case(case: str, binary: str) -> str:
    """Returns the table's row."""
    _, batch_size, *options = case.split()
    workload = "forward" if "--forward" in options else "train-step"
    options = [option for option in options if option != "--forward"]
    options += [] if "--precision" in options else ["--precision", "bf16"]
    command = [binary, "bench", workload, "--device", "cuda", "--json", *options]
    actual = json.loads(run([*command, "--batch-size", batch_size]).output)
    timing, script = actual["workloads"][0], Path(__file__).with_name("gpu_step.py")
    peer = json.loads(run([sys.executable, str(script), *case.split()]).output)
    milliseconds, gigabytes = 1e3 * timing["seconds"], timing["gpu"]["peak_bytes"] / 1e9
    return (
        f"| {case} | {milliseconds:.1f} | {peer['ms']:.1f} "
        f"| {peer['ms'] / milliseconds:.2f}x | {gigabytes:.2f} | {peer['peak_gb']:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--binary", default="target/release/detr-train")
    args = parser.parse_args()

    print("| case | ours, ms | PyTorch's | speed-up | ours, GB | PyTorch's |")
    print("|---|--:|--:|--:|--:|--:|")
    for case in args.cases or CASES:
        print(compare_case(case, args.binary), flush=True)


if __name__ == "__main__":
    main()
