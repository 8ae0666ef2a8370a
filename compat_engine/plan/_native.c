/* The loops that run on every call. They know no Flax: Python hands them tables.
 *
 * It is built for each Python, since the stable ABI would cost a call for each item of a tuple.
 * Each loop has a Python twin, named in `_native.pyi`. Three rules keep them safe:
 * - User code can run wherever an attribute is read or an object is hashed or freed, and can then
 *   change anything. Whatever is used after such a point is held by a reference of our own.
 * - None runs while a dict is gone through: only values of Python's own types are compared.
 * - The only error that is cleared is an AttributeError, where it means that a field is missing.
 */

#include <Python.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

/* Results of a check. */
enum { FAILED = -1, DIFFERENT = 0, SAME = 1 };

static PyObject *result_of(int status) {
    return status == FAILED ? NULL : PyBool_FromLong(status);
}

static int missing_is_different(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_AttributeError)) return FAILED;
    PyErr_Clear();
    return DIFFERENT;
}

static int equal_values(PyObject *a, PyObject *b, int depth) {
    if (a == b) return SAME;
    if (Py_TYPE(a) != Py_TYPE(b)) return DIFFERENT;
    if (PyUnicode_CheckExact(a) || PyLong_CheckExact(a) || PyBytes_CheckExact(a))
        return PyObject_RichCompareBool(a, b, Py_EQ);
    if (PyFloat_CheckExact(a)) {
        double x = PyFloat_AS_DOUBLE(a), y = PyFloat_AS_DOUBLE(b);
        return memcmp(&x, &y, sizeof x) == 0; /* tells -0.0 from 0.0 */
    }
    if (!PyTuple_CheckExact(a) || depth == 16 || Py_SIZE(a) != Py_SIZE(b)) return DIFFERENT;
    int status = SAME;
    for (Py_ssize_t i = 0; i < Py_SIZE(a) && status == SAME; i++)
        status = equal_values(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i), depth + 1);
    return status;
}

/* Whether nothing but `is` can tell two values apart. It runs no user code. In doubt, no. */
static inline int interchangeable(PyObject *a, PyObject *b) {
    return a == b ? SAME : equal_values(a, b, 0);
}

/* Where instances of exactly this class keep the attribute, if it is one of their `__slots__`, and
 * otherwise 0. This is the lookup of `object.__getattribute__`, which asks no metaclass. */
static Py_ssize_t slot_offset(PyTypeObject *cls, PyObject *name) {
    PyObject *slot = PyUnicode_CheckExact(name) ? _PyType_Lookup(cls, name) : NULL;
    if (!slot || !Py_IS_TYPE(slot, &PyMemberDescr_Type)) return 0;
    const PyMemberDef *member = ((PyMemberDescrObject *)slot)->d_member;
    int is_plain = member->type == T_OBJECT_EX && !member->flags;
    return is_plain && PyType_IsSubtype(cls, PyDescr_TYPE(slot)) ? member->offset : 0;
}

static inline PyObject **slot_at(PyObject *obj, Py_ssize_t offset) {
    return (PyObject **)((char *)obj + offset);
}

/* Gatherer: the check of a shape */

/* Those from VARIABLE to DICT have parts. The first two of them find their parts by name. */
enum { LEAF, VARIABLE, FIELDS, VARS, DICT, SEQUENCE, CALL, OPERATIONS };
enum { LARGEST = INT32_MAX };

typedef struct {
    PyObject *key;
    PyObject *constant; /* what the child must be. If NULL, it goes to the step's next target */
    Py_ssize_t offset;  /* of a field that is a slot, and else 0 */
} Part;

/* What like objects have in common. A model and its plan compete for the processor's cache. */
typedef struct Form {
    PyObject *cls, *argument;
    Part *parts;                     /* NULL where children have no keys */
    const struct Form *leaf, *notes; /* of a VARIABLE, which is three steps in one */
    Py_ssize_t operation, size, n_targets;
} Form;

typedef struct {
    PyObject_HEAD
    PyObject *table; /* the constructor's arguments, which own all that the forms name */
    PyObject *last;  /* the static values that are likely to come again. Python sets them */
    Form *forms;
    /* A step is a form, a register and targets. A negative target is the static value `~target`. */
    int32_t *steps;
    int32_t *roots, *leaves, *unique;
    Py_ssize_t n_forms, n_steps, n_roots, n_leaves, n_unique, n_objects, n_registers, n_values;
} Gatherer;

typedef struct {
    Gatherer *plan;
    PyObject **registers;
    PyObject **news; /* the static values that `last` does not stand for, once there is one */
    PyObject *last;
} Run;

/* A register that is filled twice stands for a shared object. It runs no user code. */
static inline int place(Run *run, int32_t target, PyObject *value) {
    PyObject **slot;
    if (target >= 0) {
        slot = &run->registers[target];
    } else {
        int status = interchangeable(value, PyTuple_GET_ITEM(run->last, ~target));
        if (status != DIFFERENT) return status;
        if (!run->news && !(run->news = PyMem_Calloc(run->plan->n_values, sizeof value)))
            return PyErr_NoMemory(), FAILED;
        slot = &run->news[~target];
    }
    if (*slot) return *slot == value;
    Py_INCREF(value);
    *slot = value;
    return SAME;
}

static inline int place_part(Run *run, const Part *part, const int32_t **to, PyObject *value) {
    return part->constant ? interchangeable(value, part->constant) : place(run, *(*to)++, value);
}

static inline int place_items(Run *run, PyObject *dict, const Form *form, const int32_t *targets) {
    PyObject *key, *value;
    Py_ssize_t position = 0;
    int status = PyDict_Check(dict) && PyDict_GET_SIZE(dict) == form->size;
    for (Py_ssize_t i = 0; i < form->size && status == SAME; i++) {
        if (!PyDict_Next(dict, &position, &key, &value)) return DIFFERENT;
        status = interchangeable(key, form->parts[i].key);
        if (status == SAME) status = place_part(run, &form->parts[i], &targets, value);
    }
    return status;
}

static int place_sequence(Run *run, PyObject *items, Py_ssize_t size, const int32_t *targets) {
    int status = (PyList_Check(items) || PyTuple_Check(items)) && Py_SIZE(items) == size;
    for (Py_ssize_t i = 0; i < size && status == SAME; i++)
        status = place(run, targets[i], PySequence_Fast_GET_ITEM(items, i));
    return status;
}

/* A new reference. Without the field it is NULL, perhaps with an error. */
static inline PyObject *field(PyObject *obj, const Form *form, const Part *part) {
    if ((PyObject *)Py_TYPE(obj) != form->cls) return NULL; /* a property changed it */
    if (!part->offset) return PyObject_GenericGetAttr(obj, part->key);
    return Py_XNewRef(*slot_at(obj, part->offset));
}

static inline int is_leaf(PyObject *obj, const Form *form) {
    if ((PyObject *)Py_TYPE(obj) == form->cls) return SAME;
    PyObject *cls = Py_NewRef((PyObject *)Py_TYPE(obj));
    int status = PySet_Contains(form->argument, cls);
    Py_DECREF(cls);
    return status;
}

static inline int place_variable(Run *run, PyObject *obj, const Form *form, int32_t target) {
    PyObject *found = field(obj, form, &form->parts[0]);
    if (!found) return missing_is_different();
    int status = is_leaf(found, form->leaf);
    if (status == SAME) status = place(run, target, found);
    Py_DECREF(found);
    if (status != SAME) return status;
    if (!(found = field(obj, form, &form->parts[1]))) return missing_is_different();
    status = (PyObject *)Py_TYPE(found) == form->notes->cls;
    if (status == SAME) status = place_items(run, found, form->notes, NULL);
    Py_DECREF(found);
    return status;
}

static inline int run_step(Run *run, PyObject *obj, const Form *form, const int32_t *targets) {
    PyObject *found;
    int status = SAME;
    if (!obj) return DIFFERENT;
    if (form->operation == LEAF) return is_leaf(obj, form);
    if (form->operation == VARIABLE) return place_variable(run, obj, form, *targets);
    if ((PyObject *)Py_TYPE(obj) != form->cls) return DIFFERENT;
    switch (form->operation) {
    case FIELDS:
        for (Py_ssize_t i = 0; i < form->size && status == SAME; i++) {
            if (!(found = field(obj, form, &form->parts[i]))) return missing_is_different();
            status = place_part(run, &form->parts[i], &targets, found);
            Py_DECREF(found);
        }
        return status;
    case DICT:
        return place_items(run, obj, form, targets);
    case SEQUENCE:
        return place_sequence(run, obj, form->size, targets);
    case VARS:
        if (!(found = PyObject_GenericGetDict(obj, NULL))) return missing_is_different();
        status = place_items(run, found, form, targets);
        break;
    default:
        if (!(found = PyObject_CallOneArg(form->argument, obj))) return FAILED;
        status = place_sequence(run, found, form->size, targets);
    }
    Py_DECREF(found);
    return status;
}

/* Whether no object comes twice, among those at these positions or else the first `count`. */
static int are_distinct(PyObject **objects, const int32_t *positions, Py_ssize_t count) {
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
    PyObject *items = PySequence_Fast(sequence, "expected a sequence");
    if (!items) return NULL;
    int status = are_distinct(PySequence_Fast_ITEMS(items), NULL, Py_SIZE(items));
    Py_DECREF(items);
    return result_of(status);
}

static int run_steps(Run *run, PyObject *roots) {
    const Gatherer *plan = run->plan;
    int status = place_sequence(run, roots, plan->n_roots, plan->roots);
    for (const int32_t *step = plan->steps; step < plan->steps + plan->n_steps && status == SAME;) {
        const Form *form = &plan->forms[step[0]];
        status = run_step(run, run->registers[step[1]], form, step + 2);
        step += 2 + form->n_targets;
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
            PyTuple_SET_ITEM(leaves, i, Py_NewRef(run->registers[plan->leaves[i]]));
        for (Py_ssize_t i = 0; i < plan->n_objects; i++) {
            PyTuple_SET_ITEM(objects, i, run->registers[i]);
            run->registers[i] = NULL;
        }
        for (Py_ssize_t i = 0; run->news && i < plan->n_values; i++) {
            PyObject *value = run->news[i] ? run->news[i] : PyTuple_GET_ITEM(run->last, i);
            PyTuple_SET_ITEM(values, i, Py_NewRef(value));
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

static PyObject *gather(PyObject *self, PyObject *roots) {
    Gatherer *plan = (Gatherer *)self;
    if (!plan->last || !PyTuple_CheckExact(plan->last) || Py_SIZE(plan->last) != plan->n_values)
        return PyErr_Format(PyExc_ValueError, "`last` is no tuple of %zd values", plan->n_values);
    PyObject **registers = PyMem_Calloc(plan->n_registers + 1, sizeof *registers);
    if (!registers) return PyErr_NoMemory();
    Run run = {.plan = plan, .registers = registers, .last = Py_NewRef(plan->last)};
    int status = run_steps(&run, roots);
    PyObject *result = status == SAME ? collect(&run) : status ? NULL : Py_NewRef(Py_None);
    release(run.registers, plan->n_registers);
    release(run.news, plan->n_values);
    Py_DECREF(run.last);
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

static int32_t *read_indices(PyObject *numbers, Py_ssize_t low, Py_ssize_t high) {
    int32_t *indices = PyMem_Calloc(Py_SIZE(numbers) + 1, sizeof *indices);
    if (!indices) PyErr_NoMemory();
    for (Py_ssize_t i = 0, index; indices && i < Py_SIZE(numbers); i++) {
        if (!read_index(PyTuple_GetItem(numbers, i), low, high, &index)) {
            PyMem_Free(indices);
            return NULL;
        }
        indices[i] = (int32_t)index;
    }
    return indices;
}

static int read_parts(Form *form, PyObject *constants) {
    if (!(form->parts = PyMem_Calloc(form->size + 1, sizeof(Part)))) return PyErr_NoMemory(), 0;
    for (Py_ssize_t i = 0; i < form->size; i++) {
        Part *part = &form->parts[i];
        if (!(part->key = PyTuple_GetItem(form->argument, i))
            || (constants && !(part->constant = PyTuple_GetItem(constants, i))))
            return 0;
        if (form->operation <= FIELDS)
            part->offset = slot_offset((PyTypeObject *)form->cls, part->key);
    }
    return 1;
}

/* It may name the forms that came before it. */
static int read_form(Form *forms, Py_ssize_t number, PyObject *row) {
    Form *form = &forms[number];
    PyObject *operation, *size, *fixed, *leaf, *notes;
    if (!PyTuple_Check(row)) return PyErr_SetString(PyExc_TypeError, "a form is a tuple"), 0;
    if (!PyArg_ParseTuple(row, "OO!OOO", &operation, &PyType_Type, &form->cls, &form->argument,
                          &size, &fixed)
        || !read_index(operation, 0, OPERATIONS, &form->operation)
        || !read_index(size, 0, LARGEST, &form->size))
        return 0;
    form->n_targets = form->size;
    if (form->operation == LEAF || form->operation > DICT) return 1;
    if (fixed == Py_None && form->operation != VARIABLE) return read_parts(form, NULL);
    form->n_targets = form->operation == VARIABLE;
    if (form->operation != VARIABLE) return read_parts(form, fixed);
    Py_ssize_t first, second;
    if (!(leaf = PyTuple_GetItem(fixed, 0)) || !(notes = PyTuple_GetItem(fixed, 1))
        || !read_index(leaf, 0, number, &first) || !read_index(notes, 0, number, &second))
        return 0;
    form->leaf = &forms[first];
    form->notes = &forms[second];
    if (form->size != 2 || form->notes->operation != DICT || form->notes->n_targets)
        return PyErr_SetString(PyExc_ValueError, "a Variable has a leaf and fixed notes"), 0;
    return read_parts(form, NULL);
}

static int read_steps(Gatherer *plan, PyObject *steps) {
    if (!(plan->steps = read_indices(steps, -LARGEST, LARGEST))) return 0;
    for (Py_ssize_t at = 0, index; at < plan->n_steps;) {
        if (!read_index(PyTuple_GetItem(steps, at++), 0, plan->n_forms, &index)) return 0;
        Py_ssize_t n_targets = plan->forms[index].n_targets;
        if (n_targets >= plan->n_steps - at)
            return PyErr_SetString(PyExc_ValueError, "the last step is cut short"), 0;
        for (Py_ssize_t i = 0; i <= n_targets; i++) {
            Py_ssize_t lowest = i ? -plan->n_values : 0; /* first comes the step's own register */
            if (!read_index(PyTuple_GetItem(steps, at++), lowest, plan->n_registers, &index))
                return 0;
        }
    }
    return 1;
}

static int read_table(Gatherer *plan) {
    PyObject *roots, *forms, *steps, *leaves, *unique;
    PyTypeObject *tuple = &PyTuple_Type;
    if (!PyArg_ParseTuple(plan->table, "O!O!O!O!O!nnn", tuple, &roots, tuple, &forms, tuple, &steps,
                          tuple, &leaves, tuple, &unique, &plan->n_objects, &plan->n_registers,
                          &plan->n_values))
        return 0;
    if (plan->n_objects < 0 || plan->n_registers < plan->n_objects || plan->n_values < 0
        || plan->n_registers >= LARGEST || plan->n_values >= LARGEST)
        return PyErr_SetString(PyExc_ValueError, "the counts do not fit together"), 0;
    if (!(plan->forms = PyMem_Calloc(Py_SIZE(forms) + 1, sizeof(Form)))) return PyErr_NoMemory(), 0;
    plan->n_roots = Py_SIZE(roots);
    plan->n_forms = Py_SIZE(forms);
    plan->n_steps = Py_SIZE(steps);
    plan->n_leaves = Py_SIZE(leaves);
    plan->n_unique = Py_SIZE(unique);
    for (Py_ssize_t i = 0; i < plan->n_forms; i++)
        if (!read_form(plan->forms, i, PyTuple_GetItem(forms, i))) return 0;
    return read_steps(plan, steps)
           && (plan->roots = read_indices(roots, -plan->n_values, plan->n_registers))
           && (plan->leaves = read_indices(leaves, 0, plan->n_objects))
           && (plan->unique = read_indices(unique, 0, plan->n_objects));
}

static PyObject *gatherer_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Gatherer *plan = (Gatherer *)PyType_GenericAlloc(type, 0);
    if (!plan) return NULL;
    plan->table = Py_NewRef(args);
    PyObject_GC_UnTrack(plan); /* or `gc` could hand it to user code before it is complete */
    int is_read = read_table(plan);
    PyObject_GC_Track(plan);
    if (!is_read) Py_CLEAR(plan);
    return (PyObject *)plan;
}

static int gatherer_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Gatherer *)self)->table);
    Py_VISIT(((Gatherer *)self)->last);
    Py_VISIT((PyObject *)Py_TYPE(self));
    return 0;
}

/* The table cannot change, so as with a tuple, a cycle through it is broken at another object. */
static int gatherer_clear(PyObject *self) {
    Py_CLEAR(((Gatherer *)self)->last);
    return 0;
}

static void gatherer_dealloc(PyObject *self) {
    Gatherer *plan = (Gatherer *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < plan->n_forms; i++) PyMem_Free(plan->forms[i].parts);
    PyMem_Free(plan->forms);
    PyMem_Free(plan->steps);
    PyMem_Free(plan->roots);
    PyMem_Free(plan->leaves);
    PyMem_Free(plan->unique);
    Py_XDECREF(plan->table);
    Py_XDECREF(plan->last);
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
        int status = interchangeable(PyTuple_GetItem(first, i), PyTuple_GetItem(second, i));
        if (status == SAME) continue;
        PyObject *at = status == FAILED ? NULL : PyLong_FromSsize_t(i);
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
    traverseproc traverse = Py_TYPE(obj)->tp_traverse;
    if (!traverse || PyType_Check(obj)) return result_of(DIFFERENT);
    if (!PyDict_CheckExact(obj) && traverse(obj, is_other_part, &cursor))
        return result_of(DIFFERENT);
    for (Py_ssize_t at = 0; PyDict_Check(obj) && PyDict_Next(obj, &at, &key, &value);)
        if (is_other_part(key, &cursor) || is_other_part(value, &cursor))
            return result_of(DIFFERENT);
    return result_of(cursor.at == cursor.end);
}

/* What a trace rests on */

/* A new reference to what the key leads to. NULL with no error for a holder of another kind. */
static PyObject *fetch(PyObject *holder, PyObject *key, int is_item, PyObject *missing) {
    if (!is_item) return key == Py_None ? Py_NewRef(holder) : PyObject_GenericGetAttr(holder, key);
    if (!PyDict_Check(holder)) return NULL;
    PyObject *found = PyDict_GetItemWithError(holder, key);
    return found ? Py_NewRef(found) : PyErr_Occurred() ? NULL : Py_NewRef(missing);
}

static PyObject *follow(PyObject *module, PyObject *args) {
    PyObject *pool, *through, *positions, *keys, *expected, *missing, *holder = NULL;
    int is_item, by_id, status = SAME;
    if (!PyArg_ParseTuple(args, "O!pOO!O!O!pO", &PyList_Type, &pool, &is_item, &through,
                          &PyTuple_Type, &positions, &PyTuple_Type, &keys, &PyTuple_Type, &expected,
                          &by_id, &missing))
        return NULL;
    PyObject *all = PyList_New(0);
    if (!all) return NULL;
    for (Py_ssize_t i = 0, at, last = -1; i < Py_SIZE(positions) && status == SAME; i++) {
        PyObject *key = PyTuple_GetItem(keys, i), *was = key ? PyTuple_GetItem(expected, i) : NULL;
        if (!was || !read_index(PyTuple_GetItem(positions, i), 0, Py_SIZE(pool), &at)) {
            status = FAILED;
            break;
        }
        if (at != last) { /* the links of one owner come in a row */
            PyObject *owner = Py_NewRef(PyList_GetItem(pool, last = at));
            Py_XDECREF(holder);
            holder = fetch(owner, through, 0, NULL);
            Py_DECREF(owner);
        }
        PyObject *found = holder ? fetch(holder, key, is_item, missing) : NULL;
        if (!found)
            status = holder && is_item && PyErr_Occurred() ? FAILED : missing_is_different();
        else if (by_id ? PyLong_AsVoidPtr(was) != found : was != (PyObject *)Py_TYPE(found))
            status = PyErr_Occurred() ? FAILED : DIFFERENT;
        else if (PyList_Append(all, found) < 0)
            status = FAILED;
        Py_XDECREF(found);
    }
    Py_XDECREF(holder);
    if (status == SAME) return all;
    Py_DECREF(all);
    return status == FAILED ? NULL : Py_NewRef(Py_None);
}

/* Writing back. No signal handler runs between two writes, so Ctrl-C cannot split them.
 * It stops at a write that fails, and `_write_variables` then takes back those before it. */

static int set_each(PyObject *objects, PyObject *name, PyObject *values) {
    PyObject *cls = NULL;
    int failed = 0;
    Py_ssize_t offset = 0;
    for (Py_ssize_t i = 0; !failed && i < Py_MIN(Py_SIZE(objects), Py_SIZE(values)); i++) {
        PyObject *obj = Py_NewRef(PySequence_Fast_GET_ITEM(objects, i));
        PyObject *value = Py_NewRef(PySequence_Fast_GET_ITEM(values, i));
        while ((PyObject *)Py_TYPE(obj) != cls) { /* freeing the last class can change it again */
            Py_XSETREF(cls, Py_NewRef(Py_TYPE(obj)));
            offset = slot_offset((PyTypeObject *)cls, name);
        }
        if (offset)
            Py_XSETREF(*slot_at(obj, offset), Py_NewRef(value));
        else
            failed = PyObject_GenericSetAttr(obj, name, value);
        Py_DECREF(value);
        Py_DECREF(obj);
    }
    Py_XDECREF(cls);
    return failed;
}

static PyObject *set_fields(PyObject *module, PyObject *args) {
    PyObject *objects, *name, *values;
    if (!PyArg_ParseTuple(args, "OUO", &objects, &name, &values)) return NULL;
    if (!(objects = PySequence_Fast(objects, "expected a sequence"))) return NULL;
    values = PySequence_Fast(values, "expected a sequence");
    int failed = !values || set_each(objects, name, values);
    Py_DECREF(objects);
    Py_XDECREF(values);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* The module */

static PyMethodDef gatherer_methods[] = {{"gather", gather, METH_O}, {NULL}};
static PyMemberDef gatherer_members[] = {{"last", T_OBJECT_EX, offsetof(Gatherer, last)}, {NULL}};

static PyType_Slot gatherer_slots[] = {
    {Py_tp_new, gatherer_new},
    {Py_tp_dealloc, gatherer_dealloc},
    {Py_tp_traverse, gatherer_traverse},
    {Py_tp_clear, gatherer_clear},
    {Py_tp_methods, gatherer_methods},
    {Py_tp_members, gatherer_members},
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
