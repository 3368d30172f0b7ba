// Epilogues, conversions and activations.
#pragma once
#include "common.cuh"

// y = relu(dropout(x + bias) + skip). `bias` repeats every `bias_length` vectors, and y may be x.
struct Epilogue {
    Tensor y, x, bias, skip;
    Count length, bias_length, has_relu;
    Dropout dropout;

    template <int N> DEVICE void run() const {
        FOR_EACH_THREAD(index, length) {
            Vector<N> values = x.load<N>(index), biases = bias.load_or_zero<N>(index % (unsigned)bias_length), skips = skip.load_or_zero<N>(index);
            FOR_EACH_VALUE(i) {
                values[i] = (values[i] + biases[i]) * dropout.get_factor(N * index + i) + skips[i];
                if (has_relu && values[i] < 0.0f) values[i] = 0.0f;
            }
            y.store<N>(index, values);
        }
    }
};
VECTOR_KERNEL(epilogue, Epilogue, run)

// dx = dy through the ReLU that produced y, and through the dropout. Adds the column sums of dx to `bias_gradient`.
struct EpilogueBackward {
    Tensor dx, dy, y;
    float* bias_gradient;
    ColumnReduction columns;
    Dropout dropout;

    template <int N> DEVICE Vector<N> compute_gradient(unsigned index) const {
        Vector<N> gradients = dy.load<N>(index), outputs = y.load_or_zero<N>(index);
        FOR_EACH_VALUE(i) gradients[i] = y && !(outputs[i] > 0.0f) ? 0.0f : gradients[i] * dropout.get_factor(N * index + i);
        if (dx) dx.store<N>(index, gradients);
        return gradients;
    }

    template <int N> DEVICE void run() const { FOR_EACH_THREAD(index, columns.row_count * columns.row_length) compute_gradient<N>(index); }

    template <int N> DEVICE void run_with_sums() const {
        columns.run<N, 1>(
            [&](unsigned, unsigned row, unsigned column, Vector<N>* sums) {
                Vector<N> gradients = compute_gradient<N>(row * (unsigned)columns.row_length + column);
                FOR_EACH_VALUE(i) sums[0][i] += gradients[i];
            },
            [&](unsigned, unsigned channel, const float* totals) { atomicAdd(bias_gradient + channel, totals[0]); });
    }
};
VECTOR_KERNEL(epilogue_backward, EpilogueBackward, run)
VECTOR_KERNEL(epilogue_backward_with_sums, EpilogueBackward, run_with_sums)

// output[row] = input[row] * row_scales[row], in the output's dtype, truncated or zero-padded to its row length.
struct Conversion {
    Tensor output, input;
    const float* row_scales;
    Count output_row_length, input_row_length, length;

    template <int N> DEVICE void convert_vector(unsigned index) const {
        unsigned row = index / (unsigned)output_row_length, column = index % (unsigned)output_row_length;
        Vector<N> values = column < input_row_length ? input.load<N>(row * input_row_length + column) : Vector<N>{};
        if (row_scales) FOR_EACH_VALUE(i) values[i] *= row_scales[row];
        output.store<N>(index, values);
    }

    template <int N> DEVICE void run() const { FOR_EACH_THREAD(index, length) convert_vector<N>(index); }
};
VECTOR_KERNEL(convert, Conversion, run)

// Many conversions in one launch. A block takes one chunk.
struct ConversionTable {
    struct Chunk {
        Conversion conversion;
        Count vector_width, start, end;
    };
    const Chunk* chunks;
    Count chunk_count;

    DEVICE void run() const {
        FOR_EACH_BLOCK(chunk_index, chunk_count) {
            Chunk chunk = chunks[chunk_index];
            for (unsigned index = chunk.start + threadIdx.x; index < chunk.end; index += BLOCK_SIZE)
                chunk.vector_width == 8 ? chunk.conversion.convert_vector<8>(index) : chunk.conversion.convert_vector<1>(index);
        }
    }
};
KERNEL(convert_table, ConversionTable, run)

// Forward: output = sigmoid(input). Backward: output is the gradient, given dy and the sigmoid as `input`.
struct Sigmoid {
    float* output;
    const float *input, *dy;
    Count length;

    DEVICE void run() const {
        FOR_EACH_THREAD(index, length) output[index] = dy ? dy[index] * input[index] * (1.0f - input[index]) : compute_sigmoid(input[index]);
    }
};
KERNEL(sigmoid, Sigmoid, run)

// Forward: output = x * gate(x), for GELU or SiLU. Backward: output is the gradient, given dy.
struct Activation {
    Tensor output, x, dy;
    Count length, is_gelu;

    template <int N> DEVICE void run() const {
        FOR_EACH_THREAD(index, length) {
            Vector<N> values = x.load<N>(index), gradients = dy.load_or_zero<N>(index);
            FOR_EACH_VALUE(i) {
                float value = values[i], gate = is_gelu ? 0.5f * erfcf(-0.70710678f * value) : compute_sigmoid(value);
                if (dy) values[i] = gradients[i] * (gate + value * (is_gelu ? 0.39894228f * expf(-0.5f * value * value) : gate * (1.0f - gate)));
                else values[i] = value * gate;
            }
            output.store<N>(index, values);
        }
    }
};
VECTOR_KERNEL(activation, Activation, run)
