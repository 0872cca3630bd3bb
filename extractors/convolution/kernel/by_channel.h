/* Layers that treat each channel separately, in fp32: depthwise convolutions, and max-pooling. */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "vectors.h"

/* A strip is this many neighbouring pixels of the output. They are computed together, a run of channels at a time. */
enum { STRIP = 4, RUN = 2 * LANES };

/* One tap of a strip's windows: where its weights begin, and the pixel that it sees in each window. */
typedef struct {
    int64_t weights;
    const float *pixels[STRIP];
} Tap;

/* Lists the taps of the strip that begins at a pixel of the output, and returns their end.
 * Taps above or below the input are left out, and those beside it see `padding`. */
INLINE Tap *list_taps(const Pass *pass, int64_t item, int64_t z, int64_t y, int64_t x, const float *padding, Tap *tap) {
    const Shape *shape = &pass->shape;
    const int64_t *size = pass->in_size, *kernel = shape->kernel, channels = shape->groups, stride = shape->stride[2];
    const int64_t front = z * shape->stride[0] - shape->padding[0], top = y * shape->stride[1] - shape->padding[1], left = x * stride - shape->padding[2];
    const bool is_whole = left >= 0 && left + (STRIP - 1) * stride + kernel[2] <= size[2];
    for (int64_t depth = front < 0 ? 0 : front; depth < smaller(front + kernel[0], size[0]); depth++)
        for (int64_t down = top < 0 ? 0 : top; down < smaller(top + kernel[1], size[1]); down++) {
            const float *line = pass->in + ((item * size[0] + depth) * size[1] + down) * size[2] * channels;
            int64_t weights = ((depth - front) * kernel[1] + down - top) * kernel[2] * channels;
            for (int64_t across = left; across < left + kernel[2]; across++, tap++, weights += channels) {
                tap->weights = weights;
#pragma GCC unroll 4
                for (int pixel = 0; pixel < STRIP; pixel++) {
                    const int64_t column = across + pixel * stride;
                    tap->pixels[pixel] = is_whole || (column >= 0 && column < size[2]) ? line + column * channels : padding;
                }
            }
        }
    return tap;
}

/* Computes a run of channels from `first` on, or the `count` that are left, of a strip of `pixels` at `offset`. */
INLINE void reduce_run(
    const Pass *pass, bool is_pool, const Tap *tap, const Tap *stop, int64_t offset, int64_t pixels, int64_t first, int64_t count, Activation activation
) {
    Floats results[2 * STRIP];
#pragma GCC unroll 8
    for (int at = 0; at < 2 * STRIP; at++)
        results[at] = is_pool ? all(-INFINITY) : load_some(pass->bias + first + at % 2 * LANES, count - at % 2 * LANES);
    for (; tap < stop; tap++)
#pragma GCC unroll 8
        for (int at = 0; at < 2 * STRIP; at++) {
            const int64_t channel = first + at % 2 * LANES, left = count - at % 2 * LANES;
            const Floats values = load_some(tap->pixels[at / 2] + channel, left);
            if (is_pool)
                results[at] = greater_of(results[at], values);
            else
                results[at] = multiply_add(values, load_some((const float *)pass->weights + tap->weights + channel, left), results[at]);
        }
#pragma GCC unroll 8
    for (int at = 0; at < 2 * STRIP; at++)
        if (at / 2 < pixels && at % 2 * LANES < count)
            write_outputs(pass, offset + at / 2 * pass->shape.groups + first + at % 2 * LANES, count - at % 2 * LANES, activation, results[at]);
}

/* Computes a line of the output. Lines are numbered through all items. */
SIMD __attribute__((noinline)) static void reduce_line(const Pass *given_pass, int64_t line, const float *padding, Tap *taps) {
    const Pass copy = *given_pass, *pass = &copy;
    const int64_t channels = pass->shape.groups, whole = channels / RUN * RUN, *size = pass->out_size;
    const int64_t item = line / size[1] / size[0], z = line / size[1] % size[0], y = line % size[1];
    /* The processor does not foresee the order of the runs, so they fetch the input that is new to the next line. */
    const Shape *shape = &pass->shape;
    const int64_t back = smaller(z * shape->stride[0] - shape->padding[0] + shape->kernel[0], pass->in_size[0]) - 1;
    const int64_t below = y * shape->stride[1] - shape->padding[1] + shape->kernel[1], step = STRIP * RUN * shape->stride[1] * shape->stride[2];
    const float *ahead = pass->in + ((item * pass->in_size[0] + back) * pass->in_size[1] + below) * pass->in_size[2] * channels;
    for (int64_t x = 0; x < size[2]; x += STRIP) {
        const Tap *stop = list_taps(pass, item, z, y, x, padding, taps);
        const int64_t offset = (line * size[2] + x) * channels, pixels = size[2] - x;
        for (int64_t first = 0; first < whole; first += RUN) {
            for (const float *end = ahead + step; ahead < end; ahead += 32) __builtin_prefetch(ahead, 0, 2), __builtin_prefetch(ahead + 16, 0, 2);
            if (pass->weights)
                WITH_ACTIVATION(pass, reduce_run(pass, false, taps, stop, offset, pixels, first, RUN, activation))
            else
                reduce_run(pass, true, taps, stop, offset, pixels, first, RUN, NO_ACTIVATION);
        }
        if (whole < channels) reduce_run(pass, !pass->weights, taps, stop, offset, pixels, whole, channels - whole, pass->activation);
    }
}

/* Convolves with weights that are by tap and then by channel, or takes each window's maximum if there are none. */
SIMD static bool by_channel(const Pass *pass) {
    const int64_t channels = pass->shape.groups, tap_count = volume(pass->shape.kernel);
    bool has_memory = true;
#pragma omp parallel num_threads(pass->threads) reduction(&& : has_memory)
    {
        Tap *taps = malloc((size_t)tap_count * sizeof(Tap) + (size_t)channels * sizeof(float));
        float *padding = (has_memory = taps) ? (float *)(taps + tap_count) : NULL;
        for (int64_t channel = 0; taps && channel < channels; channel++) padding[channel] = pass->weights ? 0 : -INFINITY;
#pragma omp for
        for (int64_t line = 0; line < pass->items * pass->out_size[0] * pass->out_size[1]; line++)
            if (taps) reduce_line(pass, line, padding, taps);
        free(taps);
    }
    return has_memory;
}
