"""DETR-R50 and its loss in PyTorch, written for speed on a GPU. It needs no download."""

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops

WIDTH, HEAD_COUNT, QUERY_COUNT, CLASS_COUNT, DROPOUT = 256, 8, 100, 91, 0.1


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(
        self,
        x: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        q, k, v = (
            t.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2)
            for t in (self.q(query), self.k(key), self.v(value))
        )
        y = functional.scaled_dot_product_attention(
            q, k, v, mask, dropout_p=DROPOUT if self.training else 0.0
        )
        return self.norm(
            x
            + functional.dropout(
                self.out(y.transpose(1, 2).flatten(2)), DROPOUT, self.training
            )
        )


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2048),
            nn.ReLU(),
            nn.Dropout(DROPOUT),
            nn.Linear(2048, WIDTH),
            nn.Dropout(DROPOUT),
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.mlp(x))


class Detr(nn.Module):
    def __init__(self, has_padding: bool) -> None:
        super().__init__()
        resnet = torchvision.models.resnet50(norm_layer=ops.FrozenBatchNorm2d)
        self.backbone = nn.Sequential(*list(resnet.children())[:-2])
        self.backbone[:5].requires_grad_(False)
        for name, buffer in self.backbone.named_buffers():
            if name.endswith("bn3.weight"):
                buffer.fill_(0.2)  # Keeps the activations of random weights finite.
        self.projection = nn.Conv2d(2048, WIDTH, 1)
        self.has_padding = has_padding
        self.register_buffer("positions", torch.rand(42 * 42, WIDTH))
        self.queries = nn.Parameter(torch.randn(QUERY_COUNT, WIDTH))
        self.encoder = nn.ModuleList(
            nn.ModuleList([Attention(), FeedForward()]) for _ in range(6)
        )
        self.decoder = nn.ModuleList(
            nn.ModuleList([Attention(), Attention(), FeedForward()]) for _ in range(6)
        )
        self.norm, self.class_head = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, CLASS_COUNT + 1),
        )
        self.box_head = nn.Sequential(
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, 4),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.projection(self.backbone(images)).flatten(2).transpose(1, 2)
        positions = self.positions[: memory.shape[1]]
        mask = (
            (positions[:, 0] < 0.8).expand(len(images), 1, 1, -1).contiguous()
            if self.has_padding
            else None
        )
        for attention, feed_forward in self.encoder:
            keys = memory + positions
            memory = feed_forward(attention(memory, keys, keys, memory, mask))
        keys, states = memory + positions, []
        x = torch.zeros(len(images), QUERY_COUNT, WIDTH, device=images.device)
        for self_attention, cross_attention, feed_forward in self.decoder:
            queries = x + self.queries
            x = self_attention(x, queries, queries, x)
            x = feed_forward(cross_attention(x, x + self.queries, keys, memory, mask))
            states.append(x)
        normalised = self.norm(torch.stack(states))
        return self.class_head(normalised).float(), self.box_head(
            normalised
        ).float().sigmoid()


def to_corners(boxes: Tensor) -> Tensor:
    return torch.cat(
        [boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1
    )


def compute_giou(a: Tensor, b: Tensor) -> Tensor:
    a_corners, b_corners = to_corners(a), to_corners(b)
    low, high = torch.minimum(a_corners, b_corners), torch.maximum(a_corners, b_corners)
    overlap, hull = (
        (low[..., 2:] - high[..., :2]).clamp(min=0),
        high[..., 2:] - low[..., :2],
    )
    intersection = overlap[..., 0] * overlap[..., 1]
    union = a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - intersection
    return intersection / union - 1 + union / (hull[..., 0] * hull[..., 1])


def compute_costs(
    logits: Tensor, boxes: Tensor, classes: Tensor, target_boxes: Tensor
) -> Tensor:
    """Returns [layers, batch, queries, objects]."""
    probability = logits.softmax(-1).gather(
        -1, classes[None, :, None].expand(*logits.shape[:3], -1)
    )
    a, b = boxes[:, :, :, None], target_boxes[None, :, None]
    return 5 * (a - b).abs().sum(-1) - 2 * compute_giou(a, b) - probability


def compute_loss(
    logits: Tensor,
    boxes: Tensor,
    classes: Tensor,
    target_boxes: Tensor,
    queries: Tensor,
    weights: Tensor,
) -> Tensor:
    labels = torch.full(logits.shape[:3], CLASS_COUNT, device=logits.device).scatter(
        2, queries, classes.expand_as(queries)
    )
    matched = boxes.gather(2, queries[..., None].expand(-1, -1, -1, 4))
    box_loss = (
        5 * (matched - target_boxes).abs().sum()
        + 2 * (1 - compute_giou(matched, target_boxes)).sum()
    )
    return (
        len(logits)
        * functional.cross_entropy(logits.flatten(0, 2), labels.flatten(), weights)
        + box_loss / classes.numel()
    )
