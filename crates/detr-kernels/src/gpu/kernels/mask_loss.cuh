// The focal and dice losses of [row_count, row_length] logits.
#pragma once
#include "common.cuh"

// `sums` has two values for each row, and starts at zero. A warp reduces one of a row's `chunk_count` interleaved chunks.
struct MaskLoss {
    float* output;
    Vector<2>* sums;
    const float *logits, *targets, *dy;
    Count row_count, row_length, chunk_count, is_dice;
    double focal_alpha;

    // Returns the focal loss of one logit, and its derivative.
    DEVICE Vector<2> compute_focal_loss(float logit, float target) const {
        float probability = compute_sigmoid(logit), error = probability * (1.0f - 2.0f * target) + target;
        float cross_entropy = fmaxf(logit, 0.0f) + log1pf(expf(-fabsf(logit))) - logit * target;
        float alpha = focal_alpha, weight = target * (2.0f * alpha - 1.0f) + 1.0f - alpha;
        float error_derivative = probability * (1.0f - probability) * (1.0f - 2.0f * target);
        return {weight * cross_entropy * error * error, weight * error * ((probability - target) * error + 2.0f * cross_entropy * error_derivative)};
    }

    DEVICE void run_sums() const {
        FOR_EACH_WARP(task, row_count * chunk_count) {
            Count row = task / chunk_count, end = (row + 1) * row_length;
            float first = 0.0f, second = 0.0f;
            for (Count index = row * row_length + task % chunk_count * WARP_SIZE + threadIdx.x % WARP_SIZE; index < end; index += chunk_count * WARP_SIZE) {
                float probability = compute_sigmoid(logits[index]);
                first += is_dice ? probability * targets[index] : compute_focal_loss(logits[index], targets[index])[0];
                second += probability + targets[index];
            }
            first = sum_lanes(first), second = sum_lanes(second);
            if (threadIdx.x % WARP_SIZE == 0) atomicAdd(&sums[row][0], first), atomicAdd(&sums[row][1], second);
        }
    }

    // Writes each row's loss to `output`.
    DEVICE void run_forward() const {
        FOR_EACH_THREAD(row, row_count) output[row] = is_dice ? 1.0f - (2.0f * sums[row][0] + 1.0f) / (sums[row][1] + 1.0f) : sums[row][0] / row_length;
    }

    // Writes the logits' gradient to `output`.
    DEVICE void run_backward() const {
        FOR_EACH_THREAD(index, row_count * row_length) {
            unsigned row = index / (unsigned)row_length;
            float probability = compute_sigmoid(logits[index]), numerator = 2.0f * sums[row][0] + 1.0f, denominator = sums[row][1] + 1.0f;
            output[index] = dy[row] * (is_dice ? (numerator / denominator - 2.0f * targets[index]) / denominator * probability * (1.0f - probability)
                                               : compute_focal_loss(logits[index], targets[index])[1] / row_length);
        }
    }
};
KERNEL(mask_loss_sums, MaskLoss, run_sums)
KERNEL(mask_loss, MaskLoss, run_forward)
KERNEL(mask_loss_backward, MaskLoss, run_backward)
