/* LayerNorm, and turning floats into int16. Every function here takes a length that is a multiple of 16, padded with zeros. */
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "layout.h"

/* Note [No sum can overflow]
 *
 * Each block of a token, and each block of an output's weights, is scaled to a Euclidean norm of at most INT16_NORM.
 * Rounding 256 values adds at most 8 to that. By Cauchy-Schwarz their inner product is then below 46,308 squared,
 * which is less than 2^31, whatever the values. Partial sums may wrap, since the true sum is right modulo 2^32.
 * No value exceeds INT16_LARGEST, so a token's value plus a weight fits 16 bits, as Winograd's product needs. */
static const float INT16_NORM = 46300, INT16_LARGEST = 16383;
_Static_assert(2 * BLOCK_WORDS <= 256, "the note above counts on this");

/* Returns the largest absolute value, which is not finite if any value is not. */
SIMD static float largest_magnitude(const float *values, int64_t length) {
    Floats largest = all(0);
    for (int64_t at = 0; at < length; at += LANES) largest = with_magnitude(largest, load(values + at));
    return largest_lane(largest);
}

/* LayerNorm without scale or shift, in place, over the first `count` values. */
SIMD static void layer_norm(float *values, int64_t count, int64_t length, float eps) {
    __m256 sums = _mm256_setzero_ps(), squares = sums;
    for (int64_t at = 0; at < length; at += 16) sums += _mm256_loadu_ps(values + at) + _mm256_loadu_ps(values + at + 8);
    float mean = sum_of(sums) / (float)count;
    for (int64_t at = count; at < length; at++) values[at] = mean;
    for (int64_t at = 0; at < length; at += 16) {
        __m256 low = _mm256_loadu_ps(values + at) - mean, high = _mm256_loadu_ps(values + at + 8) - mean;
        squares += low * low + high * high;
    }
    float factor = 1 / sqrtf(sum_of(squares) / (float)count + eps);
    for (int64_t at = 0; at < length; at += 8)
        _mm256_storeu_ps(values + at, (_mm256_loadu_ps(values + at) - mean) * factor);
}

/* Rounds one block to int16, and returns its scale. That is NaN if a value is not finite. */
SIMD static float round_to_int16(const float *values, int length, uint32_t *words) {
    float largest = largest_magnitude(values, length);
    if (!isfinite(largest) || largest < FLT_MIN) {
        memset(words, 0, 2 * (size_t)length);
        return isfinite(largest) ? 0 : NAN;
    }
    /* Dividing by the largest first keeps the squares from overflowing or vanishing. */
    float to_unit = 1 / largest;
    __m256 squares = _mm256_setzero_ps();
    for (int at = 0; at < length; at += 16) {
        __m256 low = _mm256_loadu_ps(values + at) * to_unit, high = _mm256_loadu_ps(values + at + 8) * to_unit;
        squares += low * low + high * high;
    }
    float gain = fminf(INT16_LARGEST, INT16_NORM / sqrtf(sum_of(squares)));
    for (int at = 0; at < length; at += 16) {
        __m256i low = _mm256_cvtps_epi32(_mm256_loadu_ps(values + at) * to_unit * gain);
        __m256i high = _mm256_cvtps_epi32(_mm256_loadu_ps(values + at + 8) * to_unit * gain);
        __m256i in_order = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xD8);
        _mm256_storeu_si256((__m256i *)(words + at / 2), in_order);
    }
    return largest / gain;
}

/* Returns the part of Winograd's product that depends on this block alone: each even word times the next. */
SIMD static uint32_t winograd_term(const uint32_t *words, int length) {
    __v8su sums = {0};
    for (int at = 0; at < length / 2; at += 8) {
        __m256i pairs = _mm256_loadu_si256((const __m256i *)(words + at));
        sums += (__v8su)_mm256_madd_epi16(pairs, _mm256_srli_epi64(pairs, 32));
    }
    return sums[0] + sums[2] + sums[4] + sums[6];
}
