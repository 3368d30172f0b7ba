"""DETR's matcher and loss in PyTorch, with the same operations as the authors' code."""

from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional
from torchvision import ops


class Target(NamedTuple):
    """One image's `classes` `[objects]` and `boxes` `[objects, 4]`, as (cx, cy, w, h)."""

    classes: Tensor
    boxes: Tensor


class Matches(NamedTuple):
    """Indices of the matched pairs. `target_indices` counts across the whole batch."""

    image_indices: Tensor
    query_indices: Tensor
    target_indices: Tensor


def to_corners(boxes: Tensor) -> Tensor:
    """Converts `[..., 4]` boxes from (cx, cy, w, h) to (x0, y0, x1, y1)."""
    centres, half_sizes = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centres - half_sizes, centres + half_sizes], -1)


@torch.no_grad()
def solve_assignments(
    logits: Tensor, boxes: Tensor, targets: list[Target]
) -> list[Tensor]:
    """Returns the query indices and then the target indices of each image, in one list.

    `logits` is `[batch, queries, classes + 1]` and `boxes` is `[batch, queries, 4]`. As in
    the authors' code, one cost matrix covers all queries and all targets of the batch.
    """
    target_classes, target_boxes = (torch.cat(field) for field in zip(*targets))
    predicted_boxes = boxes.flatten(0, 1)
    costs = 5 * torch.cdist(predicted_boxes, target_boxes, p=1)
    costs -= logits.flatten(0, 1).softmax(-1)[:, target_classes]
    costs -= 2 * ops.generalized_box_iou(
        to_corners(predicted_boxes), to_corners(target_boxes)
    )
    target_counts = [len(target.classes) for target in targets]
    blocks = costs.view(*boxes.shape[:2], -1).cpu().split(target_counts, -1)
    assignments = [linear_sum_assignment(block[i]) for i, block in enumerate(blocks)]
    return [torch.as_tensor(indices) for pair in assignments for indices in pair]


def match_queries(logits: Tensor, boxes: Tensor, targets: list[Target]) -> Matches:
    """Requires the same number of objects in every image, and fewer than the queries."""
    assignments = solve_assignments(logits, boxes, targets)
    object_count = len(targets[0].classes)
    image_indices = torch.arange(len(targets)).repeat_interleave(object_count)
    target_indices = torch.cat(assignments[1::2]) + image_indices * object_count
    return Matches(image_indices, torch.cat(assignments[0::2]), target_indices)


def compute_detection_loss(
    logits: Tensor, boxes: Tensor, targets: list[Target]
) -> Tensor:
    """Returns the weighted sum of one layer's cross-entropy, L1 and GIoU losses."""
    image_indices, query_indices, target_indices = match_queries(logits, boxes, targets)
    matched_classes, target_boxes = (
        torch.cat(field)[target_indices] for field in zip(*targets)
    )
    no_object_class = logits.shape[-1] - 1
    target_classes = torch.full(logits.shape[:2], no_object_class)
    target_classes[image_indices, query_indices] = matched_classes
    class_weights = torch.cat([torch.ones(no_object_class), torch.tensor([0.1])])
    class_loss = functional.cross_entropy(
        logits.flatten(0, 1), target_classes.flatten(), class_weights
    )
    predicted_boxes = boxes[image_indices, query_indices]
    giou_loss = ops.generalized_box_iou_loss(
        to_corners(predicted_boxes), to_corners(target_boxes), "sum"
    )
    l1_loss = (predicted_boxes - target_boxes).abs().sum()
    loss: Tensor = class_loss + (5 * l1_loss + 2 * giou_loss) / len(target_indices)
    return loss


def compute_mask_loss(logits: Tensor, target_masks: Tensor) -> Tensor:
    """Returns the focal plus the Dice loss.

    `logits` is `[objects, h, w]` and is resized to `target_masks`, `[objects, H, W]`.
    """
    size = target_masks.shape[1:]
    logits = functional.interpolate(logits[:, None], size, mode="bilinear").flatten(1)
    target_masks = target_masks.flatten(1)
    probabilities = logits.sigmoid()
    numerator = 2 * (probabilities * target_masks).sum(1) + 1
    dice_loss = 1 - numerator / ((probabilities + target_masks).sum(1) + 1)
    loss: Tensor = (
        ops.sigmoid_focal_loss(logits, target_masks).mean() + dice_loss.mean()
    )
    return loss
