/* Vectors of 8 or 16 floats. Code that uses only these is compiled twice: for AVX2 in module.c, and for AVX-512 in
 * wide.c. Whatever adds up a token's values takes 8 lanes in both, so that both give the same bits. */
#pragma once

#include <immintrin.h>
#include <stdint.h>

#ifdef WIDE
#define SIMD __attribute__((target("avx512f,fma")))
#define INTRINSIC(name) _mm512_##name
typedef __m512 Floats;
typedef __m512i Bits;
#else
#define SIMD __attribute__((target("avx2,fma")))
#define INTRINSIC(name) _mm256_##name
typedef __m256 Floats;
typedef __m256i Bits;
#endif

enum { LANES = sizeof(Floats) / sizeof(float) };
typedef int32_t Ints __attribute__((vector_size(sizeof(Floats))));
typedef uint32_t Words __attribute__((vector_size(sizeof(Floats))));

#define load INTRINSIC(loadu_ps)
#define store INTRINSIC(storeu_ps)
#define all INTRINSIC(set1_ps)
/* These two give their second argument if either is NaN. */
#define greater_of INTRINSIC(max_ps)
#define lesser_of INTRINSIC(min_ps)
#define load_words(address) ((Words)load((const float *)(address)))
#define nearest_ints(floats) ((Ints)INTRINSIC(cvtps_epi32)(floats))
#define to_floats(ints) INTRINSIC(cvtepi32_ps)((Bits)(ints))

/* Exchanges the lanes whose numbers differ only in the bit `distance`. */
SIMD static inline Floats swapped(Floats x, int distance) {
    if (distance == 1) return INTRINSIC(permute_ps)(x, 0xB1);
    if (distance == 2) return INTRINSIC(permute_ps)(x, 0x4E);
#ifdef WIDE
    return distance == 4 ? _mm512_shuffle_f32x4(x, x, 0xB1) : _mm512_shuffle_f32x4(x, x, 0x4E);
#else
    return _mm256_permute2f128_ps(x, x, 1);
#endif
}

/* Returns the greater magnitude in each lane. As integers, magnitudes keep their order and NaN is above infinity. */
SIMD static inline Floats with_magnitude(Floats largest, Floats x) {
    return (Floats)INTRINSIC(max_epi32)((Bits)largest, (Bits)((Ints)x & 0x7FFFFFFF));
}

SIMD static inline float largest_lane(Floats magnitudes) {
#pragma GCC unroll 4
    for (int distance = 1; distance < LANES; distance *= 2)
        magnitudes = with_magnitude(magnitudes, swapped(magnitudes, distance));
    return magnitudes[0];
}

SIMD static inline float sum_of(__m256 lanes) {
    return ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) + ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
}

/* Rounds 16 values, each times `gain`, to signed bytes. */
SIMD static inline __m128i sixteen_bytes(const float *values, float gain) {
#ifdef WIDE
    return _mm512_cvtsepi32_epi8((Bits)nearest_ints(load(values) * gain));
#else
    __m256i shorts = _mm256_packs_epi32((Bits)nearest_ints(load(values) * gain), (Bits)nearest_ints(load(values + 8) * gain));
    return _mm_shuffle_epi32(_mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1)), 0xD8);
#endif
}

/* Copies eight rows to eight columns. `length`, of a row, is a multiple of 4. */
SIMD static inline void transpose_eight(const float *from, int64_t from_stride, int64_t length, float *to, int64_t to_stride) {
    for (int64_t at = 0; at < length; at += 4) {
        __m256 rows[4]; /* four values of a row, and of the fourth row after it */
        for (int row = 0; row < 4; row++)
            rows[row] = _mm256_set_m128(_mm_loadu_ps(from + (row + 4) * from_stride + at), _mm_loadu_ps(from + row * from_stride + at));
        __m256 low[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
        __m256 high[] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
        _mm256_storeu_ps(to + at * to_stride, _mm256_shuffle_ps(low[0], low[1], 0x44));
        _mm256_storeu_ps(to + (at + 1) * to_stride, _mm256_shuffle_ps(low[0], low[1], 0xEE));
        _mm256_storeu_ps(to + (at + 2) * to_stride, _mm256_shuffle_ps(high[0], high[1], 0x44));
        _mm256_storeu_ps(to + (at + 3) * to_stride, _mm256_shuffle_ps(high[0], high[1], 0xEE));
    }
}
