/* Turning floats into integers. Every function here takes a length that is a multiple of 16, padded with zeros. */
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

AVX2 static inline float sum_of(__m256 lanes) {
    return ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) + ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
}

/* Returns the largest absolute value, which is not finite if any value is not. */
AVX2 static float largest_magnitude(const float *values, int64_t length) {
    /* As integers, magnitudes keep their order and NaN is above infinity. */
    __m256i largest = _mm256_setzero_si256(), magnitude_bits = _mm256_set1_epi32(0x7FFFFFFF);
    for (int64_t at = 0; at < length; at += 8)
        largest = _mm256_max_epi32(largest, magnitude_bits & _mm256_castps_si256(_mm256_loadu_ps(values + at)));
    largest = _mm256_max_epi32(largest, _mm256_permute2x128_si256(largest, largest, 1));
    largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0x4E));
    largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0xB1));
    return _mm256_castsi256_ps(largest)[0];
}

/* LayerNorm without scale or shift, in place, over the first `count` values. */
AVX2 static void layer_norm(float *values, int64_t count, int64_t length, float eps) {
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
AVX2 static float round_to_int16(const float *values, int length, uint32_t *words) {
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
AVX2 static uint32_t winograd_term(const uint32_t *words, int length) {
    __v8su sums = {0};
    for (int at = 0; at < length / 2; at += 8) {
        __m256i pairs = _mm256_loadu_si256((const __m256i *)(words + at));
        sums += (__v8su)_mm256_madd_epi16(pairs, _mm256_srli_epi64(pairs, 32));
    }
    return sums[0] + sums[2] + sums[4] + sums[6];
}

/* Rounds values to the uint8 levels `value / step + zero_level`, clamped. */
AVX2 static void round_to_levels(const float *values, int length, float step, float zero_level, uint32_t *words) {
    for (int at = 0; at < length; at += 16) {
        __m256i low = _mm256_cvtps_epi32(_mm256_loadu_ps(values + at) / step + (zero_level - 128));
        __m256i high = _mm256_cvtps_epi32(_mm256_loadu_ps(values + at + 8) / step + (zero_level - 128));
        __m256i shorts = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xD8);
        __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
        _mm_storeu_si128((__m128i *)(words + at / 4), bytes ^ _mm_set1_epi8(-128));
    }
}

/* Returns the largest value, or 0 if all are below that. */
AVX2 static float largest_positive(const float *values, int64_t length) {
    __m256 lanes = _mm256_setzero_ps();
    for (int64_t at = 0; at < length; at += 8) lanes = _mm256_max_ps(lanes, _mm256_loadu_ps(values + at));
    float largest = 0;
    for (int lane = 0; lane < 8; lane++) largest = lanes[lane] > largest ? lanes[lane] : largest;
    return largest;
}
