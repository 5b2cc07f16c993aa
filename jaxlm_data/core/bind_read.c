/* Bindings of the read path. Files, streams and plans are capsules that own all that they point to.
 */
#include "bind.h"

/* A file's context is the capsule of any other file that has its checksums. */
static void free_file(PyObject *capsule) {
  file_free(PyCapsule_GetPointer(capsule, "File"));
  Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static bool add_checksums(PyObject *capsule, PyObject *fields) {
  File *file = PyCapsule_GetPointer(capsule, "File"), *home = file;
  PyObject *other;
  int64_t offset, size, seed;
  if (!parse(NULL, fields, "Onnn", &other, &offset, &size, &seed)) return false;
  if (offset < 0 || size < 0 || GREATER(offset, size) > INT64_MAX / 2)
    return result_of(BAD_ARGUMENT);
  if (other != Py_None) {
    if (!(home = PyCapsule_GetPointer(other, "File"))) return false;
    PyCapsule_SetContext(capsule, Py_NewRef(other));
  }
  *file_checksums(file) = (Checksums){home, offset, size, seed};
  return true;
}

BINDING(open_file) {
  const char *path;
  long long size, modified, changed, most_held;
  PyObject *checksums;
  if (!PyArg_ParseTuple(args, "yLLLLO", &path, &size, &modified, &changed, &most_held, &checksums))
    return NULL;
  if (size < 0) return result_of(BAD_ARGUMENT);
  File *file = file_new(path, size, (Times){modified, changed}, most_held);
  PyObject *capsule = file ? PyCapsule_New(file, "File", free_file) : PyErr_NoMemory();
  if (capsule && checksums != Py_None && !add_checksums(capsule, checksums)) Py_CLEAR(capsule);
  return capsule;
}

BINDING(renew_file) {
  PyObject *capsule;
  Times times;
  File *file;
  if (!parse(NULL, args, "Onn", &capsule, &times.modified, &times.changed)) return NULL;
  if (!(file = PyCapsule_GetPointer(capsule, "File"))) return NULL;
  RUN(true, file_renew(file, times));
  Py_RETURN_NONE;
}

/* Reads a NumPy type string, such as "<u2". */
static bool parse_type(PyObject *text, int64_t forbidden, Type *type) {
  Py_ssize_t size;
  const char *code = PyUnicode_AsUTF8AndSize(text, &size);
  if (!code) return false;
  if (size != 3 || !strspn(code + 1, "iu") || !strspn(code + 2, "1248"))
    return PyErr_Format(PyExc_ValueError, "%R is not an integer type.", text);
  *type = (Type){code[2] - '0', code[1] == 'i', code[0] == '>', (int32_t)forbidden};
  return true;
}

typedef struct {
  Stream stream;
  Loans loans;
  PyObject *arguments; /* keeps the files alive */
} OwnedStream;

static void free_stream(PyObject *capsule) {
  OwnedStream *owned = PyCapsule_GetPointer(capsule, "Stream");
  repay(&owned->loans);
  Py_DECREF(owned->arguments);
  free(owned->stream.parts);
  free(owned);
}

static bool fill_stream(OwnedStream *owned) {
  Stream *stream = &owned->stream;
  Int64s ranges, blocks;
  PyObject *parts, *file, *type;
  int64_t forbidden;
  if (!parse(&owned->loans, owned->arguments, "nTTOMn", &stream->number, &ranges,
             &stream->range_checks, &blocks, &stream->block_checks, &parts, &stream->memory,
             &stream->memory_checks, &forbidden))
    return false;
  stream->ranges = (const Range *)ranges.at;
  stream->blocks = (const Block *)blocks.at;
  stream->range_count = ranges.size * 8 / (int64_t)sizeof(Range) - 1;
  stream->block_count = blocks.size * 8 / (int64_t)sizeof(Block) - 1;
  if (stream->range_count < 1 || stream->block_count < 0) return result_of(BAD_ARGUMENT);
  if ((stream->part_count = PyTuple_Size(parts)) < 0) return false;
  if (!(stream->parts = calloc(stream->part_count + 1, sizeof(Part)))) return PyErr_NoMemory();
  for (int64_t i = 0; i < stream->part_count; i++) {
    Part *part = &stream->parts[i];
    if (!parse(&owned->loans, PyTuple_GetItem(parts, i), "OOnB", &file, &type, &part->is_encoded,
               &part->feature))
      return false;
    if (file != Py_None && !(part->file = PyCapsule_GetPointer(file, "File"))) return false;
    if (!parse_type(type, forbidden, &part->type)) return false;
    bool is_undecodable = stream->memory.size || (part->file && !part->feature.size);
    if (part->is_encoded && is_undecodable) return result_of(BAD_ARGUMENT);
  }
  return true;
}

BINDING(open_stream) {
  OwnedStream *owned = calloc(1, sizeof(OwnedStream));
  PyObject *capsule = owned ? PyCapsule_New(owned, "Stream", free_stream) : NULL;
  if (!capsule) return free(owned), PyErr_NoMemory();
  owned->arguments = Py_NewRef(args);
  if (!fill_stream(owned)) Py_CLEAR(capsule);
  return capsule;
}

static bool parse_placing(Loans *loans, PyObject *request, Placing *p) {
  PyObject *layout;
  return parse(loans, request, "OLLLLLL", &layout, &p->outputs, &p->rows, &p->counts, &p->start,
               &p->stop, &p->context) &&
         parse(loans, layout, "SSSTIInnnnn", &p->tokens, &p->targets, &p->loss, &p->bounds,
               &p->bound_checks, &p->prefix, &p->suffix, &p->length, &p->pad, &p->shift, &p->joined,
               &p->pads_left);
}

typedef struct {
  Plan plan;
  Loans loans;
  PyObject *arguments; /* keeps the streams alive */
} OwnedPlan;

static void free_plan(PyObject *capsule) {
  OwnedPlan *owned = PyCapsule_GetPointer(capsule, "Plan");
  repay(&owned->loans);
  Py_DECREF(owned->arguments);
  free(owned->plan.placings);
  free(owned->plan.parts);
  free(owned->plan.first_parts);
  free(owned);
}

static bool parse_plan(OwnedPlan *owned) {
  Plan *plan = &owned->plan;
  PyObject *requests;
  if (!parse(NULL, owned->arguments, "On", &requests, &plan->row_count)) return false;
  if ((plan->placing_count = PyTuple_Size(requests)) < 0) return false;
  if (!(plan->placings = calloc(plan->placing_count + 1, sizeof(Placing)))) return PyErr_NoMemory();
  for (int64_t i = 0; i < plan->placing_count; i++)
    if (!parse_placing(&owned->loans, PyTuple_GetItem(requests, i), &plan->placings[i]))
      return false;
  return true;
}

BINDING(plan) {
  OwnedPlan *owned = calloc(1, sizeof(OwnedPlan));
  PyObject *capsule = owned ? PyCapsule_New(owned, "Plan", free_plan) : NULL;
  if (!capsule) return free(owned), PyErr_NoMemory();
  owned->arguments = Py_NewRef(args);
  Status status = BAD_ARGUMENT;
  int64_t failed = 0;
  if (parse_plan(owned))
    RUN(owned->plan.row_count > 4096, status = list_parts(&owned->plan, &failed));
  if (!status) return capsule;
  Py_DECREF(capsule);
  return status == BAD_SPAN ? PyLong_FromLongLong(failed) : result_of(status);
}

/* A piece as Python sees it. PIECE in corpus/gather.py names the same fields. */
typedef struct {
  int64_t stream, part, first, offset, size, total, skip, count, output, at;
} PieceRow;

static PyObject *table_of(const Piece *pieces, int64_t count) {
  FREED PieceRow *rows = malloc((count + 1) * sizeof(PieceRow));
  if (!rows) return PyErr_NoMemory();
  for (int64_t i = 0; i < count; i++) {
    const Piece *p = &pieces[i];
    rows[i] =
        (PieceRow){p->stream->number, p->block.part, p->block.first, p->block.offset, p->block.size,
                   p->total,          p->skip,       p->count,       p->output,       p->at};
  }
  return PyBytes_FromStringAndSize((const char *)rows, count * sizeof(PieceRow));
}

/* What Python is told of a fault, besides its status. */
static long long detail_of(Status status, Fault fault) {
  return status == MISMATCH ? fault.offset : fault.error;
}

BINDING(gather) {
  LOANS;
  PyObject *output_list, *capsule;
  Int64s edges;
  Gather gather = {0};
  Report report = {0};
  if (!parse(&loans, args, "OOLb", &output_list, &capsule, &edges, &report.awaited)) return NULL;
  OwnedPlan *owned = PyCapsule_GetPointer(capsule, "Plan");
  FREED Int32s *outputs = owned ? parse_list(&loans, output_list, 'i', &gather.output_count) : NULL;
  if (!outputs) return NULL;

  Status placed, status;
  gather.outputs = outputs;
  RUN(true, {
    placed = place(&gather, &owned->plan, edges);
    status = placed ? placed : gather_run(&gather, &report);
  });
  FREED Piece *pieces = gather.pieces;
  if (status != BAD_VALUE && (placed || status == BAD_ARGUMENT || status == NO_MEMORY))
    return result_of(status);
  PyObject *table = status == BAD_VALUE ? table_of(&gather.refused, 1)
                    : status            ? table_of(pieces + report.fault.first, 1)
                                        : table_of(pieces, gather.piece_count);
  return Py_BuildValue("iLNL", status, detail_of(status, report.fault), table,
                       (long long)report.bytes);
}

BINDING(blank) {
  LOANS;
  PyObject *output_list, *request;
  Gather gather = {0};
  Placing placing = {0};
  if (!parse(&loans, args, "OOLL", &output_list, &request, &placing.hole_starts,
             &placing.hole_stops) ||
      !parse_placing(&loans, request, &placing))
    return NULL;
  FREED Int32s *outputs = parse_list(&loans, output_list, 'i', &gather.output_count);
  if (!outputs) return NULL;
  Status status;
  gather.outputs = outputs;
  RUN(placing.rows.size > 32, status = blank(&gather, &placing));
  return result_of(status ? BAD_ARGUMENT : OK);
}

static Status copy_out(void *out, const Read *read, const Read *next UNUSED, const uint8_t *bytes) {
  memcpy((uint8_t *)out + read->stop - read->size, bytes, read->size);
  return OK;
}

BINDING(fetch) {
  LOANS;
  PyObject *files;
  Int64s offsets, sizes, starts;
  Bytes out;
  Report report = {0};
  if (!parse(&loans, args, "OLLLbb", &files, &offsets, &sizes, &starts, &out, &report.awaited))
    return NULL;
  if (!PyTuple_Check(files) || PyTuple_Size(files) != sizes.size || offsets.size != sizes.size ||
      starts.size != sizes.size)
    return result_of(BAD_ARGUMENT);
  FREED Read *reads = malloc((sizes.size + 1) * sizeof(Read));
  if (!reads) return PyErr_NoMemory();
  for (int64_t i = 0; i < sizes.size; i++) {
    File *file = PyCapsule_GetPointer(PyTuple_GetItem(files, i), "File");
    if (!file) return NULL;
    int64_t start = starts.at[i], size = sizes.at[i];
    if (start < 0 || size < 0 || size > out.size - start) return result_of(BAD_ARGUMENT);
    reads[i] = (Read){file, offsets.at[i], size, i, start + size};
  }
  Status status;
  RUN(true, status = fetch_checked(reads, sizes.size, copy_out, out.at, &report));
  if (status == BAD_ARGUMENT || status == NO_MEMORY) return result_of(status);
  return Py_BuildValue("iLL", status, detail_of(status, report.fault),
                       (long long)report.fault.first);
}

static int32_t *target_of(const PieceRow *piece, const Int32s *outputs, int64_t output_count) {
  if (piece->output < 0 || piece->output >= output_count || piece->at < 0 || piece->count < 0)
    return NULL;
  Int32s output = outputs[piece->output];
  return piece->count <= output.size - piece->at ? output.at + piece->at : NULL;
}

BINDING(scatter) {
  LOANS;
  PyObject *output_list, *block_list, *code;
  Int64s table, which, starts;
  Type type;
  int64_t forbidden, output_count, block_count, i = 0;
  if (!parse(&loans, args, "OOOnLLL", &output_list, &block_list, &code, &forbidden, &table, &which,
             &starts) ||
      !parse_type(code, forbidden, &type))
    return NULL;
  FREED Int32s *outputs = parse_list(&loans, output_list, 'i', &output_count);
  FREED Bytes *blocks = outputs ? parse_list(&loans, block_list, 'B', &block_count) : NULL;
  if (!blocks) return NULL;
  const PieceRow *pieces = (const PieceRow *)table.at;
  bool agree =
      starts.size == which.size && table.size * 8 == which.size * (int64_t)sizeof(PieceRow);
  Status status = agree ? OK : BAD_ARGUMENT;
  PyThreadState *saved = PyEval_SaveThread();
  for (; i < which.size && !status; i++) {
    int32_t *target = target_of(&pieces[i], outputs, output_count);
    int32_t *next = target_of(&pieces[LESSER(i + 1, which.size - 1)], outputs, output_count);
    int64_t block = which.at[i], start = starts.at[i], count = pieces[i].count;
    if (!target || block < 0 || block >= block_count || start < 0)
      status = BAD_ARGUMENT;
    else if (count > blocks[block].size / type.width - start)
      status = DAMAGED;
    else
      status = widen(blocks[block].at + start * type.width, type, target, count, next);
  }
  PyEval_RestoreThread(saved);
  return status == BAD_ARGUMENT ? result_of(status) : Py_BuildValue("iL", status, (long long)i - 1);
}

PyMethodDef read_methods[] = {METHOD(open_file), METHOD(renew_file), METHOD(open_stream),
                              METHOD(plan),      METHOD(gather),     METHOD(blank),
                              METHOD(fetch),     METHOD(scatter),    {0}};
