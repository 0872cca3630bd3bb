/* Rounding a layer's weights, and putting them in the tiles' layout. */
#pragma once

#include <stdlib.h>

#include "rotation.h"
#include "rounding.h"
#include "slabs.h"
#include "tiles.h"

static void free_layer(Layer *layer) {
    if (!layer) return;
    leave_slab(layer->slab);
    free(layer->bias);
    free(layer->norm);
    free_layer(layer->exact);
    free(layer->gains);
    free(layer);
}

/* Returns a copy of `count` floats, padded with zeros to `length`, or NULL if there is no memory. */
static float *padded_copy(const float *values, int64_t count, int64_t length) {
    float *copy = calloc((size_t)length, sizeof(float));
    return copy ? memcpy(copy, values, (size_t)count * sizeof(float)) : NULL;
}

/* Returns a layer whose weights are yet to be filled, or NULL if there is no memory. With `exact` it is in int8, and
 * takes charge of that layer, even if it fails. */
static Layer *new_layer(int64_t inputs, int64_t outputs, const float *bias, Tile *tile, Layer *exact) {
    Layer *layer = malloc(sizeof *layer);
    if (!layer) return free_layer(exact), NULL;
    *layer = (Layer){.inputs = inputs, .outputs = outputs, .tile = tile, .exact = exact};
    layer->has_winograd_terms = tile == winograd_tile || tile == avx512_winograd_tile;
    layer->has_group_terms = tile == narrow_int8_tile;
    layer->blocks = parts_of(inputs, block_values(layer));
    layer->panels = parts_of(outputs, PANEL_OUTPUTS);
    size_t weight_blocks = (size_t)(layer->panels * layer->blocks);
    layer->weights = take_from_slab((int64_t)(weight_blocks * sizeof(WeightBlock)), &layer->slab);
    layer->bias = padded_copy(bias, outputs, layer->panels * PANEL_OUTPUTS);
    if (!layer->weights || !layer->bias) return free_layer(layer), NULL;
    return layer;
}

/* Copies one block of one output's weights, with zeros beyond the matrix. */
static void copy_block(const Layer *layer, const float *matrix, int64_t output, int64_t block, float *to) {
    int64_t first = block * block_values(layer);
    size_t count = output < layer->outputs ? (size_t)smaller(block_values(layer), layer->inputs - first) : 0;
    if (count) memcpy(to, matrix + output * layer->inputs + first, count * sizeof(float));
    memset(to + count, 0, ((size_t)block_values(layer) - count) * sizeof(float));
}

/* Rounds one block of one output's weights to the bytes of an int8 layer, and returns their scale. */
SIMD static float round_int8_weights(const Layer *layer, int64_t block, float *values, uint32_t *words) {
    const int length = block_length(layer, block);
    const float *gains = layer->gains + block * block_values(layer);
    /* An input whose gain is 0 has only weights of 0. */
    for (int at = 0; at < length; at += LANES)
        store(values + at, (Floats)((Ints)(load(values + at) / load(gains + at)) & (load(gains + at) != 0)));
    const float scale = round_to_int8(values, length, layer->levels, layer->levels <= NARROW_LEVELS ? WEIGHT_GROUP_NORM : 0, words);
    const uint8_t offset = (uint8_t)(layer->levels + 1);
    for (int at = 0; at < length; at++) ((uint8_t *)words)[at] += offset;
    return scale / (float)rotation_size(length);
}

/* Packs eight outputs from `first` on. They lie side by side in the matrix, so the next eight are fetched meanwhile. */
SIMD static void pack_eight_outputs(Layer *layer, const float *matrix, int64_t first) {
    const int column = (int)(first % PANEL_OUTPUTS);
    uintptr_t ahead = (uintptr_t)matrix + (uintptr_t)((first + 8) * layer->inputs) * sizeof(float);
    for (int64_t block = 0; block < layer->blocks; block++) {
        WeightBlock *weights = &layer->weights[first / PANEL_OUTPUTS * layer->blocks + block];
        uint32_t words[8][BLOCK_WORDS];
        for (int row = 0; row < 8; row++) {
            float values[4 * BLOCK_WORDS];
            for (int line = 0; line < block_values(layer) / 16; line++, ahead += 64) __builtin_prefetch((const void *)ahead);
            copy_block(layer, matrix, first + row, block, values);
            weights->scales[column + row] = layer->exact ? round_int8_weights(layer, block, values, words[row])
                                                         : round_to_int16(values, 2 * BLOCK_WORDS, words[row]);
            weights->terms[column + row] = layer->has_winograd_terms ? winograd_term(words[row], 2 * BLOCK_WORDS) : 0;
        }
        transpose_eight((const float *)words, BLOCK_WORDS, BLOCK_WORDS, (float *)&weights->words[0][column], PANEL_OUTPUTS);
    }
}

static void pack_weights(Layer *layer, const float *matrix, int threads) {
    if (layer->exact) pack_weights(layer->exact, matrix, threads);
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < layer->panels * PANEL_OUTPUTS; first += 8) pack_eight_outputs(layer, matrix, first);
}

