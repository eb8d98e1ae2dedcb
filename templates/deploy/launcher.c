// The launcher of an exported program. It follows the tables in `program`, and decides nothing.
// api.h.j2 describes its functions.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"
#include "safetensors.h"

enum {
  PARAMS_FORMAT = 1,  // raise it with any change to `Param` or `graphc_params`, which libraries share
  OLDEST_DRIVER = 12000, VECTOR_ALIGNMENT = 16, POSITION_BYTES = 4,
  LONGEST_HEADER = 100000000, CHUNK_BYTES = 4 << 20, NAP_NANOSECONDS = 50000,
};

typedef graphc_status Status;

typedef struct {
  atomic_int users;
  atomic_llong version;  // it grows with every change
  Address address;
  char *name, *type;
} Param;

struct graphc_params {
  int format, device, count;
  Param** items;
};

typedef struct {
  Address address;  // that the kernels get
  Address own;      // device memory to free. An input or output has it once a call has needed a copy
  void* pinned;
  long long moved_at;
} Memory;

// An input or an output in one call. Its axes are merged, innermost first, until one has padding.
typedef struct {
  const graphc_tensor* tensor;
  graphc_buffer buffer;
  bool is_output, is_on_host, is_copied;
  int levels;
  size_t bytes, counts[MOST_AXES + 3], padded[MOST_AXES + 3];
} Operand;

typedef struct { Handle node, body; uint64_t condition; } LoadedNode;
typedef struct { Handle graph, executable; LoadedNode* nodes; long long patched_at; } LoadedGraph;

typedef struct API(instance) {
  Driver cu;
  int driver_release;
  const Plan* plan;
  Handle context, own_stream, last_stream;
  Handle done;  // the event behind the last call
  graphc_params params;  // the program's own come first, in order
  Handle *modules, *functions;
  LoadedGraph* graphs;
  Memory* regions;
  Operand* operands;
  long long moves;        // of the regions so far
  long long transformed;  // the sum of the versions that the transform last saw, or -1
  int64_t *sizes, *values, *size_words;  // of the last call: as given, of each formula, and as uploaded
  bool has_sizes;
  int32_t rows_read, log_length;  // which is -1 until the call has ended
} Instance;

// Failures

static _Thread_local char message[2048];

__attribute__((format(printf, 2, 3))) static Status fail(Status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

static Status checked(const Instance* self, int result, const char* function) {
  if (!result) return GRAPHC_OK;
  const char* name = NULL;
  self->cu.cuGetErrorName(result, &name);
  const Status status = result == CUDA_ERROR_OUT_OF_MEMORY ? GRAPHC_NO_MEMORY : GRAPHC_DRIVER_ERROR;
  return fail(status, "the GPU driver reported %s in %s", name ? name : "an unknown error", function);
}

#define TRY(call) do { const Status failure = (call); if (failure) return failure; } while (0)
#define CALL(function, ...) checked(self, self->cu.function(__VA_ARGS__), #function)
#define CU(function, ...) TRY(CALL(function, __VA_ARGS__))
#define NEED(pointer) do { if (!(pointer)) return fail(GRAPHC_BAD_ARGUMENT, "`%s` is null", #pointer); } while (0)
#define NEED_INSTANCE do { if (!self) return fail(GRAPHC_BAD_ARGUMENT, "`instance` is null"); } while (0)
#define NEW(pointer, count) do { if (!((pointer) = calloc((count) + 1, sizeof *(pointer)))) return host_is_full(); } while (0)
// Calls a function with the instance's context current, and leaves the thread's stack of them as it was.
#define IN_CONTEXT(call) ({ \
  Status outcome = CALL(cuCtxPushCurrent_v2, self->context); \
  if (!outcome) outcome = (call), self->cu.cuCtxPopCurrent_v2(&(Handle){0}); \
  outcome; })

static Status host_is_full(void) { return fail(GRAPHC_NO_MEMORY, "the host has no more memory"); }

typedef struct { char text[16 + 22 * MOST_AXES]; } TypeText;

static TypeText type_text(const char* code, int rank, const int64_t* shape) {
  TypeText type;
  char* at = type.text + sprintf(type.text, "%.10s[", code);
  for (int axis = 0; axis < rank; ++axis) at += sprintf(at, axis ? ", %" PRId64 : "%" PRId64, shape[axis]);
  strcpy(at, "]");
  return type;
}

// Sizes

static Status evaluate(const int64_t* sizes, int64_t* values) {
  if (program.about.size_count) NEED(sizes);
  for (int n = 0; n < program.about.size_count; ++n) {
    const graphc_size size = program.about.sizes[n];
    if (sizes[n] < 0 || sizes[n] > size.bound) {
      return fail(GRAPHC_BAD_SIZE, "the size '%s' is %" PRId64 ", and must be from 0 to %" PRId64, size.name, sizes[n], size.bound);
    }
  }
  int64_t* value = values;
  EACH(formula, program.formulas) {
    const bool is_leaf = formula->operation <= NUMBER;
    const int64_t a = is_leaf ? formula->a : values[formula->a], b = is_leaf ? 0 : values[formula->b];
    bool is_undefined = false;
    switch (formula->operation) {
      case NAME: *value = sizes[a]; break;
      case NUMBER: case COPY: *value = a; break;
      case SUM: is_undefined = __builtin_add_overflow(a, b, value); break;
      case PRODUCT: is_undefined = __builtin_mul_overflow(a, b, value); break;
      case QUOTIENT: if (!(is_undefined = !b || a == INT64_MIN)) *value = a / b - (a % b && (a < 0) != (b < 0)); break;
      case POSITIVE_PART: *value = a > 0 ? a : 0; break;
      case IS_POSITIVE: *value = a > 0; break;
    }
    if (is_undefined) return fail(GRAPHC_BAD_SIZE, "with these sizes, one that is computed from them divides by zero or overflows");
    ++value;
  }
  EACH(condition, program.conditions) {
    if (values[condition->formula]) return fail(GRAPHC_BAD_SIZE, "%s", condition->message);
  }
  return GRAPHC_OK;
}

static Status shape_of(const int64_t* sizes, int first, int count, int number, int64_t* shape) {
  if (number < 0 || number >= count) return fail(GRAPHC_BAD_ARGUMENT, "there is no number %d among %d", number, count);
  int64_t values[program.formulas.count + 1];
  TRY(evaluate(sizes, values));
  EACH(formula, program.shapes.items[first + number].formulas) {
    NEED(shape);
    *shape++ = values[*formula];
  }
  return GRAPHC_OK;
}

// The driver and the card

static Status load_driver(Instance* self) {
  void* const library = dlopen(DRIVER, RTLD_NOW | RTLD_NODELETE);
  if (!library) return fail(GRAPHC_WRONG_DRIVER, "NVIDIA's driver is not installed: %s", dlerror());
  int (*const ask)(int*) = dlsym(library, "cuDriverGetVersion");
  const int release = ask && !ask(&self->driver_release) ? self->driver_release : 0;
  const char* missing = NULL;
#define FIND(name, first, ...) if (release >= first && !(self->cu.name = dlsym(library, #name))) missing = #name;
  DRIVER_FUNCTIONS(FIND)
  dlclose(library);
  if (release < OLDEST_DRIVER) {
    return fail(GRAPHC_WRONG_DRIVER, "the driver is for CUDA %d.%d, and none before 12.0 will do", release / 1000, release % 1000 / 10);
  }
  if (missing) return fail(GRAPHC_WRONG_DRIVER, "the driver lacks %s", missing);
  const int result = self->cu.cuInit(0);
  if (!checked(self, result, "cuInit")) return GRAPHC_OK;
  return result == CUDA_ERROR_NO_DEVICE ? GRAPHC_WRONG_CARD : GRAPHC_WRONG_DRIVER;
}

// Takes the newest plan that the card can run.
static Status choose_plan(Instance* self, int device) {
  int count, major, minor, shared_bytes, multiprocessors;
  char model[128];
  CU(cuDeviceGetCount, &count);
  if (device < 0 || device >= count) return fail(GRAPHC_WRONG_CARD, "there is no GPU %d: this machine has %d", device, count);
  CU(cuDeviceGetName, model, sizeof model, device);
  CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  CU(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  CU(cuDeviceGetAttribute, &shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
  CU(cuDeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  EACH(plan, program.plans) {
    const bool loads = plan->capability / 10 == major && (plan->is_exact ? plan->capability % 10 == minor : plan->capability % 10 <= minor);
    if (!loads || plan->shared_bytes > shared_bytes || plan->multiprocessors > multiprocessors) continue;
    if (self->driver_release < plan->oldest_driver) {
      return fail(GRAPHC_WRONG_DRIVER, "this export needs a driver for CUDA %d.%d, and this one is for %d.%d", plan->oldest_driver / 1000,
                  plan->oldest_driver % 1000 / 10, self->driver_release / 1000, self->driver_release % 1000 / 10);
    }
    self->plan = plan;
    return GRAPHC_OK;
  }
  return fail(GRAPHC_WRONG_CARD, "this export is for %s, and cannot run on the %s: export it for sm_%d%d/%d", program.archs, model,
              major, minor, multiprocessors);
}

static Status allocate(Instance* self, Address* address, size_t bytes, const char* user) {
  const int result = self->cu.cuMemAlloc_v2(address, bytes ? bytes : 1);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return fail(GRAPHC_NO_MEMORY, "the GPU has no room for the %zu bytes of %s", bytes, user);
  return checked(self, result, "cuMemAlloc");
}

// Params

static TypeText type_of_param(int number) {
  const graphc_tensor* const tensor = &program.about.params[number];
  return type_text(program.params.items[number].code, tensor->rank, tensor->shape);
}

static int number_of_param(const char* name) {
  for (int n = 0; n < program.params.count; ++n) {
    if (!strcmp(program.about.params[n].name, name)) return n;
  }
  return -1;
}

static Status share_params(Instance* self, const graphc_params* others, graphc_sharing sharing) {
  for (int n = 0; n < others->count; ++n) {
    Param* const param = others->items[n];
    const int own = number_of_param(param->name);
    if (own >= 0 && sharing != GRAPHC_SHARE_ALL && program.params.items[own].is_updated) continue;
    if (own >= 0 && strcmp(param->type, type_of_param(own).text)) {
      return fail(GRAPHC_BAD_WEIGHTS, "the shared param '%s' is %s, but %s in this program", param->name, param->type, type_of_param(own).text);
    }
    ++param->users;
    self->params.items[own >= 0 ? own : self->params.count++] = param;
  }
  return GRAPHC_OK;
}

typedef struct {
  const char* path;
  int descriptor;
  char *header, *chunk;
  int64_t* starts;  // of each param that is still wanted and is in the file. Else zero
} WeightsFile;

static Status read_bytes(const WeightsFile* file, void* to, size_t bytes, int64_t start) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = pread(file->descriptor, (char*)to + done, bytes - done, start + done);
    if (count == 0) return fail(GRAPHC_BAD_WEIGHTS, "%s is cut short", file->path);
    if (count < 0 && errno != EINTR) return fail(GRAPHC_BAD_WEIGHTS, "cannot read %s: %m", file->path);
    done += count > 0 ? count : 0;
  }
  return GRAPHC_OK;
}

static Status find_params(const Instance* self, WeightsFile* file) {
  struct stat about;
  uint64_t length;
  file->descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file->descriptor < 0 || fstat(file->descriptor, &about)) return fail(GRAPHC_BAD_WEIGHTS, "cannot read %s: %m", file->path);
  TRY(read_bytes(file, &length, sizeof length, 0));
  if (length > LONGEST_HEADER) return fail(GRAPHC_BAD_WEIGHTS, "%s is no safetensors file", file->path);
  const int64_t data = sizeof length + length;
  if (data > about.st_size) return fail(GRAPHC_BAD_WEIGHTS, "%s is cut short, within its header", file->path);
  NEW(file->header, length);
  TRY(read_bytes(file, file->header, length, sizeof length));
  Json json = {file->header, file->header + length};
  for (bool is_first = true; is_first || !take(&json, '}'); is_first = false) {
    StoredTensor tensor;
    if (!take(&json, is_first ? '{' : ',')) return fail(GRAPHC_BAD_WEIGHTS, "%s has a damaged header", file->path);
    if (is_first && take(&json, '}')) break;
    if (!take_entry(&json, &tensor)) return fail(GRAPHC_BAD_WEIGHTS, "%s has a damaged header", file->path);
    if (!tensor.code) continue;
    if (tensor.offsets[1] > about.st_size - data) return fail(GRAPHC_BAD_WEIGHTS, "%s is cut short: it lacks some of '%s'", file->path, tensor.name);
    const int number = number_of_param(tensor.name);
    if (number < 0 || self->params.items[number]) continue;
    const TypeText found = type_text(tensor.code, tensor.rank, tensor.shape), wanted = type_of_param(number);
    if (strcmp(found.text, wanted.text)) {
      return fail(GRAPHC_BAD_WEIGHTS, "%s has '%s' as %s, but it is %s in this program", file->path, tensor.name, found.text, wanted.text);
    }
    if ((size_t)(tensor.offsets[1] - tensor.offsets[0]) != program.about.params[number].bytes) {
      return fail(GRAPHC_BAD_WEIGHTS, "%s has a damaged header: the offsets of '%s' do not suit its shape", file->path, tensor.name);
    }
    file->starts[number] = data + tensor.offsets[0];
  }
  return GRAPHC_OK;
}

static Status load_param(Instance* self, const WeightsFile* file, int number) {
  const graphc_tensor* const tensor = &program.about.params[number];
  NEW(self->params.items[number], 0);
  Param* const param = self->params.items[number];
  param->users = 1;
  param->name = strdup(tensor->name), param->type = strdup(type_of_param(number).text);
  if (!param->name || !param->type) return host_is_full();
  TRY(allocate(self, &param->address, tensor->bytes, tensor->name));
  if (!file->starts[number]) return CALL(cuMemsetD8Async, param->address, 0, tensor->bytes, self->own_stream);
  for (size_t done = 0; done < tensor->bytes; done += CHUNK_BYTES) {
    const size_t bytes = tensor->bytes - done < CHUNK_BYTES ? tensor->bytes - done : CHUNK_BYTES;
    TRY(read_bytes(file, file->chunk, bytes, file->starts[number] + done));
    CU(cuMemcpyAsync, param->address + done, (Address)file->chunk, bytes, self->own_stream);  // which has read it by then
  }
  return GRAPHC_OK;
}

static Status load_params(Instance* self, WeightsFile* file) {
  NEW(file->starts, program.params.count);
  if (!(file->chunk = malloc(CHUNK_BYTES))) return host_is_full();
  if (file->path) TRY(find_params(self, file));
  for (int n = 0; n < program.params.count; ++n) {
    if (self->params.items[n] || file->starts[n] || program.params.items[n].starts_as_zeros) continue;
    return fail(GRAPHC_BAD_WEIGHTS, "the param '%s' is not in %s", program.about.params[n].name, file->path ? file->path : "any file: `weights` is null");
  }
  for (int n = 0; n < program.params.count; ++n) {
    if (!self->params.items[n]) TRY(load_param(self, file, n));
    self->regions[FIRST_OPERAND + program.shapes.count + n].address = self->params.items[n]->address;
  }
  return GRAPHC_OK;
}

// CUDA graphs

static Address address_of(const Instance* self, Span span) { return self->regions[span.region].address + span.offset; }

static Status encode(const Instance* self, const TensorMap* map, Address address, CUtensorMap* to) {
  const int swizzle = CU_TENSOR_MAP_SWIZZLE_128B, promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  if (map->is_im2col) {
    return CALL(cuTensorMapEncodeIm2col, to, map->type, map->rank, address + map->offset, map->extents, map->strides, map->lower,
                map->upper, map->box[0], map->box[1], map->steps, 0, swizzle, promotion, 0);
  }
  return CALL(cuTensorMapEncodeTiled, to, map->type, map->rank, address + map->offset, map->extents, map->strides, map->box,
              map->steps, 0, swizzle, promotion, 0);
}

// Adds a kernel to `graph`. Without one, it gives the kernel the regions' present addresses.
static Status set_kernel(Instance* self, LoadedGraph* loaded, int number, const Node* node, Handle graph) {
  const Function* const function = &self->plan->functions.items[node->function];
  const int count = node->arguments.count;
  uint64_t values[count + 1];
  CUtensorMap maps[function->maps.count + 1];
  void* arguments[count + function->maps.count + 1];
  for (int n = 0; n < count; ++n) {
    const Span span = node->arguments.items[n];
    values[n] = span.region == LITERAL ? (uint64_t)span.offset : span.region == CONDITION ? loaded->nodes[span.offset].condition : address_of(self, span);
    arguments[n] = &values[n];
  }
  for (int n = 0; n < function->maps.count; ++n) {
    const TensorMap* const map = &function->maps.items[n];
    arguments[count + n] = memset(&maps[n], 0, sizeof *maps);
    const bool is_bound = self->regions[node->arguments.items[map->argument].region].address;
    if (is_bound) TRY(encode(self, map, values[map->argument], &maps[n]));
  }
  const CUDA_KERNEL_NODE_PARAMS launch = {
      .function = self->functions[node->function], .grid = {function->blocks, 1, 1}, .block = {function->threads, 1, 1},
      .shared_bytes = function->shared_bytes, .arguments = arguments};
  Handle* const handle = &loaded->nodes[number].node;
  if (!graph) return CALL(cuGraphExecKernelNodeSetParams_v2, loaded->executable, *handle, &launch);
  CU(cuGraphAddKernelNode_v2, handle, graph, NULL, 0, &launch);
  if (!function->is_cooperative) return GRAPHC_OK;
  return CALL(cuGraphKernelNodeSetAttribute, *handle, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &(CUlaunchAttributeValue){1});
}

static Status add_while(Instance* self, LoadedNode* node, Handle graph) {
  CU(cuGraphConditionalHandleCreate, &node->condition, graph, self->context, 0, 0);
  CUgraphNodeParams loop = {.type = CU_GRAPH_NODE_TYPE_CONDITIONAL, .condition = node->condition,
                            .conditional_type = CU_GRAPH_COND_TYPE_WHILE, .size = 1, .context = self->context};
  CU(cuGraphAddNode, &node->node, graph, NULL, 0, &loop);
  node->body = loop.bodies[0];
  return GRAPHC_OK;
}

static Handle graph_around(const LoadedGraph* loaded, const Node* node) { return node->loop < 0 ? loaded->graph : loaded->nodes[node->loop].body; }

static Status build_graph(Instance* self, const Graph* graph, LoadedGraph* loaded) {
  NEW(loaded->nodes, graph->nodes.count);
  CU(cuGraphCreate, &loaded->graph, 0);
  for (int n = 0; n < graph->nodes.count; ++n) {
    const Node* const node = &graph->nodes.items[n];
    const Handle around = graph_around(loaded, node);
    TRY(node->function < 0 ? add_while(self, &loaded->nodes[n], around) : set_kernel(self, loaded, n, node, around));
  }
  EACH(edge, graph->edges) {
    const Handle around = graph_around(loaded, &graph->nodes.items[edge->to]);
    const Handle *const from = &loaded->nodes[edge->from].node, *const to = &loaded->nodes[edge->to].node;
    const CUgraphEdgeData early = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    if (edge->is_programmatic && self->cu.cuGraphAddDependencies_v2) CU(cuGraphAddDependencies_v2, around, from, to, &early, 1);
    else CU(cuGraphAddDependencies, around, from, to, 1);
  }
  return CALL(cuGraphInstantiateWithFlags, &loaded->executable, loaded->graph, 0);
}

static Status launch_graph(Instance* self, int number, Handle stream) {
  const Graph* const graph = &self->plan->graphs.items[number];
  LoadedGraph* const loaded = &self->graphs[number];
  for (int n = 0; n < graph->nodes.count && loaded->patched_at != self->moves; ++n) {
    bool has_moved = false;
    EACH(span, graph->nodes.items[n].arguments) has_moved |= span->region >= 0 && self->regions[span->region].moved_at > loaded->patched_at;
    if (has_moved) TRY(set_kernel(self, loaded, n, &graph->nodes.items[n], NULL));
  }
  loaded->patched_at = self->moves;
  return CALL(cuGraphLaunch, loaded->executable, stream);
}

static Status copy_span(const Instance* self, Span to, Span from, Handle stream) {
  return from.bytes ? CALL(cuMemcpyAsync, address_of(self, to), address_of(self, from), from.bytes, stream) : GRAPHC_OK;
}

static Status take_steps(Instance* self, Steps steps, Handle stream);

static Status replay(Instance* self, const Step* loop, Handle stream) {
  const int64_t count = loop->count < 0 ? 0 : self->values[loop->count];
  int64_t left = count;
  Span positions = loop->positions;
  if (loop->skips_first) positions.offset += positions.bytes - POSITION_BYTES * count;
  EACH(copy, loop->copies) TRY(copy_span(self, copy->to, copy->from, stream));
  EACH(part, loop->parts) {
    positions.bytes = POSITION_BYTES * part->iterations;
    for (int64_t times = loop->count < 0 ? part->times : left / part->iterations; times > 0; --times) {
      TRY(copy_span(self, loop->window, positions, stream));
      TRY(take_steps(self, part->steps, stream));
      positions.offset += positions.bytes;
    }
    left %= part->iterations;
  }
  if (count % 2) EACH(copy, loop->odd_copies) TRY(copy_span(self, copy->to, copy->from, stream));
  return GRAPHC_OK;
}

static Status take_steps(Instance* self, Steps steps, Handle stream) {
  EACH(step, steps) TRY(step->graph < 0 ? replay(self, step, stream) : launch_graph(self, step->graph, stream));
  return GRAPHC_OK;
}

// Opening and closing

static Status load_region(Instance* self, const Region* region, Memory* memory) {
  if (region->place == PINNED) {
    CU(cuMemHostAlloc, &memory->pinned, region->bytes, CU_MEMHOSTALLOC_DEVICEMAP);
    memset(memory->pinned, 0, region->bytes);
    return CALL(cuMemHostGetDevicePointer_v2, &memory->address, memory->pinned, 0);
  }
  if (region->place == BOUND) return GRAPHC_OK;
  TRY(allocate(self, &memory->own, region->bytes, "the program's intermediate values"));
  memory->address = memory->own;
  return region->constants ? CALL(cuMemcpyAsync, memory->own, (Address)region->constants, region->bytes, self->own_stream) : GRAPHC_OK;
}

static Status lower_flag(Instance* self) {
  CU(cuMemsetD8Async, self->regions[FAULT_FLAG].address, 0, sizeof(int32_t), self->own_stream);
  return CALL(cuStreamSynchronize, self->own_stream);
}

static Status load_plan(Instance* self, const char* weights) {
  const Plan* const plan = self->plan;
  CU(cuStreamCreate, &self->own_stream, CU_STREAM_NON_BLOCKING);
  CU(cuEventCreate, &self->done, CU_EVENT_DISABLE_TIMING);
  WeightsFile file = {.path = weights, .descriptor = -1};
  const Status status = load_params(self, &file);
  if (file.descriptor >= 0) close(file.descriptor);
  free(file.header), free(file.chunk), free(file.starts);
  TRY(status);
  for (int n = 0; n < plan->regions.count; ++n) TRY(load_region(self, &plan->regions.items[n], &self->regions[n]));
  for (int n = 0; n < plan->cubins.count; ++n) CU(cuModuleLoadData, &self->modules[n], plan->cubins.items[n].image);
  for (int n = 0; n < plan->functions.count; ++n) {
    const Function* const function = &plan->functions.items[n];
    CU(cuModuleGetFunction, &self->functions[n], self->modules[function->cubin], function->name);
    CU(cuFuncSetAttribute, self->functions[n], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, function->shared_bytes);
    if (function->is_co_resident) CU(cuFuncSetAttribute, self->functions[n], CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100);
  }
  for (int n = 0; n < plan->graphs.count; ++n) TRY(build_graph(self, &plan->graphs.items[n], &self->graphs[n]));
  return lower_flag(self);
}

static Status set_up(Instance* self, const graphc_params* others, graphc_sharing sharing, const char* weights) {
  TRY(load_driver(self));
  TRY(choose_plan(self, others->device));
  const Plan* const plan = self->plan;
  NEW(self->modules, plan->cubins.count);
  NEW(self->functions, plan->functions.count);
  NEW(self->graphs, plan->graphs.count);
  NEW(self->regions, plan->regions.count);
  NEW(self->operands, program.shapes.count);
  NEW(self->sizes, program.about.size_count);
  NEW(self->values, program.formulas.count);
  NEW(self->size_words, plan->regions.items[SIZES].bytes / sizeof(int64_t));
  NEW(self->params.items, program.params.count + others->count);
  self->params.format = PARAMS_FORMAT, self->params.device = others->device, self->params.count = program.params.count;
  self->transformed = -1;
  CU(cuDevicePrimaryCtxRetain, &self->context, others->device);
  TRY(share_params(self, others, sharing));
  return IN_CONTEXT(load_plan(self, weights));
}

// Frees whatever has been made. A context that has failed refuses it all, and nothing can be done about that.
static void unload(Instance* self) {
  const Driver* const cu = &self->cu;
  const bool is_current = !cu->cuCtxPushCurrent_v2(self->context);
  if (self->done) cu->cuEventSynchronize(self->done), cu->cuEventDestroy_v2(self->done);
  if (self->own_stream) cu->cuStreamSynchronize(self->own_stream), cu->cuStreamDestroy_v2(self->own_stream);
  for (LoadedGraph* each = self->graphs; each < self->graphs + self->plan->graphs.count; ++each) {
    if (each->executable) cu->cuGraphExecDestroy(each->executable);
    if (each->graph) cu->cuGraphDestroy(each->graph);
    free(each->nodes);
  }
  for (Handle* each = self->modules; *each; ++each) cu->cuModuleUnload(*each);
  for (Memory* each = self->regions; each < self->regions + self->plan->regions.count; ++each) {
    if (each->own) cu->cuMemFree_v2(each->own);
    if (each->pinned) cu->cuMemFreeHost(each->pinned);
  }
  for (int n = 0; n < self->params.count; ++n) {
    Param* const param = self->params.items[n];
    if (!param || --param->users) continue;
    if (param->address) cu->cuMemFree_v2(param->address);
    free(param->name), free(param->type), free(param);
  }
  if (is_current) cu->cuCtxPopCurrent_v2(&(Handle){0});
  cu->cuDevicePrimaryCtxRelease_v2(self->params.device);
}

// Calls

static volatile int32_t* word(const Instance* self, int region) { return self->regions[region].pinned; }

// Waits for the calls so far, and reports their fault once.
static Status settle(Instance* self) {
  CU(cuEventSynchronize, self->done);
  const int32_t code = *word(self, FAULT_SIGNAL);
  *word(self, STOP_WORD) = 0;
  if (!code) return GRAPHC_OK;
  TRY(lower_flag(self));
  *word(self, FAULT_SIGNAL) = 0;
  const char* problem = "an unknown check has failed";
  EACH(fault, program.faults) problem = fault->code == code ? fault->message : problem;
  return fail(GRAPHC_FAULT, "%s. No update has been applied from that call on.", problem);
}

static Status measure(const Instance* self, int number, const graphc_buffer* inputs, const graphc_buffer* outputs, Operand* operand) {
  const int output = number - program.about.input_count;
  const graphc_tensor* const tensor = output < 0 ? &program.about.inputs[number] : &program.about.outputs[output];
  operand->tensor = tensor, operand->is_output = output >= 0, operand->buffer = output < 0 ? inputs[number] : outputs[output];
  int level = 0;
  operand->bytes = operand->counts[0] = operand->padded[0] = tensor->itemsize;
  for (int axis = tensor->rank - 1; axis >= 0; --axis) {
    const int64_t count = self->values[program.shapes.items[number].formulas.items[axis]];
    if (operand->counts[level] != operand->padded[level]) ++level, operand->counts[level] = operand->padded[level] = 1;
    operand->bytes *= count, operand->counts[level] *= count, operand->padded[level] *= tensor->shape[axis];
  }
  operand->levels = level + 1;
  while (++level < 3) operand->counts[level] = operand->padded[level] = 1;
  const size_t given = operand->buffer.data ? operand->buffer.bytes : 0;
  if (given >= operand->bytes) return GRAPHC_OK;
  return fail(GRAPHC_BAD_ARGUMENT, "the %s '%s' has %zu bytes, and its buffer %zu", output < 0 ? "input" : "output", tensor->name, operand->bytes, given);
}

static bool overlap(graphc_buffer a, graphc_buffer b) { return (Address)a.data - (Address)b.data < b.bytes || (Address)b.data - (Address)a.data < a.bytes; }

// Gives the kernels the caller's own memory if they can use it, and else a region of the instance's.
static Status bind_operand(Instance* self, int number, Operand* operands) {
  Operand* const operand = &operands[number];
  Memory* const memory = &self->regions[FIRST_OPERAND + number];
  const size_t bytes = self->plan->regions.items[FIRST_OPERAND + number].bytes;
  Address address = (Address)operand->buffer.data;
  int type = 0, device = -1, attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  if (address) CU(cuPointerGetAttributes, 2, attributes, (void*[]){&type, &device}, address);
  operand->is_on_host = type != CU_MEMORYTYPE_DEVICE;
  bool is_usable = !operand->is_on_host && device == self->params.device && address % VECTOR_ALIGNMENT == 0;
  is_usable &= operand->levels == 1 && operand->buffer.bytes >= bytes;
  for (int other = 0; other < number && operand->is_output; ++other) is_usable &= !overlap(operand->buffer, operands[other].buffer);
  operand->is_copied = !is_usable && bytes && operand->bytes;
  if (!is_usable && !memory->own) TRY(allocate(self, &memory->own, bytes, operand->tensor->name));
  if (!is_usable) address = memory->own;
  if (address != memory->address) memory->address = address, memory->moved_at = ++self->moves;
  return GRAPHC_OK;
}

// Copies between the caller's memory and a padded region. The driver takes three levels at once.
static Status copy_levels(const Instance* self, const Operand* operand, int levels, char* data, Address region, Handle stream) {
  const size_t *const counts = operand->counts, *const padded = operand->padded;
  if (levels == 1) return CALL(cuMemcpyAsync, operand->is_output ? (Address)data : region, operand->is_output ? region : (Address)data, counts[0], stream);
  if (levels <= 3) {
    const CopySide theirs = {.memory_type = operand->is_on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_UNIFIED, .host = data,
                             .device = (Address)data, .pitch = counts[0], .height = counts[1]};
    const CopySide ours = {.memory_type = CU_MEMORYTYPE_DEVICE, .device = region, .pitch = padded[0], .height = padded[1]};
    const CUDA_MEMCPY3D copy = {operand->is_output ? ours : theirs, operand->is_output ? theirs : ours, counts[0], counts[1], counts[2]};
    return CALL(cuMemcpy3DAsync_v2, &copy, stream);
  }
  size_t stride = 1, padded_stride = 1;
  for (int level = 0; level < levels - 1; ++level) stride *= counts[level], padded_stride *= padded[level];
  for (size_t n = 0; n < counts[levels - 1]; ++n) TRY(copy_levels(self, operand, levels - 1, data + n * stride, region + n * padded_stride, stream));
  return GRAPHC_OK;
}

static Status copy_operands(const Instance* self, const Operand* operands, bool are_outputs, Handle stream) {
  for (int n = 0; n < program.shapes.count; ++n) {
    const Operand* const each = &operands[n];
    if (each->is_copied && each->is_output == are_outputs) TRY(copy_levels(self, each, each->levels, each->buffer.data, self->regions[FIRST_OPERAND + n].own, stream));
  }
  return GRAPHC_OK;
}

static Status enqueue(Instance* self, const Operand* operands, Handle stream) {
  const Plan* const plan = self->plan;
  if (!self->has_sizes && plan->sizes.count) {
    for (int n = 0; n < plan->sizes.count; ++n) self->size_words[n * program.size_pitch / sizeof(int64_t)] = self->values[plan->sizes.items[n]];
    CU(cuMemcpyAsync, self->regions[SIZES].address, (Address)self->size_words, plan->regions.items[SIZES].bytes, stream);
  }
  self->has_sizes = true;
  long long versions = 0;
  EACH(source, plan->sources) versions += self->params.items[*source]->version;
  if (versions != self->transformed) TRY(take_steps(self, plan->transform, stream));
  self->transformed = versions;
  for (int n = 0; n < program.params.count; ++n) {
    if (program.params.items[n].is_updated) ++self->params.items[n]->version;
  }
  TRY(copy_operands(self, operands, false, stream));
  TRY(take_steps(self, plan->steps, stream));
  return copy_operands(self, operands, true, stream);
}

static Status take_sizes(Instance* self, const int64_t* sizes) {
  const size_t bytes = program.about.size_count * sizeof *sizes;
  if (self->has_sizes && (!bytes || (sizes && !memcmp(sizes, self->sizes, bytes)))) return GRAPHC_OK;
  self->has_sizes = false;
  TRY(evaluate(sizes, self->values));
  if (bytes) memcpy(self->sizes, sizes, bytes);
  return GRAPHC_OK;
}

static Status call(Instance* self, const graphc_buffer* inputs, const graphc_buffer* outputs, Handle stream) {
  Operand* const operands = self->operands;
  bool waits = false;
  for (int n = 0; n < program.shapes.count; ++n) TRY(measure(self, n, inputs, outputs, &operands[n]));
  if (*word(self, FAULT_SIGNAL) || *word(self, STOP_WORD) || program.about.streamed) TRY(settle(self));
  for (int n = 0; n < program.shapes.count; ++n) {
    TRY(bind_operand(self, n, operands));
    waits |= operands[n].is_output && operands[n].is_on_host && operands[n].buffer.data;
  }
  if (program.about.streamed) memset(self->regions[LOG].pinned, program.unwritten, self->plan->regions.items[LOG].bytes);
  if (stream != self->last_stream || stream == CU_STREAM_PER_THREAD) CU(cuStreamWaitEvent, stream, self->done, 0);
  self->last_stream = stream;
  const Status status = enqueue(self, operands, stream);
  self->rows_read = 0, self->log_length = status ? 0 : -1;
  CU(cuEventRecord, self->done, stream);  // after a failure too, since a part of the call may be running
  return status || !waits ? status : settle(self);
}

// A row has come once none of its elements looks as `unwritten` left it.
static bool has_come(const volatile unsigned char* row, const graphc_tensor* tensor) {
  for (size_t start = 0; start < tensor->bytes; start += tensor->itemsize) {
    bool is_written = false;
    for (size_t n = 0; n < tensor->itemsize; ++n) is_written |= row[start + n] != program.unwritten;
    if (!is_written) return false;
  }
  return tensor->bytes > 0;
}

static Status read_row(Instance* self, void* to) {
  const graphc_tensor* const tensor = program.about.streamed;
  const size_t start = self->rows_read * tensor->bytes;
  const unsigned char* const row = (unsigned char*)self->regions[LOG].pinned + start;
  while (self->log_length < 0 && !(start + tensor->bytes <= self->plan->regions.items[LOG].bytes && has_come(row, tensor))) {
    if (self->cu.cuEventQuery(self->done) == CUDA_ERROR_NOT_READY) {
      nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
      continue;
    }
    self->log_length = 0;
    TRY(settle(self));
    CU(cuMemcpyAsync, (Address)&self->log_length, self->regions[LOG_LENGTH].address, sizeof self->log_length, self->own_stream);
    CU(cuStreamSynchronize, self->own_stream);
  }
  if (self->log_length >= 0 && self->rows_read >= self->log_length) return GRAPHC_END;
  atomic_thread_fence(memory_order_acquire);
  memcpy(to, row, tensor->bytes);
  ++self->rows_read;
  return GRAPHC_OK;
}

static Status copy_param(Instance* self, const char* name, graphc_buffer buffer, bool is_written, Handle stream) {
  NEED(name);
  const int number = number_of_param(name);
  if (number < 0) return fail(GRAPHC_BAD_ARGUMENT, "this program has no param '%s'", name);
  const size_t bytes = program.about.params[number].bytes, given = buffer.data ? buffer.bytes : 0;
  if (given != bytes) return fail(GRAPHC_BAD_ARGUMENT, "the param '%s' has %zu bytes, and the buffer %zu", name, bytes, given);
  TRY(settle(self));
  Param* const param = self->params.items[number];
  param->version += is_written;
  const Address theirs = (Address)buffer.data;
  if (bytes) CU(cuMemcpyAsync, is_written ? param->address : theirs, is_written ? theirs : param->address, bytes, stream);
  return CALL(cuStreamSynchronize, stream);
}

// The interface

const char* API(last_error)(void) { return message; }
const graphc_interface* API(describe)(void) { return &program.about; }
const graphc_params* API(shared_params)(const Instance* self) { return self ? &self->params : NULL; }

Status API(input_shape)(const int64_t* sizes, int input, int64_t* shape) { return shape_of(sizes, 0, program.about.input_count, input, shape); }

Status API(output_shape)(const int64_t* sizes, int output, int64_t* shape) {
  return shape_of(sizes, program.about.input_count, program.about.output_count, output, shape);
}

Status API(open)(Instance** instance, int device, const char* weights) {
  return API(open_sharing)(instance, &(graphc_params){.format = PARAMS_FORMAT, .device = device}, GRAPHC_SHARE_ALL, weights);
}

Status API(open_sharing)(Instance** instance, const graphc_params* params, graphc_sharing sharing, const char* weights) {
  NEED(instance);
  *instance = NULL;
  NEED(params);
  if (params->format != PARAMS_FORMAT) return fail(GRAPHC_BAD_ARGUMENT, "these params are of an export by another release of graphc");
  Instance* self;
  NEW(self, 0);
  const Status status = set_up(self, params, sharing, weights);
  if (status) API(close)(self);
  else *instance = self;
  return status;
}

Status API(run)(Instance* self, const int64_t* sizes, const graphc_buffer* inputs, const graphc_buffer* outputs, void* stream) {
  NEED_INSTANCE;
  if (program.about.input_count) NEED(inputs);
  if (program.about.output_count) NEED(outputs);
  TRY(take_sizes(self, sizes));
  return IN_CONTEXT(call(self, inputs, outputs, stream));
}

Status API(wait)(Instance* self) {
  NEED_INSTANCE;
  return IN_CONTEXT(settle(self));
}

Status API(next_row)(Instance* self, graphc_buffer row) {
  NEED_INSTANCE;
  if (!program.about.streamed) return fail(GRAPHC_BAD_ARGUMENT, "no result of this program is computed from `streamed`");
  NEED(row.data);
  if (row.bytes < program.about.streamed->bytes) return fail(GRAPHC_BAD_ARGUMENT, "a row has %zu bytes, and the buffer %zu", program.about.streamed->bytes, row.bytes);
  return IN_CONTEXT(read_row(self, row.data));
}

void API(stop)(Instance* self) {
  if (self) *word(self, STOP_WORD) = 1;
}

Status API(read_param)(Instance* self, const char* name, graphc_buffer to, void* stream) {
  NEED_INSTANCE;
  return IN_CONTEXT(copy_param(self, name, to, false, stream));
}

Status API(write_param)(Instance* self, const char* name, graphc_buffer from, void* stream) {
  NEED_INSTANCE;
  return IN_CONTEXT(copy_param(self, name, from, true, stream));
}

void API(close)(Instance* self) {
  if (!self) return;
  if (self->context) unload(self);
  free(self->modules), free(self->functions), free(self->graphs), free(self->regions), free(self->operands);
  free(self->sizes), free(self->values), free(self->size_words), free(self->params.items), free(self);
}
