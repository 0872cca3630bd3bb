/* Attention in fp32 among all the tokens of each picture, as two matrix products. A picture's result depends on it
 * alone. */
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "activations.h"

/* A product takes some queries by one strip of columns, and its sums stay in registers. */
enum { QUERY_ROWS = 5 * LANES / 8, STRIP_COLUMNS = 2 * LANES };

/* One head of one picture, in scratch memory. Keys and values are padded with zeros to whole strips. */
typedef struct {
    int64_t padded_keys, padded_width;
    float *keys;    /* by strip of keys, then by channel */
    float *values;  /* by strip of channels, then by key */
    float *queries; /* these three are by query, for QUERY_ROWS of them */
    float *shares, *mixed;
} Head;

/* Multiplies QUERY_ROWS rows by the strips of a matrix that has `depth` rows and `columns` columns. */
SIMD static void multiply_strips(const float *rows, int64_t stride, const float *strips, int64_t depth, int64_t columns, float *out) {
    for (int64_t first = 0; first < columns; first += STRIP_COLUMNS) {
        Floats low[QUERY_ROWS], high[QUERY_ROWS];
#pragma GCC unroll 10
        for (int row = 0; row < QUERY_ROWS; row++) low[row] = high[row] = all(0);
#pragma GCC unroll 2
        for (int64_t at = 0; at < depth; at++, strips += STRIP_COLUMNS) {
            const Floats left = load(strips), right = load(strips + LANES);
#pragma GCC unroll 10
            for (int row = 0; row < QUERY_ROWS; row++) {
                low[row] += rows[row * stride + at] * left;
                high[row] += rows[row * stride + at] * right;
            }
        }
#pragma GCC unroll 10
        for (int row = 0; row < QUERY_ROWS; row++) {
            store(out + row * columns + first, low[row]);
            store(out + row * columns + first + LANES, high[row]);
        }
    }
}

/* Copies a head's keys and values into strips. */
SIMD static void fill_strips(const Head *head, const float *keys, const float *values, int64_t stride, int64_t count, int64_t width) {
    const int64_t fast_keys = width % 4 ? 0 : count / 8 * 8;
    for (int64_t key = 0; key < count; key++) {
        float *column = head->keys + key / STRIP_COLUMNS * width * STRIP_COLUMNS + key % STRIP_COLUMNS;
        if (key < fast_keys && key % 8 == 0) transpose_eight(keys + key * stride, stride, width, column, STRIP_COLUMNS);
        for (int64_t at = 0; key >= fast_keys && at < width; at++) column[at * STRIP_COLUMNS] = keys[key * stride + at];
        for (int64_t first = 0; first < width; first += STRIP_COLUMNS) {
            float *row = head->values + first * count + key * STRIP_COLUMNS;
            const float *given = values + key * stride + first;
            if (first + STRIP_COLUMNS <= width) memcpy(row, given, STRIP_COLUMNS * sizeof(float)); /* inlined */
            else memcpy(row, given, (size_t)(width - first) * sizeof(float));
        }
    }
}

/* Turns a query's scores into the softmax's powers, and returns their sum. */
SIMD static inline float to_powers(float *scores, int64_t count, int64_t padded_count) {
    for (int64_t at = count; at < padded_count; at++) scores[at] = -1e30f;
    Floats largest = load(scores);
    for (int64_t at = 0; at < padded_count; at += STRIP_COLUMNS)
        largest = greater_of(largest, greater_of(load(scores + at), load(scores + at + LANES)));
#pragma GCC unroll 4
    for (int distance = 1; distance < LANES; distance *= 2) largest = greater_of(largest, swapped(largest, distance));
    __m256 totals = _mm256_setzero_ps();
    for (int64_t at = 0; at < count; at += LANES) {
        store(scores + at, softmax_power(load(scores + at) - largest));
        for (int half = 0; half < LANES; half += 8) totals += _mm256_loadu_ps(scores + at + half);
    }
    return sum_of(totals);
}

SIMD static void attend_head_of_picture(const PictureAttention *call, const Head *head, int64_t picture, int64_t number, float *out) {
    const int64_t width = call->head_width, all_heads = call->heads * width, keys = call->key_count;
    const float *queries = call->queries + picture * call->query_count * call->query_stride + number * width;
    const float *values = call->keys_and_values + (picture * keys + 1) * call->key_stride - all_heads + number * width;
    const float scale = 1 / sqrtf((float)width);
    fill_strips(head, values - all_heads, values, call->key_stride, keys, width);
    out += picture * call->query_count * all_heads + number * width;
    for (int64_t first = 0; first < call->query_count; first += QUERY_ROWS) {
        const int64_t rows = smaller(QUERY_ROWS, call->query_count - first);
        float totals[QUERY_ROWS];
        for (int64_t row = 0; row < rows; row++)
            for (int64_t at = 0; at < width; at++)
                head->queries[row * width + at] = queries[(first + row) * call->query_stride + at] * scale;
        multiply_strips(head->queries, width, head->keys, width, head->padded_keys, head->shares);
        for (int64_t row = 0; row < rows; row++) {
            float *scores = head->shares + row * head->padded_keys;
            for (int64_t key = 0; call->bias && key < keys; key++)
                scores[key] += call->bias[(number * call->query_count + first + row) * keys + key];
            totals[row] = to_powers(scores, keys, head->padded_keys);
        }
        multiply_strips(head->shares, head->padded_keys, head->values, keys, head->padded_width, head->mixed);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t at = 0; at < width; at++)
                out[(first + row) * all_heads + at] = head->mixed[row * head->padded_width + at] * (1 / totals[row]);
    }
}

/* Writes each query's result to `out`, with the heads side by side. Returns false if there is no memory. */
static bool attend_pictures(const PictureAttention *call, float *out) {
    const int64_t keys = STRIP_COLUMNS * parts_of(call->key_count, STRIP_COLUMNS);
    const int64_t width = STRIP_COLUMNS * parts_of(call->head_width, STRIP_COLUMNS), count = call->pictures * call->heads;
    const int64_t floats = 2 * keys * width + QUERY_ROWS * (keys + 2 * width);
    float *scratch = aligned_alloc(64, (size_t)(call->threads * floats) * sizeof(float));
    if (!scratch) return false;
#pragma omp parallel for num_threads(call->threads)
    for (int part = 0; part < call->threads; part++) {
        Head head = {keys, width, .keys = memset(scratch + part * floats, 0, (size_t)floats * sizeof(float))};
        head.values = head.keys + keys * width, head.queries = head.values + keys * width;
        head.mixed = head.queries + QUERY_ROWS * width, head.shares = head.mixed + QUERY_ROWS * width;
        for (int64_t at = part * count / call->threads; at < (part + 1) * count / call->threads; at++)
            attend_head_of_picture(call, &head, at / call->heads, at % call->heads, out);
    }
    free(scratch);
    return true;
}
