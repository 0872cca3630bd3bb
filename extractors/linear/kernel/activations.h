/* The activations, on a vector at a time, to about 1e-7. */
#pragma once

#include "layout.h"

/* e^x, as a power of two times a Taylor series. It is 0 below -88, and infinite from 89 on. */
SIMD static inline Floats exponential(Floats x) {
    x = lesser_of(greater_of(x, all(-88)), all(89));
    Ints power = nearest_ints(x * 1.44269504f);
    Floats r = x - to_floats(power) * 0.693147181f;
    Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * (Floats)((power + 127) << 23);
}

/* The power in a softmax, of a score less the largest. The floor keeps out subnormal numbers, which are slow. Adding
 * 0 times the gap passes a NaN on. */
SIMD static inline Floats softmax_power(Floats gap) { return exponential(greater_of(gap, all(-50))) + 0 * gap; }

/* The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun for erfc. */
SIMD static inline Floats normal_probability(Floats x) {
    Floats z = greater_of(x, -x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
    Floats series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    Floats tail = 0.5f * series * exponential(-z * z);
    Ints is_negative = (Ints)x >> 31;
    return (Floats)((is_negative & (Ints)tail) | (~is_negative & (Ints)(1 - tail)));
}

SIMD static inline Floats activate(Floats x, Activation activation) {
    switch (activation) {
        case SILU:
            return x / (1 + exponential(-x));
        case GELU:
            return x * normal_probability(x);
        case GELU_TANH: /* (1 + tanh u) / 2 is the logistic function of 2u. */
            return x / (1 + exponential(-1.59576912f * x * (1 + 0.044715f * x * x)));
        case QUICK_GELU:
            return x / (1 + exponential(-1.702f * x));
        case RELU:
            return greater_of(all(0), x);
        default:
            return x;
    }
}
