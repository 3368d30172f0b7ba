"""The models of `detr-train bench`, in PyTorch."""

from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional


def load_detector(weights: str | None, overrides: list[str]) -> Any:
    """Returns DETR with the paper's dropout and frozen backbone stages.

    Without `weights`, the model is randomly initialised and configured by `overrides`,
    the `KEY=VALUE` arguments of `--set`.
    """
    library: Any = transformers
    dropout = {"attention_dropout": 0.1, "activation_dropout": 0.1}
    if weights:
        model = library.DetrForObjectDetection.from_pretrained(weights, **dropout)
    else:
        options = dict(override.rsplit(".", 1)[-1].split("=") for override in overrides)
        config = library.DetrConfig(
            backbone=f"resnet{options.get('depth', 50)}",
            use_pretrained_backbone=False,
            dilation=options.get("dilated") == "true",
            num_queries=int(options.get("queries", 100)),
            num_labels=91,
            **dropout,
        )
        model = library.DetrForObjectDetection(config)
    for name, parameter in model.named_parameters():
        is_trainable_stage = any(f"layer{stage}" in name for stage in (2, 3, 4))
        parameter.requires_grad = is_trainable_stage or "backbone" not in name
    return model


class AuxiliaryOutputDetr(nn.Module):
    """The detector, with predictions from every decoder layer."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector
        detector.model.decoder.config.auxiliary_loss = True

    def forward(self, pixels: Tensor, *pixel_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Returns logits and boxes, `[layers, batch, queries, classes + 1 or 4]`."""
        states = self.detector.model(pixels, *pixel_mask).intermediate_hidden_states
        boxes = self.detector.bbox_predictor(states).sigmoid()
        return self.detector.class_labels_classifier(states), boxes


class SegmentationDetr(nn.Module):
    """The paper's mask head on all queries, over a frozen detector.

    The mask head of transformers repeats the backbone's feature maps for each query
    before the adapters, which nearly doubles the computation. This one applies the
    adapters once per image, as the authors' code does.
    """

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector.requires_grad_(False)
        self.query_projection = nn.Linear(256, 256)
        self.key_projection = nn.Linear(256, 256)
        widths = [264, 264, 128, 64, 32, 16]
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 3, padding=1),
                nn.GroupNorm(8, out_channels),
                nn.ReLU(),
            )
            for in_channels, out_channels in pairwise(widths)
        )
        self.adapters = nn.ModuleList(
            nn.Conv2d(8 * width, width, 1) for width in widths[2:5]
        )
        self.output_convolution = nn.Conv2d(16, 1, 3, padding=1)
        self.feature_maps: list[Tensor] = []
        for name, module in detector.named_modules():
            if name.endswith(("layer1", "layer2", "layer3", "input_projection")):
                module.register_forward_hook(
                    lambda _, __, output: self.feature_maps.append(output)
                )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns class logits, boxes and mask logits `[batch, queries, H / 4, W / 4]`."""
        self.feature_maps = []
        outputs = self.detector(pixels)
        projected, *finer_maps = reversed(self.feature_maps)
        batch_size, _, height, width = projected.shape
        query_count = outputs.logits.shape[1]
        queries = self.query_projection(outputs.last_hidden_state)
        queries = queries.unflatten(-1, (8, 32)) / 32**0.5
        keys = self.key_projection(outputs.encoder_last_hidden_state)
        keys = keys.unflatten(-1, (8, 32))
        attention = (
            torch.einsum("bqhd,bthd->bqht", queries, keys).flatten(2).softmax(-1)
        )
        attention = attention.reshape(batch_size * query_count, 8, height, width)
        x = torch.cat([projected.repeat_interleave(query_count, 0), attention], 1)
        x = self.blocks[1](self.blocks[0](x))
        for adapter, feature_map, block in zip(
            self.adapters, finer_maps, list(self.blocks)[2:]
        ):
            x = functional.interpolate(x, feature_map.shape[2:])
            x = torch.unflatten(x, 0, (batch_size, -1))
            x = block((x + adapter(feature_map)[:, None]).flatten(0, 1))
        masks = self.output_convolution(x)[:, 0].unflatten(0, (batch_size, query_count))
        return outputs.logits, outputs.pred_boxes, masks


class AttentionBlock(nn.Module):
    """Attention and an optional FFN, each with a residual connection and a layer norm."""

    def __init__(self, has_ffn: bool) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in range(1 + has_ffn))
        ffn = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
        self.ffn = ffn if has_ffn else None

    def forward(self, x: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        x = self.norms[0](x + self.attention(query, key, value, need_weights=False)[0])
        return self.norms[1](x + self.ffn(x)) if self.ffn else x


class ShapesDetr(nn.Module):
    """The model of the recipe `shapes`, with a constant for the sine position encoding."""

    def __init__(self, token_count: int) -> None:
        super().__init__()
        self.backbone = nn.Sequential()
        for in_channels, out_channels in pairwise([3, 16, 32, 32, 64, 64]):
            stride = 1 if in_channels == out_channels else 2
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
            norm = nn.GroupNorm(8, out_channels)
            self.backbone.extend([convolution, norm, nn.ReLU(inplace=True)])
        self.projection, self.class_head = nn.Linear(64, 64), nn.Linear(64, 4)
        self.position_encoding = torch.rand(token_count, 64)
        self.query_embedding = nn.Parameter(torch.randn(10, 64))
        self.encoder = nn.ModuleList(AttentionBlock(True) for _ in range(2))
        self.self_attention = nn.ModuleList(AttentionBlock(False) for _ in range(3))
        self.cross_attention = nn.ModuleList(AttentionBlock(True) for _ in range(3))
        self.norm = nn.LayerNorm(64)
        hidden = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
        self.box_head = nn.Sequential(*hidden, nn.Linear(64, 4), nn.Sigmoid())

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns logits and boxes, each `[layers, batch, queries, 4]`."""
        memory = self.projection(self.backbone(pixels).flatten(2).transpose(1, 2))
        for layer in self.encoder:
            keys = memory + self.position_encoding
            memory = layer(memory, keys, keys, memory)
        keys = memory + self.position_encoding
        x, states = torch.zeros(len(pixels), 10, 64), []
        for self_attention, cross_attention in zip(
            self.self_attention, self.cross_attention
        ):
            queries = x + self.query_embedding
            x = self_attention(x, queries, queries, x)
            x = cross_attention(x, x + self.query_embedding, keys, memory)
            states.append(x)
        normalised = self.norm(torch.stack(states))
        return self.class_head(normalised), self.box_head(normalised)
