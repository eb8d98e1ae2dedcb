// A stand-in for NVIDIA's driver, for tests without a GPU. Its cards' memory is the host's, and its
// kernels do nothing. Like the real one, it refuses a call that names the wrong context, a cubin for
// another card or a newer driver, and arguments of the wrong size.
//
// RELEASE is the driver's, as in 12040. STAND_IN_CARDS lists the cards, each as
// "capability,multiprocessors,shared KiB,watchdog,model;".
#include <dlfcn.h>
#include <elf.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

enum Status { ok = 0, invalid_value = 1, out_of_memory = 2, no_device = 100, invalid_image = 200, invalid_context = 201,
              no_binary = 209, invalid_handle = 400, not_found = 500, too_large = 720 };

struct Card { int capability, multiprocessors, shared_kib, watchdog; char model[64]; size_t used; };
struct Context { int card; };
struct Parameter { int offset, size; };
struct Function { std::string name; int card, shared_bytes = 48 << 10, bytes = 0; std::map<int, Parameter> parameters; };
struct Module { int card; std::map<std::string, Function> functions; };
struct Memcpy { char *to, *from; size_t bytes; int card; };
struct Node { Function* function; unsigned blocks, threads, shared_bytes; std::string arguments; Memcpy copy; };  // a kernel, or a copy
struct Graph { std::vector<Node*> nodes; };
struct Instance { std::vector<std::pair<Node*, Node>> nodes; };
struct Stream { int card; Graph* capture; Node* newest; };
struct Event { int card; Graph* capture; };
struct Allocation { size_t bytes; int card; };
struct NodeParameters { Function* function; unsigned grid[3], block[3], shared_bytes; void **arguments, **extra; };
struct ConditionalParameters { int node_type, reserved[3]; uint64_t handle; int type; unsigned size; Graph** bodies; Context* context; };
struct Resource { int type; char padding[92]; unsigned multiprocessors; char rest[44]; };
struct Failure { int status, after, times; };

constexpr size_t card_bytes = 256 << 20;
std::recursive_mutex mutex;
std::vector<Card> cards;
Context primaries[8] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
thread_local std::vector<Context*> stack;
// These are never destroyed, since PyCUDA may call in while the process exits.
auto& allocations = *new std::map<char*, Allocation>;
auto& failures = *new std::map<std::string, Failure>;
auto& calls = *new std::string;

int current() { return stack.empty() || !stack.back() ? -1 : stack.back()->card; }

void note(const std::string& line, int card = current()) { calls += std::to_string(card) + " " + line + "\n"; }

int planted_failure(const char* name) {
  const auto found = failures.find(name);
  return found != failures.end() && found->second.after-- <= 0 && found->second.times-- > 0 ? found->second.status : ok;
}

// The card that has all these bytes, or -1.
int owner(const char* address, size_t bytes = 1) {
  auto found = allocations.upper_bound(const_cast<char*>(address));
  if (found-- == allocations.begin()) return -1;
  return address + bytes <= found->first + found->second.bytes ? found->second.card : -1;
}

bool is_foreign(const Stream* stream) { return uintptr_t(stream) > 2 && stream->card != current(); }

struct Copy2d {  // CUDA_MEMCPY2D
  struct {
    size_t x, y;
    int memory_type;
    char *host, *device, *array;
    size_t pitch;
  } from, to;
  size_t width, height;
};

struct Copy3d {  // CUDA_MEMCPY3D
  struct {
    size_t x, y, z, level;
    int memory_type;
    char *host, *device, *array, *reserved;
    size_t pitch, height;
  } from, to;
  size_t width, height, depth;
};

int copy(char* to, const char* from, size_t bytes, bool is_allowed, Stream* stream) {
  if (is_foreign(stream)) return invalid_handle;
  return is_allowed ? (memmove(to, from, bytes), ok) : invalid_value;
}

std::string packed(const Function& function, void** arguments) {
  std::string bytes(function.bytes, 0);
  for (const auto& [number, each] : function.parameters) memcpy(&bytes[each.offset], arguments[number], each.size);
  return bytes;
}

void run(const Node& node) {
  if (const Memcpy& x = node.copy; !node.function) {
    return note("memcpy " + std::to_string(uintptr_t(x.to)) + " " + std::to_string(uintptr_t(x.from)) + " " + std::to_string(x.bytes), x.card);
  }
  std::string line = "kernel " + node.function->name;
  for (const auto& [_, each] : node.function->parameters) {  // a tensor map begins with its address
    line += " " + std::to_string(*reinterpret_cast<const uint64_t*>(&node.arguments[each.offset]));
  }
  note(line, node.function->card);
}

int launch(Function* function, unsigned blocks, unsigned threads, unsigned shared_bytes, Stream* stream, void** arguments, void** extra) {
  if (function->card != current() || is_foreign(stream)) return invalid_handle;
  if (int(shared_bytes) > function->shared_bytes) return invalid_value;
  if (extra && *static_cast<size_t*>(extra[3]) != size_t(function->bytes)) return invalid_value;
  const Node node{function, blocks, threads, shared_bytes,
                  extra ? std::string(static_cast<char*>(extra[1]), function->bytes) : packed(*function, arguments)};
  if (stream->capture) stream->capture->nodes.push_back(stream->newest = new Node(node));
  else run(node);
  return ok;
}

// Each kernel has a section of attributes, of which number 0x17 places one parameter.
Module* parsed(const char* cubin) {
  const auto header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const auto sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
  Module* const module = new Module{current()};
  for (int n = 0; n < header->e_shnum; ++n) {
    const std::string name = cubin + sections[header->e_shstrndx].sh_offset + sections[n].sh_name;
    if (name.rfind(".nv.info.", 0)) continue;
    Function& function = module->functions[name.substr(9)] = {name.substr(9), current()};
    for (const char *at = cubin + sections[n].sh_offset, *end = at + sections[n].sh_size; at < end;) {
      const auto halves = reinterpret_cast<const uint16_t*>(at);
      if (at[1] == 0x17) {
        const Parameter each = function.parameters[halves[4]] = {halves[5], halves[7] >> 2};
        function.bytes = std::max(function.bytes, each.offset + each.size);
      }
      at += 4 + (at[0] == 4 ? halves[1] : 0);
    }
  }
  return module;
}

}  // namespace

#define CALL(name, parameters, ...)                                \
  extern "C" int name parameters {                                 \
    const std::lock_guard<std::recursive_mutex> lock(mutex);       \
    if (const int status = planted_failure(#name)) return status;  \
    __VA_ARGS__;                                                   \
    return ok;                                                     \
  }
// A call that needs a current context, and is noted with it.
#define IN_CONTEXT(name, parameters, ...) \
  CALL(name, parameters, if (current() < 0) return invalid_context; note(#name); __VA_ARGS__)

// For the tests: the calls since they last asked, and making one fail so many `times`, `after` so many.
extern "C" const char* stand_in_calls() {
  const std::lock_guard<std::recursive_mutex> lock(mutex);
  static std::string taken;
  taken = std::move(calls), calls.clear();
  return taken.c_str();
}
CALL(stand_in_fail, (const char* name, int status, int after, int times), failures[name] = {status, after, times})
extern "C" int stand_in_owner(const char* address) { return owner(address); }
extern "C" int stand_in_depth() { return stack.size(); }

CALL(cuInit, (unsigned),
  const char* text = cards.empty() ? getenv("STAND_IN_CARDS") : "";
  int length = 0;
  for (Card x = {}; sscanf(text, "%d,%d,%d,%d,%63[^;];%n", &x.capability, &x.multiprocessors, &x.shared_kib, &x.watchdog, x.model, &length) == 5; text += length) cards.push_back(x);
  if (cards.empty()) return no_device)
CALL(cuDriverGetVersion, (int* release), *release = RELEASE)
CALL(cuGetErrorName, (int status, const char** name), *name = status == no_device ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR")
CALL(cuGetErrorString, (int status, const char** text), *text = status == 702 ? "the launch timed out and was terminated" : "a failure")

// cuda-bindings asks for each function by the release that added it.
CALL(cuGetProcAddress_v2, (const char* name, void** function, int release, uint64_t, int*),
  Dl_info own;
  dladdr(reinterpret_cast<void*>(cuInit), &own);
  void* const library = dlopen(own.dli_fname, RTLD_NOLOAD | RTLD_LAZY);
  const bool is_third = !strcmp(name, "cuStreamGetCaptureInfo") && release >= 12030;
  void* const later = dlsym(library, (name + std::string(is_third ? "_v3" : "_v2")).c_str());
  *function = release > RELEASE ? nullptr : later ? later : dlsym(library, name))

CALL(cuDeviceGetCount, (int* count), *count = cards.size())
CALL(cuDeviceGet, (int* device, int ordinal), *device = ordinal)
CALL(cuDeviceGetName, (char* name, int, int card), strcpy(name, cards[card].model))
CALL(cuDeviceGetUuid_v2, (char* uuid, int card), memset(uuid, 0xa0 + card, 16))
CALL(cuDeviceTotalMem_v2, (size_t* bytes, int), *bytes = card_bytes)
CALL(cuDeviceComputeCapability, (int* major, int* minor, int card), *major = cards[card].capability / 10, *minor = cards[card].capability % 10)
CALL(cuDeviceGetAttribute, (int* value, int which, int card),
  const Card& x = cards[card];
  *value = which == 16 ? x.multiprocessors : which == 17 ? x.watchdog : which == 75 ? x.capability / 10 : which == 76 ? x.capability % 10 : 1;
  if (which == 133) *value = !!getenv("STAND_IN_MPS"))
CALL(cuDeviceCanAccessPeer, (int* can, int, int), *can = !getenv("STAND_IN_NO_PEERS"))

CALL(cuDevicePrimaryCtxRetain, (Context** context, int card), *context = &primaries[card]; note("retain " + std::to_string(card)))
CALL(cuDevicePrimaryCtxRelease_v2, (int))
CALL(cuCtxPushCurrent_v2, (Context* context), stack.push_back(context))
CALL(cuCtxPopCurrent_v2, (Context** context), if (stack.empty()) return invalid_context; *context = stack.back(); stack.pop_back())
CALL(cuCtxSetCurrent, (Context* context), if (!stack.empty()) stack.pop_back(); stack.push_back(context))
CALL(cuCtxGetCurrent, (Context** context), *context = stack.empty() ? nullptr : stack.back())
CALL(cuCtxGetDevice, (int* card), if ((*card = current()) < 0) return invalid_context)
IN_CONTEXT(cuCtxSynchronize, ())
IN_CONTEXT(cuCtxEnablePeerAccess, (Context* peer, unsigned), if (peer->card == current()) return invalid_value)
IN_CONTEXT(cuCtxRecordEvent, (Context*, Event*))
IN_CONTEXT(cuCtxWaitEvent, (Context*, Event*))

CALL(cuDeviceGetDevResource, (int card, Resource* whole, int), whole->type = 1, whole->multiprocessors = cards[card].multiprocessors)
CALL(cuDevSmResourceSplitByCount, (Resource* groups, unsigned* count, const Resource* whole, Resource*, unsigned, unsigned size),
  size = (size + 7) / 8 * 8;
  *count = std::min(*count, whole->multiprocessors / size);
  for (unsigned n = 0; n < *count; ++n) groups[n].type = 1, groups[n].multiprocessors = size)
CALL(cuDevResourceGenerateDesc, (void** description, Resource* groups, unsigned), *description = groups)
CALL(cuGreenCtxCreate, (Context** green, void*, int card, unsigned), *green = new Context{card})
CALL(cuCtxFromGreenCtx, (Context** context, Context* green), *context = green)

IN_CONTEXT(cuMemGetInfo_v2, (size_t* free, size_t* total), *total = card_bytes, *free = card_bytes - cards[current()].used)
IN_CONTEXT(cuMemAlloc_v2, (char** address, size_t bytes),
  if (cards[current()].used + bytes > card_bytes) return out_of_memory;
  cards[current()].used += bytes;
  *address = static_cast<char*>(memset(aligned_alloc(256, bytes), 0, bytes));
  allocations[*address] = {bytes, current()})
IN_CONTEXT(cuMemFree_v2, (char* address),
  if (owner(address) != current()) return invalid_value;
  cards[current()].used -= allocations[address].bytes, allocations.erase(address), free(address))
IN_CONTEXT(cuMemHostAlloc, (void** address, size_t bytes, unsigned), *address = malloc(bytes))
IN_CONTEXT(cuMemFreeHost, (void* address), free(address))
IN_CONTEXT(cuMemHostGetDevicePointer_v2, (void** address, void* host, unsigned), *address = host)
CALL(cuPointerGetAttribute, (int* card, int, const char* address), if ((*card = owner(address)) < 0) return invalid_value)
IN_CONTEXT(cuMemcpyHtoDAsync_v2, (char* to, const char* from, size_t n, Stream* s), return copy(to, from, n, owner(to, n) == current(), s))
IN_CONTEXT(cuMemcpyDtoHAsync_v2, (char* to, const char* from, size_t n, Stream* s), return copy(to, from, n, owner(from, n) == current(), s))
IN_CONTEXT(cuMemcpyDtoDAsync_v2, (char* to, const char* from, size_t n, Stream* s),
  if (!s || !s->capture) return copy(to, from, n, owner(to, n) == current() && owner(from, n) == current(), s);
  if (is_foreign(s) || owner(to, n) < 0 || owner(from, n) < 0) return invalid_value;
  s->capture->nodes.push_back(s->newest = new Node{nullptr, 0, 0, 0, "", {to, const_cast<char*>(from), n, current()}}))
IN_CONTEXT(cuMemsetD8Async, (char* to, unsigned char byte, size_t n, Stream* s),
  return copy(to, std::string(n, byte).data(), n, owner(to, n) == current(), s))
IN_CONTEXT(cuMemcpy2DAsync_v2, (const Copy2d* x, Stream* s),
  for (size_t row = 0; row < x->height; ++row) {
    char *const to = x->to.device + row * x->to.pitch, *const from = x->from.device + row * x->from.pitch;
    const bool is_allowed = owner(to, x->width) == current() && owner(from, x->width) == current();
    if (const int status = copy(to, from, x->width, is_allowed, s)) return status;
  })
IN_CONTEXT(cuMemcpyPeerAsync, (char* to, Context* of_to, const char* from, Context* of_from, size_t n, Stream* s),
  return copy(to, from, n, owner(to, n) == of_to->card && owner(from, n) == of_from->card, s))

IN_CONTEXT(cuStreamCreate, (Stream** stream, unsigned), *stream = new Stream{current()})
IN_CONTEXT(cuStreamDestroy_v2, (Stream* stream), delete stream)
IN_CONTEXT(cuStreamSynchronize, (Stream*))
IN_CONTEXT(cuStreamWaitEvent, (Stream* stream, Event* event, unsigned), if (event->capture) stream->capture = event->capture)
IN_CONTEXT(cuEventCreate, (Event** event, unsigned), *event = new Event{current()})
IN_CONTEXT(cuEventDestroy_v2, (Event* event), delete event)
IN_CONTEXT(cuEventRecord, (Event* event, Stream* stream), if (event->card != stream->card) return invalid_handle; event->capture = stream->capture)
IN_CONTEXT(cuEventQuery, (Event*))
IN_CONTEXT(cuEventSynchronize, (Event*))

// From CUDA 13 on, and for Blackwell, a cubin has version 8 of the format, which moved the capability.
IN_CONTEXT(cuModuleLoadDataEx, (Module** module, const char* cubin, unsigned, void*, void*),
  const auto header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const bool is_new = header->e_ident[EI_ABIVERSION] >= 8;
  const int capability = header->e_flags >> 8 * is_new & 0xff;
  if (is_new && capability < 100 && RELEASE < 13000) return invalid_image;
  if (capability != cards[current()].capability) return no_binary;
  *module = parsed(cubin))
IN_CONTEXT(cuModuleUnload, (Module* module), if (module->card != current()) return invalid_handle)
IN_CONTEXT(cuModuleGetFunction, (Function** function, Module* module, const char* name),
  if (!module->functions.count(name)) return not_found;
  *function = &module->functions[name])
IN_CONTEXT(cuFuncSetAttribute, (Function* function, int which, int bytes),
  if (which != 8) return ok;
  if (bytes > cards[current()].shared_kib << 10) return invalid_value;
  function->shared_bytes = bytes)
IN_CONTEXT(cuFuncSetBlockShape, (Function*, int, int, int))
IN_CONTEXT(cuTensorMapEncodeTiled, (char** map, int, unsigned, char* address), if (owner(*map = address) != current()) return invalid_value)
IN_CONTEXT(cuTensorMapEncodeIm2col, (char** map, int, unsigned, char* address), if (owner(*map = address) != current()) return invalid_value)
IN_CONTEXT(cuLaunchKernel, (Function* f, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned shared, Stream* s, void** arguments, void** extra),
  return launch(f, blocks, threads, shared, s, arguments, extra))
IN_CONTEXT(cuLaunchCooperativeKernel, (Function* f, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned shared, Stream* s, void** arguments),
  return int(blocks) > cards[current()].multiprocessors ? too_large : launch(f, blocks, threads, shared, s, arguments, nullptr))

IN_CONTEXT(cuStreamBeginCapture_v2, (Stream* stream, int), stream->capture = new Graph)
IN_CONTEXT(cuStreamBeginCaptureToGraph, (Stream* stream, Graph* graph, Node**, const void*, size_t, int), stream->capture = graph)
IN_CONTEXT(cuGraphConditionalHandleCreate, (uint64_t* handle, Graph*, Context*, unsigned, unsigned), *handle = 77)
// A conditional node's body goes into the graph around it, and so is launched once.
IN_CONTEXT(cuGraphAddNode_v2, (Node** node, Graph* graph, Node** before, const void*, size_t count, ConditionalParameters* given),
  if (count != 1 || *before != graph->nodes.back() || given->node_type != 13 || given->handle != 77) return invalid_value;
  if (given->type != 1 || given->size != 1 || given->context->card != current()) return invalid_value;
  given->bodies = new Graph*{graph}, *node = *before)
IN_CONTEXT(cuStreamEndCapture, (Stream* stream, Graph** graph), *graph = stream->capture, stream->capture = nullptr)
IN_CONTEXT(cuStreamGetCaptureInfo_v2, (Stream* stream, int* status, uint64_t*, Graph** graph, Node*** newest, size_t* count),
  *status = 1, *graph = stream->capture, *newest = &stream->newest, *count = 1)
IN_CONTEXT(cuStreamGetCaptureInfo_v3, (Stream* stream, int* status, uint64_t*, Graph** graph, Node*** newest, const void** edges, size_t* count),
  static const char plain_edge[8] = {};
  *status = 1, *graph = stream->capture, *newest = &stream->newest, *edges = plain_edge, *count = 1)
IN_CONTEXT(cuStreamUpdateCaptureDependencies_v2, (Stream* stream, Node** nodes, const char* edges, size_t count, unsigned replaces),
  if (RELEASE < 12030 || count != 1 || *nodes != stream->newest || (edges && (edges[0] != 1 || edges[2] != 1)) || !replaces) return invalid_value)
IN_CONTEXT(cuGraphDestroy, (Graph*))
IN_CONTEXT(cuGraphKernelNodeGetParams_v2, (Node* node, NodeParameters* found),
  *found = {node->function, {node->blocks, 1, 1}, {node->threads, 1, 1}, node->shared_bytes})
IN_CONTEXT(cuGraphInstantiateWithFlags, (Instance** instance, Graph* graph, uint64_t),
  *instance = new Instance;
  for (Node* node : graph->nodes) (*instance)->nodes.push_back({node, *node}))
IN_CONTEXT(cuGraphExecDestroy, (Instance* instance), delete instance)
IN_CONTEXT(cuGraphExecKernelNodeSetParams_v2, (Instance* instance, Node* node, const NodeParameters* given),
  for (auto& [original, own] : instance->nodes) if (original == node) own.arguments = packed(*own.function, given->arguments))
IN_CONTEXT(cuGraphMemcpyNodeGetParams, (Node* node, Copy3d* found),
  *found = {}, found->to.device = node->copy.to, found->from.device = node->copy.from, found->width = node->copy.bytes)
// Each end must stay in the memory of the context that it was captured with.
IN_CONTEXT(cuGraphExecMemcpyNodeSetParams, (Instance* instance, Node* node, const Copy3d* x, Context* context),
  if (owner(x->to.device, x->width) != owner(node->copy.to) || owner(x->from.device, x->width) != owner(node->copy.from)) return invalid_value;
  for (auto& [original, own] : instance->nodes) if (original == node) own.copy = {x->to.device, x->from.device, x->width, context->card})
IN_CONTEXT(cuGraphLaunch, (Instance* instance, Stream* stream),
  const Node& first = instance->nodes[0].second;
  if (is_foreign(stream) || (first.function && first.function->card != current())) return invalid_handle;
  for (const auto& [_, node] : instance->nodes) run(node))
