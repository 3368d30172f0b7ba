// Types and helpers that all kernels share.
//
// A kernel is a struct of its parameters with a method that runs it. The host passes that struct as
// 8-byte words, and a null pointer disables its part of the operation. Blocks have BLOCK_SIZE
// threads, and kernels loop over the grid, so any block count is correct.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <math.h>
#define DEVICE __device__ __forceinline__
#define KERNEL(name, Parameters, ...) \
    extern "C" __global__ void __launch_bounds__(BLOCK_SIZE) name(const Parameters parameters) { parameters.__VA_ARGS__(); }

// Rounds two values to the nearest bf16.
DEVICE unsigned pack_bf16(float low, float high) {
    __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (unsigned)pair.y << 16;
}
#endif

// Defines name_x8, which processes vectors of 8 values, and name_x1 for rows of any other length.
// Their lengths and indices count vectors, and are below 2^31.
#define VECTOR_KERNEL(name, Parameters, method) \
    KERNEL(name##_x1, Parameters, method<1>)    \
    KERNEL(name##_x8, Parameters, method<8>)

typedef long long Count;

constexpr unsigned BLOCK_SIZE = 256, WARP_SIZE = 32;

#define UNROLL _Pragma("unroll")
#define THREAD_INDEX (blockIdx.x * BLOCK_SIZE + threadIdx.x)
#define THREAD_COUNT (gridDim.x * BLOCK_SIZE)
#define FOR_EACH_THREAD(index, count) for (unsigned index = THREAD_INDEX; index < (unsigned)(count); index += THREAD_COUNT)
#define FOR_EACH_WARP(index, count) \
    for (unsigned index = THREAD_INDEX / WARP_SIZE; index < (unsigned)(count); index += THREAD_COUNT / WARP_SIZE)
#define FOR_EACH_LANE(index, count) for (unsigned index = threadIdx.x % WARP_SIZE; index < (unsigned)(count); index += WARP_SIZE)
#define FOR_EACH_BLOCK(index, count) for (unsigned index = blockIdx.x; index < (unsigned)(count); index += gridDim.x)
#define FOR_EACH_VALUE(i) UNROLL for (int i = 0; i < N; i++)

// Aligned, so that a copy is a vector load or store.
template <class T, int LENGTH> struct alignas(sizeof(T) * LENGTH < 16 ? sizeof(T) * LENGTH : 16) Array {
    T values[LENGTH];
    DEVICE T& operator[](int index) { return values[index]; }
    DEVICE const T& operator[](int index) const { return values[index]; }
};
template <int N> using Vector = Array<float, N>;

DEVICE float unpack_bf16(unsigned pair, int index) { return __uint_as_float(index == 0 ? pair << 16 : pair & 0xffff0000u); }

// A contiguous f32 or bf16 tensor: its 16-byte aligned address, with bit 0 set for bf16.
struct Tensor {
    unsigned long long tagged_address;
    typedef Array<unsigned, 4> Words;

    DEVICE explicit operator bool() const { return tagged_address != 0; }
    DEVICE bool is_bf16() const { return tagged_address & 1; }
    template <class T> DEVICE T* get_data() const { return (T*)(tagged_address & ~1ull); }

    template <int N> DEVICE Vector<N> load(size_t index) const {
        Vector<N> vector;
        if constexpr (N == 1) {
            vector[0] = is_bf16() ? unpack_bf16(get_data<unsigned short>()[index], 0) : get_data<float>()[index];
        } else {
            // No branch surrounds the first load, so the loads of several tensors overlap.
            const Words* words = get_data<Words>() + (is_bf16() ? index : 2 * index);
            Words first = words[0], second = {};
            if (!is_bf16()) second = words[1];
            FOR_EACH_VALUE(i) vector[i] = is_bf16() ? unpack_bf16(first[i / 2], i % 2) : __uint_as_float(i < 4 ? first[i % 4] : second[i % 4]);
        }
        return vector;
    }

    template <int N> DEVICE Vector<N> load_or_zero(size_t index) const { return *this ? load<N>(index) : Vector<N>{}; }

    template <int N> DEVICE void store(size_t index, const Vector<N>& vector) const {
        if (!is_bf16()) {
            get_data<Vector<N>>()[index] = vector;
        } else if constexpr (N == 1) {
            get_data<unsigned short>()[index] = pack_bf16(vector[0], 0.0f);
        } else {
            Words words;
            UNROLL for (int i = 0; i < 4; i++) words[i] = pack_bf16(vector[2 * i], vector[2 * i + 1]);
            get_data<Words>()[index] = words;
        }
    }
};

// The mask of cpu/dropout.rs. A value is dropped if its hash is below `threshold`.
struct Dropout {
    unsigned long long seed;
    unsigned threshold;
    float scale;

    DEVICE float get_factor(unsigned index) const {
        if (threshold == 0) return 1.0f;
        unsigned hash = (index + (unsigned)seed) * 0x9e3779b1u;
        hash = (hash ^ (hash >> 16) ^ (unsigned)(seed >> 32)) * 0x21f0aaadu;
        hash = (hash ^ (hash >> 15)) * 0x735a2d97u;
        return hash < threshold ? 0.0f : scale;
    }
};

DEVICE float compute_sigmoid(float logit) { return 1.0f / (1.0f + expf(-logit)); }

// Returns the sum over each aligned group of LANE_COUNT lanes.
template <int LANE_COUNT = WARP_SIZE> DEVICE float sum_lanes(float value) {
    UNROLL for (int offset = LANE_COUNT / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(0xffffffffu, value, offset);
    return value;
}

// Column sums of [matrix_count, row_count, row_length] vectors. A block takes up to 32 columns of
// one of `chunk_count` interleaved sets of rows.
struct ColumnReduction {
    Count matrix_count, row_count, row_length, chunk_count;

    // Calls add_terms(matrix, row, column, sums) for each vector, where `row` counts through all
    // matrices, and then add_totals(matrix, channel, totals) for each channel of each chunk.
    template <int N, int SUM_COUNT, class AddTerms, class AddTotals> DEVICE void run(AddTerms add_terms, AddTotals add_totals) const {
        __shared__ float partial_sums[SUM_COUNT][N][BLOCK_SIZE + 4];
        unsigned length = row_length, width = min(length, WARP_SIZE), height = BLOCK_SIZE / width;
        unsigned tile_count = (length + width - 1) / width, chunks = chunk_count, rows = row_count, y = threadIdx.x / width;
        FOR_EACH_BLOCK(task, matrix_count * chunks * tile_count) {
            unsigned first_column = task % tile_count * width, column = first_column + threadIdx.x % width;
            unsigned chunk = task / tile_count % chunks, matrix = task / tile_count / chunks;
            Vector<N> sums[SUM_COUNT] = {};
            if (y < height && column < length)
                for (unsigned row = chunk * height + y; row < rows; row += chunks * height) add_terms(matrix, matrix * rows + row, column, sums);
            UNROLL for (int sum = 0; sum < SUM_COUNT; sum++) FOR_EACH_VALUE(i) partial_sums[sum][i][threadIdx.x] = sums[sum][i];
            __syncthreads();
            if (unsigned x = threadIdx.x / N; x < width && first_column + x < length) {
                float totals[SUM_COUNT] = {};
                for (unsigned row = 0; row < height; row++)
                    UNROLL for (int sum = 0; sum < SUM_COUNT; sum++) totals[sum] += partial_sums[sum][threadIdx.x % N][row * width + x];
                add_totals(matrix, first_column * N + threadIdx.x, totals);
            }
            __syncthreads();
        }
    }
};
