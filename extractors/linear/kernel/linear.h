/* Applying a linear layer in integers to tokens. */
#pragma once

#include <stdlib.h>

#include "activations.h"
#include "rotation.h"
#include "rounding.h"

/* Tokens go through in chunks of this many tiles, which bounds the memory that a call takes. */
enum { CHUNK_TILES = 64 };
/* Up to this many tiles, such as one query's, the tokens stay in the cache and the time goes into reading weights. */
enum { FEW_TILES = 8 };

/* Note [Anchors]
 *
 * Attention averages over a picture's tokens, so an error that they all share does not cancel, and an error in the
 * class token goes straight into the row. An int8 layer therefore rounds only a token's difference from its anchor,
 * and the anchors go through the layer in int16. A class token is its own anchor, and the anchor of the other tokens
 * is their mean. Nothing is calibrated, so a picture's result depends on it alone. */
typedef struct {
    float *inputs, *outputs; /* by picture: the class tokens, and then the mean */
} Anchors;

static inline int64_t anchor_of(const Call *call, int64_t row) {
    return row / call->picture_tokens * (call->class_tokens + 1) + smaller(row % call->picture_tokens, call->class_tokens);
}

/* Copies a token to `values`, pads it, and applies the LayerNorm before the layer. */
SIMD static void read_token(const Layer *layer, const Call *call, const float *token, float *values) {
    const int64_t inputs = layer->inputs, length = padded_inputs(layer);
    memcpy(values, token, (size_t)inputs * sizeof(float));
    memset(values + inputs, 0, (size_t)(length - inputs) * sizeof(float));
    if (call->norm_eps >= 0) layer_norm(values, inputs, length, call->norm_eps);
    if (call->norm_eps >= 0 && layer->norm)
        for (int64_t at = 0; at < inputs; at++) values[at] = values[at] * layer->norm[at] + layer->norm[inputs + at];
}

/* Rounds a token into place `row` of each of its tile's blocks. `values` is scratch memory for it. */
SIMD static void round_token(
    const Layer *layer, const Call *call, const float *token, const float *anchor, float *restrict values,
    TokenBlock *blocks, int64_t stride, int row
) {
    if (anchor) {
        for (int64_t at = 0; at < layer->inputs; at++) values[at] = (token[at] - anchor[at]) * layer->gains[at];
        memset(values + layer->inputs, 0, (size_t)(padded_inputs(layer) - layer->inputs) * sizeof(float));
    } else {
        read_token(layer, call, token, values);
    }
    for (int64_t block = 0; block < layer->blocks; block++, values += block_values(layer)) {
        TokenBlock *tokens = &blocks[block * stride];
        const int count = block_length(layer, block);
        if (anchor) {
            const float group_norm = layer->levels <= NARROW_LEVELS ? TOKEN_GROUP_NORM : 0;
            tokens->scales[row] = round_to_int8(values, count, INT8_MAX, group_norm, tokens->words[row]);
            set_offset_terms(layer, tokens, row, count);
        } else {
            tokens->scales[row] = round_to_int16(values, count, tokens->words[row]);
            tokens->terms[row] = layer->has_winograd_terms ? winograd_term(tokens->words[row], count) : 0;
        }
    }
}

/* Takes the terms off a tile's sums, scales them, and adds them to `totals`. */
SIMD static inline void add_scaled(const TokenBlock *tokens, const WeightBlock *weights, Sums sums, float (*totals)[PANEL_OUTPUTS]) {
    for (int column = 0; column < PANEL_OUTPUTS; column += LANES) {
        const Words weight_terms = load_words(&weights->terms[column]);
        const Floats weight_scales = load(&weights->scales[column]);
#pragma GCC unroll 8
        for (int row = 0; row < TILE_TOKENS; row++) {
            Words exact = load_words(&sums[row][column]) - (weight_terms + tokens->terms[row]);
            Floats product = to_floats(exact) * weight_scales * tokens->scales[row];
            store(&totals[row][column], load(&totals[row][column]) + product);
        }
    }
}

/* Writes the first `count` of one token's totals for one panel to `out`, or adds them to it, and then activates them. */
SIMD static inline void write_outputs(const Call *call, const float *totals, int count, float *out) {
    for (int column = 0; column < count; column += LANES) {
        Floats values = load(totals + column);
        if (column + LANES <= count) {
            if (call->adds_to_output) values += load(out + column);
            store(out + column, activate(values, call->activation));
        } else {
            for (int at = column; call->adds_to_output && at < count; at++) values[at - column] += out[at];
            values = activate(values, call->activation);
            for (int at = column; at < count; at++) out[at] = values[at - column];
        }
    }
}

/* Computes one panel of outputs for a chunk of rounded tokens. Each token's sums are added to its `starts`. */
SIMD static void multiply_panel(
    const Layer *layer, const Call *call, const TokenBlock *tokens, const float *const *starts, int64_t rows, int64_t panel,
    float *out
) {
    float totals[CHUNK_TILES * TILE_TOKENS][PANEL_OUTPUTS] __attribute__((aligned(64)));
    Sums sums __attribute__((aligned(64))) = {{0}};
    const int64_t tiles = parts_of(rows, TILE_TOKENS), first_output = panel * PANEL_OUTPUTS;
    const bool is_few = tiles <= FEW_TILES;
    const int64_t prefetch_bytes = is_few ? 0 : 64 * smaller(16, parts_of(sizeof(WeightBlock) / 64, tiles));
    const int64_t turns = parts_of(rows, TURN_TOKENS) * TURN_TOKENS * TILE_TURNS / TILE_TOKENS;
    const uintptr_t weight_step = (uintptr_t)parts_of(sizeof(WeightBlock), turns);
    const int count = (int)smaller(PANEL_OUTPUTS, layer->outputs - first_output);
    for (int64_t block = 0; block < layer->blocks; block++) {
        const WeightBlock *weights = &layer->weights[panel * layer->blocks + block];
        const int words = block_length(layer, block) / values_per_word(layer);
        const bool is_last = block + 1 == layer->blocks;
        for (int64_t tile = 0; tile < tiles; tile++, tokens++) {
            const int64_t first_row = tile * TILE_TOKENS, stop_row = smaller(rows, first_row + TILE_TOKENS);
            /* The next weights come from main memory, a little with each tile. So do the outputs' cache lines. */
            for (int64_t at = tile * prefetch_bytes; at < (tile + 1) * prefetch_bytes; at += 64)
                __builtin_prefetch((const void *)((uintptr_t)(weights + 1) + (uintptr_t)at), 0, 2);
            for (int64_t row = first_row; is_last && row < stop_row; row++) {
                __builtin_prefetch(out + row * layer->outputs + first_output, 1);
                __builtin_prefetch(out + row * layer->outputs + first_output + count - 1, 1);
            }
            for (int row = 0; block == 0 && row < TILE_TOKENS; row++)
                memcpy(totals[first_row + row], starts[first_row + row] + first_output, sizeof totals[0]);

            Ahead ahead = {(uintptr_t)(tokens + 1), parts_of(sizeof *tokens, TILE_TURNS)};
            if (is_few) ahead = (Ahead){(uintptr_t)(weights + 1) + (uintptr_t)tile * TILE_TURNS * weight_step, weight_step};
            layer->tile(tokens, weights, words, (int)(stop_row - first_row), ahead, sums);
            add_scaled(tokens, weights, sums, totals + first_row);
            for (int64_t row = first_row; is_last && row < stop_row; row++)
                write_outputs(call, totals[row], count, out + row * layer->outputs + first_output);
        }
    }
}

/* Rounds and multiplies `rows` tokens, a chunk at a time. In int8 they have `anchors`, and any norm is done. */
static bool multiply_tokens(const Layer *layer, const Call *call, const float *in, int64_t rows, Anchors anchors, float *out) {
    /* The chunks are of one size, since a small last one would read all the weights for little. */
    const int64_t most_tiles = parts_of(parts_of(rows, TILE_TOKENS), parts_of(rows, CHUNK_TILES * TILE_TOKENS));
    const int64_t chunk_rows = most_tiles * TILE_TOKENS, length = padded_inputs(layer);
    TokenBlock *tokens = aligned_alloc(64, (size_t)(most_tiles * layer->blocks) * sizeof(TokenBlock));
    float *scratch = aligned_alloc(64, (size_t)(call->threads * length) * sizeof(float));
    const float *starts[CHUNK_TILES * TILE_TOKENS];
    const bool has_memory = tokens && scratch;
    for (int64_t first = 0; has_memory && first < rows; first += chunk_rows) {
        const int64_t count = smaller(chunk_rows, rows - first), tiles = parts_of(count, TILE_TOKENS);
#pragma omp parallel num_threads(call->threads)
        {
#pragma omp for
            for (int part = 0; part < call->threads; part++) {
                const int64_t stop = (part + 1) * tiles / call->threads * TILE_TOKENS;
                for (int64_t row = part * tiles / call->threads * TILE_TOKENS; row < stop; row++) {
                    /* The last token is repeated to fill its tile. */
                    const int64_t token = smaller(first + row, rows - 1), anchor = layer->exact ? anchor_of(call, token) : 0;
                    starts[row] = layer->exact ? anchors.outputs + anchor * layer->outputs : layer->bias;
                    round_token(
                        layer, call, in + token * layer->inputs, layer->exact ? anchors.inputs + anchor * layer->inputs : NULL,
                        scratch + part * length, tokens + row / TILE_TOKENS, tiles, (int)(row % TILE_TOKENS)
                    );
                }
            }
#pragma omp for
            for (int64_t panel = 0; panel < layer->panels; panel++)
                multiply_panel(layer, call, tokens, starts, count, panel, out + first * layer->outputs);
        }
    }
    free(tokens);
    free(scratch);
    return has_memory;
}

/* Adds each of one picture's tokens to its anchor. With a LayerNorm, it first writes the token's norm to `normed`. */
SIMD static void find_anchors(const Layer *layer, const Call *call, const float *in, int64_t picture, float *normed, float *anchors) {
    const int64_t inputs = layer->inputs, first = picture * call->picture_tokens;
    float values[normed ? padded_inputs(layer) : 1];
    for (int64_t row = first; row < first + call->picture_tokens; row++) {
        const float *token = in + row * inputs;
        if (normed) {
            read_token(layer, call, token, values);
            token = memcpy(normed + row * inputs, values, (size_t)inputs * sizeof(float));
        }
        const float share = row - first < call->class_tokens ? 1 : 1.f / (float)(call->picture_tokens - call->class_tokens);
        float *restrict anchor = anchors + anchor_of(call, row) * inputs;
        for (int64_t at = 0; at < inputs; at++) anchor[at] += share * token[at];
    }
}

/* Applies the layer to `rows` tokens. In int16 each token's result depends on it alone. Returns false if there is no
 * memory. */
static bool apply_layer(const Layer *layer, const Call *call, const float *in, int64_t rows, float *out) {
    if (!rows) return true;
    if (!layer->exact) return multiply_tokens(layer, call, in, rows, (Anchors){0}, out);
    if (call->picture_tokens <= call->class_tokens) return apply_layer(layer->exact, call, in, rows, out);
    const int64_t pictures = rows / call->picture_tokens, count = pictures * (call->class_tokens + 1);
    /* The last panel reads beyond the outputs. */
    const Anchors anchors = {
        calloc((size_t)(count * layer->inputs), sizeof(float)), calloc((size_t)(count * layer->outputs + PANEL_OUTPUTS), sizeof(float))
    };
    float *normed = call->norm_eps >= 0 ? malloc((size_t)(rows * layer->inputs) * sizeof(float)) : NULL;
    bool has_memory = anchors.inputs && anchors.outputs && (normed || call->norm_eps < 0);
    if (has_memory) {
#pragma omp parallel for num_threads(call->threads)
        for (int64_t picture = 0; picture < pictures; picture++) find_anchors(layer, call, in, picture, normed, anchors.inputs);
        const Call plain = {.norm_eps = -1, .threads = call->threads};
        has_memory = apply_layer(layer->exact, &plain, anchors.inputs, count, anchors.outputs) &&
                     multiply_tokens(layer, call, normed ? normed : in, rows, anchors, out);
    }
    free(anchors.inputs);
    free(anchors.outputs);
    free(normed);
    return has_memory;
}
