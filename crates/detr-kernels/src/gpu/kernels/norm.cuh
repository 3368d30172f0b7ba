// Layer norm and group norm. Statistics are f32, and parameter gradients are added atomically.
#pragma once
#include "common.cuh"

// `output` is y in the forward pass, and dx in the backward pass. `statistics` has a pair for each normalised set.
struct NormOperands {
    Tensor output, x, weight, bias, dy;
    Vector<2>* statistics;
    float *weight_gradient, *bias_gradient;
    ColumnReduction columns;
    double epsilon;
};

// A warp takes one row. `statistics` holds its mean and its inverse standard deviation.
struct LayerNorm : NormOperands {
    template <int N> DEVICE Vector<N> load_normalised(unsigned row, unsigned column, Vector<2> row_statistics) const {
        Vector<N> values = x.load<N>(row * columns.row_length + column);
        FOR_EACH_VALUE(i) values[i] = (values[i] - row_statistics[0]) * row_statistics[1];
        return values;
    }

    template <int N> DEVICE void run_forward() const {
        unsigned length = columns.row_length;
        FOR_EACH_WARP(row, columns.row_count) {
            float sum = 0.0f, square_sum = 0.0f;
            FOR_EACH_LANE(column, length) {
                Vector<N> values = x.load<N>(row * length + column);
                FOR_EACH_VALUE(i) sum += values[i];
            }
            Vector<2> row_statistics = {sum_lanes(sum) / (N * length), 1.0f};
            FOR_EACH_LANE(column, length) {
                Vector<N> centred = load_normalised<N>(row, column, row_statistics);
                FOR_EACH_VALUE(i) square_sum += centred[i] * centred[i];
            }
            row_statistics[1] = rsqrtf(sum_lanes(square_sum) / (N * length) + (float)epsilon);
            if (threadIdx.x % WARP_SIZE == 0) statistics[row] = row_statistics;
            FOR_EACH_LANE(column, length) {
                Vector<N> values = load_normalised<N>(row, column, row_statistics), weights = weight.load<N>(column), biases = bias.load<N>(column);
                FOR_EACH_VALUE(i) values[i] = values[i] * weights[i] + biases[i];
                output.store<N>(row * length + column, values);
            }
        }
    }

    template <int N> DEVICE void run_backward() const {
        unsigned length = columns.row_length;
        FOR_EACH_WARP(row, columns.row_count) {
            Vector<2> row_statistics = statistics[row];
            float sum = 0.0f, dot = 0.0f;
            FOR_EACH_LANE(column, length) {
                Vector<N> values = load_normalised<N>(row, column, row_statistics), gradients = dy.load<N>(row * length + column), weights = weight.load<N>(column);
                FOR_EACH_VALUE(i) sum += gradients[i] * weights[i], dot += gradients[i] * weights[i] * values[i];
            }
            float mean = sum_lanes(sum) / (N * length), projection = sum_lanes(dot) / (N * length);
            FOR_EACH_LANE(column, length) {
                Vector<N> values = load_normalised<N>(row, column, row_statistics), gradients = dy.load<N>(row * length + column), weights = weight.load<N>(column);
                FOR_EACH_VALUE(i) gradients[i] = (gradients[i] * weights[i] - mean - values[i] * projection) * row_statistics[1];
                output.store<N>(row * length + column, gradients);
            }
        }
        columns.run<N, 2>(
            [&](unsigned, unsigned row, unsigned column, Vector<N>* sums) {
                Vector<N> values = load_normalised<N>(row, column, statistics[row]), gradients = dy.load<N>(row * length + column);
                FOR_EACH_VALUE(i) sums[0][i] += gradients[i] * values[i], sums[1][i] += gradients[i];
            },
            [&](unsigned, unsigned channel, const float* totals) {
                if (weight_gradient) atomicAdd(weight_gradient + channel, totals[0]);
                if (bias_gradient) atomicAdd(bias_gradient + channel, totals[1]);
            });
    }
};
VECTOR_KERNEL(layer_norm, LayerNorm, run_forward)
VECTOR_KERNEL(layer_norm_backward, LayerNorm, run_backward)

// Group norm with an optional ReLU, over [images, pixels, channels]. Each pass is a reduction and then a map.
//
// `statistics` holds each group's mean and mean square, after subtracting the group's first value,
// which avoids cancellation in the variance. `gradient_means` holds the means of g and of g times
// the normalised input, where g is the gradient of that input. Both start at zero.
struct GroupNorm : NormOperands {
    Vector<2>* gradient_means;
    Count group_count, group_size, has_relu;

    DEVICE unsigned get_group(unsigned image, unsigned channel) const { return image * (unsigned)group_count + channel / (unsigned)group_size; }

    DEVICE float load_shift(unsigned image, unsigned channel) const {
        return x.load<1>(image * columns.row_count * group_count * group_size + channel - channel % (unsigned)group_size)[0];
    }

    DEVICE void add_means(Vector<2>* means, unsigned image, unsigned channel, float first_sum, float second_sum) const {
        Vector<2>& group_means = means[get_group(image, channel)];
        float value_count = columns.row_count * group_size;
        atomicAdd(&group_means[0], first_sum / value_count), atomicAdd(&group_means[1], second_sum / value_count);
    }

    template <int N> struct Normalised {
        Vector<N> values, inverse_deviations, outputs;
    };

    template <int N> DEVICE Normalised<N> normalise(unsigned image, unsigned index, unsigned column) const {
        Normalised<N> result = {x.load<N>(index), {}, {}};
        Vector<N> weights = weight.load<N>(column), biases = bias.load<N>(column);
        FOR_EACH_VALUE(i) {
            Vector<2> means = statistics[get_group(image, N * column + i)];
            result.inverse_deviations[i] = rsqrtf(fmaxf(means[1] - means[0] * means[0], 0.0f) + (float)epsilon);
            result.values[i] = (result.values[i] - load_shift(image, N * column + i) - means[0]) * result.inverse_deviations[i];
            result.outputs[i] = fmaf(result.values[i], weights[i], biases[i]);
        }
        return result;
    }

    template <int N> DEVICE void run_statistics() const {
        columns.run<N, 2>(
            [&](unsigned image, unsigned row, unsigned column, Vector<N>* sums) {
                Vector<N> values = x.load<N>(row * columns.row_length + column);
                FOR_EACH_VALUE(i) {
                    float shifted = values[i] - load_shift(image, N * column + i);
                    sums[0][i] += shifted, sums[1][i] += shifted * shifted;
                }
            },
            [&](unsigned image, unsigned channel, const float* totals) { add_means(statistics, image, channel, totals[0], totals[1]); });
    }

    template <int N> DEVICE void run_forward() const {
        unsigned length = columns.row_length, image_length = columns.row_count * length;
        FOR_EACH_THREAD(index, columns.matrix_count * image_length) {
            Vector<N> outputs = normalise<N>(index / image_length, index, index % length).outputs;
            FOR_EACH_VALUE(i) if (has_relu && outputs[i] < 0.0f) outputs[i] = 0.0f;
            output.store<N>(index, outputs);
        }
    }

    template <int N> DEVICE void run_gradient_sums() const {
        columns.run<N, 2>(
            [&](unsigned image, unsigned row, unsigned column, Vector<N>* sums) {
                unsigned index = row * columns.row_length + column;
                Normalised<N> normalised = normalise<N>(image, index, column);
                Vector<N> gradients = dy.load<N>(index);
                FOR_EACH_VALUE(i) if (!has_relu || normalised.outputs[i] > 0.0f) sums[0][i] += gradients[i], sums[1][i] += gradients[i] * normalised.values[i];
            },
            [&](unsigned image, unsigned channel, const float* totals) {
                if (bias_gradient) atomicAdd(bias_gradient + channel, totals[0]);
                if (weight_gradient) atomicAdd(weight_gradient + channel, totals[1]);
                float channel_weight = weight.load<1>(channel)[0];
                add_means(gradient_means, image, channel, totals[0] * channel_weight, totals[1] * channel_weight);
            });
    }

    template <int N> DEVICE void run_backward() const {
        unsigned length = columns.row_length, image_length = columns.row_count * length;
        FOR_EACH_THREAD(index, columns.matrix_count * image_length) {
            unsigned image = index / image_length, column = index % length;
            Normalised<N> normalised = normalise<N>(image, index, column);
            Vector<N> gradients = dy.load<N>(index), weights = weight.load<N>(column);
            FOR_EACH_VALUE(i) {
                Vector<2> means = gradient_means[get_group(image, N * column + i)];
                float gradient = !has_relu || normalised.outputs[i] > 0.0f ? gradients[i] * weights[i] : 0.0f;
                gradients[i] = (gradient - means[0] - normalised.values[i] * means[1]) * normalised.inverse_deviations[i];
            }
            output.store<N>(index, gradients);
        }
    }
};
VECTOR_KERNEL(group_norm_statistics, GroupNorm, run_statistics)
VECTOR_KERNEL(group_norm, GroupNorm, run_forward)
VECTOR_KERNEL(group_norm_gradient_sums, GroupNorm, run_gradient_sums)
VECTOR_KERNEL(group_norm_backward, GroupNorm, run_backward)
