/* Attention in int16 to many keys, which are rounded once and may then serve many calls. That halves both the
 * multiplications and the memory that a call reads. A query's result depends on it and the keys alone, and has the same
 * bits on every instruction set.
 *
 * No sum can overflow. Queries and keys have a norm of at most KEY_NORM. Values are at most VALUE_LEVELS, and a query's
 * shares add up to at most SHARE_TOTAL. */
#pragma once

#include "picture_attention.h"

static const float KEY_NORM = 32000, VALUE_LEVELS = 4095, SHARE_TOTAL = 1 << 19, LOG2_E = 1.44269504f;

/* Adds to each lane the products of its two int16 with those of `word`. */
SIMD static inline Words with_products(Words sums, Words pairs, uint32_t word) {
    const Bits repeated = INTRINSIC(set1_epi32)((int)word);
#ifdef WIDE
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(pairs), "v"(repeated));
#else
    sums += (Words)_mm256_madd_epi16((Bits)pairs, repeated);
    __asm__("" : "+x"(sums)); /* or the compiler regroups the sums, and spills them */
#endif
    return sums;
}

/* Rounds a vector, and stores it as int16. */
SIMD static inline void store_shorts(void *to, Floats values) {
    const Bits ints = (Bits)nearest_ints(values);
#ifdef WIDE
    _mm256_storeu_si256(to, _mm512_cvtsepi32_epi16(ints));
#else
    _mm_storeu_si128(to, _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1)));
#endif
}

/* Returns the square of a head's norm. */
SIMD static inline float squared_norm(const float *head, int64_t width) {
    __m256 squares = _mm256_setzero_ps();
    for (int64_t at = 0; at < width; at += 8) squares += _mm256_loadu_ps(head + at) * _mm256_loadu_ps(head + at);
    return sum_of(squares);
}

/* Rounds one head of all keys, which lie `stride` floats apart, into strips. Returns their scale. */
SIMD static float round_head_keys(const RoundedKeys *rounded, const float *keys, int64_t stride, uint32_t *strips) {
    const int64_t width = rounded->head_width;
    Floats largest = all(1e-30f);
    for (int64_t key = 0; key < rounded->count; key++) largest = with_magnitude(largest, all(squared_norm(keys + key * stride, width)));
    const float scale = sqrtf(largest[0]) / KEY_NORM;
    for (int64_t first = 0; first < rounded->padded_count; first += 8) {
        uint32_t words[8][MOST_HEAD_WIDTH / 2];
        for (int row = 0; row < 8; row++) {
            const float *key = keys + smaller(first + row, rounded->count - 1) * stride;
            for (int64_t at = 0; at < width; at += LANES) store_shorts(&words[row][at / 2], load(key + at) * (1 / scale));
        }
        uint32_t *columns = strips + first / STRIP_COLUMNS * STRIP_COLUMNS * width / 2 + first % STRIP_COLUMNS;
        transpose_eight((const float *)words, MOST_HEAD_WIDTH / 2, width / 2, (float *)columns, STRIP_COLUMNS);
    }
    return scale;
}

/* Rounds one head of all values into strips, and writes each channel's scale. */
SIMD static void round_head_values(const RoundedKeys *rounded, const float *values, int64_t stride, uint32_t *strips, float *scales) {
    const int64_t width = rounded->head_width, count = rounded->count;
    Floats gains[MOST_HEAD_WIDTH / LANES];
    for (int64_t at = 0; at < width; at += LANES) store(scales + at, all(1e-30f));
    for (int64_t key = 0; key < count; key++)
        for (int64_t at = 0; at < width; at += LANES) store(scales + at, with_magnitude(load(scales + at), load(values + key * stride + at)));
    for (int64_t at = 0; at < width; at += LANES) {
        gains[at / LANES] = VALUE_LEVELS / load(scales + at);
        store(scales + at, load(scales + at) / VALUE_LEVELS);
    }
    for (int64_t key = 0; key < rounded->padded_count; key += 2)
        for (int64_t at = 0; at < width; at += LANES) {
            const Ints even = nearest_ints(load(values + smaller(key, count - 1) * stride + at) * gains[at / LANES]);
            const Ints odd = nearest_ints(load(values + smaller(key + 1, count - 1) * stride + at) * gains[at / LANES]);
            uint32_t *pairs = strips + (at / STRIP_COLUMNS * rounded->padded_count + key) / 2 * STRIP_COLUMNS + at % STRIP_COLUMNS;
            store((float *)pairs, (Floats)(((Words)even & 0xFFFF) | (Words)odd << 16));
        }
}

/* Fills `rounded` from tokens of `stride` floats, which end with their keys and then their values. The last token is
 * repeated as padding, and gets no share. */
static void round_keys(RoundedKeys *rounded, const float *tokens, int64_t stride, int threads) {
    const int64_t width = rounded->head_width, all_heads = rounded->heads * width, words = rounded->padded_count * width / 2;
#pragma omp parallel for num_threads(threads)
    for (int64_t head = 0; head < rounded->heads; head++) {
        const float *values = tokens + stride - all_heads + head * width;
        float *scales = rounded->scales + head * (width + 1);
        scales[width] = round_head_keys(rounded, values - all_heads, stride, rounded->words + 2 * head * words);
        round_head_values(rounded, values, stride, rounded->words + (2 * head + 1) * words, scales);
    }
}

/* Multiplies a constant number of rows by the strips of a matrix of `depth` words by `columns`, as `multiply_strips` does. */
SIMD static inline __attribute__((always_inline)) void multiply_word_rows(
    const uint32_t *rows, const int count, const uint32_t *strips, int64_t depth, int64_t columns, float *out
) {
    for (int64_t first = 0; first < columns; first += STRIP_COLUMNS) {
        Words low[QUERY_ROWS], high[QUERY_ROWS];
#pragma GCC unroll 10
        for (int row = 0; row < count; row++) low[row] = high[row] = (Words){0};
#pragma GCC unroll 2
        for (int64_t at = 0; at < depth; at++, strips += STRIP_COLUMNS) {
            const Words left = load_words(strips), right = load_words(strips + LANES);
            /* With few rows, the time goes into reading the strips from main memory. */
            for (int line = 0; count <= 5 && line < STRIP_COLUMNS; line += 16) __builtin_prefetch(strips + 1024 + line);
#pragma GCC unroll 10
            for (int row = 0; row < count; row++) {
                low[row] = with_products(low[row], left, rows[row * depth + at]);
                high[row] = with_products(high[row], right, rows[row * depth + at]);
            }
        }
#pragma GCC unroll 10
        for (int row = 0; row < count; row++) {
            store(out + row * columns + first, to_floats(low[row]));
            store(out + row * columns + first + LANES, to_floats(high[row]));
        }
    }
}

/* Does that for `count` rows or more, up to QUERY_ROWS. */
SIMD static void multiply_words(const uint32_t *rows, int64_t count, const uint32_t *strips, int64_t depth, int64_t columns, float *out) {
    if (count <= 2) multiply_word_rows(rows, 2, strips, depth, columns, out);
    else if (count <= 5) multiply_word_rows(rows, 5, strips, depth, columns, out);
    else multiply_word_rows(rows, QUERY_ROWS, strips, depth, columns, out);
}

/* 2^x for x <= 0, to 1e-4, which is about as exact as the shares that are rounded from it. */
SIMD static inline Floats rough_power_of_two(Floats x) {
    x = greater_of(x, all(-40));
    const Floats shifted = x + 0x1.8p23f; /* its lowest bits are the nearest integer */
    const Floats r = x - (shifted - 0x1.8p23f);
    return (Floats)((Words)(0.99992807f + r * (0.69326099f + r * (0.24261112f + r * 0.05517167f))) + ((Words)shifted << 23));
}

/* Turns a query's products with the keys into the softmax's shares in int16, and returns what their sum stands for.
 * `scale` and `bias` make the products base-2 logarithms. */
SIMD static float to_shares(float *scores, float scale, const float *bias, int64_t count, uint32_t *shares) {
    Floats tops[2] = {all(-INFINITY), all(-INFINITY)}, totals[32 / LANES] = {0};
    for (int64_t at = 0; at < count; at += STRIP_COLUMNS)
#pragma GCC unroll 2
        for (int part = 0; part < 2; part++)
            tops[part] = greater_of(tops[part], load(scores + at + part * LANES) * scale + load(bias + at + part * LANES));
    Floats largest = greater_of(tops[0], tops[1]);
#pragma GCC unroll 4
    for (int distance = 1; distance < LANES; distance *= 2) largest = greater_of(largest, swapped(largest, distance));
    for (int64_t at = 0; at < count; at += 32)
#pragma GCC unroll 4
        for (int part = 0; part < 32 / LANES; part++) {
            const Floats powers = rough_power_of_two(load(scores + at + part * LANES) * scale + load(bias + at + part * LANES) - largest);
            store(scores + at + part * LANES, powers);
            totals[part] += powers;
        }
    __m256 eights[4];
    memcpy(eights, totals, sizeof eights);
    const float total = sum_of((eights[0] + eights[1]) + (eights[2] + eights[3]));
    /* Rounding may add a half to each share. */
    const float gain = fminf(INT16_MAX, (SHARE_TOTAL - (float)count) / total);
    for (int64_t at = 0; at < count; at += LANES) store_shorts(shares + at / 2, load(scores + at) * gain);
    return isfinite(scale) ? total * gain : NAN;
}

/* Computes one head for all queries. `scratch` has room for QUERY_ROWS times two rows of scores. */
SIMD static void attend_rounded_head(
    const RoundedKeys *keys, int64_t head, const RoundedAttention *call, const float *bias, float *scratch, float *out
) {
    const int64_t width = keys->head_width, padded = keys->padded_count, all_heads = keys->heads * width;
    const uint32_t *key_strips = keys->words + head * padded * width, *value_strips = key_strips + padded * width / 2;
    const float *scales = keys->scales + head * (width + 1);
    uint32_t words[QUERY_ROWS * MOST_HEAD_WIDTH / 2] = {0}, *shares = (uint32_t *)scratch + QUERY_ROWS * padded;
    float mixed[QUERY_ROWS * MOST_HEAD_WIDTH], factors[QUERY_ROWS];
    for (int64_t first = 0; first < call->query_count; first += QUERY_ROWS) {
        const int64_t rows = smaller(QUERY_ROWS, call->query_count - first);
        for (int64_t row = 0; row < rows; row++) {
            const float *query = call->queries + (first + row) * call->query_stride + head * width;
            const float scale = sqrtf(squared_norm(query, width) + 1e-30f) / KEY_NORM;
            for (int64_t at = 0; at < width; at += LANES) store_shorts(words + (row * width + at) / 2, load(query + at) * (1 / scale));
            factors[row] = scale * scales[width] * LOG2_E / sqrtf((float)width);
            for (int64_t at = 0; first + row + QUERY_ROWS < call->query_count && at < width; at += 16) {
                __builtin_prefetch(query + QUERY_ROWS * call->query_stride + at);
                __builtin_prefetch(out + (first + row) * all_heads + head * width + at, 1);
            }
        }
        multiply_words(words, rows, key_strips, width / 2, padded, scratch);
        for (int64_t row = 0; row < rows; row++)
            factors[row] = 1 / to_shares(scratch + row * padded, factors[row], bias, padded, shares + row * padded / 2);
        multiply_words(shares, rows, value_strips, padded / 2, width, mixed);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t at = 0; at < width; at += LANES)
                store(out + (first + row) * all_heads + head * width + at, load(mixed + row * width + at) * load(scales + at) * factors[row]);
    }
}

/* Writes each query's result to `out`, with the heads side by side. Returns false if there is no memory. */
static bool attend_rounded(const RoundedKeys *keys, const RoundedAttention *call, float *out) {
    const int64_t padded = keys->padded_count, floats = 2 * QUERY_ROWS * padded;
    float *bias = aligned_alloc(64, (size_t)(padded + call->threads * floats) * sizeof(float));
    if (!bias) return false;
    for (int64_t key = 0; key < padded; key++) bias[key] = key < keys->count ? call->bias[key] * LOG2_E : -INFINITY;
#pragma omp parallel for num_threads(call->threads)
    for (int part = 0; part < call->threads; part++)
        for (int64_t head = part * keys->heads / call->threads; head < (part + 1) * keys->heads / call->threads; head++)
            attend_rounded_head(keys, head, call, bias, bias + padded + part * floats, out);
    free(bias);
    return true;
}
