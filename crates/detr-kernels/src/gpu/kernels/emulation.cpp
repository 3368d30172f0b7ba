// Runs the kernels on the host, one block at a time, with a fibre for each thread. The warp-wide
// instructions are implemented from their fragment layouts in the PTX manual.

// The fortified longjmp refuses to switch stacks.
#undef _FORTIFY_SOURCE

#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <ucontext.h>
#include <utility>

#define DEVICE inline
#define __shared__ static thread_local
#define KERNEL(name, Parameters, ...) \
    static const bool name##_is_registered = register_kernel<Parameters>(#name, [](const Parameters& parameters) { parameters.__VA_ARGS__(); });

using std::max, std::min;

static thread_local struct {
    unsigned x;
} threadIdx, blockIdx, gridDim;

template <class To, class From> static To cast_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}
static float __uint_as_float(unsigned bits) { return cast_bits<float>(bits); }
static unsigned __float_as_uint(float value) { return cast_bits<unsigned>(value); }
static float rsqrtf(float value) { return 1.0f / std::sqrt(value); }
static float compute_exp2(float exponent) { return std::exp2(exponent); }
static void atomicAdd(float* sum, float value) { *sum += value; }

// Rounds to nearest, with ties to even.
static unsigned round_to_bf16(float value) {
    unsigned bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}
static unsigned pack_bf16(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }

struct Kernel {
    size_t parameter_bytes;
    std::function<void(const void*)> run;
};
static std::map<std::string, Kernel> kernels;

template <class Parameters> static bool register_kernel(const char* name, void (*run)(const Parameters&)) {
    return kernels.emplace(name, Kernel{sizeof(Parameters), [=](const void* words) { run(*(const Parameters*)words); }}).second;
}

static float __shfl_xor_sync(unsigned lane_mask, float value, int offset);
static void __syncthreads();

#include "common.cuh"

enum class State { exchanging, at_barrier, finished };
typedef unsigned WarpRegisters[WARP_SIZE][6];

// setcontext makes a system call, so it only starts a fibre, and _longjmp does all later switches.
struct Fibre {
    jmp_buf context;
    bool has_started = false;
    State state;
    unsigned exchange_count;
    char stack[1 << 16];
};

static thread_local struct {
    jmp_buf scheduler;
    std::unique_ptr<Fibre[]> fibres{new Fibre[BLOCK_SIZE]};
    // Exchanges alternate between two buffers, so a lane that runs ahead overwrites nothing.
    WarpRegisters registers[2];
    std::function<void()> run_kernel;
} block;

static void suspend_fibre(State state) {
    Fibre& fibre = block.fibres[threadIdx.x];
    fibre.state = state;
    if (!_setjmp(fibre.context)) _longjmp(block.scheduler, 1);
}

static void run_fibre() {
    for (;;) block.run_kernel(), suspend_fibre(State::finished);
}

static void resume_fibre(Fibre& fibre) {
    if (_setjmp(block.scheduler)) return;
    if (std::exchange(fibre.has_started, true)) _longjmp(fibre.context, 1);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {fibre.stack, 0, sizeof fibre.stack}, start.uc_link = nullptr;
    makecontext(&start, run_fibre, 0);
    setcontext(&start);
}

// Publishes this lane's registers, and returns those of all lanes.
static const WarpRegisters& exchange_registers(std::initializer_list<unsigned> values) {
    WarpRegisters& registers = block.registers[block.fibres[threadIdx.x].exchange_count++ % 2];
    std::copy(values.begin(), values.end(), registers[threadIdx.x % WARP_SIZE]);
    suspend_fibre(State::exchanging);
    return registers;
}

static void __syncthreads() { suspend_fibre(State::at_barrier); }

static float __shfl_xor_sync(unsigned, float value, int offset) {
    return __uint_as_float(exchange_registers({__float_as_uint(value)})[threadIdx.x % WARP_SIZE ^ offset][0]);
}

// c += a * b, where each register holds PACKING values that `decode` extracts.
template <int PACKING, class Decode> static void multiply_fragments(Vector<4>& c, Array<unsigned, 4> a, Array<unsigned, 2> b, Decode decode) {
    const WarpRegisters& registers = exchange_registers({a[0], a[1], a[2], a[3], b[0], b[1]});
    for (int i = 0, lane = threadIdx.x % WARP_SIZE; i < 4; i++)
        for (int k = 0; k < 8 * PACKING; k++) {
            int thread = k / PACKING % 4, half = k / PACKING / 4;
            c[i] += decode(registers[lane / 4 * 4 + thread][i / 2 + 2 * half], k % PACKING) *
                    decode(registers[(lane % 4 * 2 + i % 2) * 4 + thread][4 + half], k % PACKING);
        }
}

static void mma_bf16(Vector<4>& c, Array<unsigned, 4> a, Array<unsigned, 2> b) { multiply_fragments<2>(c, a, b, unpack_bf16); }

static void mma_tf32(Vector<4>& c, Array<unsigned, 4> a, Array<unsigned, 2> b) {
    multiply_fragments<1>(c, a, b, [](unsigned bits, int) { return __uint_as_float(bits & ~0x1fffu); });
}

static Vector<4> mma_f32(Vector<4> c, Array<unsigned, 4> a, Array<unsigned, 2> b) {
    multiply_fragments<1>(c, a, b, [](unsigned bits, int) { return __uint_as_float(bits); });
    return c;
}

static unsigned transpose_8x8(unsigned fragment) {
    const WarpRegisters& registers = exchange_registers({fragment});
    int row = threadIdx.x % WARP_SIZE / 4, column = threadIdx.x % 4 * 2;
    auto get_element = [&](int source_row) { return registers[source_row * 4 + row / 2][0] >> row % 2 * 16 & 0xffffu; };
    return get_element(column) | get_element(column + 1) << 16;
}

#include "kernels.cu"

// Runs each warp up to its next barrier in turn. Returns false if threads diverge at an exchange or
// a barrier, which would hang a GPU.
static bool run_block() {
    for (unsigned thread = 0; thread < BLOCK_SIZE; thread++) block.fibres[thread].exchange_count = 0;
    do {
        for (unsigned first = 0; first < BLOCK_SIZE; first += WARP_SIZE) {
            do {
                for (threadIdx.x = first; threadIdx.x < first + WARP_SIZE; threadIdx.x++) {
                    resume_fibre(block.fibres[threadIdx.x]);
                    if (block.fibres[threadIdx.x].state != block.fibres[first].state) return false;
                }
            } while (block.fibres[first].state == State::exchanging);
            if (block.fibres[first].state != block.fibres[0].state) return false;
        }
    } while (block.fibres[0].state == State::at_barrier);
    return true;
}

// Returns null on success, and otherwise a message.
extern "C" const char* detr_launch_kernel(const char* name, unsigned block_count, const uint64_t* words, size_t word_count) {
    auto kernel = kernels.find(name);
    if (kernel == kernels.end()) return "no such kernel";
    if (kernel->second.parameter_bytes != sizeof *words * word_count) return "wrong parameter count";
    block.run_kernel = [&] { kernel->second.run(words); };
    gridDim.x = block_count;
    for (blockIdx.x = 0; blockIdx.x < block_count; blockIdx.x++) {
        if (run_block()) continue;
        block.fibres.reset(new Fibre[BLOCK_SIZE]);
        return "threads diverged at an exchange or a barrier";
    }
    return nullptr;
}
