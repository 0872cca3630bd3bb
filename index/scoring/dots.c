/* Inner products of fp16 rows with a few fp32 queries, and the rows' checksums.
   index/scoring/products.py is the only caller.

   One query is bound by how fast memory is read. Torch either converts the rows first or rounds the result to fp16. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define ROWS_AHEAD 4
#define VALUES_FOR_THREADS (1 << 20)

AVX2 static inline __m256 add_products(const uint16_t *row, const float *query, __m256 sums) {
    return _mm256_fmadd_ps(_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)row)), _mm256_loadu_ps(query), sums);
}

/* `ahead` is a later row, which is fetched meanwhile: the processor cannot foresee it if the rows are scattered. */
AVX2 static float dot(const uint16_t *row, const uint16_t *ahead, const float *query, int64_t dim) {
    __m256 sums[4] = {0};
    int64_t at = 0;
    for (; at + 32 <= dim; at += 32) {
        _mm_prefetch(ahead + at, _MM_HINT_T0);
        for (int n = 0; n < 4; n++) sums[n] = add_products(row + at + 8 * n, query + at + 8 * n, sums[n]);
    }
    const __m256 eight = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    float sum = (four[0] + four[1]) + (four[2] + four[3]);
    for (; at < dim; at++) sum += _cvtsh_ss(row[at]) * query[at];
    return sum;
}

/* dots(matrix, numbers, queries, out, vectors, dim, threads): `out` is numbers x a row's vectors x queries. */
static PyObject *dots(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer matrix, numbers, queries, out;
    Py_ssize_t vectors, dim;
    int threads;
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*nni", &matrix, &numbers, &queries, &out, &vectors, &dim, &threads))
        return NULL;
    const int64_t *number = numbers.buf, count = numbers.len / 8, width = vectors * dim;
    int fits = vectors > 0 && dim > 0 && threads > 0;
    const int64_t query_count = fits ? queries.len / 4 / dim : 0, row_count = fits ? matrix.len / 2 / width : 0;
    fits &= out.len == 4 * count * vectors * query_count;
    for (int64_t n = 0; n < count; n++) fits &= 0 <= number[n] && number[n] < row_count;
    if (fits) {
        const uint16_t *rows = matrix.buf;
        Py_BEGIN_ALLOW_THREADS
#pragma omp parallel for schedule(dynamic, 256) num_threads(threads) if (count * width >= VALUES_FOR_THREADS)
        for (int64_t n = 0; n < count; n++) {
            const uint16_t *row = rows + number[n] * width;
            const uint16_t *ahead = rows + number[n + ROWS_AHEAD < count ? n + ROWS_AHEAD : n] * width;
            float *products = (float *)out.buf + n * vectors * query_count;
            for (int64_t at = 0; at < width; at += dim)
                for (int64_t query = 0; query < query_count; query++)
                    *products++ = dot(row + at, ahead + at, (const float *)queries.buf + query * dim, dim);
        }
        Py_END_ALLOW_THREADS
    } else {
        PyErr_SetString(PyExc_ValueError, "the rows, the queries and the output do not fit together");
    }
    PyBuffer_Release(&matrix);
    PyBuffer_Release(&numbers);
    PyBuffer_Release(&queries);
    PyBuffer_Release(&out);
    return fits ? Py_NewRef(Py_None) : NULL;
}

AVX2 static uint64_t sum_of_words(const char *row, const char *ahead, int64_t bytes) {
    uint64_t sum = 0, word;
    for (int64_t at = 0; at < bytes; at += 64) _mm_prefetch(ahead + at, _MM_HINT_T0);
    for (int64_t at = 0; at < bytes; at += 8) {
        memcpy(&word, row + at, 8);
        sum += word;
    }
    return sum;
}

/* checks(matrix, numbers, out, width, threads): `row_checks` of rows that are whole 8-byte words, with no copy. */
static PyObject *checks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer matrix, numbers, out;
    Py_ssize_t width;
    int threads;
    if (!PyArg_ParseTuple(arguments, "y*y*w*ni", &matrix, &numbers, &out, &width, &threads)) return NULL;
    const int64_t *number = numbers.buf, count = numbers.len / 8, bytes = 2 * width;
    int fits = width > 0 && bytes % 8 == 0 && threads > 0 && out.len == 8 * count;
    const int64_t row_count = fits ? matrix.len / bytes : 0;
    for (int64_t n = 0; n < count; n++) fits &= 0 <= number[n] && number[n] < row_count;
    if (fits) {
        const char *rows = matrix.buf;
        Py_BEGIN_ALLOW_THREADS
#pragma omp parallel for schedule(dynamic, 256) num_threads(threads) if (count * width >= VALUES_FOR_THREADS)
        for (int64_t n = 0; n < count; n++) {
            const char *ahead = rows + number[n + ROWS_AHEAD < count ? n + ROWS_AHEAD : n] * bytes;
            ((uint64_t *)out.buf)[n] = sum_of_words(rows + number[n] * bytes, ahead, bytes);
        }
        Py_END_ALLOW_THREADS
    } else {
        PyErr_SetString(PyExc_ValueError, "the rows and the output do not fit together");
    }
    PyBuffer_Release(&matrix);
    PyBuffer_Release(&numbers);
    PyBuffer_Release(&out);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef FUNCTIONS[] = {{"dots", dots, METH_VARARGS, NULL}, {"checks", checks, METH_VARARGS, NULL}, {0}};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_dots", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__dots(void) {
    /* Every processor with AVX2 has F16C. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return PyModuleDef_Init(&MODULE);
    PyErr_SetString(PyExc_ImportError, "this processor lacks AVX2");
    return NULL;
}
