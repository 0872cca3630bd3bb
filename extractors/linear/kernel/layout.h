/* The sizes and structures that the kernel's parts share.
 *
 * Integers are handled in 32-bit words, each of two int16 or four int8. A layer's inputs are cut into blocks of
 * words, and its outputs into panels. One panel's block of weights stays in the first-level cache while all tokens
 * pass by, a tile at a time. */
#pragma once

#include <stdbool.h>

#include "lanes.h"

enum { BLOCK_WORDS = 128, TILE_TOKENS = 8, PANEL_OUTPUTS = 32 };
/* An int8 layer's inputs are padded to whole runs of this many, which rotation.h mixes in registers. */
enum { ROTATED_RUN = 64 };
/* See the note [Narrow weights]. */
enum { NARROW_LEVELS = 63, GROUP_WORDS = 8 };

/* A tile's exact integer sums. Unsigned, since partial sums may wrap. */
typedef uint32_t Sums[TILE_TOKENS][PANEL_OUTPUTS];

/* One block of the inputs of one tile of tokens. */
typedef struct {
    uint32_t words[TILE_TOKENS][BLOCK_WORDS];
    float scales[TILE_TOKENS];
    uint32_t terms[TILE_TOKENS]; /* what to take off each sum: Winograd's term, or that of the int8 weights' offset */
    uint32_t group_terms[TILE_TOKENS][BLOCK_WORDS / GROUP_WORDS]; /* with narrow weights: what each 16-bit sum starts at */
} TokenBlock;

/* One block of the weights of one panel. */
typedef struct {
    uint32_t words[BLOCK_WORDS][PANEL_OUTPUTS];
    float scales[PANEL_OUTPUTS];
    uint32_t terms[PANEL_OUTPUTS]; /* Winograd's term, or 0 */
} WeightBlock;

/* Memory that a tile fetches into the cache while it multiplies, `step` bytes further with each turn of its loop. */
typedef struct {
    uintptr_t address, step;
} Ahead;

/* A turn of the int16 loops takes 4 words of 4 tokens by 16 outputs. */
enum { TURN_TOKENS = 4, TILE_TURNS = BLOCK_WORDS / 4 * (TILE_TOKENS / TURN_TOKENS) * (PANEL_OUTPUTS / 16) };

/* Multiplies the first `words` words of two blocks, for the first `rows` tokens or more. `words` is a positive
 * multiple of GROUP_WORDS. */
typedef void Tile(const TokenBlock *tokens, const WeightBlock *weights, int words, int rows, Ahead ahead, Sums sums);

typedef enum { NO_ACTIVATION, SILU, GELU, GELU_TANH, QUICK_GELU, RELU } Activation;

typedef struct Layer {
    int64_t inputs, outputs, blocks, panels;
    Tile *tile;
    bool has_winograd_terms, has_group_terms;
    struct Slab *slab;
    WeightBlock *weights; /* by panel, then by block */
    float *bias;          /* padded to whole panels */
    float *norm;          /* the scales and then the shifts of the LayerNorm before the layer, or NULL */
    /* The rest is only in an int8 layer. */
    struct Layer *exact; /* the same layer in int16 */
    float *gains;        /* each input is multiplied by its gain before it is rounded, and its weights divided */
    /* The weights go from -levels to levels. Since the instructions multiply unsigned bytes by signed ones, they are
     * stored with an offset of levels + 1. */
    int levels;
} Layer;

typedef struct {
    float norm_eps; /* negative for no LayerNorm before the layer */
    Activation activation;
    bool adds_to_output;
    /* For int8: the tokens of one picture, and how many of them, at its start, are class tokens. */
    int picture_tokens, class_tokens;
    int threads;
} Call;

/* Both arrays are by picture and then by token. A token's queries are at its start, and its keys and values at its
 * end, so the two may be the same array. Each of the three has its heads side by side. */
typedef struct {
    const float *queries, *keys_and_values;
    const float *bias; /* added to the scores, by head, query and key; or NULL */
    int64_t pictures, query_count, key_count, query_stride, key_stride, heads, head_width;
    int threads;
} PictureAttention;

/* A head of rounded keys has a multiple of HEAD_MULTIPLE channels, and its keys are padded to such a multiple. */
enum { HEAD_MULTIPLE = 32, MOST_HEAD_WIDTH = 128, MOST_ROUNDED_KEYS = 1 << 16 };

/* Keys and values in int16. */
typedef struct {
    int64_t count, padded_count, heads, head_width;
    /* By head: the keys by strip of keys and pair of channels, and then the values by strip of channels and pair of keys. */
    uint32_t *words;
    float *scales; /* by head: that of each channel of the values, and then that of the keys */
} RoundedKeys;

/* A token's queries are at its start. */
typedef struct {
    const float *queries;
    const float *bias; /* added to the scores, by key */
    int64_t query_count, query_stride;
    int threads;
} RoundedAttention;

/* What is compiled once for each width of vectors. */
typedef struct {
    bool (*apply_layer)(const Layer *layer, const Call *call, const float *in, int64_t rows, float *out);
    bool (*attend_pictures)(const PictureAttention *call, float *out);
    void (*round_keys)(RoundedKeys *rounded, const float *tokens, int64_t stride, int threads);
    bool (*attend_rounded)(const RoundedKeys *keys, const RoundedAttention *call, float *out);
} Routines;

extern const Routines WIDE_ROUTINES;

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t parts_of(int64_t total, int64_t part) { return (total + part - 1) / part; }

static inline int values_per_word(const Layer *layer) { return layer->exact ? 4 : 2; }

static inline int block_values(const Layer *layer) { return BLOCK_WORDS * values_per_word(layer); }

static inline int64_t padded_inputs(const Layer *layer) {
    const int multiple = layer->exact ? ROTATED_RUN : 16;
    return multiple * parts_of(layer->inputs, multiple);
}

static inline int block_length(const Layer *layer, int64_t block) {
    return (int)smaller(block_values(layer), padded_inputs(layer) - block * block_values(layer));
}
