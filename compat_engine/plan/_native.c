/* The loops that run on every call. They know no Flax: Python hands them tables.
 *
 * Each has a Python twin, named in `_native.pyi`. User code can run wherever an attribute is read
 * or an object is hashed or freed, and can then change anything. So whatever is used after such a
 * point is held by a reference of our own, and nothing here recurses on the depth of a model.
 */

#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>

/* Results of a check. */
enum { FAILED = -1, DIFFERENT = 0, SAME = 1 };

/* `Py_RETURN_NONE` from newer headers takes no reference, which Python 3.10 and 3.11 need. */
static PyObject *result_of(int status) {
    return status == FAILED ? NULL : PyBool_FromLong(status);
}

static int missing_is_different(void) {
    if (!PyErr_ExceptionMatches(PyExc_AttributeError)) return FAILED;
    PyErr_Clear();
    return DIFFERENT;
}

/* Whether nothing but `is` can tell two values apart. It runs no user code. In doubt, no. */
static int interchangeable(PyObject *a, PyObject *b, int depth) {
    if (a == b) return 1;
    if (Py_TYPE(a) != Py_TYPE(b)) return 0;
    if (PyUnicode_CheckExact(a) || PyLong_CheckExact(a)) {
        int equal = PyObject_RichCompareBool(a, b, Py_EQ);
        if (equal < 0) PyErr_Clear();
        return equal > 0;
    }
    if (PyFloat_CheckExact(a)) {
        double x = PyFloat_AsDouble(a), y = PyFloat_AsDouble(b);
        return memcmp(&x, &y, sizeof x) == 0; /* tells -0.0 from 0.0 */
    }
    if (!PyTuple_CheckExact(a) || depth == 16 || Py_SIZE(a) != Py_SIZE(b)) return 0;
    for (Py_ssize_t i = 0; i < Py_SIZE(a); i++)
        if (!interchangeable(PyTuple_GetItem(a, i), PyTuple_GetItem(b, i), depth + 1)) return 0;
    return 1;
}

/* Gatherer: the check of a shape */

enum { LEAF, FIELDS, VARS, DICT, SEQUENCE, CALL, OPERATIONS };

/* Kept small, since a large model and its plan compete for the processor's cache. */
typedef struct {
    PyObject *key;  /* NULL where children have no keys */
    int32_t target; /* a register, or if negative the static value `~target` */
    int32_t offset; /* of a field that is a slot, and else 0 */
} Child;

typedef struct {
    PyObject *cls, *argument;
    int32_t source;
    uint32_t size : 28, operation : 4;
} Step;

enum { LARGEST = (1 << 28) - 1 };

typedef struct {
    PyObject_HEAD
    PyObject *table; /* the constructor's arguments, which own all that steps and children name */
    PyObject *same;
    Step *steps;
    Child *children;
    Py_ssize_t *leaves, *unique;
    Py_ssize_t n_steps, n_roots, n_leaves, n_unique, n_objects, n_registers, n_values;
} Gatherer;

typedef struct {
    Gatherer *plan;
    PyObject **registers;
    PyObject **news; /* the static values that `last` does not stand for, once there is one */
    PyObject *last;
} Run;

/* A register that is filled twice stands for a shared object. */
static inline int place(Run *run, Py_ssize_t target, PyObject *value) {
    PyObject **slot;
    if (target >= 0) {
        slot = &run->registers[target];
    } else {
        PyObject *last = PyTuple_GetItem(run->last, ~target);
        if (value == last || interchangeable(value, last, 0)) return SAME;
        if (!run->news && !(run->news = PyMem_Calloc(run->plan->n_values, sizeof value)))
            return PyErr_NoMemory(), FAILED;
        slot = &run->news[~target];
    }
    if (*slot) return *slot == value;
    Py_INCREF(value);
    *slot = value;
    return SAME;
}

static int place_items(Run *run, PyObject *dict, const Child *children, Py_ssize_t size) {
    PyObject *key, *value;
    Py_ssize_t position = 0;
    if (!PyDict_Check(dict) || PyDict_Size(dict) != size) return DIFFERENT;
    for (const Child *child = children; child < children + size; child++) {
        if (!PyDict_Next(dict, &position, &key, &value)) return DIFFERENT;
        int status = place(run, child->target, value);
        if (status != SAME) return status;
        if (key != child->key && !interchangeable(key, child->key, 0)) {
            if (PyUnicode_CheckExact(key)) return DIFFERENT;
            Py_INCREF(key);
            PyObject *same = PyObject_CallFunctionObjArgs(run->plan->same, key, child->key, NULL);
            Py_DECREF(key);
            if (!same) return FAILED;
            Py_DECREF(same);
            if (same != Py_True) return DIFFERENT;
        }
    }
    return SAME;
}

static int place_sequence(Run *run, PyObject *items, const Child *children, Py_ssize_t size) {
    int is_list = PyList_Check(items);
    if (!(is_list || PyTuple_Check(items)) || Py_SIZE(items) != size) return DIFFERENT;
    for (Py_ssize_t i = 0; i < size; i++) {
        PyObject *item = is_list ? PyList_GetItem(items, i) : PyTuple_GetItem(items, i);
        int status = place(run, children[i].target, item);
        if (status != SAME) return status;
    }
    return SAME;
}

static int run_step(Run *run, const Step *step, const Child *children) {
    PyObject *obj = run->registers[step->source], *found;
    int status = SAME;
    if (!obj) return DIFFERENT;
    if ((PyObject *)Py_TYPE(obj) != step->cls) {
        if (step->operation != LEAF) return DIFFERENT;
        found = Py_NewRef((PyObject *)Py_TYPE(obj));
        status = PySet_Contains(step->argument, found);
        Py_DECREF(found);
        return status;
    }
    switch (step->operation) {
    case FIELDS:
        for (Py_ssize_t i = 0; i < step->size && status == SAME; i++) {
            if ((PyObject *)Py_TYPE(obj) != step->cls) return DIFFERENT; /* a property changed it */
            if (children[i].offset) {
                PyObject *value = *(PyObject **)((char *)obj + children[i].offset);
                status = value ? place(run, children[i].target, value) : DIFFERENT;
                continue;
            }
            if (!(found = PyObject_GenericGetAttr(obj, children[i].key)))
                return missing_is_different();
            status = place(run, children[i].target, found);
            Py_DECREF(found);
        }
        return status;
    case VARS:
        if (!(found = PyObject_GenericGetDict(obj, NULL))) return missing_is_different();
        status = place_items(run, found, children, step->size);
        break;
    case DICT:
        return place_items(run, obj, children, step->size);
    case SEQUENCE:
        return place_sequence(run, obj, children, step->size);
    case CALL:
        if (!(found = PyObject_CallFunctionObjArgs(step->argument, obj, NULL))) return FAILED;
        status = place_sequence(run, found, children, step->size);
        break;
    default:
        return SAME;
    }
    Py_DECREF(found);
    return status;
}

/* Whether no object comes twice, among those at these positions or else the first `count`. */
static int are_distinct(PyObject **objects, const Py_ssize_t *positions, Py_ssize_t count) {
    int bits = 3, status = SAME;
    while (((size_t)1 << bits) < 3 * (size_t)count) bits++;
    size_t mask = ((size_t)1 << bits) - 1;
    PyObject **seen = PyMem_Calloc(mask + 1, sizeof *seen);
    if (!seen) return PyErr_NoMemory(), FAILED;
    for (Py_ssize_t i = 0; i < count && status == SAME; i++) {
        PyObject *obj = objects[positions ? positions[i] : i];
        size_t at = (size_t)(((uint64_t)(uintptr_t)obj * 0x9E3779B97F4A7C15u) >> (64 - bits));
        while (seen[at] && seen[at] != obj) at = (at + 1) & mask;
        if (seen[at]) status = DIFFERENT;
        seen[at] = obj;
    }
    PyMem_Free(seen);
    return status;
}

static PyObject *distinct(PyObject *module, PyObject *sequence) {
    PyObject *items = PySequence_Tuple(sequence);
    if (!items) return NULL;
    PyObject **objects = PyMem_Calloc(Py_SIZE(items) + 1, sizeof *objects);
    for (Py_ssize_t i = 0; objects && i < Py_SIZE(items); i++)
        objects[i] = PyTuple_GetItem(items, i);
    int status = objects ? are_distinct(objects, NULL, Py_SIZE(items)) : (PyErr_NoMemory(), FAILED);
    PyMem_Free(objects);
    Py_DECREF(items);
    return result_of(status);
}

static int run_steps(Run *run, PyObject *roots) {
    const Gatherer *plan = run->plan;
    const Child *children = plan->children + plan->n_roots;
    int status = place_sequence(run, roots, plan->children, plan->n_roots);
    for (Py_ssize_t i = 0; i < plan->n_steps && status == SAME; i++) {
        status = run_step(run, &plan->steps[i], children);
        children += plan->steps[i].size;
    }
    for (Py_ssize_t i = 0; i < plan->n_objects && status == SAME; i++)
        if (!run->registers[i]) status = DIFFERENT;
    return status == SAME ? are_distinct(run->registers, plan->unique, plan->n_unique) : status;
}

static PyObject *collect(Run *run) {
    const Gatherer *plan = run->plan;
    PyObject *objects = PyTuple_New(plan->n_objects);
    PyObject *leaves = objects ? PyTuple_New(plan->n_leaves) : NULL;
    PyObject *values = NULL, *result = NULL;
    if (leaves) values = run->news ? PyTuple_New(plan->n_values) : Py_NewRef(run->last);
    if (values) {
        for (Py_ssize_t i = 0; i < plan->n_leaves; i++)
            PyTuple_SetItem(leaves, i, Py_NewRef(run->registers[plan->leaves[i]]));
        for (Py_ssize_t i = 0; i < plan->n_objects; i++) {
            PyTuple_SetItem(objects, i, run->registers[i]);
            run->registers[i] = NULL;
        }
        for (Py_ssize_t i = 0; run->news && i < plan->n_values; i++) {
            PyObject *value = run->news[i] ? run->news[i] : PyTuple_GetItem(run->last, i);
            PyTuple_SetItem(values, i, Py_NewRef(value));
        }
        result = PyTuple_Pack(3, objects, leaves, values);
    }
    Py_XDECREF(objects);
    Py_XDECREF(leaves);
    Py_XDECREF(values);
    return result;
}

static void release(PyObject **objects, Py_ssize_t count) {
    for (Py_ssize_t i = 0; objects && i < count; i++) Py_XDECREF(objects[i]);
    PyMem_Free(objects);
}

static PyObject *gather(PyObject *self, PyObject *args) {
    Gatherer *plan = (Gatherer *)self;
    Run run = {.plan = plan};
    PyObject *roots;
    if (!PyArg_UnpackTuple(args, "gather", 2, 2, &roots, &run.last)) return NULL;
    if (!PyTuple_CheckExact(run.last) || Py_SIZE(run.last) != plan->n_values)
        return PyErr_Format(PyExc_ValueError, "expected a tuple of %zd values", plan->n_values);
    run.registers = PyMem_Calloc(plan->n_registers + 1, sizeof(PyObject *));
    if (!run.registers) return PyErr_NoMemory();
    int status = run_steps(&run, roots);
    PyObject *result = status == SAME ? collect(&run) : status ? NULL : Py_NewRef(Py_None);
    release(run.registers, plan->n_registers);
    release(run.news, plan->n_values);
    return result;
}

/* Reading a table. Every index is checked here, so that none needs to be later. */

static int read_index(PyObject *number, Py_ssize_t low, Py_ssize_t high, Py_ssize_t *index) {
    *index = PyLong_AsSsize_t(number);
    if (*index == -1 && PyErr_Occurred()) return 0;
    if (*index >= low && *index < high) return 1;
    PyErr_Format(PyExc_ValueError, "the index %zd is out of range", *index);
    return 0;
}

static Py_ssize_t *read_indices(PyObject *numbers, Py_ssize_t high) {
    Py_ssize_t *indices = PyMem_Calloc(Py_SIZE(numbers) + 1, sizeof *indices);
    if (!indices) PyErr_NoMemory();
    for (Py_ssize_t i = 0; indices && i < Py_SIZE(numbers); i++) {
        if (!read_index(PyTuple_GetItem(numbers, i), 0, high, &indices[i])) {
            PyMem_Free(indices);
            return NULL;
        }
    }
    return indices;
}

/* Where instances of exactly this class keep the attribute, if it is one of their `__slots__`. */
static Py_ssize_t slot_offset(PyObject *cls, PyObject *name) {
    Py_ssize_t offset = 0;
    PyObject *slot = PyType_Check(cls) ? PyObject_GetAttr(cls, name) : NULL;
    int is_slot = slot && Py_TYPE(slot) == &PyMemberDescr_Type;
    PyObject *owner = is_slot ? PyObject_GetAttrString(slot, "__objclass__") : NULL;
    PyObject *own_name = owner ? PyObject_GetAttrString(slot, "__name__") : NULL;
    if (own_name && PyType_IsSubtype((PyTypeObject *)cls, (PyTypeObject *)owner)) {
        PyMemberDef *member = PyType_GetSlot((PyTypeObject *)owner, Py_tp_members);
        for (; member && member->name; member++)
            if (member->type == T_OBJECT_EX
                && !PyUnicode_CompareWithASCIIString(own_name, member->name))
                offset = member->offset;
    }
    if (PyErr_Occurred()) PyErr_Clear(); /* the attribute is then read by its name */
    Py_XDECREF(slot);
    Py_XDECREF(owner);
    Py_XDECREF(own_name);
    return offset;
}

/* Appends to the plan's children, of which there are `*count` so far. */
static int read_children(Gatherer *plan, PyObject *keys, PyObject *targets, Py_ssize_t *count) {
    Py_ssize_t size = Py_SIZE(targets), target;
    for (Py_ssize_t i = 0; i < size; i++) {
        Child *child = &plan->children[(*count)++];
        if (!read_index(PyTuple_GetItem(targets, i), -plan->n_values, plan->n_registers, &target))
            return 0;
        child->target = (int32_t)target;
        if (keys && !(child->key = PyTuple_GetItem(keys, i))) return 0;
    }
    return 1;
}

static int read_steps(Gatherer *plan, PyObject *roots, PyObject *steps) {
    Py_ssize_t total = plan->n_roots, count = 0, operation, at;
    if (!(plan->steps = PyMem_Calloc(plan->n_steps + 1, sizeof(Step)))) return PyErr_NoMemory(), 0;
    for (Py_ssize_t i = 0; i < plan->n_steps; i++) {
        Step *step = &plan->steps[i];
        PyObject *code, *source, *targets, *row = PyTuple_GetItem(steps, i);
        if (!PyTuple_Check(row)) return PyErr_SetString(PyExc_TypeError, "a step is a tuple"), 0;
        if (!PyArg_ParseTuple(row, "OOOOO!", &code, &source, &step->cls, &step->argument,
                              &PyTuple_Type, &targets)
            || !read_index(code, 0, OPERATIONS, &operation)
            || !read_index(source, 0, plan->n_registers, &at))
            return 0;
        if (Py_SIZE(targets) > LARGEST) return PyErr_NoMemory(), 0;
        step->source = (int32_t)at;
        step->operation = (uint32_t)operation;
        total += step->size = (uint32_t)Py_SIZE(targets);
    }
    if (!(plan->children = PyMem_Calloc(total + 1, sizeof(Child)))) return PyErr_NoMemory(), 0;
    if (!read_children(plan, NULL, roots, &count)) return 0;
    for (Py_ssize_t i = 0; i < plan->n_steps; i++) {
        Step *step = &plan->steps[i];
        int has_keys = step->operation >= FIELDS && step->operation <= DICT;
        PyObject *targets = PyTuple_GetItem(PyTuple_GetItem(steps, i), 4);
        if (!read_children(plan, has_keys ? step->argument : NULL, targets, &count)) return 0;
        for (at = count - step->size; step->operation == FIELDS && at < count; at++)
            plan->children[at].offset = (int32_t)slot_offset(step->cls, plan->children[at].key);
    }
    return 1;
}

static PyObject *gatherer_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *roots, *steps, *leaves, *unique;
    Gatherer *plan = (Gatherer *)PyType_GenericAlloc(type, 0);
    if (!plan) return NULL;
    plan->table = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "O!O!O!O!nnnO", &PyTuple_Type, &roots, &PyTuple_Type, &steps,
                          &PyTuple_Type, &leaves, &PyTuple_Type, &unique, &plan->n_objects,
                          &plan->n_registers, &plan->n_values, &plan->same))
        goto failed;
    if (plan->n_objects < 0 || plan->n_registers < plan->n_objects || plan->n_values < 0
        || plan->n_registers > LARGEST || plan->n_values > LARGEST) {
        PyErr_SetString(PyExc_ValueError, "the counts do not fit together");
        goto failed;
    }
    plan->n_roots = Py_SIZE(roots);
    plan->n_steps = Py_SIZE(steps);
    plan->n_leaves = Py_SIZE(leaves);
    plan->n_unique = Py_SIZE(unique);
    if (read_steps(plan, roots, steps) && (plan->leaves = read_indices(leaves, plan->n_objects))
        && (plan->unique = read_indices(unique, plan->n_objects)))
        return (PyObject *)plan;
failed:
    Py_DECREF((PyObject *)plan);
    return NULL;
}

/* Like a tuple it cannot change, so a cycle through it is broken at one of the other objects. */
static int gatherer_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Gatherer *)self)->table);
    Py_VISIT((PyObject *)Py_TYPE(self));
    return 0;
}

static void gatherer_dealloc(PyObject *self) {
    Gatherer *plan = (Gatherer *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    PyMem_Free(plan->steps);
    PyMem_Free(plan->children);
    PyMem_Free(plan->leaves);
    PyMem_Free(plan->unique);
    Py_XDECREF(plan->table);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

/* Static values */

static PyObject *differences(PyObject *module, PyObject *args) {
    PyObject *first, *second;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &first, &PyTuple_Type, &second)) return NULL;
    if (Py_SIZE(first) != Py_SIZE(second)) return PyErr_Format(PyExc_ValueError, "sizes differ");
    PyObject *found = PyList_New(0);
    for (Py_ssize_t i = 0; found && i < Py_SIZE(first); i++) {
        if (interchangeable(PyTuple_GetItem(first, i), PyTuple_GetItem(second, i), 0)) continue;
        PyObject *at = PyLong_FromSsize_t(i);
        if (!at || PyList_Append(found, at) < 0) Py_CLEAR(found);
        Py_XDECREF(at);
    }
    return found;
}

typedef struct {
    const char *at, *end; /* in packed addresses */
} Cursor;

static int is_other_part(PyObject *part, void *arg) {
    Cursor *cursor = arg;
    if (cursor->end - cursor->at < (Py_ssize_t)sizeof part) return 1;
    cursor->at += sizeof part;
    return memcmp(cursor->at - sizeof part, &part, sizeof part) != 0;
}

/* The collector's view of an object is the cheapest: it touches none of the parts themselves. */
static PyObject *has_parts(PyObject *module, PyObject *args) {
    PyObject *obj, *key, *value, *addresses;
    if (!PyArg_ParseTuple(args, "OS", &obj, &addresses)) return NULL;
    Cursor cursor = {PyBytes_AsString(addresses)};
    cursor.end = cursor.at + PyBytes_Size(addresses);
    traverseproc traverse = (traverseproc)PyType_GetSlot(Py_TYPE(obj), Py_tp_traverse);
    if (!traverse || PyType_Check(obj)) return result_of(DIFFERENT);
    if (!PyDict_CheckExact(obj) && traverse(obj, is_other_part, &cursor))
        return result_of(DIFFERENT);
    for (Py_ssize_t at = 0; PyDict_Check(obj) && PyDict_Next(obj, &at, &key, &value);)
        if (is_other_part(key, &cursor) || is_other_part(value, &cursor))
            return result_of(DIFFERENT);
    return result_of(cursor.at == cursor.end);
}

/* What a trace rests on */

static PyObject *follow(PyObject *module, PyObject *args) {
    PyObject *pool, *through, *positions, *keys, *expected, *missing, *holder = NULL;
    int is_item, by_id, status = SAME;
    if (!PyArg_ParseTuple(args, "O!pOO!O!O!pO", &PyList_Type, &pool, &is_item, &through,
                          &PyTuple_Type, &positions, &PyTuple_Type, &keys, &PyTuple_Type, &expected,
                          &by_id, &missing))
        return NULL;
    Py_ssize_t start = Py_SIZE(pool), at, last = -1;
    for (Py_ssize_t i = 0; i < Py_SIZE(positions) && status == SAME; i++) {
        PyObject *key = PyTuple_GetItem(keys, i), *was = key ? PyTuple_GetItem(expected, i) : NULL;
        PyObject *found = NULL;
        if (!was || !read_index(PyTuple_GetItem(positions, i), 0, Py_SIZE(pool), &at)) {
            status = FAILED;
            break;
        }
        if (at != last) { /* the links of one owner come in a row */
            PyObject *owner = Py_NewRef(PyList_GetItem(pool, last = at));
            Py_XDECREF(holder);
            holder = owner;
            if (through != Py_None) {
                holder = PyObject_GenericGetAttr(owner, through);
                Py_DECREF(owner);
            }
        }
        if (holder && !is_item)
            found = key == Py_None ? Py_NewRef(holder) : PyObject_GenericGetAttr(holder, key);
        else if (holder && PyDict_Check(holder)) {
            found = Py_XNewRef(PyDict_GetItemWithError(holder, key));
            if (!found && !PyErr_Occurred()) found = Py_NewRef(missing);
        }
        if (!found) {
            int is_fatal = PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception);
            if (!is_fatal) PyErr_Clear(); /* the twin meets it again, and knows what it means */
            status = is_fatal ? FAILED : DIFFERENT;
        } else if (by_id ? PyLong_AsVoidPtr(was) != found : was != (PyObject *)Py_TYPE(found))
            status = PyErr_Occurred() ? FAILED : DIFFERENT;
        else if (PyList_Append(pool, found) < 0)
            status = FAILED;
        Py_XDECREF(found);
    }
    Py_XDECREF(holder);
    if (status == DIFFERENT && PyList_SetSlice(pool, start, Py_SIZE(pool), NULL) < 0) return NULL;
    return result_of(status);
}

/* Writing back. No signal handler runs between two writes, so Ctrl-C cannot split them. */

static PyObject *set_fields(PyObject *module, PyObject *args) {
    PyObject *objects, *name, *values, *result = NULL;
    if (!PyArg_ParseTuple(args, "OUO", &objects, &name, &values)) return NULL;
    if (!(objects = PySequence_Tuple(objects))) return NULL;
    if ((values = PySequence_Tuple(values))) {
        Py_ssize_t i = 0, size = Py_SIZE(objects);
        if (Py_SIZE(values) != size) PyErr_SetString(PyExc_ValueError, "sizes differ");
        else {
            while (i < size && !PyObject_GenericSetAttr(PyTuple_GetItem(objects, i), name,
                                                        PyTuple_GetItem(values, i)))
                i++;
            if (i == size) result = Py_NewRef(Py_None);
        }
        Py_DECREF(values);
    }
    Py_DECREF(objects);
    return result;
}

/* Every call asks for the mode. `os.environ` raises twice inside for a name that is not set. */

static PyObject *environment_value(PyObject *module, PyObject *name) {
    const char *key = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!key) return NULL;
    const char *value = getenv(key);
    return value ? PyUnicode_DecodeFSDefault(value) : Py_NewRef(Py_None);
}

/* The module */

static PyMethodDef gatherer_methods[] = {{"gather", gather, METH_VARARGS}, {NULL}};

static PyType_Slot gatherer_slots[] = {
    {Py_tp_new, gatherer_new},
    {Py_tp_dealloc, gatherer_dealloc},
    {Py_tp_traverse, gatherer_traverse},
    {Py_tp_methods, gatherer_methods},
    {0},
};

static PyType_Spec gatherer_spec = {
    .name = "compat_engine.plan._native.Gatherer",
    .basicsize = sizeof(Gatherer),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = gatherer_slots,
};

static PyMethodDef functions[] = {
    {"differences", differences, METH_VARARGS},
    {"distinct", distinct, METH_O},
    {"has_parts", has_parts, METH_VARARGS},
    {"follow", follow, METH_VARARGS},
    {"set_fields", set_fields, METH_VARARGS},
    {"getenv", environment_value, METH_O},
    {NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&gatherer_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Gatherer", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
