/* Turning floats into int8. A few channels are far larger than the rest, and would ruin a shared scale. So each block
 * of a token and of an output's weights is first multiplied by a Hadamard matrix, which mixes them into all channels
 * and leaves the inner product as it is, but for a known factor. */
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "layout.h"

enum { RUN_VECTORS = ROTATED_RUN / LANES };

/* Multiplies `count` vectors by the Hadamard matrix of that size, lane by lane. */
SIMD static inline __attribute__((always_inline)) void mix_vectors(Floats *vectors, const int count) {
#pragma GCC unroll 3
    for (int distance = 1; distance < count; distance *= 2)
#pragma GCC unroll 8
        for (int at = 0; at < count; at++)
            if (!(at & distance)) {
                const Floats first = vectors[at], second = vectors[at + distance];
                vectors[at] = first + second, vectors[at + distance] = first - second;
            }
}

/* Multiplies a run of values by the Hadamard matrix. */
SIMD static inline void mix_run(float *values) {
    static const int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Floats vectors[RUN_VECTORS];
#pragma GCC unroll 8
    for (int at = 0; at < RUN_VECTORS; at++) {
        Floats x = load(values + at * LANES);
#pragma GCC unroll 4
        for (int distance = 1; distance < LANES; distance *= 2)
            x = x * to_floats(1 + 2 * (((Ints)load_words(NUMBERS) & distance) != 0)) + swapped(x, distance);
        vectors[at] = x;
    }
    mix_vectors(vectors, RUN_VECTORS);
#pragma GCC unroll 8
    for (int at = 0; at < RUN_VECTORS; at++) store(values + at * LANES, vectors[at]);
}

/* Mixes each `runs` runs with each other, and returns the largest magnitude. */
SIMD static inline __attribute__((always_inline)) float mix_runs(float *values, int length, const int runs) {
    Floats largest = all(0), vectors[8];
    for (int first = 0; first < length; first += runs * ROTATED_RUN)
        for (float *place = values + first; place < values + first + ROTATED_RUN; place += LANES) {
#pragma GCC unroll 8
            for (int run = 0; run < runs; run++) vectors[run] = load(place + run * ROTATED_RUN);
            mix_vectors(vectors, runs);
#pragma GCC unroll 8
            for (int run = 0; run < runs; run++) {
                store(place + run * ROTATED_RUN, vectors[run]);
                largest = with_magnitude(largest, vectors[run]);
            }
        }
    return largest_lane(largest);
}

/* Returns the size of a block's Hadamard matrix: the largest power of two that divides the block's length. An inner
 * product of rotated blocks is that many times too large. */
static inline int rotation_size(int length) { return length & -length; }

/* Note [Narrow weights]
 *
 * AVX2 multiplies bytes into 16-bit sums of two products, and widening those costs as much again. With weights of 7
 * bits a sum of two cannot saturate, and the loop adds up a group of 8 such sums before it widens them. Those may wrap,
 * since the true sum is right modulo 2^16. The true sum fits: by Cauchy-Schwarz it is at most the product of the
 * Euclidean norms of its 16 values, which the scales keep below these limits. Rounding adds at most 2 to each. */
static const float TOKEN_GROUP_NORM = 253, WEIGHT_GROUP_NORM = 126;

/* Returns the largest Euclidean norm of the values in a group, each divided by `largest`. A group has the first two
 * values of each of its words, or the last two. */
SIMD static float largest_group_norm(const float *values, int length, float largest) {
    __m256 most = _mm256_setzero_ps();
    for (int first = 0; first < length; first += 4 * GROUP_WORDS) {
        __m256 squares = _mm256_setzero_ps();
#pragma GCC unroll 4
        for (int at = first; at < first + 4 * GROUP_WORDS; at += 8) {
            const __m256 units = _mm256_loadu_ps(values + at) * (1 / largest);
            squares += units * units;
        }
        squares += _mm256_permute_ps(squares, 0xB1);
        most = _mm256_max_ps(most, squares + _mm256_permute2f128_ps(squares, squares, 1));
    }
    return sqrtf(most[0] > most[2] ? most[0] : most[2]);
}

/* Rotates one block in place, and rounds it to signed bytes from `-levels` to `levels`, whose groups have at most
 * `group_norm` if that is positive. Returns their scale, which is NaN if a value is not finite. */
SIMD static float round_to_int8(float *values, int length, int levels, float group_norm, uint32_t *words) {
    for (int first = 0; first < length; first += ROTATED_RUN) mix_run(values + first);
    const int runs = rotation_size(length) / ROTATED_RUN;
    const float largest = runs == 8   ? mix_runs(values, length, 8)
                          : runs == 4 ? mix_runs(values, length, 4)
                          : runs == 2 ? mix_runs(values, length, 2)
                                      : mix_runs(values, length, 1);
    if (!isfinite(largest) || largest < 128 * FLT_MIN) {
        memset(words, 0, (size_t)length);
        return isfinite(largest) ? 0 : NAN;
    }
    float top = (float)levels;
    if (group_norm > 0) top = fminf(top, group_norm / largest_group_norm(values, length, largest));
    for (int at = 0; at < length; at += 16) _mm_storeu_si128((__m128i *)(words + at / 4), sixteen_bytes(values + at, top / largest));
    return largest / top;
}

/* Sets what the weights' offset adds to the sums of one token: as one term, or as a start for each group's two sums. */
SIMD static void set_offset_terms(const Layer *layer, TokenBlock *tokens, int row, int length) {
    const __m256i offsets = _mm256_set1_epi8((char)(layer->levels + 1));
    __v8su total = {0};
    for (int group = 0; group < length / (4 * GROUP_WORDS); group++) {
        const __m256i pairs = _mm256_maddubs_epi16(offsets, _mm256_loadu_si256((const __m256i *)tokens->words[row] + group));
        if (layer->has_group_terms) {
            __v8hu sums = (__v8hu)_mm256_castsi256_si128(pairs) + (__v8hu)_mm256_extracti128_si256(pairs, 1);
            sums += (__v8hu)_mm_shuffle_epi32((__m128i)sums, 0x4E);
            sums += (__v8hu)_mm_shuffle_epi32((__m128i)sums, 0xB1);
            tokens->group_terms[row][group] = ((__v4su)-sums)[0];
        } else {
            total += (__v8su)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        }
    }
    tokens->terms[row] = total[0] + total[1] + total[2] + total[3] + total[4] + total[5] + total[6] + total[7];
}
