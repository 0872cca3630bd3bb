/* The Python binding of the integer linear layers and attention. extractors/linear/int16.py is its only caller. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <cpuid.h>

#include "attention.h"
#include "linear.h"

static const char LAYER[] = "framebank.extractors.linear._kernel.Layer";

/* Returns the int16 tile of an instruction set, or NULL if this processor lacks it. */
static Tile *int16_tile(const char *name) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return NULL;
    if (!strcmp(name, "avx2")) return winograd_tile;
    if (!strcmp(name, "avx512_vnni") && __builtin_cpu_supports("avx512vnni")) return avx512_vnni_tile;
#ifdef HAS_AVX_VNNI_TILE
    unsigned eax, ebx, ecx, edx;
    if (!strcmp(name, "avx_vnni") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI)
        return avx_vnni_tile;
#endif
    return NULL;
}

static PyObject *supports(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    return PyArg_ParseTuple(arguments, "s", &name) ? PyBool_FromLong(int16_tile(name) != NULL) : NULL;
}

static void free_capsule(PyObject *capsule) { free_layer(PyCapsule_GetPointer(capsule, LAYER)); }

static PyObject *pack(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer matrix, bias, scales, norm = {0};
    const char *instruction_set;
    int threads;
    if (!PyArg_ParseTuple(arguments, "y*y*y*si|y*", &matrix, &bias, &scales, &instruction_set, &threads, &norm))
        return NULL;
    const bool is_int8 = scales.len > 0;
    const int64_t outputs = bias.len / 4, row_bytes = outputs ? matrix.len / outputs : 0;
    const int64_t inputs = is_int8 ? row_bytes : row_bytes / 4;
    Tile *tile = int16_tile(instruction_set);
    PyObject *capsule = NULL;
    if (!tile) {
        PyErr_Format(PyExc_ValueError, "this processor lacks %s", instruction_set);
    } else if (!inputs || matrix.len != outputs * inputs * (is_int8 ? 1 : 4) || (is_int8 && scales.len != bias.len)) {
        PyErr_SetString(PyExc_ValueError, "the weights do not fit the bias");
    } else if (norm.len && norm.len != 2 * 4 * inputs) {
        PyErr_SetString(PyExc_ValueError, "the weights do not fit the norm");
    } else {
        Layer *layer = new_layer(inputs, outputs, bias.buf, is_int8 ? 4 : 2, is_int8 ? int8_tile : tile);
        bool has_memory = layer && (!norm.len || set_norm(layer, norm.buf));
        Py_BEGIN_ALLOW_THREADS
        if (has_memory && is_int8) has_memory = pack_int8(layer, matrix.buf, scales.buf);
        else if (has_memory) pack_int16(layer, matrix.buf, threads < 1 ? 1 : threads);
        Py_END_ALLOW_THREADS
        capsule = has_memory ? PyCapsule_New(layer, LAYER, free_capsule) : PyErr_NoMemory();
        if (!capsule) free_layer(layer);
    }
    PyBuffer_Release(&matrix);
    PyBuffer_Release(&bias);
    PyBuffer_Release(&scales);
    PyBuffer_Release(&norm);
    return capsule;
}

static PyObject *apply(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *result = NULL;
    Py_buffer in, out;
    Call call;
    int activation, adds_to_output;
    if (!PyArg_ParseTuple(arguments, "Oy*w*pifffi", &capsule, &in, &out, &adds_to_output, &activation,
                          &call.norm_eps, &call.fixed_step, &call.floor, &call.threads))
        return NULL;
    call.activation = (Activation)activation;
    call.adds_to_output = adds_to_output;
    if (call.threads < 1) call.threads = 1;
    const Layer *layer = PyCapsule_GetPointer(capsule, LAYER);
    const int64_t rows = layer ? in.len / 4 / layer->inputs : 0;
    if (layer && (in.len != 4 * rows * layer->inputs || out.len != 4 * rows * layer->outputs)) {
        PyErr_SetString(PyExc_ValueError, "the tokens do not fit the layer");
    } else if (layer) {
        bool has_memory;
        Py_BEGIN_ALLOW_THREADS
        has_memory = apply_layer(layer, &call, in.buf, rows, out.buf);
        Py_END_ALLOW_THREADS
        result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return result;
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
    if (!int16_tile("avx2")) {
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
    Py_buffer *buffers[] = {&queries, &keys, &values, &seen, &bounds, &out};
    for (size_t number = 0; number < sizeof buffers / sizeof *buffers; number++) PyBuffer_Release(buffers[number]);
    return result;
}

static PyMethodDef FUNCTIONS[] = {
    {"supports", supports, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"apply", apply, METH_VARARGS, NULL},
    {"attend", attend, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&MODULE); }
