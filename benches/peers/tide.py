"""Compares the error types of `detr-train eval` with those of tidecv.

python benches/peers/tide.py ANNOTATIONS RESULTS [--min-score 0.3] [--masks]
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from processes import run
from tidecv import TIDE, datasets

ERROR_NAMES = {
    "Cls": "classification",
    "Loc": "localization",
    "Both": "both",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}
RELATIVE_TOLERANCE = 0.02


class PeerMetrics(NamedTuple):
    """tidecv's results for one error type. The gains are in percent."""

    error_count: int
    # Averaged over the classes that have objects, as COCO's AP50 is.
    gain: float
    # As tidecv prints it: a class with detections but no objects has an AP of 0.
    printed_gain: float


def run_tidecv(annotations: str, results: str, mode: str) -> dict[str, PeerMetrics]:
    """Returns tidecv's metrics by the name of the error type in our JSON."""
    evaluation = TIDE().evaluate(
        datasets.COCO(annotations), datasets.COCOResult(results), mode=mode
    )
    object_counts = evaluation.ap_data.get_gt_positives()
    classes = [class_id for class_id, count in object_counts.items() if count > 0]

    def compute_ap50(ap_data: Any) -> float:
        return statistics.fmean(ap_data.objs[class_id].get_ap() for class_id in classes)

    def compute_gain(error_type: type) -> float:
        fixed = evaluation.fix_errors(lambda error: isinstance(error, error_type))
        # tidecv also clamps a negative gain, which the order of tied scores can cause.
        return max(0.0, compute_ap50(fixed) - compute_ap50(evaluation.ap_data))

    printed_gains = evaluation.fix_main_errors()
    return {
        ERROR_NAMES[error_type.short_name]: PeerMetrics(
            len(errors), compute_gain(error_type), printed_gains[error_type]
        )
        for error_type, errors in evaluation.error_dict.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="a COCO annotation file")
    parser.add_argument("results", help="a COCO result file")
    parser.add_argument("--binary", default="target/release/detr-train")
    parser.add_argument("--min-score", type=float, default=-math.inf)
    parser.add_argument("--masks", action="store_true", help="compare masks, not boxes")
    args = parser.parse_args()
    key, mode = ("segm", TIDE.MASK) if args.masks else ("bbox", TIDE.BOX)
    detections = json.loads(Path(args.results).read_text())
    accepted = [entry for entry in detections if entry["score"] >= args.min_score]
    with tempfile.TemporaryDirectory() as directory_name:
        results = Path(directory_name) / "results.json"
        results.write_text(json.dumps(accepted))
        arguments = ["eval", "--data", args.annotations, "--predictions", str(results)]
        actual = json.loads(run([args.binary, *arguments, "--json"]).output)[key]
        expected = run_tidecv(args.annotations, str(results), mode)

    print(
        "| Type | Count | tidecv | Gain | tidecv, same classes | tidecv, as printed |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    mismatches = []
    for name, peer in expected.items():
        count = actual["errors"][name]["count"]
        gain = 100 * actual["errors"][name]["ap50_gain"]
        print(
            f"| {name} | {count} | {peer.error_count} "
            f"| {gain:.3f} | {peer.gain:.3f} | {peer.printed_gain:.3f} |"
        )
        pairs = [(count, peer.error_count), (gain, peer.gain)]
        if not all(
            math.isclose(*pair, rel_tol=RELATIVE_TOLERANCE, abs_tol=1e-9)
            for pair in pairs
        ):
            mismatches.append(name)
    if mismatches:
        sys.exit(f"over {RELATIVE_TOLERANCE:.0%} from tidecv: {', '.join(mismatches)}")


if __name__ == "__main__":
    main()
