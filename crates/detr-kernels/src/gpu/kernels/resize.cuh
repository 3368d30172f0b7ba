// The mask head's resizes. Backward passes gather, so they need no atomics.
#pragma once
#include "convolution.cuh"

// y[query] = upsample_nearest(x[query]) + shared[image_indices[query]], on [maps, height, width, pixel_length] vectors.
struct AddUpsampled {
    Tensor y, x, shared;
    const unsigned* image_indices;
    Count query_count, batch_size, input_height, input_width, height, width, pixel_length;

    template <int N> DEVICE void run_forward() const {
        unsigned length = pixel_length, map_length = height * width * length;
        FOR_EACH_THREAD(index, query_count * map_length) {
            Pixel pixel(index / length, height, width);
            unsigned row = pixel.y * (unsigned)input_height / (unsigned)height, column = pixel.x * (unsigned)input_width / (unsigned)width;
            Vector<N> values = x.load<N>(((pixel.image * input_height + row) * input_width + column) * length + index % length);
            Vector<N> addends = shared.load<N>((size_t)image_indices[pixel.image] * map_length + index % map_length);
            FOR_EACH_VALUE(i) values[i] += addends[i];
            y.store<N>(index, values);
        }
    }

    // The first output coordinate whose source is at least `input`.
    static DEVICE unsigned find_first_output(unsigned input, unsigned input_length, unsigned output_length) {
        return (input * output_length + input_length - 1) / input_length;
    }

    // Reads the gradient from `y`, and writes the gradients to `x` and `shared`.
    template <int N> DEVICE void run_backward() const {
        unsigned length = pixel_length, map_length = height * width * length;
        if (x) FOR_EACH_THREAD(index, query_count * input_height * input_width * length) {
            Pixel pixel(index / length, input_height, input_width);
            unsigned row_end = find_first_output(pixel.y + 1, input_height, height), column_end = find_first_output(pixel.x + 1, input_width, width);
            Vector<N> sums = {};
            for (unsigned row = find_first_output(pixel.y, input_height, height); row < row_end; row++)
                for (unsigned column = find_first_output(pixel.x, input_width, width); column < column_end; column++) {
                    Vector<N> gradients = y.load<N>(((pixel.image * height + row) * width + column) * length + index % length);
                    FOR_EACH_VALUE(i) sums[i] += gradients[i];
                }
            x.store<N>(index, sums);
        }
        if (shared) FOR_EACH_THREAD(index, batch_size * map_length) {
            Vector<N> sums = {};
            for (unsigned query = 0; query < query_count; query++) {
                if (image_indices[query] != index / map_length) continue;
                Vector<N> gradients = y.load<N>((size_t)query * map_length + index % map_length);
                FOR_EACH_VALUE(i) sums[i] += gradients[i];
            }
            shared.store<N>(index, sums);
        }
    }
};
VECTOR_KERNEL(add_upsampled, AddUpsampled, run_forward)
VECTOR_KERNEL(add_upsampled_backward, AddUpsampled, run_backward)

// output[map] = R input[map] C^T for sparse matrices R and C: a bilinear resize, or its transpose.
struct SeparableResize {
    // Compressed sparse rows: row i has the entries from offsets[i] to offsets[i + 1].
    struct SparseMatrix {
        const unsigned *offsets, *indices;
        const float* weights;
        Count output_length, input_length;
    };
    float* output;
    const float* input;
    SparseMatrix rows, columns;
    Count map_count;

    DEVICE void run() const {
        FOR_EACH_THREAD(index, map_count * rows.output_length * columns.output_length) {
            Pixel pixel(index, rows.output_length, columns.output_length);
            float sum = 0.0f;
            for (unsigned row = rows.offsets[pixel.y]; row < rows.offsets[pixel.y + 1]; row++) {
                const float* line = input + (pixel.image * rows.input_length + rows.indices[row]) * columns.input_length;
                for (unsigned column = columns.offsets[pixel.x]; column < columns.offsets[pixel.x + 1]; column++)
                    sum += rows.weights[row] * columns.weights[column] * line[columns.indices[column]];
            }
            output[index] = sum;
        }
    }
};
KERNEL(resize_separable, SeparableResize, run)
