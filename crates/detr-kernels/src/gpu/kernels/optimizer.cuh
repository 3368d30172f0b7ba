// Updates of all parameters in one launch. A block takes one chunk of one parameter.
#pragma once
#include "common.cuh"

template <class Chunk> struct ChunkTable {
    const Chunk* chunks;
    Count chunk_count;
};
#define FOR_EACH_CHUNK_VALUE(index, chunk) _Pragma("unroll 4") for (unsigned index = threadIdx.x; index < (unsigned)chunk.length; index += BLOCK_SIZE)

struct AdamWChunk {
    float *weight, *mean, *square;
    const float* gradient;
    double rate;
    Count length;
};

// `square_sums` has a value for each warp of each chunk. They are added in a fixed order, so that
// ranks with equal gradients compute equal norms, and their weights stay equal.
struct AdamW : ChunkTable<AdamWChunk> {
    float *square_sums, *norm;
    double gradient_scale, max_norm, beta1, beta2, correction1, correction2, epsilon, weight_decay;

    DEVICE void run_square_sums() const {
        FOR_EACH_BLOCK(chunk_index, chunk_count) {
            AdamWChunk chunk = chunks[chunk_index];
            float sum = 0.0f;
            FOR_EACH_CHUNK_VALUE(index, chunk) sum += chunk.gradient[index] * chunk.gradient[index];
            sum = sum_lanes(sum);
            if (threadIdx.x % WARP_SIZE == 0) square_sums[(chunk_index * BLOCK_SIZE + threadIdx.x) / WARP_SIZE] = sum;
        }
    }

    // Needs exactly one block.
    DEVICE void run_norm() const {
        __shared__ float warp_sums[BLOCK_SIZE / WARP_SIZE];
        float sum = 0.0f;
        _Pragma("unroll 8") FOR_EACH_THREAD(index, chunk_count * (BLOCK_SIZE / WARP_SIZE)) sum += square_sums[index];
        warp_sums[threadIdx.x / WARP_SIZE] = sum_lanes(sum);
        __syncthreads();
        sum = sum_lanes<BLOCK_SIZE / WARP_SIZE>(warp_sums[threadIdx.x % (BLOCK_SIZE / WARP_SIZE)]);
        if (threadIdx.x == 0) *norm = sqrtf(sum) * gradient_scale;
    }

    // Clips by `norm`, and changes nothing if that is not finite.
    DEVICE void run_update() const {
        if (!(*norm < INFINITY)) return;
        float scale = gradient_scale * (max_norm > 0.0 ? fmin(1.0, max_norm / (*norm + 1e-6)) : 1.0);
        float decay1 = beta1, decay2 = beta2, step1 = 1.0 - beta1, step2 = 1.0 - beta2, unbias = 1.0 / sqrt(correction2), offset = epsilon;
        FOR_EACH_BLOCK(chunk_index, chunk_count) {
            AdamWChunk chunk = chunks[chunk_index];
            float rate = chunk.rate / correction1, decay = 1.0 - chunk.rate * weight_decay;
            FOR_EACH_CHUNK_VALUE(index, chunk) {
                float gradient = chunk.gradient[index] * scale, weight = chunk.weight[index];
                float mean = decay1 * chunk.mean[index] + step1 * gradient, square = decay2 * chunk.square[index] + step2 * gradient * gradient;
                chunk.mean[index] = mean, chunk.square[index] = square;
                chunk.weight[index] = weight * decay - rate * mean / (sqrtf(square) * unbias + offset);
            }
        }
    }
};
KERNEL(gradient_square_sums, AdamW, run_square_sums)
KERNEL(gradient_norm, AdamW, run_norm)
KERNEL(adamw, AdamW, run_update)

struct AverageChunk {
    float* average;
    const float* latest;
    double fraction;
    Count length;
};

// average += fraction * (latest - average)
struct MovingAverage : ChunkTable<AverageChunk> {
    DEVICE void run() const {
        FOR_EACH_BLOCK(chunk_index, chunk_count) {
            AverageChunk chunk = chunks[chunk_index];
            FOR_EACH_CHUNK_VALUE(index, chunk) chunk.average[index] += (float)chunk.fraction * (chunk.latest[index] - chunk.average[index]);
        }
    }
};
KERNEL(update_averages, MovingAverage, run)
