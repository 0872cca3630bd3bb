/* The routines for AVX2, and the Python binding, which _kernel.pyi describes. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "by_channel.h"
#include "dense.h"

const Convolutions AVX2_CONVOLUTIONS = {packed_bytes, pack, convolve, by_channel};

#define THREE(array) &(array)[0], &(array)[1], &(array)[2]
#define LAYER_FORMAT "(sLLL(LLL)(LLL)(LLL))"
#define LAYER(name, shape) &name, &(shape).groups, &(shape).inputs, &(shape).outputs, THREE((shape).kernel), THREE((shape).stride), THREE((shape).padding)

static const Convolutions *routines_for(const char *instruction_set) {
    if (!strncmp(instruction_set, "avx512", 6)) return &AVX512_CONVOLUTIONS;
    return strcmp(instruction_set, "avx_vnni") ? &AVX2_CONVOLUTIONS : &AVX_VNNI_CONVOLUTIONS;
}

/* Releases the buffers up to a NULL, and returns None, or raises if they did not fit or there was no memory. */
static PyObject *finish(Py_buffer **buffers, bool fits, bool has_memory) {
    for (; *buffers; buffers++) PyBuffer_Release(*buffers);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the arrays do not fit the layer");
    return has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *packed_size(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    Shape shape;
    if (!PyArg_ParseTuple(arguments, LAYER_FORMAT, LAYER(name, shape))) return NULL;
    return PyLong_FromLongLong(routines_for(name)->packed_bytes(&shape) / 4);
}

static PyObject *pack_weights(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    Shape shape;
    Py_buffer weights, factors, packed;
    int threads;
    if (!PyArg_ParseTuple(arguments, LAYER_FORMAT "y*y*w*i", LAYER(name, shape), &weights, &factors, &packed, &threads)) return NULL;
    const Convolutions *routines = routines_for(name);
    const bool fits = factors.len == 4 * shape.groups * shape.outputs && packed.len == routines->packed_bytes(&shape) &&
                      weights.len == factors.len * shape.inputs * volume(shape.kernel);
    bool has_memory;
    Py_BEGIN_ALLOW_THREADS
    has_memory = fits && routines->pack(&shape, weights.buf, factors.buf, packed.buf, threads);
    Py_END_ALLOW_THREADS
    return finish((Py_buffer *[]){&weights, &factors, &packed, NULL}, fits, has_memory);
}

static PyObject *apply(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    Pass pass;
    Py_buffer weights, bias, in, residual, out;
    if (!PyArg_ParseTuple(
            arguments, LAYER_FORMAT "y*y*y*y*w*L(LLL)(LLL)ii", LAYER(name, pass.shape), &weights, &bias, &in, &residual, &out,
            &pass.items, THREE(pass.in_size), THREE(pass.out_size), &pass.activation, &pass.threads
        ))
        return NULL;
    const Convolutions *routines = routines_for(name);
    const Shape *shape = &pass.shape;
    const bool is_by_channel = shape->inputs == 1 && shape->outputs == 1, is_pool = is_by_channel && !weights.len;
    const int64_t pixel_bytes = 4 * shape->groups * shape->outputs;
    const bool fits = (is_pool || bias.len == pixel_bytes) &&
                      (is_pool || weights.len == (is_by_channel ? bias.len * volume(shape->kernel) : routines->packed_bytes(shape))) &&
                      in.len == 4 * pass.items * volume(pass.in_size) * shape->groups * shape->inputs &&
                      out.len == pass.items * volume(pass.out_size) * pixel_bytes && (!residual.len || residual.len == out.len);
    pass.weights = is_pool ? NULL : weights.buf, pass.residual = residual.len ? residual.buf : NULL;
    pass.bias = bias.buf, pass.in = in.buf, pass.out = out.buf;
    bool has_memory;
    Py_BEGIN_ALLOW_THREADS
    has_memory = fits && (!out.len || (is_by_channel ? routines->by_channel : routines->convolve)(&pass));
    Py_END_ALLOW_THREADS
    return finish((Py_buffer *[]){&weights, &bias, &in, &residual, &out, NULL}, fits, has_memory);
}

static PyMethodDef FUNCTIONS[] = {
    {"packed_size", packed_size, METH_VARARGS, NULL},
    {"pack", pack_weights, METH_VARARGS, NULL},
    {"apply", apply, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&MODULE); }
