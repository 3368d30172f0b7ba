"""Times loading and evaluating synthetic annotations of COCO's size, against pycocotools.

Our evaluation includes the error types, and that of pycocotools does not.

python benches/peers/coco_scale.py [--times 10 --ours-only] [--task score] [--inputs DIR]
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from processes import run

# About 1% of COCO's annotations are crowds, which make the error types more expensive.
CROWD_INTERVAL = 97
TASKS = ["load", "score"]

LOAD_SCRIPT = """import sys
from pycocotools.coco import COCO
ground_truth = COCO(sys.argv[1])"""
EVAL_SCRIPT = f"""{LOAD_SCRIPT}
from pycocotools.cocoeval import COCOeval
evaluator = COCOeval(ground_truth, ground_truth.loadRes(sys.argv[2]), "bbox")
evaluator.evaluate(); evaluator.accumulate(); evaluator.summarize()
print(evaluator.stats[0])"""


def generate_object(index: int) -> tuple[int, list[float]]:
    """Returns a category id and a box `[x, y, w, h]` that depend on `index` alone."""
    rng = random.Random(index)
    bbox = [round(rng.uniform(2, maximum), 2) for maximum in (400, 280, 230, 190)]
    return 1 + int(80 * rng.random() ** 2), bbox


def generate_annotations(image_count: int, object_count: int) -> Iterator[str]:
    """Yields `object_count` COCO annotations as JSON, spread evenly over the images."""
    polygon = [round(random.uniform(0, 480), 2) for _ in range(54)]
    shared_fields = f'"segmentation": [{polygon}]'
    for index in range(object_count):
        category_id, bbox = generate_object(index)
        yield (
            f'{{"id": {index + 1}, "image_id": {index % image_count}, "bbox": {bbox}, '
            f'"category_id": {category_id}, "area": {bbox[2] * bbox[3]:.2f}, '
            f'"iscrowd": {int(index % CROWD_INTERVAL == 0)}, {shared_fields}}}'
        )


def generate_detections(image_count: int) -> Iterator[str]:
    """Yields 100 detections per image as JSON. The first 10 are jittered objects."""
    for index in range(100 * image_count):
        rank = index // image_count
        category_id, bbox = generate_object(index if rank < 10 else index + 1)
        jittered_bbox = [round(value + random.uniform(0, 8), 2) for value in bbox]
        score = random.random() / (1 + rank // 10)
        yield (
            f'{{"image_id": {index % image_count}, "category_id": {category_id}, '
            f'"bbox": {jittered_bbox}, "score": {score:.6f}}}'
        )


def write_json_array(path: Path, prefix: str, items: Iterable[str], suffix: str) -> str:
    """Streams the comma-separated `items` between `prefix` and `suffix`. Returns `path`."""
    with path.open("w") as file:
        file.write(prefix)
        file.writelines(("," if i else "") + item for i, item in enumerate(items))
        file.write(suffix)
    return str(path)


def write_annotations(path: Path, image_count: int, object_count: int) -> str:
    """Writes a COCO annotation file. Returns `path`."""
    size = {"width": 640, "height": 480}
    images = [{"id": i, "file_name": f"{i}.jpg"} | size for i in range(image_count)]
    categories = [{"id": i, "name": f"class {i}"} for i in range(1, 81)]
    header = {"info": {}, "images": images, "categories": categories}
    prefix = json.dumps(header)[:-1] + ', "annotations": ['
    annotations = generate_annotations(image_count, object_count)
    return write_json_array(path, prefix, annotations, "]}")


def format_usage(seconds: float, peak_gigabytes: float) -> str:
    return f"{seconds:.2f} s, {peak_gigabytes:.2f} GB"


def write_inputs(task: str, directory: Path, scale: int) -> tuple[list[str], list[str]]:
    """Writes the files of `task`. Returns the arguments of our command and of the peer's."""
    random.seed(0)
    if task == "load":
        path = write_annotations(
            directory / "train.json", 118_000 * scale, 860_000 * scale
        )
        return ["inspect", "--recipe", "shapes", "--data", path], [LOAD_SCRIPT, path]
    path = write_annotations(directory / "val.json", 5_000 * scale, 36_000 * scale)
    detections_path = write_json_array(
        directory / "detections.json", "[", generate_detections(5_000 * scale), "]"
    )
    arguments = ["eval", "--data", path, "--predictions", detections_path]
    return arguments, [EVAL_SCRIPT, path, detections_path]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/detr-train")
    parser.add_argument("--times", type=int, default=1, help="multiple of COCO's size")
    parser.add_argument("--ours-only", action="store_true", help="skip pycocotools")
    parser.add_argument("--task", choices=TASKS, help="run only this task")
    parser.add_argument("--inputs", type=Path, help="keep the inputs in this directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = args.inputs or Path(directory_name)
        directory.mkdir(parents=True, exist_ok=True)
        for task in [args.task] if args.task else TASKS:
            arguments, peer_arguments = write_inputs(task, directory, args.times)
            result = run([args.binary, *arguments, "--json"])
            line = f"{task}: {format_usage(result.seconds, result.peak_gigabytes)}"
            if not args.ours_only:
                peer = run([sys.executable, "-c", *peer_arguments])
                line += (
                    f"; pycocotools {format_usage(peer.seconds, peer.peak_gigabytes)}"
                )
                line += f"; {peer.seconds / result.seconds:.1f}x"
                if task == "score":
                    actual_ap = json.loads(result.output)["bbox"]["ap"]
                    expected_ap = float(peer.output.split()[-1])
                    assert abs(actual_ap - expected_ap) < 1e-6, (actual_ap, expected_ap)
            print(line, flush=True)


if __name__ == "__main__":
    main()
