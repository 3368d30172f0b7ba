// Multi-scale deformable attention. A warp takes one head of one query, and its lanes take the channels.
#pragma once
#include "common.cuh"

// The linear interpolation at one coordinate, with zero weights outside the `length` unpadded tokens.
struct AxisInterpolation {
    int indices[2];
    float weights[2], slopes[2];

    DEVICE AxisInterpolation(float coordinate, int length) {
        float lower = floorf(coordinate), fraction = coordinate - lower;
        int first = (int)fminf(fmaxf(lower, -2.0f), (float)length);
        UNROLL for (int i = 0; i < 2; i++) {
            indices[i] = max(min(first + i, length - 1), 0);
            float is_inside = indices[i] == first + i ? 1.0f : 0.0f;
            weights[i] = is_inside * (i == 0 ? 1.0f - fraction : fraction);
            slopes[i] = i == 0 ? -is_inside : is_inside;
        }
    }
};

// The gradients of the values and the references are added atomically.
struct DeformableAttention {
    struct Grid {
        Count start, row_stride, width, height;
    };
    Tensor y, values, offsets, logits;
    const float* references;
    const Grid* grids;  // [batch_size, level_count]
    Count batch_size, query_count, token_count, head_count, head_width, level_count, point_count, reference_width;
    double box_offset_scale;
    Tensor dy, offset_gradient, logit_gradient;
    float *value_gradient, *reference_gradient;

    struct Sample {
        size_t index, corners[4];  // `corners` are the indices of the head's first channel.
        float weight;
        Vector<2> lengths, offset, units;
        AxisInterpolation horizontal, vertical;
    };

    // Calls `visit` with each sample of `row`, which counts the heads of all queries.
    template <class Visit> DEVICE void visit_samples(unsigned row, Visit visit) const {
        unsigned query = row / (unsigned)head_count, head = row % (unsigned)head_count, image = query / (unsigned)query_count;
        unsigned sample_count = level_count * point_count;
        size_t index = (size_t)row * sample_count;
        float maximum = -INFINITY, denominator = 0.0f;
        for (unsigned i = 0; i < sample_count; i++) maximum = fmaxf(maximum, logits.load<1>(index + i)[0]);
        for (unsigned i = 0; i < sample_count; i++) denominator += expf(logits.load<1>(index + i)[0] - maximum);
        const float* reference = references + query * reference_width;
        for (unsigned level = 0; level < level_count; level++) {
            Grid grid = grids[image * level_count + level];
            Vector<2> lengths = {(float)grid.width, (float)grid.height}, units = {1.0f, 1.0f};
            if (reference_width == 4) UNROLL for (int axis = 0; axis < 2; axis++) units[axis] = reference[2 + axis] * (float)box_offset_scale * lengths[axis];
            for (unsigned point = 0; point < point_count; point++, index++) {
                Vector<2> offset = {offsets.load<1>(2 * index)[0], offsets.load<1>(2 * index + 1)[0]};
                auto interpolate = [&](int axis) { return AxisInterpolation(reference[axis] * lengths[axis] - 0.5f + offset[axis] * units[axis], (int)lengths[axis]); };
                Sample sample = {index, {}, expf(logits.load<1>(index)[0] - maximum) / denominator, lengths, offset, units, interpolate(0), interpolate(1)};
                UNROLL for (int i = 0; i < 4; i++) {
                    Count token = image * token_count + grid.start + sample.vertical.indices[i / 2] * grid.row_stride + sample.horizontal.indices[i % 2];
                    sample.corners[i] = (token * head_count + head) * head_width;
                }
                visit(sample);
            }
        }
    }

    DEVICE void run_forward() const {
        FOR_EACH_WARP(row, batch_size * query_count * head_count) FOR_EACH_LANE(channel, head_width) {
            Vector<1> sum = {};
            visit_samples(row, [&](const Sample& sample) {
                UNROLL for (int i = 0; i < 4; i++)
                    sum[0] += sample.weight * sample.vertical.weights[i / 2] * sample.horizontal.weights[i % 2] * values.load<1>(sample.corners[i] + channel)[0];
            });
            y.store<1>(row * head_width + channel, sum);
        }
    }

    DEVICE void run_backward() const {
        FOR_EACH_WARP(row, batch_size * query_count * head_count) {
            // The softmax's backward pass needs the weighted mean of the weights' gradients, which is dy . y.
            float mean_gradient = 0.0f;
            FOR_EACH_LANE(channel, head_width) mean_gradient += dy.load<1>(row * head_width + channel)[0] * y.load<1>(row * head_width + channel)[0];
            mean_gradient = sum_lanes(mean_gradient);
            Vector<4> reference_sums = {};
            bool is_first_lane = threadIdx.x % WARP_SIZE == 0;
            visit_samples(row, [&](const Sample& sample) {
                float weight_gradient = 0.0f;
                Vector<2> location_gradient = {};
                FOR_EACH_LANE(channel, head_width) {
                    float gradient = dy.load<1>(row * head_width + channel)[0];
                    UNROLL for (int i = 0; i < 4; i++) {
                        float product = gradient * values.load<1>(sample.corners[i] + channel)[0];
                        float x_weight = sample.horizontal.weights[i % 2], y_weight = sample.vertical.weights[i / 2];
                        weight_gradient += product * x_weight * y_weight;
                        location_gradient[0] += product * sample.horizontal.slopes[i % 2] * y_weight;
                        location_gradient[1] += product * x_weight * sample.vertical.slopes[i / 2];
                        if (value_gradient && x_weight * y_weight != 0.0f)
                            atomicAdd(value_gradient + sample.corners[i] + channel, gradient * sample.weight * x_weight * y_weight);
                    }
                }
                weight_gradient = sum_lanes(weight_gradient);
                if (is_first_lane) logit_gradient.store<1>(sample.index, Vector<1>{sample.weight * (weight_gradient - mean_gradient)});
                UNROLL for (int axis = 0; axis < 2; axis++) {
                    float gradient = sample.weight * sum_lanes(location_gradient[axis]);
                    if (is_first_lane) offset_gradient.store<1>(2 * sample.index + axis, Vector<1>{gradient * sample.units[axis]});
                    reference_sums[axis] += gradient * sample.lengths[axis];
                    reference_sums[2 + axis] += gradient * sample.lengths[axis] * sample.offset[axis] * (float)box_offset_scale;
                }
            });
            UNROLL for (int i = 0; i < 4; i++)
                if (is_first_lane && reference_gradient && i < reference_width) atomicAdd(reference_gradient + row / (unsigned)head_count * reference_width + i, reference_sums[i]);
        }
    }
};
KERNEL(deformable_attention, DeformableAttention, run_forward)
KERNEL(deformable_attention_backward, DeformableAttention, run_backward)
