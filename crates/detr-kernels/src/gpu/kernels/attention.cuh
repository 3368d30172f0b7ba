// Fused attention, forward and backward.
//
// A warp owns 16 rows of one head, and iterates over tiles of 16 columns. Scores are never stored:
// the backward pass recomputes them from each query's log-sum-exp. The kernels use no atomics, so
// their results are deterministic.
#pragma once
#include "tiles.cuh"

#define FOR_EACH_SCORE(half, i) UNROLL for (int half = 0; half < 2; half++) UNROLL for (int i = 0; i < 4; i++)
#define FOR_EACH_ROW(row) UNROLL for (int row = 0; row < 2; row++)
#define FOR_EACH_TILE(first, count) _Pragma("unroll 2") for (int first = 0; first < (int)(count); first += 16)

// Tensors are [batch_size, tokens, head_count * width].
struct Attention {
    Tensor q, k, v, y, dy, dq, dk, dv;
    // [batch_size, head_count, query_count rounded up to 16]: the base-2 log-sum-exp, and the row sums of dy * y.
    float *log_sums, *deltas;
    // [batch_size, key_count rounded up to 16]: 0, or -infinity for padding and past the end.
    const float* key_biases;
    // [query_count, key_count]: non-zero where the query must not attend to the key.
    const unsigned char* mask;
    Count batch_size, head_count, query_count, key_count;
    double scale;
    Dropout dropout;

    static DEVICE int pad_to_tiles(int token_count) { return (token_count + 15) / 16 * 16; }

    // The head and the 16 rows that a warp owns.
    struct Task {
        int head_index, image, first_row;

        DEVICE Task(unsigned index, int row_count, int heads) {
            int tile_count = pad_to_tiles(row_count) / 16;
            head_index = index / tile_count, first_row = index % tile_count * 16, image = head_index / heads;
        }

        DEVICE int get_row(int half) const { return first_row + LANE_GROUP + 8 * half; }
    };

    static DEVICE int get_column(int first, int half, int i) { return first + 8 * half + 2 * GROUP_THREAD + i % 2; }

    // Loads the values of this lane's four columns of a tile, as [half][i % 2].
    static DEVICE Array<Vector<2>, 2> load_columns(const float* values, int first) {
        return {*(const Vector<2>*)(values + get_column(first, 0, 0)), *(const Vector<2>*)(values + get_column(first, 1, 0))};
    }

    DEVICE Count count_tasks(int row_count) const { return batch_size * head_count * (pad_to_tiles(row_count) / 16); }
    DEVICE const float* get_key_biases(Task task) const { return key_biases + task.image * pad_to_tiles(key_count); }
    DEVICE size_t get_query_offset(Task task) const { return (size_t)task.head_index * pad_to_tiles(query_count); }
    DEVICE float get_base2_scale() const { return scale * 1.4426950408889634; }
    DEVICE bool is_masked(int query, int key) const { return mask[min(query, (int)query_count - 1) * key_count + min(key, (int)key_count - 1)]; }

    DEVICE float get_dropout_factor(Task task, int query, int key) const {
        return dropout.get_factor((task.head_index * (unsigned)query_count + query) * (unsigned)key_count + key);
    }

    template <Math MATH, int WIDTH> DEVICE Head<MATH, WIDTH> get_head(Tensor tensor, Task task, int token_count) const {
        return {tensor, task.image, task.head_index % (int)head_count, (int)head_count, token_count};
    }

    // The masked base-2 scores of a tile whose rows are queries.
    template <class KeyTile> DEVICE void compute_scores(Scores& scores, Task task, int first, const KeyTile& queries, const KeyTile& keys, float factor) const {
        Array<Vector<2>, 2> biases = load_columns(get_key_biases(task), first);
        queries.multiply_transposed(scores, keys);
        FOR_EACH_SCORE(half, i) scores[half][i] = scores[half][i] * factor + biases[half][i % 2];
        if (mask) FOR_EACH_SCORE(half, i) if (is_masked(task.get_row(i / 2), get_column(first, half, i))) scores[half][i] = -INFINITY;
    }

    template <Math MATH, int KEY_WIDTH, int VALUE_WIDTH> DEVICE void run_forward() const {
        typedef Tile<MATH, KEY_WIDTH> KeyTile;
        typedef Tile<MATH, VALUE_WIDTH> ValueTile;
        FOR_EACH_WARP(index, count_tasks(query_count)) {
            Task task(index, query_count, head_count);
            auto key_head = get_head<MATH, KEY_WIDTH>(k, task, key_count);
            auto value_head = get_head<MATH, VALUE_WIDTH>(v, task, key_count);
            KeyTile queries(get_head<MATH, KEY_WIDTH>(q, task, query_count), task.first_row);
            Accumulator sums[VALUE_WIDTH / 8] = {};
            float factor = get_base2_scale(), maxima[2] = {-1e30f, -1e30f}, totals[2] = {};
            FOR_EACH_TILE(first, key_count) {
                ValueTile values(value_head, first);
                Scores scores = {};
                compute_scores(scores, task, first, queries, KeyTile(key_head, first), factor);
                FOR_EACH_ROW(row) {
                    float maximum = maxima[row];
                    UNROLL for (int i = 0; i < 4; i++) maximum = fmaxf(maximum, scores[i / 2][2 * row + i % 2]);
                    UNROLL for (int offset = 1; offset < 4; offset *= 2) maximum = fmaxf(maximum, __shfl_xor_sync(0xffffffffu, maximum, offset));
                    float correction = compute_exp2(maxima[row] - maximum);
                    maxima[row] = maximum, totals[row] *= correction;
                    UNROLL for (int j = 0; j < VALUE_WIDTH / 8; j++) sums[j][2 * row] *= correction, sums[j][2 * row + 1] *= correction;
                }
                FOR_EACH_SCORE(half, i) totals[i / 2] += scores[half][i] = compute_exp2(scores[half][i] - maxima[i / 2]);
                if (dropout.threshold) FOR_EACH_SCORE(half, i) scores[half][i] *= get_dropout_factor(task, task.get_row(i / 2), get_column(first, half, i));
                values.accumulate(sums, scores);
            }
            FOR_EACH_ROW(row) {
                float total = sum_lanes<4>(totals[row]);
                int query = task.get_row(row);
                // An infinite log-sum-exp gives the queries past the end zero weight in the backward pass.
                log_sums[get_query_offset(task) + query] = query < query_count ? maxima[row] + log2f(total) : INFINITY;
                if (query < query_count) ValueTile::store_row(get_head<MATH, VALUE_WIDTH>(y, task, query_count), query, sums, row, 1.0f / total);
            }
        }
    }

    // Writes dq, and the deltas that run_key_backward reads.
    template <Math MATH, int KEY_WIDTH, int VALUE_WIDTH> DEVICE void run_query_backward() const {
        typedef Tile<MATH, KEY_WIDTH> KeyTile;
        typedef Tile<MATH, VALUE_WIDTH> ValueTile;
        FOR_EACH_WARP(index, count_tasks(query_count)) {
            Task task(index, query_count, head_count);
            auto key_head = get_head<MATH, KEY_WIDTH>(k, task, key_count);
            auto value_head = get_head<MATH, VALUE_WIDTH>(v, task, key_count);
            KeyTile queries(get_head<MATH, KEY_WIDTH>(q, task, query_count), task.first_row);
            ValueTile outputs(get_head<MATH, VALUE_WIDTH>(y, task, query_count), task.first_row);
            ValueTile gradients(get_head<MATH, VALUE_WIDTH>(dy, task, query_count), task.first_row);
            Accumulator sums[KEY_WIDTH / 8] = {};
            float factor = get_base2_scale(), row_deltas[2], row_log_sums[2];
            FOR_EACH_ROW(row) {
                size_t offset = get_query_offset(task) + task.get_row(row);
                deltas[offset] = row_deltas[row] = sum_lanes<4>(gradients.compute_dot(outputs, row));
                row_log_sums[row] = log_sums[offset];
            }
            FOR_EACH_TILE(first, key_count) {
                KeyTile keys(key_head, first);
                Scores scores = {}, score_gradients = {};
                gradients.multiply_transposed(score_gradients, ValueTile(value_head, first));
                compute_scores(scores, task, first, queries, keys, factor);
                if (dropout.threshold) FOR_EACH_SCORE(half, i) score_gradients[half][i] *= get_dropout_factor(task, task.get_row(i / 2), get_column(first, half, i));
                FOR_EACH_SCORE(half, i)
                    score_gradients[half][i] = compute_exp2(scores[half][i] - row_log_sums[i / 2]) * (score_gradients[half][i] - row_deltas[i / 2]);
                keys.accumulate(sums, score_gradients);
            }
            FOR_EACH_ROW(row)
                if (int query = task.get_row(row); query < query_count) KeyTile::store_row(get_head<MATH, KEY_WIDTH>(dq, task, query_count), query, sums, row, scale);
        }
    }

    // Writes dk and dv. Rows are keys, and columns are queries.
    template <Math MATH, int KEY_WIDTH, int VALUE_WIDTH> DEVICE void run_key_backward() const {
        typedef Tile<MATH, KEY_WIDTH> KeyTile;
        typedef Tile<MATH, VALUE_WIDTH> ValueTile;
        FOR_EACH_WARP(index, count_tasks(key_count)) {
            Task task(index, key_count, head_count);
            auto query_head = get_head<MATH, KEY_WIDTH>(q, task, query_count);
            auto gradient_head = get_head<MATH, VALUE_WIDTH>(dy, task, query_count);
            KeyTile keys(get_head<MATH, KEY_WIDTH>(k, task, key_count), task.first_row);
            ValueTile values(get_head<MATH, VALUE_WIDTH>(v, task, key_count), task.first_row);
            Accumulator key_sums[KEY_WIDTH / 8] = {}, value_sums[VALUE_WIDTH / 8] = {};
            float factor = get_base2_scale(), row_biases[2] = {get_key_biases(task)[task.get_row(0)], get_key_biases(task)[task.get_row(1)]};
            FOR_EACH_TILE(first, query_count) {
                KeyTile queries(query_head, first);
                ValueTile gradients(gradient_head, first);
                Array<Vector<2>, 2> column_log_sums = load_columns(log_sums + get_query_offset(task), first);
                Array<Vector<2>, 2> column_deltas = load_columns(deltas + get_query_offset(task), first);
                Scores weights = {}, score_gradients = {}, factors = {{1.0f, 1.0f, 1.0f, 1.0f}, {1.0f, 1.0f, 1.0f, 1.0f}};
                keys.multiply_transposed(weights, queries);
                values.multiply_transposed(score_gradients, gradients);
                FOR_EACH_SCORE(half, i) weights[half][i] = compute_exp2(weights[half][i] * factor + row_biases[i / 2] - column_log_sums[half][i % 2]);
                if (mask) FOR_EACH_SCORE(half, i) if (is_masked(get_column(first, half, i), task.get_row(i / 2))) weights[half][i] = 0.0f;
                if (dropout.threshold) FOR_EACH_SCORE(half, i) factors[half][i] = get_dropout_factor(task, get_column(first, half, i), task.get_row(i / 2));
                FOR_EACH_SCORE(half, i) {
                    score_gradients[half][i] = weights[half][i] * (score_gradients[half][i] * factors[half][i] - column_deltas[half][i % 2]);
                    weights[half][i] *= factors[half][i];
                }
                gradients.accumulate(value_sums, weights);
                queries.accumulate(key_sums, score_gradients);
            }
            FOR_EACH_ROW(row) {
                int key = task.get_row(row);
                if (key >= key_count) continue;
                KeyTile::store_row(get_head<MATH, KEY_WIDTH>(dk, task, key_count), key, key_sums, row, scale);
                ValueTile::store_row(get_head<MATH, VALUE_WIDTH>(dv, task, key_count), key, value_sums, row, 1.0f);
            }
        }
    }
};

#define ATTENTION_KERNEL(pass, math, key_width, value_width) \
    KERNEL(attention_##pass##_##math##_##key_width##_##value_width, Attention, run_##pass<Math::math, key_width, value_width>)
#define ATTENTION_PASSES(...) \
    ATTENTION_KERNEL(forward, __VA_ARGS__) ATTENTION_KERNEL(query_backward, __VA_ARGS__) ATTENTION_KERNEL(key_backward, __VA_ARGS__)
#define ATTENTION_KERNELS(...) ATTENTION_PASSES(bf16, __VA_ARGS__) ATTENTION_PASSES(tf32, __VA_ARGS__) ATTENTION_PASSES(f32, __VA_ARGS__)

// The widths of HEAD_WIDTHS in gpu/ops/attention.rs.
ATTENTION_KERNELS(16, 16)
ATTENTION_KERNELS(32, 32)
ATTENTION_KERNELS(64, 32)
ATTENTION_KERNELS(64, 64)
ATTENTION_KERNELS(128, 128)
