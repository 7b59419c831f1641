// The kernel as a Python module: it checks its arguments, and then lets go of the GIL.
// _compiled.pyi says what each function does.
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

#define LARGEST_OFFSET ((int64_t)1 << 62)

static bool require(bool condition, const char *what) {
  if (!condition) PyErr_Format(PyExc_ValueError, "the kernel was given %s", what);
  return condition;
}

// Holds the memory of arrays until the call ends.
struct loans {
  Py_buffer *views;
  Py_ssize_t count;
};

static bool borrow(struct loans *loans, PyObject *object, int flags, struct array *array) {
  Py_buffer *view = loans->views + loans->count;
  if (PyObject_GetBuffer(object, view, flags | PyBUF_STRIDES)) return false;
  loans->count++;
  *array = (struct array){view->buf, view->ndim, view->itemsize, view->shape, view->strides};
  return require(view->ndim <= MOST_DIMS && view->itemsize > 0, "an array of an odd type");
}

static bool borrow_bytes(struct loans *loans, PyObject *object, int flags, struct array *array) {
  return borrow(loans, object, flags | PyBUF_C_CONTIGUOUS, array) &&
         require(array->ndim == 1 && array->itemsize == 1, "an array in place of bytes");
}

static void give_back(struct loans *loans) {
  while (loans->count) PyBuffer_Release(loans->views + --loans->count);
}

// The contents of a bytes object are aligned for 64-bit words, and cannot change.
static bool parse_tiling(PyObject *object, int ndim, const struct tiling **parsed) {
  char *words;
  Py_ssize_t size;
  *parsed = NULL;
  if (object == Py_None) return true;
  if (PyBytes_AsStringAndSize(object, &words, &size)) return false;
  const struct tiling *t = *parsed = (const struct tiling *)words;
  const int64_t most = (int64_t)1 << 60;
  return require((size_t)size == sizeof *t + ndim * sizeof *t->dims && 0 < t->tile_bytes &&
                     t->tile_bytes <= most && 0 < t->block && t->block <= most &&
                     t->blocks == (t->tile_bytes - 1) / t->block + 1 && 0 < t->tiles &&
                     t->tiles <= most / PLACE / t->blocks && (t->indexed || t->tiles == 1),
                 "an impossible tiling");
}

static bool parse_segments(PyObject *object, const struct tiling *tiling, int64_t buffer_bytes,
                           const struct array *out, struct segments *segments) {
  char *words;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(object, &words, &size)) return false;
  int64_t each = sizeof(struct segment) + out->ndim * sizeof *((struct segment *)0)->dims;
  *segments = (struct segments){(const uint8_t *)words, size / each, each};
  bool fits = size % each == 0;
  for (int64_t number = 0; fits && number < segments->count; number++)
    fits = segment_fits(segment_at(segments, number), tiling, buffer_bytes, out);
  return require(fits, "a segment that lies outside its buffer, its tile or its target");
}

static int parse_optional_text(PyObject *object, void *text) {
  *(const char **)text = NULL;
  return object == Py_None || PyBytes_AsStringAndSize(object, text, NULL) == 0;
}

struct callback {
  struct progress progress;
  PyObject *advance;
  PyThreadState *thread;
};

static bool call_back(struct callback *callback) {
  if (PyErr_CheckSignals()) return false;
  PyObject *result = PyObject_CallFunction(callback->advance, "L", (long long)callback->progress.bytes);
  callback->progress.bytes = 0;
  Py_XDECREF(result);
  return result != NULL;
}

static bool report(struct progress *progress) {
  struct callback *callback = (struct callback *)progress;
  PyEval_RestoreThread(callback->thread);
  bool goes_on = call_back(callback);
  callback->thread = PyEval_SaveThread();
  return goes_on;
}

// Takes the GIL back, and reports the rest. False if an exception has stopped the work.
static bool resume(struct callback *callback, int status) {
  PyEval_RestoreThread(callback->thread);
  return status != STOPPED && (!callback->progress.bytes || call_back(callback));
}

static bool is_range(int64_t offset, int64_t length) {
  return 0 <= offset && 0 <= length && length <= LARGEST_OFFSET - offset;
}

static bool parse_read(PyObject *record, int64_t buffer_bytes, struct loans *loans, struct read *read) {
  long long offset, size, footer_offset, nbytes;
  Py_ssize_t identity_bytes;
  PyObject *tiling, *segments, *ranges, *out, *identity;
  if (!PyArg_Parse(record, "(O&LLO&(OSSL)SO&OL)", parse_optional_text, &read->path, &offset, &size,
                   parse_optional_text, &read->version, &tiling, &segments, &ranges, &footer_offset,
                   &identity, parse_optional_text, &read->footer_path, &out, &nbytes))
    return false;
  if (!borrow(loans, out, PyBUF_WRITABLE, &read->out)) return false;
  if (!parse_tiling(tiling, read->out.ndim, &read->tiling)) return false;
  if (!parse_segments(segments, read->tiling, buffer_bytes, &read->out, &read->segments)) return false;
  read->offset = offset, read->size = size, read->footer_offset = footer_offset;
  read->nbytes = nbytes;
  read->identity = (const uint8_t *)PyBytes_AsString(identity);
  identity_bytes = PyBytes_Size(identity);
  read->ranges = (const struct range *)PyBytes_AsString(ranges);
  read->range_count = PyBytes_Size(ranges) / (Py_ssize_t)sizeof *read->ranges;
  bool fits = read->path && is_range(offset, size) && 0 <= nbytes && nbytes <= INT32_MAX;
  for (int64_t i = 0; fits && i < read->range_count; i++)
    fits = is_range(read->ranges[i].offset, read->ranges[i].length) &&
           is_range(offset, read->ranges[i].offset + read->ranges[i].length);
  return require(fits && identity_bytes == (read->tiling ? IDENTITY : 0), "an impossible read");
}

static PyObject *read_files(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *records, *memory, *result = NULL;
  struct callback callback = {.progress.report = report};
  if (!PyArg_ParseTuple(arguments, "O!OO", &PyTuple_Type, &records, &memory, &callback.advance))
    return NULL;
  Py_ssize_t count = PyTuple_Size(records);
  struct read *reads = PyMem_Calloc(count + 1, sizeof *reads);
  struct loans loans = {PyMem_Calloc(count + 1, sizeof(Py_buffer)), 0};
  struct array buffer;
  bool is_ready = (reads && loans.views) || PyErr_NoMemory();
  is_ready = is_ready && borrow_bytes(&loans, memory, PyBUF_WRITABLE, &buffer);
  for (Py_ssize_t i = 0; is_ready && i < count; i++)
    is_ready = parse_read(PyTuple_GetItem(records, i), buffer.shape[0] - PAGE, &loans, reads + i);
  if (is_ready) {
    int64_t done;
    callback.thread = PyEval_SaveThread();
    int status = run_reads(reads, count, buffer.data, &callback.progress, &done);
    if (resume(&callback, status))
      result = Py_BuildValue("Li", (long long)done, status > 0 ? status : 0);
  }
  give_back(&loans);
  PyMem_Free(loans.views);
  PyMem_Free(reads);
  return result;
}

static bool parse_part(PyObject *record, int64_t buffer_bytes, struct loans *loans, struct part *part) {
  PyObject *source, *tiling, *identity;
  if (!PyArg_Parse(record, "(O&OOSO&)", parse_optional_text, &part->path, &source, &tiling, &identity,
                   parse_optional_text, &part->footer_path))
    return false;
  if (tiling == Py_None) return borrow_bytes(loans, source, 0, &part->source);
  part->identity = (const uint8_t *)PyBytes_AsString(identity);
  return borrow(loans, source, 0, &part->source) &&
         parse_tiling(tiling, part->source.ndim, &part->tiling) &&
         require(source_fits(&part->source, part->tiling) && PyBytes_Size(identity) == IDENTITY &&
                     part->source.itemsize + SEAL <= buffer_bytes / 4,
                 "an impossible chunk");
}

static PyObject *write_files(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *names, *records, *memory, *result = NULL;
  struct callback callback = {.progress.report = report};
  if (!PyArg_ParseTuple(arguments, "O!O!OO", &PyTuple_Type, &names, &PyTuple_Type, &records, &memory,
                        &callback.advance))
    return NULL;
  Py_ssize_t folder_count = PyTuple_Size(names), count = PyTuple_Size(records);
  const char **folders = PyMem_Calloc(folder_count + 1, sizeof *folders);
  struct part *parts = PyMem_Calloc(count + 1, sizeof *parts);
  struct loans loans = {PyMem_Calloc(count + 1, sizeof(Py_buffer)), 0};
  struct array buffer;
  bool is_ready = (folders && parts && loans.views) || PyErr_NoMemory();
  is_ready = is_ready && borrow_bytes(&loans, memory, PyBUF_WRITABLE, &buffer) &&
             require(buffer.shape[0] >= LEAST_WRITE_BUFFER, "too small a buffer");
  for (Py_ssize_t i = 0; is_ready && i < folder_count; i++)
    is_ready = PyArg_Parse(PyTuple_GetItem(names, i), "y", folders + i);
  for (Py_ssize_t i = 0; is_ready && i < count; i++)
    is_ready = parse_part(PyTuple_GetItem(records, i), buffer.shape[0], &loans, parts + i) &&
               require(i || parts[i].path, "a part of no file");
  if (is_ready) {
    struct writes batch = {folders, folder_count, parts, count, buffer.data, buffer.shape[0]};
    const char *culprit;
    callback.thread = PyEval_SaveThread();
    int status = run_writes(&batch, &callback.progress, &culprit);
    if (resume(&callback, status)) result = Py_BuildValue("iy", status, status ? culprit : "");
  }
  give_back(&loans);
  PyMem_Free(loans.views);
  PyMem_Free(parts);
  PyMem_Free(folders);
  return result;
}

static PyObject *untile_step(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *encoded_tiling, *encoded, *footer, *memory, *target, *result = NULL;
  if (!PyArg_ParseTuple(arguments, "OOOOO", &encoded_tiling, &encoded, &footer, &memory, &target))
    return NULL;
  Py_buffer views[3];
  struct loans loans = {views, 0};
  struct array sums, buffer, out;
  const struct tiling *tiling;
  struct segments segments;
  if (borrow_bytes(&loans, footer, 0, &sums) && borrow_bytes(&loans, memory, 0, &buffer) &&
      borrow(&loans, target, PyBUF_WRITABLE, &out) && parse_tiling(encoded_tiling, out.ndim, &tiling) &&
      parse_segments(encoded, tiling, buffer.shape[0], &out, &segments) &&
      require(!tiling || sums.shape[0] == sums_bytes(tiling), "another tiling's checksums")) {
    bool is_sound = true;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t number = 0; is_sound && number < segments.count; number++)
      is_sound = untile(segment_at(&segments, number), tiling, sums.data, buffer.data, &out);
    Py_END_ALLOW_THREADS
    result = PyBool_FromLong(is_sound);
  }
  give_back(&loans);
  return result;
}

static PyObject *tile_band(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *encoded_tiling, *band, *memory, *footer, *result = NULL;
  if (!PyArg_ParseTuple(arguments, "SOOO", &encoded_tiling, &band, &memory, &footer)) return NULL;
  Py_buffer views[3];
  struct loans loans = {views, 0};
  struct array source, buffer, sums;
  const struct tiling *tiling;
  if (borrow(&loans, band, 0, &source) && borrow_bytes(&loans, memory, PyBUF_WRITABLE, &buffer) &&
      borrow_bytes(&loans, footer, PyBUF_WRITABLE, &sums) &&
      parse_tiling(encoded_tiling, source.ndim, &tiling) &&
      require(source_fits(&source, tiling) && sums.shape[0] == sums_bytes(tiling) &&
                  buffer.shape[0] / tiling->tiles >= tiling->tile_bytes + SEAL,
              "an impossible band")) {
    struct tiler tiler;
    int64_t used = 0;
    Py_BEGIN_ALLOW_THREADS
    for (start_tiling(&tiler, &source, tiling); !tiler.is_done;)
      used += tile_some(&tiler, buffer.data + used, buffer.shape[0] - used, sums.data).bytes;
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
  }
  give_back(&loans);
  return result;
}

static PyObject *count_patterns(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *elements, *memory, *result = NULL;
  if (!PyArg_ParseTuple(arguments, "OO", &elements, &memory)) return NULL;
  Py_buffer views[2];
  struct loans loans = {views, 0};
  struct array data, counts;
  if (borrow(&loans, elements, PyBUF_C_CONTIGUOUS, &data) &&
      borrow(&loans, memory, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE, &counts) &&
      require(data.itemsize <= 2 && (uintptr_t)data.data % data.itemsize == 0 &&
                  (uintptr_t)counts.data % sizeof(uint64_t) == 0 &&
                  (size_t)views[1].len == sizeof(uint64_t) << 8 * data.itemsize,
              "counts that do not fit the elements")) {
    uint64_t *each = (uint64_t *)counts.data;
    const uint8_t *narrow = data.data;
    const uint16_t *wide = views[0].buf;
    Py_ssize_t count = views[0].len / data.itemsize;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) each[data.itemsize == 1 ? narrow[i] : wide[i]]++;
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
  }
  give_back(&loans);
  return result;
}

static PyObject *instructions(PyObject *module, PyObject *nothing) {
  (void)module, (void)nothing;
  return PyUnicode_FromString(loops->name);
}

static PyObject *use_portable_loops(PyObject *module, PyObject *portable) {
  (void)module;
  choose_loops(portable == Py_True);
  return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"read_files", read_files, METH_VARARGS, NULL},
    {"write_files", write_files, METH_VARARGS, NULL},
    {"untile_step", untile_step, METH_VARARGS, NULL},
    {"tile_band", tile_band, METH_VARARGS, NULL},
    {"count_patterns", count_patterns, METH_VARARGS, NULL},
    {"instructions", instructions, METH_NOARGS, NULL},
    {"use_portable_loops", use_portable_loops, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_methods = functions};

PyMODINIT_FUNC PyInit__compiled(void) {
  choose_loops(false);
  return PyModuleDef_Init(&definition);
}
