// Products of 16-token tiles on the tensor cores, for attention.
//
// In the fragment layouts of the PTX manual, lane (group, thread) = (lane / 4, lane % 4) holds rows
// {group, group + 8} and columns {2 * thread, 2 * thread + 1} of each 16x8 accumulator. The order of
// a head's channels is free, so they are permuted to give each lane WIDTH / 4 consecutive channels,
// which is one vector load or store.
#pragma once
#include "common.cuh"

#define LANE_GROUP (int)(threadIdx.x % WARP_SIZE / 4)
#define GROUP_THREAD (int)(threadIdx.x % 4)

typedef Array<unsigned, 4> FragmentA;
typedef Array<unsigned, 2> FragmentB;
typedef Vector<4> Accumulator;

// Before compute capability 8.0 these instructions are missing, and only the f32 kernels are launched.
#ifdef __CUDACC__
#if __CUDA_ARCH__ >= 800
#define MMA(shape_and_types, c, a, b)                                                                        \
    asm volatile("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"\
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#else
#define MMA(shape_and_types, c, a, b) __trap()
#endif
DEVICE void mma_bf16(Accumulator& c, FragmentA a, FragmentB b) { MMA("m16n8k16.row.col.f32.bf16.bf16.f32", c, a, b); }
DEVICE void mma_tf32(Accumulator& c, FragmentA a, FragmentB b) { MMA("m16n8k8.row.col.f32.tf32.tf32.f32", c, a, b); }

DEVICE unsigned transpose_8x8(unsigned fragment) {
    unsigned transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(fragment));
    return transposed;
}

DEVICE float compute_exp2(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// mma_tf32 in full f32, on any GPU.
static __device__ __noinline__ Accumulator mma_f32(Accumulator c, FragmentA a, FragmentB b) {
    auto read_lane = [](unsigned bits, int lane) { return __uint_as_float(__shfl_sync(0xffffffffu, bits, lane)); };
    UNROLL for (int k = 0; k < 8; k++) {
        float rows[2], columns[2];
        UNROLL for (int i = 0; i < 2; i++) {
            rows[i] = read_lane(a[i + k / 4 * 2], 4 * LANE_GROUP + k % 4);
            columns[i] = read_lane(b[k / 4], 4 * (2 * GROUP_THREAD + i) + k % 4);
        }
        UNROLL for (int i = 0; i < 4; i++) c[i] += rows[i / 2] * columns[i % 2];
    }
    return c;
}
#endif

enum class Math { bf16, tf32, f32 };

// A 16x16 tile: element [half][i] is at row LANE_GROUP + 8 * (i / 2), column 8 * half + 2 * GROUP_THREAD + i % 2.
typedef Accumulator Scores[2];

// One head of one image, in a tensor of [batch, token_count, head_count * WIDTH].
template <Math MATH, int WIDTH> struct Head {
    char* data;
    int token_count, token_bytes;

    DEVICE Head(Tensor tensor, int image, int head, int head_count, int tokens) : token_count(tokens) {
        constexpr int HEAD_BYTES = WIDTH * (MATH == Math::bf16 ? 2 : 4);
        token_bytes = head_count * HEAD_BYTES;
        data = tensor.get_data<char>() + (size_t)image * tokens * token_bytes + head * HEAD_BYTES;
    }

    // Tokens past the end repeat the last one. Callers give them zero weight.
    template <class Part> DEVICE Part& get_part(int token, int index) const { return ((Part*)(data + (size_t)min(token, token_count - 1) * token_bytes))[index]; }
};

// 16 tokens of a head, in f32 or TF32.
template <Math MATH, int WIDTH> struct Tile {
    typedef Vector<WIDTH / 4> Row;
    typedef Vector<WIDTH / 8> HalfRow;
    Row rows[2];
    // The same tokens in the layout of a B operand. The compiler removes whichever layout is unused.
    HalfRow transposed[2][2];

    DEVICE Tile(const Head<MATH, WIDTH>& head, int first) {
        UNROLL for (int half = 0; half < 2; half++) {
            rows[half] = head.template get_part<Row>(first + LANE_GROUP + 8 * half, GROUP_THREAD);
            UNROLL for (int i = 0; i < 2; i++) transposed[half][i] = head.template get_part<HalfRow>(first + 8 * half + 2 * GROUP_THREAD + i, LANE_GROUP);
        }
    }

    // The tensor cores truncate to TF32, so adding half a unit first rounds to nearest.
    static DEVICE unsigned round(float value) { return __float_as_uint(value) + (MATH == Math::tf32 && fabsf(value) < INFINITY ? 0x1000u : 0u); }

    static DEVICE void multiply(Accumulator& c, float a0, float a1, float a2, float a3, float b0, float b1) {
        FragmentA a = {round(a0), round(a1), round(a2), round(a3)};
        FragmentB b = {round(b0), round(b1)};
        if constexpr (MATH == Math::tf32) mma_tf32(c, a, b);
        else c = mma_f32(c, a, b);
    }

    // scores += this * other^T
    DEVICE void multiply_transposed(Scores& scores, const Tile& other) const {
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int k = 0; k < WIDTH / 4; k += 2)
                multiply(scores[half], rows[0][k], rows[1][k], rows[0][k + 1], rows[1][k + 1], other.rows[half][k], other.rows[half][k + 1]);
    }

    // sums += weights * this
    DEVICE void accumulate(Accumulator (&sums)[WIDTH / 8], const Scores& weights) const {
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int j = 0; j < WIDTH / 8; j++)
                multiply(sums[j], weights[half][0], weights[half][2], weights[half][1], weights[half][3], transposed[half][0][j], transposed[half][1][j]);
    }

    // This lane's part of the dot product of row LANE_GROUP + 8 * half.
    DEVICE float compute_dot(const Tile& other, int half) const {
        float sum = 0.0f;
        UNROLL for (int j = 0; j < WIDTH / 4; j++) sum += rows[half][j] * other.rows[half][j];
        return sum;
    }

    static DEVICE void store_row(const Head<MATH, WIDTH>& head, int token, const Accumulator (&sums)[WIDTH / 8], int half, float scale) {
        Row row;
        UNROLL for (int j = 0; j < WIDTH / 4; j++) row[j] = sums[j % (WIDTH / 8)][2 * half + j / (WIDTH / 8)] * scale;
        head.template get_part<Row>(token, GROUP_THREAD) = row;
    }
};

// The same in bf16.
template <int WIDTH> struct Tile<Math::bf16, WIDTH> {
    typedef Array<unsigned, WIDTH / 8> Row;
    Row rows[2];

    DEVICE Tile(const Head<Math::bf16, WIDTH>& head, int first) {
        UNROLL for (int half = 0; half < 2; half++) rows[half] = head.template get_part<Row>(first + LANE_GROUP + 8 * half, GROUP_THREAD);
    }

    DEVICE void multiply_transposed(Scores& scores, const Tile& other) const {
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int k = 0; k < WIDTH / 8; k += 2)
                mma_bf16(scores[half], {rows[0][k], rows[1][k], rows[0][k + 1], rows[1][k + 1]}, {other.rows[half][k], other.rows[half][k + 1]});
    }

    DEVICE void accumulate(Accumulator (&sums)[WIDTH / 8], const Scores& weights) const {
        FragmentA a;
        UNROLL for (int i = 0; i < 4; i++) a[i] = pack_bf16(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
        UNROLL for (int j = 0; j < WIDTH / 8; j++) mma_bf16(sums[j], a, {transpose_8x8(rows[0][j]), transpose_8x8(rows[1][j])});
    }

    DEVICE float compute_dot(const Tile& other, int half) const {
        float sum = 0.0f;
        UNROLL for (int j = 0; j < WIDTH / 4; j++) sum += unpack_bf16(rows[half][j / 2], j % 2) * unpack_bf16(other.rows[half][j / 2], j % 2);
        return sum;
    }

    static DEVICE void store_row(const Head<Math::bf16, WIDTH>& head, int token, const Accumulator (&sums)[WIDTH / 8], int half, float scale) {
        Row row;
        UNROLL for (int j = 0; j < WIDTH / 8; j++) row[j] = pack_bf16(sums[j][2 * half] * scale, sums[j][2 * half + 1] * scale);
        head.template get_part<Row>(token, GROUP_THREAD) = row;
    }
};
