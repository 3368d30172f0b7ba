"""Writes random models of DETR's descendants, with transformers' outputs and gradients.

python benches/peers/descendants.py DIR
DETR_DESCENDANTS=DIR cargo test --workspace --test suite -- --ignored transformers
python benches/peers/descendants.py DIR --check-exports
"""

import argparse
import copy
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

LIBRARY: Any = transformers
CLASS_COUNT = 7
# The (height, width) of each image of the padded batch.
IMAGE_SIZES = [(96, 160), (128, 100)]
SQUARE_BATCH_SIZES = [(72, 96), (96, 60)]

COMMON_OPTIONS = {"backbone": "resnet18", "use_pretrained_backbone": False}
DEFORMABLE_OPTIONS = COMMON_OPTIONS | {
    "auxiliary_loss": True,
    "class_cost": 2,
    "d_model": 96,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 6,
    "encoder_ffn_dim": 80,
    "decoder_ffn_dim": 80,
    "encoder_n_points": 3,
    "decoder_n_points": 2,
    "num_queries": 21,
    "two_stage_num_proposals": 23,
}
VIT_OPTIONS = {"hidden_size": 48, "num_attention_heads": 3, "num_hidden_layers": 4}
RF_DETR_BACKBONE = VIT_OPTIONS | {
    "model_type": "rf_detr_dinov2",
    "out_indices": [1, 3, 4],
    "mlp_ratio": 3,
    "patch_size": 8,
    "image_size": 120,
}
RF_DETR_OPTIONS = {
    "d_model": 64,
    "c2f_num_blocks": 2,
    "decoder_layers": 2,
    "decoder_ffn_dim": 80,
    "decoder_self_attention_heads": 2,
    "decoder_cross_attention_heads": 4,
    "decoder_n_points": 3,
    "num_queries": 11,
    "group_detr": 3,
}
# Each model's name, class prefix and options.
MODELS: list[tuple[str, str, dict[str, Any]]] = [
    ("conditional-detr", "ConditionalDetr", COMMON_OPTIONS),
    ("dab-detr", "DabDetr", COMMON_OPTIONS),
    ("deformable-detr", "DeformableDetr", DEFORMABLE_OPTIONS),
    (
        "deformable-detr+refinement",
        "DeformableDetr",
        DEFORMABLE_OPTIONS | {"with_box_refine": True, "num_feature_levels": 5},
    ),
    (
        "deformable-detr+two-stage",
        "DeformableDetr",
        DEFORMABLE_OPTIONS | {"with_box_refine": True, "two_stage": True},
    ),
    (
        "rf-detr",
        "RfDetr",
        RF_DETR_OPTIONS | {"backbone_config": RF_DETR_BACKBONE | {"num_windows": 2}},
    ),
    (
        "rf-detr+one-window",
        "RfDetr",
        RF_DETR_OPTIONS | {"backbone_config": RF_DETR_BACKBONE | {"num_windows": 1}},
    ),
]


def randomise_parameters(model: Any) -> None:
    """Overwrites every tensor, since a zero bias or an identity norm could mask a bug."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1:
            is_table = "embeddings" in name and "projection" not in name
            std = 1 if is_table else tensor[0].numel() ** -0.5
            # Larger attention logits keep the queries from collapsing to one vector.
            is_query_or_key = re.search(r"\.(q|k)_|query_(con|pos_)|key_", name)
            tensor.normal_(0, (1.5 if is_query_or_key else 0.7) * std)
        elif name.endswith(("running_var", "weight", "lambda1")) and tensor.numel() > 1:
            tensor.uniform_(0.6, 1.4)
        else:
            tensor.normal_(0, 2 if "sampling_offsets" in name else 0.05)


def generate_batch(sizes: list[tuple[int, int]]) -> dict[str, Tensor]:
    """Returns random images with their targets, and the padded batch of those images."""
    height, width = map(max, zip(*sizes))
    batch = {
        "pixels": torch.zeros(len(sizes), 3, height, width),
        "pixel_mask": torch.zeros(len(sizes), height, width, dtype=torch.long),
    }
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    for index, (height, width) in enumerate(sizes):
        image = torch.randint(256, (height, width, 3), dtype=torch.uint8)
        normalised = (image / 255 - mean) / std
        batch["pixels"][index, :, :height, :width] = normalised.permute(2, 0, 1)
        batch["pixel_mask"][index, :height, :width] = 1
        batch |= {
            f"image.{index}": image,
            f"labels.{index}": torch.randint(CLASS_COUNT, (3 + index,)),
            f"boxes.{index}": 0.2 + 0.4 * torch.rand(3 + index, 4),
        }
    return batch


def save_results(directory: Path, results: dict[str, Tensor]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.detach().contiguous() for name, tensor in results.items()}
    save_file(tensors, directory / "results.safetensors")


def write_detector(directory: Path, prefix: str, options: dict[str, Any]) -> None:
    """Saves a random model, one batch, and its outputs in f64.

    The subdirectory `gradients` has a copy of the model whose parameters are their gradients.
    """
    config = getattr(LIBRARY, f"{prefix}Config")
    model_class = getattr(LIBRARY, f"{prefix}ForObjectDetection")
    model = model_class(config(num_labels=CLASS_COUNT, dropout=0.0, **options))
    if options.get("with_box_refine") and not options.get("two_stage"):
        # The authors give each layer its own class head here too, but transformers ties them.
        model.class_embed = torch.nn.ModuleList(map(copy.deepcopy, model.class_embed))
    randomise_parameters(model)
    window_count = options.get("backbone_config", {}).get("num_windows", 1)
    # Both of the layouts in which transformers can save RF-DETR are covered.
    layout = {"save_original_format": prefix != "RfDetr" or window_count > 1}
    model.save_pretrained(directory, **layout)
    results = generate_batch(SQUARE_BATCH_SIZES if window_count > 1 else IMAGE_SIZES)
    if prefix == "RfDetr":
        processor = LIBRARY.RfDetrImageProcessor(size={"height": 48, "width": 48})
        processor.save_pretrained(directory)
        inputs = processor(results["image.0"].permute(2, 0, 1), return_tensors="pt")
        results["processed"] = inputs["pixel_values"].permute(0, 2, 3, 1)
    # DAB-DETR creates its position encodings and initial queries in f32 for any model dtype.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    batch = results["pixels"].double(), results["pixel_mask"]
    outputs = model.double().eval()(*batch)
    results |= {key: outputs[key].float() for key in ["logits", "pred_boxes"]}
    labels = [
        {
            "class_labels": results[f"labels.{index}"],
            "boxes": results[f"boxes.{index}"].double(),
        }
        for index in range(2)
    ]
    # RF-DETR decodes its other groups of queries only in training.
    loss = model.train(prefix == "RfDetr")(*batch, labels=labels).loss
    loss.backward()
    save_results(directory, results | {"loss": loss.float()})
    for parameter in model.parameters():
        has_gradient = parameter.grad is not None
        parameter.data = parameter.grad if has_gradient else 0 * parameter.data
    model.float().save_pretrained(directory / "gradients", **layout)


def write_features(directory: Path, model: Any) -> None:
    """Saves one image, and the feature maps that the backbone `model` computes from it."""
    results = generate_batch([(98, 154)] * 2)
    maps = model.eval()(results["pixels"]).feature_maps
    features = {f"features.{i}": x.permute(0, 2, 3, 1) for i, x in enumerate(maps)}
    save_results(directory, results | features)


def write_backbones(root: Path) -> None:
    for name in ["dinov2-small", "dinov2-with-registers-small"]:
        load = LIBRARY.AutoBackbone.from_pretrained
        write_features(root / name, load(f"facebook/{name}", out_indices=[3, 11]))
    options = VIT_OPTIONS | {"use_swiglu_ffn": True, "out_indices": [2, 4]}
    model = LIBRARY.Dinov2Backbone(LIBRARY.Dinov2Config(image_size=70, **options))
    randomise_parameters(model)
    model.save_pretrained(root / "swiglu")
    write_features(root / "swiglu", model)


def check_exports(root: Path) -> None:
    """Checks that the exports that the Rust test wrote give the outputs of their sources."""
    for name, prefix, _ in MODELS:
        if prefix not in ["DeformableDetr", "RfDetr"]:
            continue
        model, report = LIBRARY.AutoModelForObjectDetection.from_pretrained(
            root / name / "export", output_loading_info=True
        )
        assert not any(report.values()), (name, report)
        getattr(LIBRARY, f"{prefix}ImageProcessor").from_pretrained(
            root / name / "export"
        )
        stored = load_file(root / name / "results.safetensors")
        outputs = model(stored["pixels"], stored["pixel_mask"])
        for key in ["logits", "pred_boxes"]:
            error = (outputs[key] - stored[key]).abs().max().item()
            print(f"{name}, {key}: {error:.1e}")
            assert error < 1e-3, name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--check-exports", action="store_true")
    args = parser.parse_args()
    if args.check_exports:
        check_exports(args.directory)
        return
    torch.manual_seed(0)
    for name, prefix, options in MODELS:
        write_detector(args.directory / name, prefix, options)
    write_backbones(args.directory)


if __name__ == "__main__":
    main()
