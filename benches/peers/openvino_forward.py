"""The peer of `bench predict`: OpenVINO's forward pass on four images.

It excludes preprocessing and postprocessing.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy
import openvino
from timing import get_image_size, parse_arguments, run_benchmark


def convert_model(
    weights: str, input_shape: tuple[int, ...], output_path: Path
) -> None:
    """Converts the detector to OpenVINO's format, for inputs of `input_shape`."""
    import torch
    from models import load_detector

    class TupleOutputDetr(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.detector = load_detector(weights, [])

        def forward(self, pixels: torch.Tensor) -> Any:
            outputs = self.detector(pixels)
            return outputs.logits, outputs.pred_boxes

    example_input = torch.rand(input_shape)
    program = torch.export.export(TupleOutputDetr().eval(), (example_input,))
    model = openvino.convert_model(program, input=input_shape)
    openvino.save_model(model, output_path, compress_to_fp16=False)


def main() -> None:
    args = parse_arguments()
    shape = (1, 3, *get_image_size(args, (800, 1066)))
    model_path = Path(tempfile.gettempdir()) / f"detr-openvino-{shape[2]}" / "model.xml"
    if not model_path.exists():
        convert_model(args.weights, shape, model_path)
    config = {
        "PERFORMANCE_HINT": args.mode.upper(),
        "INFERENCE_PRECISION_HINT": args.precision,
        "INFERENCE_NUM_THREADS": args.threads,
    }
    queue = openvino.AsyncInferQueue(
        openvino.Core().compile_model(model_path, "CPU", config)
    )
    pixels = numpy.random.default_rng(0).standard_normal(shape, numpy.float32)

    def run_inference() -> None:
        for _ in range(4):
            queue.start_async(pixels, share_inputs=True)
        queue.wait_all()

    run_benchmark(run_inference, args.repeats)


if __name__ == "__main__":
    main()
