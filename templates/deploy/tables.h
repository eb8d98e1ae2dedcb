// An artifact as the launcher reads it. graphc/deploy fills these in, and they refer to each other
// by their positions.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define LIST(T) struct { int count; const T* items; }
#define EACH(x, list) for (__auto_type x = (list).items; x != (list).items + (list).count; ++x)

// A size, computed from the dynamic sizes. `a` and `b` are earlier formulas, but for a name or a number.
typedef struct {
  enum { NAME, NUMBER, SUM, PRODUCT, QUOTIENT, POSITIVE_PART, IS_POSITIVE, COPY } operation;
  int64_t a, b;
} Formula;

// The sizes fit the model if the formula gives zero.
typedef struct { int formula; const char* message; } Condition;

// Every plan's first regions. The inputs, the outputs and the params follow, and then its own.
enum { SIZES, FAULT_FLAG, FAULT_SIGNAL, STOP_WORD, LOG, LOG_LENGTH, SCRATCH, FIRST_OPERAND };
// In place of a region: the offset is the argument itself, or else the node whose condition that is.
enum { LITERAL = -1, CONDITION = -2 };

typedef struct {
  enum { DEVICE, PINNED, BOUND } place;  // memory that a call or a param brings is BOUND
  size_t bytes;
  const char* constants;
} Region;

typedef struct { int region; int64_t offset, bytes; } Span;
typedef struct { Span to, from; } Copy;

// The arguments of cuTensorMapEncodeTiled, or of its im2col form.
typedef struct {
  int argument, type, rank;
  bool is_im2col;
  uint64_t offset, extents[4], strides[3];
  uint32_t box[4], steps[4];
  int lower[2], upper[2];
} TensorMap;

typedef struct {
  const char* name;
  int cubin;
  unsigned blocks, threads, shared_bytes;
  bool is_cooperative, is_co_resident;
  LIST(TensorMap) maps;
} Function;

// A kernel, or with no function (-1) a while loop. `loop` is the node in whose body it is, or -1.
typedef struct { int function, loop; LIST(Span) arguments; } Node;
typedef struct { int from, to; bool is_programmatic; } Edge;
typedef struct { LIST(Node) nodes; LIST(Edge) edges; } Graph;

// A launch of a CUDA graph, or with none (-1) a loop that the host repeats: `Replay` in graphc/artifact.py.
typedef struct Step Step;
typedef LIST(Step) Steps;
typedef struct { int64_t times, iterations; Steps steps; } Part;
struct Step {
  int graph;
  int count;  // the formula for a dynamic number of iterations, or -1
  bool skips_first;
  Span positions, window;
  LIST(Copy) copies, odd_copies;
  LIST(Part) parts;
};

typedef struct { const char* image; } Cubin;

// The program as it was planned for one architecture.
typedef struct {
  int capability, oldest_driver, shared_bytes, multiprocessors;  // the least that it needs
  bool is_exact;  // it does not run on later cards of the same major capability
  LIST(Cubin) cubins;
  LIST(Function) functions;
  LIST(Region) regions;
  LIST(Graph) graphs;
  LIST(int64_t) sizes;    // the formulas whose values the region SIZES holds
  LIST(int64_t) sources;  // the params from which `transform` computes
  Steps transform, steps;
} Plan;

typedef struct { LIST(int64_t) formulas; } Shape;
typedef struct {
  const char* code;  // safetensors' name for the dtype
  bool is_updated, starts_as_zeros;
} ParamUse;
typedef struct { int code; const char* message; } Fault;

typedef struct {
  graphc_interface about;
  const char* archs;
  int size_pitch, unwritten;  // bytes between two sizes, and the byte of which a fresh log is full
  LIST(Formula) formulas;
  LIST(Condition) conditions;
  LIST(Shape) shapes;  // of the inputs, and then of the outputs
  LIST(ParamUse) params;
  LIST(Fault) faults;
  LIST(Plan) plans;
} Program;
