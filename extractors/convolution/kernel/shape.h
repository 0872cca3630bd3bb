/* What the binding and the routines of each instruction set share.
 *
 * Arrays are float32 (item, depth, height, width, channel). A 2D convolution has a depth of 1. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "../../linear/kernel/activations.h"

typedef struct {
    int64_t groups, inputs, outputs; /* the channels are those of one group */
    int64_t kernel[3], stride[3], padding[3];
} Shape;

/* One application of a layer. `residual` is NULL, or is added before the activation. It may be `out` itself. */
typedef struct {
    Shape shape;
    int64_t items, in_size[3], out_size[3];
    const void *weights;
    const float *bias, *in, *residual;
    float *out;
    Activation activation;
    int threads;
} Pass;

/* The last three return false if there is no memory. */
typedef struct {
    int64_t (*packed_bytes)(const Shape *shape);
    bool (*pack)(const Shape *shape, const float *weights, const float *factors, void *packed, int threads);
    bool (*convolve)(const Pass *pass);
    bool (*by_channel)(const Pass *pass);
} Convolutions;

extern const Convolutions AVX2_CONVOLUTIONS, AVX_VNNI_CONVOLUTIONS, AVX512_CONVOLUTIONS;

static inline int64_t volume(const int64_t *size) { return size[0] * size[1] * size[2]; }
