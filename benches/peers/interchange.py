"""Tests weight export to and import from PyTorch, by comparing detections in one image.

python benches/peers/interchange.py IMAGE [--weights RUN]
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from processes import run
from safetensors.torch import load_file
from torch import Tensor

RELEASED_WEIGHTS = "facebook/detr-resnet-50"
# Regex substitutions from the Hub's parameter names to those of the authors' checkpoints.
NAME_SUBSTITUTIONS = [
    ("model.backbone.conv_encoder.model", "backbone.0.body"),
    (r"model\.(en|de)coder", r"transformer.\1coder"),
    ("model.input_projection", "input_proj"),
    ("model.query_position_embeddings", "query_embed"),
    ("class_labels_classifier", "class_embed"),
    ("bbox_predictor", "bbox_embed"),
    ("self_attn_layer_norm", "norm1"),
    ("encoder_attn_layer_norm", "norm2"),
    (r"(encoder.layers.\d).final_layer_norm", r"\1.norm2"),
    ("final_layer_norm", "norm3"),
    ("encoder_attn", "multihead_attn"),
    ("layernorm", "norm"),
    (r"\.fc", ".linear"),
]


def convert_to_authors_layout(hub_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames the parameters, and concatenates the query, key and value projections."""
    state = {}
    for name, tensor in hub_state.items():
        if re.search("[kv]_proj|num_batches", name):
            continue
        if "q_proj" in name:
            keys = [name.replace("q_proj", f"{letter}_proj") for letter in "qkv"]
            tensor = torch.cat([hub_state[key] for key in keys])
            name = name.replace("q_proj.", "in_proj_")
        for pattern, replacement in NAME_SUBSTITUTIONS:
            name = re.sub(pattern, replacement, name)
        state[name] = tensor
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("--weights", default=RELEASED_WEIGHTS)
    parser.add_argument("--binary", default="target/release/detr-train")
    args = parser.parse_args()

    def detect_objects(weights: str | Path, image_path: Path) -> Any:
        options = ["--weights", str(weights), "--threshold", "0", "--json"]
        output = run([args.binary, "predict", str(image_path), *options]).output
        return json.loads(output)[0]["detections"]

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        run([args.binary, "export", "--weights", args.weights, "--out", directory_name])
        library: Any = transformers
        config = json.loads((directory / "config.json").read_text())
        model_class = getattr(library, config["architectures"][0])
        model, loading_info = model_class.from_pretrained(
            directory_name, output_loading_info=True
        )
        assert not any(loading_info.values()), loading_info
        processor = library.AutoImageProcessor.from_pretrained(directory_name)
        # At the model's input size, neither implementation resizes the image.
        side, image_path = processor.size["shortest_edge"], directory / "square.png"
        Image.open(args.image).convert("RGB").resize((side, side)).save(image_path)
        with torch.no_grad():
            inputs = processor(Image.open(image_path), return_tensors="pt")
            logits = model(**inputs).logits
        log_scores = logits[0].log_softmax(-1)[:, :-1].amax(-1)
        expected = log_scores.sort(descending=True).values
        detections = detect_objects(args.weights, image_path)
        actual = torch.tensor([detection["score"] for detection in detections]).log()
        max_difference = (actual - expected).abs().max()
        print(f"exported: log-probabilities differ by {max_difference:.1e} at most")
        assert max_difference < 2e-3

        model.save_pretrained(directory / "saved")
        processor.save_pretrained(directory / "saved")
        assert detect_objects(directory / "saved", image_path) == detections
        print("saved by transformers: identical detections")

        state = convert_to_authors_layout(
            load_file(hf_hub_download(RELEASED_WEIGHTS, "model.safetensors"))
        )
        parameter = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.AdamW([parameter])
        parameter.grad = torch.ones(3)
        optimizer.step()
        checkpoint = {
            "model": state,
            "optimizer": optimizer.state_dict(),
            "args": argparse.Namespace(nheads=8),
        }
        released_detections = detect_objects(RELEASED_WEIGHTS, image_path)
        for is_zip in (True, False):
            path = directory / "detr.pth"
            torch.save(checkpoint, path, _use_new_zipfile_serialization=is_zip)
            assert detect_objects(path, image_path) == released_detections
        print("the authors' layout, in both torch.save formats: identical detections")


if __name__ == "__main__":
    main()
