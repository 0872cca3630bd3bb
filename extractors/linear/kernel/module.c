/* The Python binding of the integer linear layers and attention. _kernel.pyi describes it. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <cpuid.h>

#include "linear.h"
#include "masked_attention.h"
#include "packing.h"
#include "picture_attention.h"
#include "rounded_attention.h"

static const char LAYER[] = "framebank.extractors.linear._kernel.Layer";
static const char KEYS[] = "framebank.extractors.linear._kernel.Keys";
static const Routines NARROW_ROUTINES = {apply_layer, attend_pictures, round_keys, attend_rounded};

typedef struct {
    Tile *int16_tile, *int8_tile, *narrow_int8_tile;
    const Routines *routines;
} Loops;

/* Returns the loops of an instruction set, which are NULL if this processor lacks it. */
static Loops loops_of(const char *name) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return (Loops){0};
    if (!strcmp(name, "avx2")) return (Loops){winograd_tile, int8_tile, narrow_int8_tile, &NARROW_ROUTINES};
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw")) {
        if (!strcmp(name, "avx512_vnni")) return (Loops){avx512_vnni_tile, avx512_int8_tile, NULL, &WIDE_ROUTINES};
        if (!strcmp(name, "avx512_vnni_winograd")) return (Loops){avx512_winograd_tile, avx512_int8_tile, NULL, &WIDE_ROUTINES};
    }
#ifdef HAS_AVX_VNNI_TILES
    unsigned eax, ebx, ecx, edx;
    if (!strcmp(name, "avx_vnni") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI)
        return (Loops){avx_vnni_tile, avx_vnni_int8_tile, NULL, &NARROW_ROUTINES};
#endif
    return (Loops){0};
}

static PyObject *supports(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    return PyArg_ParseTuple(arguments, "s", &name) ? PyBool_FromLong(loops_of(name).routines != NULL) : NULL;
}

/* Releases the buffers up to a NULL, and returns `result`. */
static PyObject *releasing(Py_buffer **buffers, PyObject *result) {
    for (; *buffers; buffers++) PyBuffer_Release(*buffers);
    return result;
}

static void free_capsule(PyObject *capsule) { free_layer(PyCapsule_GetPointer(capsule, LAYER)); }

static PyObject *pack(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer matrix, bias, norm, gains;
    const char *instruction_set;
    int levels, threads;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*isi", &matrix, &bias, &norm, &gains, &levels, &instruction_set, &threads))
        return NULL;
    const int64_t outputs = bias.len / 4, inputs = outputs ? matrix.len / 4 / outputs : 0;
    const Loops loops = loops_of(instruction_set);
    PyObject *capsule = NULL;
    if (!loops.routines) {
        PyErr_Format(PyExc_ValueError, "this processor lacks %s", instruction_set);
    } else if (!inputs || matrix.len != 4 * outputs * inputs) {
        PyErr_SetString(PyExc_ValueError, "the weights do not fit the bias");
    } else if (norm.len && (norm.len != 2 * 4 * inputs || gains.len)) {
        PyErr_SetString(PyExc_ValueError, "the weights do not fit the norm");
    } else if (gains.len && (gains.len != 4 * inputs || levels < 1 || levels > INT8_MAX)) {
        PyErr_SetString(PyExc_ValueError, "the weights do not fit the gains or the levels");
    } else {
        Layer *exact = new_layer(inputs, outputs, bias.buf, loops.int16_tile, NULL);
        Tile *tile = levels <= NARROW_LEVELS && loops.narrow_int8_tile ? loops.narrow_int8_tile : loops.int8_tile;
        Layer *layer = exact && gains.len ? new_layer(inputs, outputs, bias.buf, tile, exact) : exact;
        bool has_memory = layer && (!norm.len || (layer->norm = padded_copy(norm.buf, 2 * inputs, 2 * inputs))) &&
                          (!gains.len || (layer->gains = padded_copy(gains.buf, inputs, padded_inputs(layer))));
        Py_BEGIN_ALLOW_THREADS
        if (has_memory) layer->levels = levels, pack_weights(layer, matrix.buf, threads < 1 ? 1 : threads);
        Py_END_ALLOW_THREADS
        capsule = has_memory ? PyCapsule_New(layer, LAYER, free_capsule) : PyErr_NoMemory();
        if (capsule) PyCapsule_SetContext(capsule, (void *)loops.routines);
        else free_layer(layer);
    }
    Py_buffer *buffers[] = {&matrix, &bias, &norm, &gains, NULL};
    return releasing(buffers, capsule);
}

static PyObject *apply(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *result = NULL;
    Py_buffer in, out;
    Call call;
    int activation, adds_to_output;
    if (!PyArg_ParseTuple(arguments, "Oy*w*pifiii", &capsule, &in, &out, &adds_to_output, &activation, &call.norm_eps,
                          &call.picture_tokens, &call.class_tokens, &call.threads))
        return NULL;
    call.activation = (Activation)activation;
    call.adds_to_output = adds_to_output;
    if (call.threads < 1) call.threads = 1;
    const Layer *layer = PyCapsule_GetPointer(capsule, LAYER);
    const int64_t rows = layer ? in.len / 4 / layer->inputs : 0;
    const bool are_pictures = call.class_tokens >= 0 && call.picture_tokens > 0 && rows % call.picture_tokens == 0;
    if (layer && (in.len != 4 * rows * layer->inputs || out.len != 4 * rows * layer->outputs || !are_pictures)) {
        PyErr_SetString(PyExc_ValueError, "the tokens do not fit the layer");
    } else if (layer) {
        const Routines *routines = PyCapsule_GetContext(capsule);
        bool has_memory;
        Py_BEGIN_ALLOW_THREADS
        has_memory = routines->apply_layer(layer, &call, in.buf, rows, out.buf);
        Py_END_ALLOW_THREADS
        result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
    }
    Py_buffer *buffers[] = {&in, &out, NULL};
    return releasing(buffers, result);
}

static PyObject *attend_all(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer queries, keys, bias, out;
    int pictures, query_count, key_count, heads, threads;
    const char *instruction_set;
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*iiiisi", &queries, &keys, &bias, &out, &pictures, &query_count, &key_count,
                          &heads, &instruction_set, &threads))
        return NULL;
    PictureAttention call = {
        queries.buf, keys.buf, bias.len ? bias.buf : NULL, pictures, query_count, key_count, .heads = heads, .threads = threads
    };
    if (pictures > 0 && query_count > 0 && key_count > 0 && heads > 0 && threads > 0) {
        call.query_stride = queries.len / 4 / pictures / query_count, call.key_stride = keys.len / 4 / pictures / key_count;
        call.head_width = out.len / 4 / pictures / query_count / heads;
    }
    const int64_t width = call.head_width * heads;
    const Routines *routines = loops_of(instruction_set).routines;
    PyObject *result = NULL;
    if (!routines) {
        PyErr_Format(PyExc_ValueError, "this processor lacks %s", instruction_set);
    } else if (!width || call.query_stride < width || call.key_stride < 2 * width ||
               (bias.len && bias.len != 4 * call.heads * query_count * key_count)) {
        PyErr_SetString(PyExc_ValueError, "the queries do not fit the keys");
    } else {
        bool has_memory;
        Py_BEGIN_ALLOW_THREADS
        has_memory = routines->attend_pictures(&call, out.buf);
        Py_END_ALLOW_THREADS
        result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
    }
    Py_buffer *buffers[] = {&queries, &keys, &bias, &out, NULL};
    return releasing(buffers, result);
}

static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer queries, keys, values, seen, bounds, out;
    int heads, threads;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*y*w*ii", &queries, &keys, &values, &seen, &bounds, &out, &heads, &threads))
        return NULL;
    Attention attention = {queries.buf, keys.buf, values.buf, .heads = heads, .seen = seen.buf, .bounds = bounds.buf};
    attention.query_count = bounds.len / 8 - 1;
    attention.head_width = attention.query_count > 0 && heads > 0 ? queries.len / 4 / attention.query_count / heads : 0;
    const int64_t token_bytes = 4 * attention.head_width * heads;
    attention.key_count = token_bytes ? keys.len / token_bytes : 0;
    PyObject *result = NULL;
    if (!loops_of("avx2").routines) {
        PyErr_SetString(PyExc_ValueError, "this processor lacks avx2");
    } else if (!attention.key_count || queries.len != attention.query_count * token_bytes || out.len != queries.len ||
               keys.len % token_bytes || values.len != keys.len || !sees_only_keys(&attention, seen.len / 8)) {
        PyErr_SetString(PyExc_ValueError, "the queries do not fit the keys");
    } else {
        bool has_memory;
        Py_BEGIN_ALLOW_THREADS
        has_memory = attend_heads(&attention, threads < 1 ? 1 : threads, out.buf);
        Py_END_ALLOW_THREADS
        result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
    }
    Py_buffer *buffers[] = {&queries, &keys, &values, &seen, &bounds, &out, NULL};
    return releasing(buffers, result);
}

static void free_keys(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, KEYS)); }

static PyObject *pack_keys(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer tokens;
    int count, heads, width, threads;
    const char *instruction_set;
    if (!PyArg_ParseTuple(arguments, "y*iiisi", &tokens, &count, &heads, &width, &instruction_set, &threads)) return NULL;
    const Routines *routines = loops_of(instruction_set).routines;
    const int64_t stride = count > 0 ? tokens.len / 4 / count : 0, padded = HEAD_MULTIPLE * parts_of(count, HEAD_MULTIPLE);
    PyObject *capsule = NULL;
    if (!routines) {
        PyErr_Format(PyExc_ValueError, "this processor lacks %s", instruction_set);
    } else if (heads < 1 || width < 1 || width % HEAD_MULTIPLE || width > MOST_HEAD_WIDTH || count > MOST_ROUNDED_KEYS ||
               stride < 2 * (int64_t)heads * width || tokens.len != 4 * stride * count) {
        PyErr_SetString(PyExc_ValueError, "the keys do not fit the heads");
    } else {
        /* One allocation has the header in its first cache line, the words, and the scales. */
        const int64_t words = heads * padded * width, lines = 1 + parts_of(4 * (words + (int64_t)heads * (width + 1)), LINE_BYTES);
        RoundedKeys *keys = aligned_alloc(LINE_BYTES, (size_t)(lines * LINE_BYTES));
        if (keys) {
            uint32_t *start = (uint32_t *)keys + LINE_BYTES / 4;
            *keys = (RoundedKeys){count, padded, heads, width, start, (float *)(start + words)};
            Py_BEGIN_ALLOW_THREADS
            routines->round_keys(keys, tokens.buf, stride, threads < 1 ? 1 : threads);
            Py_END_ALLOW_THREADS
        }
        capsule = keys ? PyCapsule_New(keys, KEYS, free_keys) : PyErr_NoMemory();
        if (capsule) PyCapsule_SetContext(capsule, (void *)routines);
        else free(keys);
    }
    Py_buffer *buffers[] = {&tokens, NULL};
    return releasing(buffers, capsule);
}

static PyObject *attend_packed(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *result = NULL;
    Py_buffer queries, bias, out;
    int threads;
    if (!PyArg_ParseTuple(arguments, "Oy*y*w*i", &capsule, &queries, &bias, &out, &threads)) return NULL;
    const RoundedKeys *keys = PyCapsule_GetPointer(capsule, KEYS);
    const int64_t width = keys ? keys->heads * keys->head_width : 1, count = out.len / 4 / width;
    const RoundedAttention call = {queries.buf, bias.buf, count, count ? queries.len / 4 / count : 0, threads < 1 ? 1 : threads};
    if (keys && (call.query_stride < width || queries.len != 4 * count * call.query_stride || bias.len != 4 * keys->count)) {
        PyErr_SetString(PyExc_ValueError, "the queries do not fit the keys");
    } else if (keys) {
        const Routines *routines = PyCapsule_GetContext(capsule);
        bool has_memory;
        Py_BEGIN_ALLOW_THREADS
        has_memory = routines->attend_rounded(keys, &call, out.buf);
        Py_END_ALLOW_THREADS
        result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
    }
    Py_buffer *buffers[] = {&queries, &bias, &out, NULL};
    return releasing(buffers, result);
}

static PyMethodDef FUNCTIONS[] = {
    {"supports", supports, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"apply", apply, METH_VARARGS, NULL},
    {"attend", attend, METH_VARARGS, NULL},
    {"attend_all", attend_all, METH_VARARGS, NULL},
    {"pack_keys", pack_keys, METH_VARARGS, NULL},
    {"attend_packed", attend_packed, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&MODULE); }
