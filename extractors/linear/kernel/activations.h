/* The activations, on eight floats at a time, to about 1e-7. */
#pragma once

#include "layout.h"

typedef enum { NO_ACTIVATION, SILU, GELU, GELU_TANH, QUICK_GELU, RELU } Activation;

/* e^x, as a power of two times a Taylor series. It is 0 below -88, and infinite from 89 on. */
AVX2 static inline __m256 exponential(__m256 x) {
    x = _mm256_min_ps(_mm256_max_ps(x, _mm256_set1_ps(-88)), _mm256_set1_ps(89));
    __m256i power = _mm256_cvtps_epi32(x * 1.44269504f);
    __m256 r = x - _mm256_cvtepi32_ps(power) * 0.693147181f;
    __m256 series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_add_epi32(power, _mm256_set1_epi32(127)), 23));
}

/* The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun for erfc. */
AVX2 static inline __m256 normal_probability(__m256 x) {
    __m256 z = _mm256_max_ps(x, -x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
    __m256 series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    __m256 tail = 0.5f * series * exponential(-z * z);
    return _mm256_blendv_ps(1 - tail, tail, x);
}

AVX2 static inline __m256 activate(__m256 x, Activation activation) {
    switch (activation) {
        case SILU:
            return x / (1 + exponential(-x));
        case GELU:
            return x * normal_probability(x);
        case GELU_TANH: /* (1 + tanh u) / 2 is the logistic function of 2u. */
            return x / (1 + exponential(-1.59576912f * x * (1 + 0.044715f * x * x)));
        case QUICK_GELU:
            return x / (1 + exponential(-1.702f * x));
        case RELU: /* In this order a NaN is passed on. */
            return _mm256_max_ps(_mm256_setzero_ps(), x);
        default:
            return x;
    }
}
