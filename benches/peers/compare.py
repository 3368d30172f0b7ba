"""Times `detr-train` against its peers on a CPU, one process at a time, and prints a table.

python benches/peers/compare.py --data COCO [--compile] [CASE...]

A case is a workload of `bench` with its options, in quotes; or `start`; or the name of a
group: table, sizes, wide or deformable. Without cases, it runs all groups and then coco_scale.py.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from processes import ProcessResult, run

WEIGHTS = "facebook/detr-resnet-50"
PRECISION_OPTIONS = ["", " --precision bf16"]
SHORT_SIDES = [333, 480, 704]
CASE_GROUPS = {
    "table": [
        *(
            workload + precision
            for workload in ["train-step", "predict"]
            for precision in PRECISION_OPTIONS
        ),
        *["forward", "start", "shapes-step", "augment", "mask-step", "mask-forward"],
        *["attention-maps", "checkpoint"],
        *(f"matcher-{size}" for size in ["2x7", "16x7", "2x50", "16x50"]),
    ],
    "sizes": [
        f"{workload} --image-size {short_side}{precision}"
        for workload in ["train-step", "predict"]
        for short_side in SHORT_SIDES
        for precision in PRECISION_OPTIONS
    ],
    "wide": [
        f"train-step --image-size 333 {options}"
        for options in [
            "--batch-size 1",
            "--batch-size 8",
            "--mixed",
            "--threads 1",
            "--set model.backbone.dilated=true",
            "--set model.backbone.depth=18",
            "--set model.backbone.depth=101",
            "--set model.decoder.queries=900",
        ]
    ],
    "deformable": ["deformable-attention", "deformable-step", "rf-detr-step"],
}

# These stop glibc from returning freed memory to the kernel, which speeds PyTorch up.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
COLD_START_SCRIPT = """import sys, torch
from PIL import Image
from transformers import DetrForObjectDetection, DetrImageProcessor
processor = DetrImageProcessor.from_pretrained(sys.argv[1])
model, image = DetrForObjectDetection.from_pretrained(sys.argv[1]), Image.open(sys.argv[2])
with torch.inference_mode():
    outputs = model(**processor(image.convert("RGB"), return_tensors="pt"))
print(processor.post_process_object_detection(outputs, 0.5, [image.size[::-1]]))"""


def get_script_command(file_name: str) -> list[str]:
    """Returns the command that runs the script `file_name` of this directory."""
    return [sys.executable, str(Path(__file__).with_name(file_name))]


def run_workload(command: list[str], environment: dict[str, str]) -> ProcessResult:
    """Runs a command with the output format of `bench --json`.

    `seconds` in the result is the duration that the command reports.
    """
    result = run(command, environment)
    return result._replace(seconds=json.loads(result.output)["workloads"][0]["seconds"])


def measure_cold_start(command: list[str]) -> ProcessResult:
    """Runs `command` three times and returns the result with the median duration."""
    return sorted(run(command) for _ in range(3))[1]


def compare_case(
    case: str, args: argparse.Namespace
) -> tuple[ProcessResult, dict[str, ProcessResult]]:
    """Returns the result of `detr-train` and the results of the peers, by name."""
    workload, *options = case.split()
    if workload == "start":
        image_path = str(min(Path(args.data).glob("val*/*.jpg")))
        result = measure_cold_start([args.binary, "predict", image_path])
        command = [sys.executable, "-c", COLD_START_SCRIPT, WEIGHTS, image_path]
        return result, {"transformers": measure_cold_start(command)}

    defaults = {
        "--threads": args.threads,
        "--repeats": args.repeats,
        "--precision": args.precision,
    }
    is_deformable = workload in CASE_GROUPS["deformable"]
    defaults |= {} if is_deformable or "--set" in options else {"--weights": WEIGHTS}
    defaults |= {"--data": args.data} if workload == "augment" else {}
    for flag, value in defaults.items():
        if flag not in options:
            options += [flag, value]
    use_compile = args.compile and not workload.startswith(("matcher", "checkpoint"))
    torch_script = "deformable.py" if is_deformable else "pytorch.py"
    peer_script, modes = {
        "predict": ("openvino_forward.py", ["latency", "throughput"]),
        "augment": ("pillow_augment.py", ["Pillow"]),
    }.get(workload, (torch_script, ["eager", "compiled"] if use_compile else ["eager"]))
    command = [args.binary, "bench", workload, "--json", "--device=cpu", *options]
    result = run_workload(command, {})
    command = [*get_script_command(peer_script), workload, *options, "--mode"]
    return result, {
        mode: run_workload([*command, mode], MALLOC_ENVIRONMENT) for mode in modes
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--binary", default="target/release/detr-train")
    parser.add_argument(
        "--data", default="coco", help="data set directory, for `start` and `augment`"
    )
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--repeats", default="5")
    parser.add_argument("--precision", default="f32", choices=["f32", "bf16"])
    parser.add_argument(
        "--compile", action="store_true", help="also time torch.compile"
    )
    args = parser.parse_args()

    print("| case | peer | ours, ms | peer's | speed-up | ours, GB | peer's |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for case_or_group in args.cases or CASE_GROUPS:
        for case in CASE_GROUPS.get(case_or_group, [case_or_group]):
            result, peer_results = compare_case(case, args)
            for peer_name, peer in peer_results.items():
                print(
                    f"| {case} | {peer_name} | {1e3 * result.seconds:.4g} "
                    f"| {1e3 * peer.seconds:.5g} | {peer.seconds / result.seconds:.2f}x "
                    f"| {result.peak_gigabytes:.2f} | {peer.peak_gigabytes:.2f} |",
                    flush=True,
                )
    if not args.cases:
        command = [*get_script_command("coco_scale.py"), "--binary", args.binary]
        print(run(command).output)


if __name__ == "__main__":
    main()
