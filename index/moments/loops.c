/* The loops of dividing videos that NumPy cannot vectorise. loops.py is the only caller, and says what each does. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define LAGS_AT_ONCE 4
#define NO_LENGTH 1e-12f

/* Release the buffers, and return None if they fitted together. */
static PyObject *finished(Py_buffer *buffers, int count, int fits) {
    while (count--) PyBuffer_Release(buffers + count);
    if (!fits) PyErr_SetString(PyExc_ValueError, "the arrays do not fit together");
    return fits ? Py_NewRef(Py_None) : NULL;
}

/* `width` is a multiple of 16, and `earlier` are LAGS_AT_ONCE vectors. */
AVX2 static inline __m128 dots(const float *vector, const float **earlier, int64_t width) {
    __m256 sums[2][LAGS_AT_ONCE] = {0};
    for (int64_t at = 0; at < width; at += 16)
        for (int half = 0; half < 2; half++) {
            const __m256 values = _mm256_load_ps(vector + at + 8 * half);
            for (int n = 0; n < LAGS_AT_ONCE; n++)
                sums[half][n] = _mm256_fmadd_ps(values, _mm256_load_ps(earlier[n] + at + 8 * half), sums[half][n]);
        }
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]),
                                         _mm256_hadd_ps(sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

/* `ring` is zeros, with room for `slots` rows of `width` values and then for 1 over the length of each. */
AVX2 static void fill_cosines(const uint16_t *matrix, const int64_t *numbers, int64_t count, int64_t dim, int64_t lags,
                              float *ring, int64_t slots, int64_t width, float *out) {
    float *scales = ring + slots * width;
    for (int64_t step = 0, slot = 0; step < count; step++, slot = slot + 1 < slots ? slot + 1 : 0) {
        const uint16_t *row = matrix + numbers[step] * dim;
        float *vector = ring + slot * width;
        int64_t at = 0;
        for (; at + 8 <= dim; at += 8)
            _mm256_store_ps(vector + at, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(row + at))));
        for (; at < dim; at++) vector[at] = _cvtsh_ss(row[at]);
        for (int64_t lag = 0; lag < lags; lag += LAGS_AT_ONCE) {
            const float *earlier[LAGS_AT_ONCE];
            int64_t places[LAGS_AT_ONCE];
            for (int n = 0; n < LAGS_AT_ONCE; n++) {
                places[n] = slot - lag - n + (slot < lag + n ? slots : 0);
                earlier[n] = ring + places[n] * width;
            }
            const __m128 products = dots(vector, earlier, width);
            if (lag == 0) scales[slot] = sqrtf(products[0]) > NO_LENGTH ? 1 / sqrtf(products[0]) : 0;
            for (int n = 0; n < LAGS_AT_ONCE && lag + n < lags; n++)
                out[(lag + n) * count + step] = products[n] * scales[slot] * scales[places[n]];
        }
    }
}

/* neighbour_cosines(matrix, numbers, out, dim, lags) */
static PyObject *neighbour_cosines(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer given[3];
    Py_ssize_t dim, lags;
    if (!PyArg_ParseTuple(arguments, "y*y*w*nn", given, given + 1, given + 2, &dim, &lags)) return NULL;
    const int64_t *numbers = given[1].buf, count = given[1].len / 8;
    int fits = dim > 0 && lags > 0 && given[2].len == 4 * lags * count;
    const int64_t row_count = fits ? given[0].len / 2 / dim : 0;
    for (int64_t n = 0; n < count; n++) fits &= 0 <= numbers[n] && numbers[n] < row_count;
    if (!fits) return finished(given, 3, 0);
    const int64_t slots = (lags + LAGS_AT_ONCE - 1) / LAGS_AT_ONCE * LAGS_AT_ONCE, width = (dim + 15) / 16 * 16;
    char *memory = calloc(slots * (width + 1) + 16, sizeof(float));
    if (!memory) {
        Py_DECREF(finished(given, 3, 1));
        return PyErr_NoMemory();
    }
    float *ring = (float *)(memory + -(uintptr_t)memory % 64);
    Py_BEGIN_ALLOW_THREADS
    fill_cosines(given[0].buf, numbers, count, dim, lags, ring, slots, width, given[2].buf);
    Py_END_ALLOW_THREADS
    free(memory);
    return finished(given, 3, 1);
}

/* cheapest_cuts(costs, after_gap, least, lengths, is_cut): `least` and `lengths` are room for a value per step. */
static PyObject *cheapest_cuts(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer given[5];
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*w*", given, given + 1, given + 2, given + 3, given + 4)) return NULL;
    const float *costs = given[0].buf;
    const char *after_gap = given[1].buf;
    double *least = given[2].buf;
    int64_t *lengths = given[3].buf;
    char *is_cut = given[4].buf;
    const int64_t count = given[1].len, longest = count ? given[0].len / 4 / count : 0;
    if (!longest || given[2].len != 8 * count || given[3].len != 8 * count || given[4].len != count)
        return finished(given, 5, 0);
    for (int64_t last = 0, first = 0; last < count; last++) {
        if (after_gap[last]) first = last;
        double lowest = INFINITY;
        int64_t best = 1;
        for (int64_t length = last - first < longest ? last - first + 1 : longest; length > 0; length--) {
            const double total = (last - length < first ? 0 : least[last - length]) + costs[(length - 1) * count + last];
            best = total < lowest ? length : best;
            lowest = total < lowest ? total : lowest;
        }
        least[last] = lowest, lengths[last] = best;
    }
    for (int64_t stop = count; stop > 0;) is_cut[stop -= lengths[stop - 1]] = 1;
    return finished(given, 5, 1);
}

/* peaks(values, lowest, after_gap, order, out): `out` is filled with -1. */
static PyObject *peaks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer given[5];
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*w*", given, given + 1, given + 2, given + 3, given + 4)) return NULL;
    const double *values = given[0].buf, *lowest = given[1].buf;
    const char *after_gap = given[2].buf;
    const int64_t *order = given[3].buf, count = given[2].len;
    int64_t *out = given[4].buf;
    int fits = 1;
    for (int n = 0; n < 5; n++) fits &= given[n].len == (n == 2 ? 1 : 8) * count;
    for (int64_t n = 0; fits && n < count; n++) {
        const int64_t peak = order[n];
        if (!(fits = 0 <= peak && peak < count) || out[peak] >= 0) continue;
        out[peak] = peak;
        for (int64_t at = peak - 1; at >= 0 && out[at] < 0 && values[at] >= lowest[peak] && !after_gap[at + 1]; at--)
            out[at] = peak;
        for (int64_t at = peak + 1; at < count && out[at] < 0 && values[at] >= lowest[peak] && !after_gap[at]; at++)
            out[at] = peak;
    }
    return finished(given, 5, fits);
}

static PyMethodDef FUNCTIONS[] = {
    {"neighbour_cosines", neighbour_cosines, METH_VARARGS, NULL},
    {"cheapest_cuts", cheapest_cuts, METH_VARARGS, NULL},
    {"peaks", peaks, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_loops", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__loops(void) {
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return PyModuleDef_Init(&MODULE);
    PyErr_SetString(PyExc_ImportError, "this processor lacks AVX2");
    return NULL;
}
