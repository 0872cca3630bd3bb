/* A convolution as matrix products.
 *
 * In general there is one product, whose rows are the windows of the output's pixels. A 3 x 3 convolution without a
 * stride takes Winograd's F(2 x 2, 3 x 3), as in Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks":
 * a row stands for 2 x 2 pixels, and 16 products over the channels do the work of 36. Larger squares would lose too
 * many of int16's digits. A row's result depends on its own window alone. */
#pragma once

#include <stdlib.h>

#include "products.h"

/* Rows go through in chunks. Weights that stay in the cache take small ones, and others are read once for many rows. */
enum { CACHED_BYTES = 256 << 10, SMALL_CHUNK = 48, LARGE_CHUNK = 240 };

typedef struct {
    bool is_winograd;
    int64_t products, length, panels;
    int64_t stride;                  /* between the products' rows before they are rounded */
    int64_t tile_words, panel_words; /* of all blocks of one product */
} Plan;

/* Where the first pixel of a row of Winograd's goes in the output, and whether there are pixels below that and to its right. */
typedef struct {
    int64_t offset;
    bool has_lower, has_right;
} Place;

static Plan plan_of(const Shape *shape) {
    const int64_t *kernel = shape->kernel;
    Plan plan = {.panels = parts_of(shape->outputs, PANEL)};
    plan.is_winograd = kernel[0] == 1 && kernel[1] == 3 && kernel[2] == 3 && volume(shape->stride) == 1 &&
                       !shape->padding[0] && shape->inputs >= 16;
    plan.products = plan.is_winograd ? 16 : 1;
    plan.length = shape->inputs * (plan.is_winograd ? 1 : volume(kernel));
    plan.stride = in_whole_lines(plan.length) + 16; /* which leaves room to write a whole vector at any place */
    plan.tile_words = tile_words(plan.length) + (parts_of(plan.length, BLOCK) - 1) * LINE_WORDS;
    plan.panel_words = panel_words(plan.length) + (parts_of(plan.length, BLOCK) - 1) * PANEL;
    return plan;
}

static int64_t packed_bytes(const Shape *shape) {
    const Plan plan = plan_of(shape);
    return 4 * shape->groups * plan.panels * plan.products * plan.panel_words;
}

/* Turns an output's weights, which are by channel and then by tap, into a row of each product. */
SIMD static void arrange_weights(const Shape *shape, const Plan *plan, const float *weights, float factor, float *rows) {
    const int64_t taps = volume(shape->kernel), stride = plan->is_winograd ? plan->stride : shape->inputs;
    for (int64_t tap = 0; tap < taps; tap++)
        for (int64_t at = 0; at < shape->inputs; at++) rows[tap * stride + at] = factor * weights[at * taps + tap];
    for (int64_t at = 0; plan->is_winograd && at < shape->inputs; at += LANES) {
        Floats half[4][3];
        for (int x = 0; x < 3; x++) {
            const Floats a = load(rows + x * stride + at), b = load(rows + (3 + x) * stride + at), c = load(rows + (6 + x) * stride + at);
            half[0][x] = a, half[1][x] = (a + b + c) / 2, half[2][x] = (a - b + c) / 2, half[3][x] = c;
        }
        for (int y = 0; y < 4; y++) {
            const Floats a = half[y][0], b = half[y][1], c = half[y][2], whole[] = {a, (a + b + c) / 2, (a - b + c) / 2, c};
            for (int x = 0; x < 4; x++) store(rows + (4 * y + x) * stride + at, whole[x]);
        }
    }
}

/* Packs weights in torch's order, each output's times its factor, by group, panel, product and block. */
SIMD static bool pack(const Shape *shape, const float *weights, const float *factors, void *packed, int threads) {
    const Plan plan = plan_of(shape);
    const int64_t row_floats = plan.products * plan.stride, output_weights = shape->inputs * volume(shape->kernel);
    bool has_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : has_memory)
    {
        float *rows = calloc((size_t)(PANEL * row_floats), sizeof(float));
        has_memory = rows;
#pragma omp for
        for (int64_t panel = 0; panel < shape->groups * plan.panels; panel++) {
            if (!rows) continue;
            for (int column = 0; column < PANEL; column++) {
                /* A group's last output fills its last panel. */
                const int64_t in_group = smaller(panel % plan.panels * PANEL + column, shape->outputs - 1);
                const int64_t output = panel / plan.panels * shape->outputs + in_group;
                arrange_weights(shape, &plan, weights + output * output_weights, factors[output], rows + column * row_floats);
            }
            int32_t *to = (int32_t *)packed + panel * plan.products * plan.panel_words;
            for (int64_t product = 0; product < plan.products; product++)
                for (int64_t first = 0; first < plan.length; first += BLOCK) {
                    const int64_t length = smaller(BLOCK, plan.length - first);
                    int32_t words[8][BLOCK / 2];
                    for (int column = 0; column < PANEL; column += 8) {
                        const float *eight[8];
                        for (int at = 0; at < 8; at++) eight[at] = rows + (column + at) * row_floats + product * plan.stride;
                        round_blocks(eight, 8, first, length, &(Rounded){*words, to + column, LINE_WORDS, BLOCK / 2, 1});
                        transpose_eight((float *)words, BLOCK / 2, 4 * parts_of(length, 8), (float *)to + PANEL + column, PANEL);
                    }
                    to += panel_words(length);
                }
        }
        free(rows);
    }
    return has_memory;
}

INLINE bool is_inside(const Pass *pass, int64_t z, int64_t y, int64_t x) {
    const int64_t *size = pass->in_size;
    return z >= 0 && z < size[0] && y >= 0 && y < size[1] && x >= 0 && x < size[2];
}

/* Returns how many floats from an item's input a pixel lies. */
INLINE int64_t offset_of(const Pass *pass, int64_t z, int64_t y, int64_t x) {
    return ((z * pass->in_size[1] + y) * pass->in_size[2] + x) * pass->shape.groups * pass->shape.inputs;
}

/* Returns the window that begins at a pixel, by tap and then by channel. Unless it is one pixel, it is put in `row`. */
INLINE const float *gather_window(const Pass *pass, const float *item, int64_t z, int64_t y, int64_t x, float *row) {
    const int64_t *kernel = pass->shape.kernel, ahead = offset_of(pass, 0, 0, 2 * pass->shape.stride[2]);
    const bool is_whole = is_inside(pass, z, y, x) && is_inside(pass, z + kernel[0] - 1, y + kernel[1] - 1, x + kernel[2] - 1);
    if (is_whole && volume(kernel) == 1) return item + offset_of(pass, z, y, x);
    const int64_t inputs = pass->shape.inputs, run = kernel[2] * inputs, line_floats = offset_of(pass, 0, 1, 0);
    float *to = row;
    for (int64_t depth = z; depth < z + kernel[0]; depth++) {
        if (is_whole && pass->shape.groups == 1) { /* each line of the window is one run of memory */
            const float *from = item + offset_of(pass, depth, y, x);
            for (const float *stop = to + kernel[1] * run; to < stop; from += line_floats, to += run)
                for (int64_t at = 0; at < run; at += LANES) store(to + at, load_some(from + at, run - at));
            continue;
        }
        for (int64_t down = y; down < y + kernel[1]; down++)
            for (int64_t across = x; across < x + kernel[2]; across++, to += inputs) {
                const float *from = is_inside(pass, depth, down, across) ? item + offset_of(pass, depth, down, across) : NULL;
                for (int64_t at = 0; at < inputs; at += LANES) {
                    store(to + at, from ? load_some(from + at, inputs - at) : all(0));
                    if (from) __builtin_prefetch(from + ahead + at);
                }
            }
    }
    return row;
}

/* Turns the 4 x 4 pixels that begin at a pixel into a row of each of Winograd's products. */
INLINE void transform_window(
    const Pass *pass, const Plan *plan, const float *item, int64_t z, int64_t top, int64_t left, const float *zeros, float *rows
) {
    const float *pixels[4][4];
    const bool is_whole = is_inside(pass, z, top, left) && is_inside(pass, z, top + 3, left + 3);
    const int64_t corner = offset_of(pass, z, top, left), down = offset_of(pass, 0, 1, 0), across = offset_of(pass, 0, 0, 1);
#pragma GCC unroll 16
    for (int at = 0; at < 16; at++)
        pixels[at / 4][at % 4] = is_whole || is_inside(pass, z, top + at / 4, left + at % 4) ? item + corner + at / 4 * down + at % 4 * across : zeros;
    /* The processor does not foresee a group's few channels of each pixel, so a later window's new pixels are fetched. */
    for (int at = 0; pass->shape.groups > 1 && at < 8; at++)
        for (int64_t channel = 0; channel < plan->length; channel += LINE_WORDS)
            __builtin_prefetch(item + corner + at / 2 * down + (6 + at % 2) * across + channel, 0, 2);
    const int64_t length = plan->length, stride = plan->stride;
    for (int64_t at = 0; at < length; at += LANES) {
        Floats half[4][4];
#pragma GCC unroll 4
        for (int x = 0; x < 4; x++) {
            Floats d[4];
#pragma GCC unroll 4
            for (int y = 0; y < 4; y++) d[y] = load_some(pixels[y][x] + at, length - at);
            half[0][x] = d[0] - d[2], half[1][x] = d[1] + d[2], half[2][x] = d[2] - d[1], half[3][x] = d[1] - d[3];
        }
#pragma GCC unroll 4
        for (int y = 0; y < 4; y++) {
            const Floats *d = half[y], whole[] = {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
#pragma GCC unroll 4
            for (int x = 0; x < 4; x++) store(rows + (4 * y + x) * stride + at, whole[x]);
        }
    }
}

/* A thread's memory for one chunk. Its tiles are by product and then by block, and its totals by product. */
typedef struct {
    int64_t count, tile_count;
    int32_t *tiles;
    Totals *totals;
    float *rows, *zeros;
    Place places[LARGE_CHUNK];
} Chunk;

INLINE int32_t *tile_at(const Chunk *chunk, int64_t tile, int64_t at, int64_t length) {
    return chunk->tiles + at / BLOCK * chunk->tile_count * tile_words(BLOCK) + tile * tile_words(length);
}

INLINE void round_tile(const Plan *plan, Chunk *chunk, int64_t tile, const float *const *rows) {
    for (int64_t at = 0; at < plan->length; at += BLOCK) {
        const int64_t length = smaller(BLOCK, plan->length - at);
        int32_t *to = tile_at(chunk, tile, at, length);
        round_blocks(rows, TILE_ROWS, at, length, &(Rounded){to + LINE_WORDS, to, TILE_ROWS * LINE_WORDS, LINE_WORDS, 1});
    }
}

/* Rounds a group's rows of a chunk that begins at row `first`. `grid` is an item's rows by axis. The last row is repeated
 * to fill its tile. */
SIMD __attribute__((noinline)) static void round_chunk(
    const Pass *given_pass, const Plan *plan, const int64_t *grid, int64_t group, int64_t first, Chunk *chunk
) {
    const Pass copy = *given_pass, *pass = &copy; /* which no store can alias, so that its fields stay in registers */
    const Shape *shape = &pass->shape;
    const int64_t side = plan->is_winograd ? 2 : 1, *size = pass->out_size, product_words = chunk->tile_count * plan->tile_words;
    int64_t x = first % grid[2], y = first / grid[2] % grid[1], z = first / grid[2] / grid[1] % grid[0], item = first / volume(grid);
    /* Winograd's products of one row are rounded together, and otherwise the rows of one tile. */
    const float *waiting[MOST_ROUNDED];
    for (int product = 0; product < plan->products; product++) waiting[product] = chunk->rows + product * plan->stride;
    for (int64_t tile = 0, row = 0; tile < chunk->tile_count; tile++) {
        for (int in_tile = 0; in_tile < TILE_ROWS; in_tile++) {
            const float *in = pass->in + (item * volume(pass->in_size) * shape->groups + group) * shape->inputs;
            const int64_t front = z * shape->stride[0] - shape->padding[0], top = side * y * shape->stride[1] - shape->padding[1];
            const int64_t left = side * x * shape->stride[2] - shape->padding[2];
            if (plan->is_winograd) {
                const int64_t pixel = ((item * size[0] + z) * size[1] + 2 * y) * size[2] + 2 * x;
                chunk->places[row] = (Place){pixel * shape->groups * shape->outputs, 2 * y + 1 < size[1], 2 * x + 1 < size[2]};
                transform_window(pass, plan, in, front, top, left, chunk->zeros, chunk->rows);
                for (int64_t at = 0; at < plan->length; at += BLOCK) {
                    const int64_t length = smaller(BLOCK, plan->length - at);
                    int32_t *to = tile_at(chunk, tile, at, length);
                    round_blocks(waiting, 16, at, length, &(Rounded){to + (1 + in_tile) * LINE_WORDS, to + in_tile, TILE_ROWS * LINE_WORDS, product_words, product_words});
                }
            } else {
                waiting[in_tile] = gather_window(pass, in, front, top, left, chunk->rows + in_tile * plan->stride);
            }
            if (++row < chunk->count && ++x == grid[2] && (x = 0, ++y == grid[1]) && (y = 0, ++z == grid[0])) z = 0, item++;
        }
        if (!plan->is_winograd) round_tile(plan, chunk, tile, waiting);
    }
}

/* Does what `round_chunk` does where each row is one pixel of the input, which is the commonest case. */
SIMD static void round_pixels(const Pass *pass, const Plan *plan, int64_t group, int64_t first, Chunk *chunk) {
    const int64_t inputs = pass->shape.inputs, groups = pass->shape.groups;
    for (int64_t tile = 0; tile < chunk->tile_count; tile++) {
        const float *rows[TILE_ROWS];
        for (int row = 0; row < TILE_ROWS; row++) rows[row] = pass->in + ((first + smaller(tile * TILE_ROWS + row, chunk->count - 1)) * groups + group) * inputs;
        round_tile(plan, chunk, tile, rows);
    }
}

/* Turns the totals of Winograd's products for a tile into pixels, for the panel that begins at `output` and has `count`. */
INLINE void write_squares(const Pass *pass, const Chunk *chunk, int64_t tile, int64_t output, int64_t count, Activation activation) {
    const int64_t rows = smaller(TILE_ROWS, chunk->count - tile * TILE_ROWS), stride = chunk->tile_count * TILE_ROWS * 2;
    const int64_t across = pass->shape.groups * pass->shape.outputs, down = pass->out_size[2] * across;
    for (int64_t column = 0; column < count; column += LANES) {
        const Floats bias = load_some(pass->bias + output + column, count - column);
        const Floats *totals = *chunk->totals[tile] + column / LANES;
        for (const Place *place = chunk->places + tile * TILE_ROWS, *stop = place + rows; place < stop; place++, totals += 2) {
            Floats half[2][4];
#pragma GCC unroll 4
            for (int x = 0; x < 4; x++) {
                const Floats b = totals[(4 + x) * stride], c = totals[(8 + x) * stride];
                half[0][x] = totals[x * stride] + b + c, half[1][x] = b - c - totals[(12 + x) * stride];
            }
#pragma GCC unroll 2
            for (int y = 0; y < 2; y++) {
                if (y && !place->has_lower) break;
                const int64_t offset = place->offset + y * down + output + column;
                const Floats *m = half[y], middle = m[1] + bias;
                write_outputs(pass, offset, count - column, activation, m[0] + middle + m[2]);
                if (place->has_right) write_outputs(pass, offset + across, count - column, activation, middle - m[2] - m[3]);
            }
        }
    }
}

/* Fetches a panel's part of the output at an offset, and of the residual. */
INLINE void fetch_outputs(const Pass *pass, int64_t offset) {
    for (int column = 0; column < PANEL; column += LINE_WORDS) {
        __builtin_prefetch(pass->out + offset + column, 1);
        if (pass->residual && pass->residual != pass->out) __builtin_prefetch(pass->residual + offset + column);
    }
}

/* One block of one panel's weights, and the tiles that it multiplies. It stays in the first-level cache while they pass
 * by, and meanwhile the next block is fetched, `step` bytes at a time. */
typedef struct {
    const int32_t *weights, *tiles;
    int64_t length;
    uintptr_t step;
} Block;

INLINE void multiply_tile(const Block *block, int64_t tile, Totals before, Totals totals) {
    const uintptr_t ahead = (uintptr_t)(block->weights + panel_words(block->length)) + (uintptr_t)(tile * parts_of(block->length, 4)) * block->step;
    multiply_block(block->tiles + tile * tile_words(block->length), block->weights, block->length, before, totals, ahead, block->step);
}

/* Multiplies by the last block where a row is a pixel, and writes the outputs, from `offset` on, as they come. */
INLINE void multiply_and_write(
    const Pass *pass, const Block *block, const Chunk *chunk, bool adds, int64_t offset, int64_t output, int64_t count, Activation activation
) {
    const int64_t across = pass->shape.groups * pass->shape.outputs;
    const Floats bias[] = {load_some(pass->bias + output, count), load_some(pass->bias + output + LANES, count - LANES)};
    for (int64_t tile = 0, rows = chunk->count; rows > 0; tile++, rows -= TILE_ROWS) {
#pragma GCC unroll 12
        for (int row = 0; row < TILE_ROWS; row++) fetch_outputs(pass, offset + (TILE_ROWS + row) * across);
        Totals totals;
        multiply_tile(block, tile, adds ? chunk->totals[tile] : NULL, totals);
#pragma GCC unroll 12
        for (int row = 0; row < TILE_ROWS; row++, offset += across) {
            if (row >= rows) break;
            write_outputs(pass, offset, count, activation, totals[row][0] + bias[0]);
            if (count > LANES) write_outputs(pass, offset + LANES, count - LANES, activation, totals[row][1] + bias[1]);
        }
    }
}

/* Computes one panel of a group's outputs for a chunk of rounded rows that begins at row `first`. */
SIMD static void multiply_chunk(const Pass *given_pass, const Plan *plan, int64_t group, int64_t panel, int64_t first, Chunk *chunk) {
    const Pass copy = *given_pass, *pass = &copy;
    const int64_t tiles = chunk->tile_count, output = group * pass->shape.outputs + panel * PANEL;
    const int64_t count = smaller(PANEL, pass->shape.outputs - panel * PANEL);
    const int64_t across = pass->shape.groups * pass->shape.outputs, down = pass->out_size[2] * across;
    Block block = {.tiles = chunk->tiles, .step = (uintptr_t)parts_of(2 * 4 * PANEL, tiles)};
    block.weights = (const int32_t *)pass->weights + (group * plan->panels + panel) * plan->products * plan->panel_words;
    for (int64_t product = 0; product < plan->products; product++)
        for (int64_t at = 0; at < plan->length; at += BLOCK) {
            block.length = smaller(BLOCK, plan->length - at);
            const bool is_last = at + block.length == plan->length;
            if (is_last && !plan->is_winograd) {
                WITH_ACTIVATION(pass, multiply_and_write(pass, &block, chunk, at > 0, first * across + output, output, count, activation))
                return;
            }
            const int64_t products_left = plan->products - 1 - product;
            for (int64_t tile = 0; tile < tiles; tile++) {
                /* Each of the last four products fetches one of a row's pixels. */
                for (int64_t row = tile * TILE_ROWS; is_last && products_left < 4 && row < smaller(chunk->count, (tile + 1) * TILE_ROWS); row++)
                    fetch_outputs(pass, chunk->places[row].offset + output + products_left / 2 * down + products_left % 2 * across);
                Floats(*totals)[2] = chunk->totals[product * tiles + tile];
                multiply_tile(&block, tile, at > 0 ? totals : NULL, totals);
                if (is_last && !products_left) WITH_ACTIVATION(pass, write_squares(pass, chunk, tile, output, count, activation))
            }
            block.tiles += tiles * tile_words(block.length), block.weights += panel_words(block.length);
        }
}

SIMD static bool convolve(const Pass *pass) {
    const Plan plan = plan_of(&pass->shape);
    const int64_t side = plan.is_winograd ? 2 : 1, *size = pass->out_size, groups = pass->shape.groups;
    const int64_t grid[] = {size[0], parts_of(size[1], side), parts_of(size[2], side)}, rows = pass->items * volume(grid);
    const int64_t most_rows = packed_bytes(&pass->shape) <= CACHED_BYTES ? SMALL_CHUNK : LARGE_CHUNK;
    const int64_t tiles = parts_of(parts_of(rows, TILE_ROWS), pass->threads * parts_of(rows, pass->threads * most_rows));
    const int64_t chunk_rows = tiles * TILE_ROWS, all_tile_words = plan.products * tiles * plan.tile_words;
    const int64_t total_floats = plan.products * chunk_rows * PANEL, row_floats = MOST_ROUNDED * plan.stride;
    const bool is_pointwise = volume(pass->shape.kernel) == 1 && volume(pass->shape.stride) == 1 && volume(size) == volume(pass->in_size);
    bool has_memory = true;
#pragma omp parallel num_threads(pass->threads) reduction(&& : has_memory)
    {
        Chunk chunk;
        chunk.tiles = aligned_alloc(64, 4 * (size_t)(all_tile_words + total_floats + row_floats + plan.stride));
        if ((has_memory = chunk.tiles)) {
            chunk.totals = (Totals *)(chunk.tiles + all_tile_words);
            chunk.rows = (float *)chunk.totals + total_floats;
            chunk.zeros = memset(chunk.rows + row_floats, 0, 4 * (size_t)plan.stride);
        }
#pragma omp for
        for (int64_t part = 0; part < parts_of(rows, chunk_rows) * groups; part++) {
            if (!chunk.tiles) continue;
            const int64_t first = part / groups * chunk_rows;
            chunk.count = smaller(chunk_rows, rows - first), chunk.tile_count = parts_of(chunk.count, TILE_ROWS);
            if (is_pointwise)
                round_pixels(pass, &plan, part % groups, first, &chunk);
            else
                round_chunk(pass, &plan, grid, part % groups, first, &chunk);
            for (int64_t panel = 0; panel < plan.panels; panel++) multiply_chunk(pass, &plan, part % groups, panel, first, &chunk);
        }
        free(chunk.tiles);
    }
    return has_memory;
}
