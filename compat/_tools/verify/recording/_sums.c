/* The twin of `reduction._sums` for an array in the host's memory. It has no program to compile or
 * to dispatch, which for a small array is nearly all of the cost. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { WIDTH = 8, BLOCK = 1024 };

typedef struct {
    double projections[WIDTH], squares;
    uint32_t digest, not_finite;
} Sums;

static inline uint32_t scrambled(uint32_t bits) {
    bits += 0x9E3779B9u;
    bits = (bits ^ (bits >> 16)) * 0x21F0AAADu;
    bits = (bits ^ (bits >> 15)) * 0x735A2D97u;
    return bits ^ (bits >> 15);
}

static inline float as_float(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
__attribute__((target_clones("avx2", "default")))
#endif
static void add_block(Sums *sums, const int32_t *values, const uint32_t *exact, uint32_t start,
                      int count, float lowest) {
    uint32_t bits[BLOCK], digest = 0, not_finite = 0;
    int32_t peak = 0x00800000; /* the bits of the least normal float */
    float finite[BLOCK];
    for (int at = 0; at < count; at++) {
        float value = as_float(values[at]);
        int32_t is_finite = -((value > lowest) & (value <= FLT_MAX)), kept = values[at] & is_finite;
        uint32_t oddity = 1u + 2u * (value > 0) + 4u * (value <= 0);
        bits[at] = scrambled(start + (uint32_t)at);
        digest += scrambled(exact[at] ^ bits[at]);
        not_finite += ~is_finite & (oddity * (bits[at] | 1u));
        finite[at] = as_float(kept);
        peak = (kept & INT32_MAX) > peak ? kept & INT32_MAX : peak;
    }
    float scale = 1 / fminf(as_float(peak), 0x1p100f); /* so that no square overflows */
    float squares = 0, a = 0, b = 0, c = 0, d = 0, e = 0, f = 0, g = 0, h = 0;
#pragma omp simd reduction(+ : squares, a, b, c, d, e, f, g, h)
    for (int at = 0; at < count; at++) {
        float value = finite[at] * scale;
#define TERM(projection) value * ((int32_t)((bits[at] >> 4 * projection) & 15u) - 7.5f)
        squares += value * value;
        a += TERM(0), b += TERM(1), c += TERM(2), d += TERM(3);
        e += TERM(4), f += TERM(5), g += TERM(6), h += TERM(7);
    }
    float projections[WIDTH] = {a, b, c, d, e, f, g, h}; /* An array would not be vectorised. */
    for (int at = 0; at < WIDTH; at++)
        sums->projections[at] += (double)projections[at] / scale;
    sums->squares += (double)squares / scale / scale;
    sums->digest += digest;
    sums->not_finite += not_finite;
}

static float clipped(double value) {
    return (float)fmax(-FLT_MAX, fmin(value, FLT_MAX));
}

static PyObject *packed(const int32_t *values, const uint32_t *exact, Py_ssize_t size,
                        float lowest) {
    Sums sums = {0};
    for (Py_ssize_t at = 0; at < size; at += BLOCK)
        add_block(&sums, values + at, exact + at, (uint32_t)at,
                  size - at < BLOCK ? (int)(size - at) : BLOCK, lowest);
    struct {
        float sketch[WIDTH], size, unused;
        uint32_t digest, not_finite;
    } found = {.digest = sums.digest, .not_finite = sums.not_finite};
    double count = size ? (double)size : 1;
    for (int at = 0; at < WIDTH; at++)
        found.sketch[at] = size == 1 && !sums.not_finite
                               ? as_float(values[0])
                               : clipped(sums.projections[at] / sqrt(21.25 * count));
    found.size = clipped(sqrt(sums.squares / count));
    return PyBytes_FromStringAndSize((const char *)&found, sizeof found);
}

static PyObject *fingerprint(PyObject *module, PyObject *args) {
    const char *values, *exact;
    Py_ssize_t length, exact_length;
    float lowest;
    if (!PyArg_ParseTuple(args, "y#y#f", &values, &length, &exact, &exact_length, &lowest))
        return NULL;
    if (length != exact_length || (length | (uintptr_t)values | (uintptr_t)exact) % 4)
        return PyErr_Format(PyExc_ValueError, "expected two aligned buffers of as many words");
    return packed((const int32_t *)values, (const uint32_t *)exact, length / 4, lowest);
}

static PyMethodDef functions[] = {{"fingerprint", fingerprint, METH_VARARGS, NULL}, {0}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_sums", NULL, 0, functions};

PyMODINIT_FUNC PyInit__sums(void) {
    return PyModuleDef_Init(&definition);
}
