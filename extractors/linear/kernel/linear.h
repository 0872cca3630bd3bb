/* A linear layer in integers: packing its weights, and applying it to tokens. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#include "activations.h"
#include "rounding.h"
#include "slabs.h"
#include "tiles.h"

/* Tokens go through in chunks of this many tiles, which bounds the memory that a call takes. */
enum { CHUNK_TILES = 64 };
/* Up to this many tiles, such as one query's, the tokens stay in the cache and the time goes into reading weights. */
enum { FEW_TILES = 8 };

/* An int8 weight that is left out of the tile, and multiplied on its own. Those are the few that could take a sum
 * of four products beyond 16 bits. */
typedef struct {
    int16_t output, input, weight;
} Excess;

typedef struct {
    int64_t inputs, outputs, blocks, panels;
    int values_per_word;
    Tile *tile;
    Slab *slab;
    WeightBlock *weights; /* by panel, then by block */
    float *bias;          /* padded to whole panels */
    float *norm;          /* the scales and then the shifts of the LayerNorm before the layer, or NULL */
    Excess *excess;
    int64_t *excess_ends; /* for each of `weights`, where its part of `excess` ends */
} Layer;

typedef struct {
    float norm_eps; /* negative for no LayerNorm before the layer */
    Activation activation;
    bool adds_to_output;
    /* For int8: a token's levels have `fixed_step` if that is positive. Otherwise they span the token's values: from
     * `-floor` up if that is positive, or else evenly around zero. */
    float fixed_step, floor;
    int threads;
} Call;

static int block_values(const Layer *layer) { return BLOCK_WORDS * layer->values_per_word; }

static int64_t padded_inputs(const Layer *layer) { return 16 * parts_of(layer->inputs, 16); }

static int block_length(const Layer *layer, int64_t block) {
    return (int)smaller(block_values(layer), padded_inputs(layer) - block * block_values(layer));
}

static void free_layer(Layer *layer) {
    if (!layer) return;
    leave_slab(layer->slab);
    free(layer->bias);
    free(layer->norm);
    free(layer->excess);
    free(layer->excess_ends);
    free(layer);
}

/* Returns a layer whose weights are yet to be filled, or NULL if there is no memory. */
static Layer *new_layer(int64_t inputs, int64_t outputs, const float *bias, int values_per_word, Tile *tile) {
    Layer *layer = calloc(1, sizeof *layer);
    if (!layer) return NULL;
    *layer = (Layer){.inputs = inputs, .outputs = outputs, .values_per_word = values_per_word, .tile = tile};
    layer->blocks = parts_of(inputs, block_values(layer));
    layer->panels = parts_of(outputs, PANEL_OUTPUTS);
    size_t weight_blocks = (size_t)(layer->panels * layer->blocks);
    layer->weights = take_from_slab((int64_t)(weight_blocks * sizeof(WeightBlock)), &layer->slab);
    layer->bias = calloc((size_t)layer->panels * PANEL_OUTPUTS, sizeof(float));
    layer->excess_ends = calloc(weight_blocks, sizeof(int64_t));
    if (!layer->weights || !layer->bias || !layer->excess_ends) {
        free_layer(layer);
        return NULL;
    }
    memcpy(layer->bias, bias, (size_t)outputs * sizeof(float));
    return layer;
}

/* Gives the LayerNorm before a layer a scale and a shift for each input. Returns false if there is no memory. */
static bool set_norm(Layer *layer, const float *scales_and_shifts) {
    const size_t bytes = 2 * (size_t)layer->inputs * sizeof(float);
    if ((layer->norm = malloc(bytes))) memcpy(layer->norm, scales_and_shifts, bytes);
    return layer->norm != NULL;
}

/* Copies one block of one output's weights, with zeros beyond the matrix. */
static void copy_block(const Layer *layer, const void *matrix, size_t item, int64_t output, int64_t block, void *to) {
    int64_t first = block * block_values(layer);
    size_t count = output < layer->outputs ? (size_t)smaller(block_values(layer), layer->inputs - first) : 0;
    if (count) memcpy(to, (const char *)matrix + (size_t)(output * layer->inputs + first) * item, count * item);
    memset((char *)to + count * item, 0, ((size_t)block_values(layer) - count) * item);
}

static void set_column(WeightBlock *weights, int column, const uint32_t *words) {
    for (int word = 0; word < BLOCK_WORDS; word++) weights->words[word][column] = words[word];
}

/* Does what `set_column` does for eight columns, by transposing 8 x 8 words at a time. */
AVX2 static void set_eight_columns(WeightBlock *weights, int column, uint32_t (*words)[BLOCK_WORDS]) {
    for (int word = 0; word < BLOCK_WORDS; word += 4) {
        __m256 rows[4]; /* four words of a column, and of the fourth column after it */
        for (int row = 0; row < 4; row++)
            rows[row] = _mm256_castsi256_ps(_mm256_set_m128i(
                _mm_loadu_si128((const __m128i *)&words[row + 4][word]), _mm_loadu_si128((const __m128i *)&words[row][word])
            ));
        __m256 low[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
        __m256 high[] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
        _mm256_storeu_ps((float *)&weights->words[word][column], _mm256_shuffle_ps(low[0], low[1], 0x44));
        _mm256_storeu_ps((float *)&weights->words[word + 1][column], _mm256_shuffle_ps(low[0], low[1], 0xEE));
        _mm256_storeu_ps((float *)&weights->words[word + 2][column], _mm256_shuffle_ps(high[0], high[1], 0x44));
        _mm256_storeu_ps((float *)&weights->words[word + 3][column], _mm256_shuffle_ps(high[0], high[1], 0xEE));
    }
}

/* Packs eight outputs from `first` on. They lie side by side in the matrix, so the next eight are fetched meanwhile. */
AVX2 static void pack_eight_outputs(Layer *layer, const float *matrix, int64_t first) {
    const int column = (int)(first % PANEL_OUTPUTS);
    uintptr_t ahead = (uintptr_t)matrix + (uintptr_t)((first + 8) * layer->inputs) * sizeof(float);
    for (int64_t block = 0; block < layer->blocks; block++) {
        WeightBlock *weights = &layer->weights[first / PANEL_OUTPUTS * layer->blocks + block];
        uint32_t words[8][BLOCK_WORDS];
        for (int row = 0; row < 8; row++) {
            float values[2 * BLOCK_WORDS];
            for (size_t line = 0; line < sizeof values / 64; line++, ahead += 64) __builtin_prefetch((const void *)ahead);
            copy_block(layer, matrix, sizeof(float), first + row, block, values);
            weights->scales[column + row] = round_to_int16(values, 2 * BLOCK_WORDS, words[row]);
            weights->terms[column + row] = layer->tile == winograd_tile ? winograd_term(words[row], 2 * BLOCK_WORDS) : 0;
        }
        set_eight_columns(weights, column, words);
    }
}

static void pack_int16(Layer *layer, const float *matrix, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < layer->panels * PANEL_OUTPUTS; first += 8) pack_eight_outputs(layer, matrix, first);
}

/* Moves weights from `levels` to `excess` until no 16-bit sum of the int8 tile can overflow. Returns how many. */
static int take_excess(int8_t *levels, int column, Excess *excess) {
    int count = 0;
    /* Such a sum has two neighbours in a word, and the two at their place in the next word. */
    for (int first = 0; first < 4 * BLOCK_WORDS; first += first % 8 ? 6 : 2) {
        const int inputs[] = {first, first + 1, first + 4, first + 5};
        int positive = 0, negative = 0;
        for (int term = 0; term < 4; term++) {
            int weight = levels[inputs[term]];
            int *side = weight > 0 ? &positive : &negative;
            if ((*side + abs(weight)) * UINT8_MAX <= INT16_MAX) {
                *side += abs(weight);
            } else {
                excess[count++] = (Excess){(int16_t)column, (int16_t)inputs[term], (int16_t)weight};
                levels[inputs[term]] = 0;
            }
        }
    }
    return count;
}

/* Returns false if there is no memory. */
static bool pack_int8(Layer *layer, const int8_t *matrix, const float *scales) {
    int64_t count = 0, capacity = 0;
    for (int64_t number = 0; number < layer->panels * layer->blocks; number++) {
        WeightBlock *weights = &layer->weights[number];
        for (int column = 0; column < PANEL_OUTPUTS; column++) {
            if (count + 4 * BLOCK_WORDS > capacity) {
                capacity = 2 * capacity + 4 * BLOCK_WORDS;
                Excess *larger = realloc(layer->excess, (size_t)capacity * sizeof(Excess));
                if (!larger) return false;
                layer->excess = larger;
            }
            uint32_t words[BLOCK_WORDS], sum = 0;
            int8_t *levels = (int8_t *)words;
            int64_t output = number / layer->blocks * PANEL_OUTPUTS + column;
            copy_block(layer, matrix, 1, output, number % layer->blocks, levels);
            for (int at = 0; at < 4 * BLOCK_WORDS; at++) sum += (uint32_t)levels[at];
            weights->terms[column] = sum;
            weights->scales[column] = output < layer->outputs ? scales[output] : 0;
            count += take_excess(levels, column, layer->excess + count);
            set_column(weights, column, words);
        }
        layer->excess_ends[number] = count;
    }
    return true;
}

/* Rounds a token, which is in `values` with its padding, into place `row` of each of its tile's blocks. */
AVX2 static void round_token(const Layer *layer, const Call *call, float *values, TokenBlock *blocks, int64_t stride, int row) {
    int64_t length = padded_inputs(layer);
    if (call->norm_eps >= 0) layer_norm(values, layer->inputs, length, call->norm_eps);
    if (call->norm_eps >= 0 && layer->norm)
        for (int64_t at = 0; at < layer->inputs; at++) values[at] = values[at] * layer->norm[at] + layer->norm[layer->inputs + at];
    float step = 0, zero_level = 128;
    if (layer->values_per_word == 4) {
        float largest = largest_magnitude(values, length);
        step = call->fixed_step > 0 ? call->fixed_step : fmaxf(largest, 1e-12f) / 127;
        if (call->floor > 0 && isfinite(largest)) {
            /* Two of the 255 steps are spare, for rounding the zero level up and the values to the nearest. */
            step = (largest_positive(values, length) + call->floor) / 253;
            zero_level = ceilf(call->floor / step);
        }
        if (!isfinite(largest)) step = NAN;
    }
    for (int64_t block = 0; block < layer->blocks; block++, values += block_values(layer)) {
        TokenBlock *tokens = &blocks[block * stride];
        int count = block_length(layer, block);
        if (layer->values_per_word == 4) {
            round_to_levels(values, count, step, zero_level, tokens->words[row]);
            tokens->scales[row] = step;
            tokens->terms[row] = (uint32_t)zero_level;
        } else {
            tokens->scales[row] = round_to_int16(values, count, tokens->words[row]);
            tokens->terms[row] = layer->tile == winograd_tile ? winograd_term(tokens->words[row], count) : 0;
        }
    }
}

/* Takes the terms off a tile's sums, scales them, and adds them to `totals`. */
AVX2 static inline void add_scaled(
    const TokenBlock *tokens, const WeightBlock *weights, Sums sums, bool is_int8, float (*totals)[PANEL_OUTPUTS]
) {
    for (int column = 0; column < PANEL_OUTPUTS; column += 8) {
        __v8su weight_terms = (__v8su)_mm256_loadu_si256((const __m256i *)&weights->terms[column]);
        __m256 weight_scales = _mm256_loadu_ps(&weights->scales[column]);
#pragma GCC unroll 8
        for (int row = 0; row < TILE_TOKENS; row++) {
            __v8su terms = is_int8 ? weight_terms * tokens->terms[row] : weight_terms + tokens->terms[row];
            __v8su exact = (__v8su)_mm256_loadu_si256((const __m256i *)&sums[row][column]) - terms;
            __m256 product = _mm256_cvtepi32_ps((__m256i)exact) * weight_scales * tokens->scales[row];
            _mm256_storeu_ps(&totals[row][column], _mm256_loadu_ps(&totals[row][column]) + product);
        }
    }
}

/* Writes the first `count` of one token's totals for one panel to `out`, or adds them to it, and then activates them. */
AVX2 static inline void write_outputs(const Call *call, const float *totals, int count, float *out) {
    for (int column = 0; column < count; column += 8) {
        __m256 values = _mm256_loadu_ps(totals + column);
        if (column + 8 <= count) {
            if (call->adds_to_output) values += _mm256_loadu_ps(out + column);
            _mm256_storeu_ps(out + column, activate(values, call->activation));
        } else {
            for (int at = column; call->adds_to_output && at < count; at++) values[at - column] += out[at];
            values = activate(values, call->activation);
            for (int at = column; at < count; at++) out[at] = values[at - column];
        }
    }
}

/* Computes one panel of outputs for a chunk of rounded tokens. */
AVX2 static void multiply_panel(
    const Layer *layer, const Call *call, const TokenBlock *tokens, int64_t rows, int64_t panel, float *out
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
        const int64_t number = panel * layer->blocks + block;
        const WeightBlock *weights = &layer->weights[number];
        const int words = block_length(layer, block) / layer->values_per_word;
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
                memcpy(totals[first_row + row], layer->bias + first_output, sizeof totals[0]);

            Ahead ahead = {(uintptr_t)(tokens + 1), sizeof tokens->words / TILE_TURNS};
            if (is_few) ahead = (Ahead){(uintptr_t)(weights + 1) + (uintptr_t)tile * TILE_TURNS * weight_step, weight_step};
            layer->tile(tokens, weights, words, (int)(stop_row - first_row), ahead, sums);
            for (int64_t at = number ? layer->excess_ends[number - 1] : 0; at < layer->excess_ends[number]; at++) {
                const Excess excess = layer->excess[at];
                for (int row = 0; row < TILE_TOKENS; row++)
                    sums[row][excess.output] += (uint32_t)(excess.weight * ((const uint8_t *)tokens->words[row])[excess.input]);
            }
            if (layer->values_per_word == 4)
                add_scaled(tokens, weights, sums, true, totals + first_row);
            else
                add_scaled(tokens, weights, sums, false, totals + first_row);
            for (int64_t row = first_row; is_last && row < stop_row; row++)
                write_outputs(call, totals[row], count, out + row * layer->outputs + first_output);
        }
    }
}

/* Applies the layer to `rows` tokens. Each token's result depends on it alone. Returns false if there is no memory. */
static bool apply_layer(const Layer *layer, const Call *call, const float *in, int64_t rows, float *out) {
    if (!rows) return true;
    const int64_t chunk_rows = CHUNK_TILES * TILE_TOKENS, length = padded_inputs(layer);
    const int64_t most_tiles = smaller(CHUNK_TILES, parts_of(rows, TILE_TOKENS));
    TokenBlock *tokens = aligned_alloc(64, (size_t)(most_tiles * layer->blocks) * sizeof(TokenBlock));
    float *padded_tokens = malloc((size_t)(call->threads * length) * sizeof(float));
    const bool has_memory = tokens && padded_tokens;
    for (int64_t first = 0; has_memory && first < rows; first += chunk_rows) {
        const int64_t count = smaller(chunk_rows, rows - first), tiles = parts_of(count, TILE_TOKENS);
#pragma omp parallel num_threads(call->threads)
        {
#pragma omp for
            for (int part = 0; part < call->threads; part++) {
                float *values = padded_tokens + part * length;
                const int64_t stop = (part + 1) * tiles / call->threads * TILE_TOKENS;
                for (int64_t row = part * tiles / call->threads * TILE_TOKENS; row < stop; row++) {
                    const int64_t given = row < count ? layer->inputs : 0;
                    if (given) memcpy(values, in + (first + row) * given, (size_t)given * sizeof(float));
                    memset(values + given, 0, (size_t)(length - given) * sizeof(float));
                    round_token(layer, call, values, tokens + row / TILE_TOKENS, tiles, (int)(row % TILE_TOKENS));
                }
            }
#pragma omp for
            for (int64_t panel = 0; panel < layer->panels; panel++)
                multiply_panel(layer, call, tokens, count, panel, out + first * layer->outputs);
        }
    }
    free(tokens);
    free(padded_tokens);
    return has_memory;
}
