/* Attention in fp32 under a mask, for texts. A query's result depends only on its own keys and values and on their order, so it has the same
 * bits whatever other tokens are in the call, and on any number of threads. */
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "activations.h"

/* A head's channels are padded with zeros to whole strips, each of which fits the registers. */
enum { STRIP = 32 };

typedef struct {
    const float *queries, *keys, *values; /* by token, then by head */
    int64_t query_count, key_count, heads, head_width;
    /* Query n attends to the tokens seen[bounds[n]] to seen[bounds[n + 1] - 1], of which there are 1 to `key_count`. */
    const int64_t *seen, *bounds;
} Attention;

/* Returns the sum of each vector's lanes. */
SIMD static inline __m256 sums_of_eight(const __m256 *lanes) {
    __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(lanes[0], lanes[1]), _mm256_hadd_ps(lanes[2], lanes[3]));
    __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(lanes[4], lanes[5]), _mm256_hadd_ps(lanes[6], lanes[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

/* Writes the softmax of a query's scores, times a factor that it returns. `shares` has room for 7 more. */
SIMD static float softmax_of_scores(
    const float *query, const float *keys, int64_t step, int64_t width, float scale, const int64_t *seen, int64_t count,
    float *shares
) {
    __m256 lanes = _mm256_set1_ps(-INFINITY);
    for (int64_t first = 0; first < count; first += 8) {
        const float *rows[8];
        __m256 products[8] = {{0}};
        /* Beyond the end the last key is repeated, which leaves the largest score as it is. */
        for (int key = 0; key < 8; key++) rows[key] = keys + seen[smaller(first + key, count - 1)] * step;
        for (int64_t at = 0; at < width; at += 8)
#pragma GCC unroll 8
            for (int key = 0; key < 8; key++) products[key] += _mm256_loadu_ps(query + at) * _mm256_loadu_ps(rows[key] + at);
        __m256 scores = sums_of_eight(products) * scale;
        lanes = _mm256_max_ps(lanes, scores);
        _mm256_storeu_ps(shares + first, scores);
    }
    float largest = lanes[0];
    for (int lane = 1; lane < 8; lane++) largest = lanes[lane] > largest ? lanes[lane] : largest;
    __m256 totals = _mm256_setzero_ps();
    for (int64_t first = 0; first < count; first += 8) {
        __m256 gaps = _mm256_loadu_ps(shares + first) - largest;
        __m256 is_key = (__m256)((__v8si){0, 1, 2, 3, 4, 5, 6, 7} < (int)smaller(8, count - first));
        __m256 powers = _mm256_and_ps(is_key, softmax_power(gaps));
        totals += powers;
        _mm256_storeu_ps(shares + first, powers);
    }
    return sum_of(totals);
}

/* Writes the sum of the values, each times its share, divided by `total`. */
SIMD static void mix_values(
    const float *values, int64_t step, int64_t width, const int64_t *seen, int64_t count, const float *shares, float total, float *out
) {
    for (int64_t strip = 0; strip < width; strip += STRIP) {
        __m256 sums[STRIP / 8] = {{0}};
        for (int64_t key = 0; key < count; key++)
#pragma GCC unroll 4
            for (int part = 0; part < STRIP / 8; part++)
                sums[part] += shares[key] * _mm256_loadu_ps(values + seen[key] * step + strip + 8 * part);
        for (int part = 0; part < STRIP / 8; part++) _mm256_storeu_ps(out + strip + 8 * part, sums[part] * (1 / total));
    }
}

/* Computes one head for all queries. Returns false if there is no memory. */
static bool attend_head(const Attention *attention, int64_t head, float *out) {
    const int64_t stride = attention->heads * attention->head_width, most_seen = attention->key_count;
    const int64_t first = head * attention->head_width, width = STRIP * parts_of(attention->head_width, STRIP);
    /* The head's keys and values are copied side by side, since at their stride they would share few cache sets. That
     * does not pay where few queries read each, as in a decoder's step. */
    const bool copies = width != attention->head_width || attention->bounds[attention->query_count] > 4 * attention->key_count;
    const int64_t count = copies ? attention->key_count : 0;
    const size_t head_bytes = (size_t)attention->head_width * sizeof(float);
    const size_t scratch_bytes = (size_t)(2 * (count + 1) * width + 16 * parts_of(most_seen, 16)) * sizeof(float);
    float *scratch = aligned_alloc(64, scratch_bytes);
    if (!scratch) return false;
    memset(scratch, 0, scratch_bytes);
    float *query = scratch + 2 * count * width, *mixed = query + width, *shares = mixed + width;
    for (int64_t token = 0; token < count; token++) {
        memcpy(scratch + token * width, attention->keys + token * stride + first, head_bytes);
        memcpy(scratch + (count + token) * width, attention->values + token * stride + first, head_bytes);
    }
    const float *keys = copies ? scratch : attention->keys + first;
    const float *values = copies ? scratch + count * width : attention->values + first;
    const int64_t step = copies ? width : stride;
    const float scale = 1 / sqrtf((float)attention->head_width);
    for (int64_t token = 0; token < attention->query_count; token++) {
        const int64_t *seen = attention->seen + attention->bounds[token];
        const int64_t seen_count = attention->bounds[token + 1] - attention->bounds[token];
        memcpy(query, attention->queries + token * stride + first, head_bytes);
        float total = softmax_of_scores(query, keys, step, width, scale, seen, seen_count, shares);
        mix_values(values, step, width, seen, seen_count, shares, total, mixed);
        memcpy(out + token * stride + first, mixed, head_bytes);
    }
    free(scratch);
    return true;
}

/* Writes each query's result to `out`, which is laid out as the queries are. Returns false if there is no memory. */
static bool attend_heads(const Attention *attention, int threads, float *out) {
    bool has_memory = true;
#pragma omp parallel for num_threads(threads) reduction(&& : has_memory)
    for (int64_t head = 0; head < attention->heads; head++) has_memory = attend_head(attention, head, out) && has_memory;
    return has_memory;
}

/* Tells whether `bounds` and `seen`, which has `length` items, are as `Attention` says. */
static bool sees_only_keys(const Attention *attention, int64_t length) {
    const int64_t *bounds = attention->bounds;
    bool is_valid = bounds[0] == 0 && bounds[attention->query_count] == length;
    for (int64_t query = 0; is_valid && query < attention->query_count; query++)
        is_valid = bounds[query + 1] > bounds[query] && bounds[query + 1] - bounds[query] <= attention->key_count;
    for (int64_t at = 0; is_valid && at < length; at++)
        is_valid = attention->seen[at] >= 0 && attention->seen[at] < attention->key_count;
    return is_valid;
}
