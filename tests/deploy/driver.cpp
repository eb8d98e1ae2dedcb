// A driver whose cubins are the emulator's libraries, for running exports without a GPU. It includes
// NVIDIA's own cuda.h, so it also checks the launcher's declarations. Work is done as it is enqueued,
// and a graph's nodes run in any order that its edges allow.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#undef cuGraphAddDependencies
#undef cuGraphAddNode

struct CUmod_st { void* library; int file; };
struct CUfunc_st { CUmodule module; void* entry; const int* facts; int shared_bytes = 48 << 10; };
struct CUgraphNode_st {
  CUgraph graph;
  CUDA_KERNEL_NODE_PARAMS launch;
  std::vector<std::string> arguments;
  std::vector<CUgraphNode> after;
  bool is_cooperative = false;
  CUgraph body = nullptr;
  unsigned* condition = nullptr;
};
struct CUgraph_st { std::vector<CUgraphNode> nodes; };

namespace {

struct Allocation { size_t bytes; bool is_pinned; };
std::recursive_mutex mutex;
std::map<CUdeviceptr, Allocation> allocations;
std::map<std::string, long> counts;
std::minstd_rand shuffler;
thread_local int depth;

struct Settings { long release = 13000, capability = 90, multiprocessors = 132, shared_kib = 227, cards = 1, failing_call = -1, status = 0; } settings;
long live;  // objects that have not been destroyed

// Counts a call, and fails it if a test has asked for that.
CUresult enter(const char* name, bool needs_context) {
  ++counts[name];
  if (settings.failing_call >= 0 && settings.failing_call-- == 0) return CUresult(settings.status);
  return needs_context && !depth ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}
#define ENTER(needs_context) const std::lock_guard lock(mutex); if (const CUresult status = enter(__func__, needs_context)) return status
#define REQUIRE(condition) if (!(condition)) return fprintf(stderr, "%s: %s\n", __func__, #condition), CUDA_ERROR_INVALID_VALUE
#define RELEASE(object) const std::lock_guard lock(mutex); REQUIRE(object); --live

const std::pair<const CUdeviceptr, Allocation>* owner(CUdeviceptr address) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return nullptr;
  --found;
  return address < found->first + found->second.bytes ? &*found : nullptr;
}

bool stays_inside(CUdeviceptr address, size_t bytes) {
  const auto* found = owner(address);
  return address && (!found || address + bytes <= found->first + found->second.bytes);
}

void* allocate(size_t bytes, bool is_pinned) {
  void* const data = memset(aligned_alloc(256, (bytes + 511) / 256 * 256), 0xff, bytes);
  allocations[CUdeviceptr(data)] = {bytes, is_pinned}, ++live;
  return data;
}

CUresult keep_arguments(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* launch) {
  REQUIRE(launch->func && !launch->extra && !launch->kern && int(launch->sharedMemBytes) <= launch->func->shared_bytes);
  node->launch = *launch, node->arguments.clear();
  for (int n = 0; launch->func->facts[2 + n]; ++n) node->arguments.emplace_back((char*)launch->kernelParams[n], launch->func->facts[2 + n]);
  return CUDA_SUCCESS;
}

CUresult run(CUgraph graph);

CUresult run(CUgraphNode node) {
  while (node->body && *node->condition) {
    if (const CUresult status = run(node->body)) return status;
  }
  if (node->body) return CUDA_SUCCESS;
  const CUfunction function = node->launch.func;
  std::vector<void*> arguments;
  for (std::string& each : node->arguments) arguments.push_back(each.data());
  REQUIRE(node->is_cooperative == bool(function->facts[1]));
  const int blocks = node->launch.gridDimX, threads = (node->launch.blockDimX + 31) / 32 * 32;
  const auto launch = (const char* (*)(void*, void**, int, int, int, int, int))dlsym(function->module->library, "launch");
  const char* failure = launch(function->entry, arguments.data(), blocks, node->is_cooperative ? blocks : function->facts[0], threads,
                               node->launch.sharedMemBytes, 1);
  return failure ? fprintf(stderr, "%s\n", failure), CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult run(CUgraph graph) {
  std::vector<CUgraphNode> waiting = graph->nodes;
  while (!waiting.empty()) {
    std::shuffle(waiting.begin(), waiting.end(), shuffler);
    const auto next = std::find_if(waiting.begin(), waiting.end(), [&](CUgraphNode node) {
      return std::find_first_of(node->after.begin(), node->after.end(), waiting.begin(), waiting.end()) == node->after.end();
    });
    REQUIRE(next != waiting.end());
    if (const CUresult status = run(*next)) return status;
    waiting.erase(next);
  }
  return CUDA_SUCCESS;
}

// As templates/emulator/hopper_twins.h has it.
CUresult encode(CUtensorMap* map, CUtensorMapDataType type, int rank, void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                int row, int rows, CUtensorMapSwizzle swizzle) {
  const int size = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 ? 4 : 2;
  REQUIRE(size == 4 || type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
  REQUIRE(owner(CUdeviceptr(address)) && size_t(map) % 64 == 0 && row * size == 128 && rows == 64 && swizzle == CU_TENSOR_MAP_SWIZZLE_128B);
  int64_t fields[16] = {int64_t(address), size, 1, 1, 1, 1};
  std::copy_n(extents, rank, fields + 2), std::copy_n(strides, rank - 1, fields + 6);
  return memcpy(map, fields, sizeof fields), CUDA_SUCCESS;
}

}  // namespace

extern "C" {

Settings* test_settings() { return &settings; }
long test_live() { return live + depth; }
long test_count(const char* function) { return counts[function]; }

CUresult cuDriverGetVersion(int* release) { return *release = settings.release, CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult status, const char** name) { return *name = status == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_OTHER", CUDA_SUCCESS; }
CUresult cuInit(unsigned) { return settings.cards ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDeviceGetCount(int* count) { ENTER(false); return *count = settings.cards, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int, CUdevice) { ENTER(false); return strcpy(name, "Emulated GPU"), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  ENTER(false);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = settings.capability / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = settings.capability % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = settings.multiprocessors, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = settings.shared_kib << 10, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { ENTER(false); return *context = CUcontext(&settings), ++live, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { RELEASE(true); return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { REQUIRE(context); return ++depth, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { REQUIRE(depth); return --depth, CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream* stream, unsigned) { ENTER(true); return *stream = CUstream(new char), ++live, CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream stream) { RELEASE(stream); return delete (char*)stream, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { ENTER(true); return CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream, CUevent event, unsigned) { ENTER(true); REQUIRE(event); return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* event, unsigned) { ENTER(true); return *event = CUevent(new char), ++live, CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { RELEASE(event); return delete (char*)event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent, CUstream) { ENTER(true); return CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent) { ENTER(true); return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent) { ENTER(true); return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { ENTER(true); REQUIRE(bytes); return *address = CUdeviceptr(allocate(bytes, false)), CUDA_SUCCESS; }
CUresult cuMemFree(CUdeviceptr address) { RELEASE(allocations.erase(address)); return free((void*)address), CUDA_SUCCESS; }
CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned) { ENTER(true); REQUIRE(bytes); return *data = allocate(bytes, true), CUDA_SUCCESS; }
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned) { ENTER(true); return *address = CUdeviceptr(data), CUDA_SUCCESS; }
CUresult cuMemFreeHost(void* data) { return cuMemFree(CUdeviceptr(data)); }

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t bytes, CUstream) {
  ENTER(true);
  REQUIRE(owner(address) && stays_inside(address, bytes));
  return memset((void*)address, byte, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  ENTER(true);
  REQUIRE((owner(to) || owner(from)) && stays_inside(to, bytes) && stays_inside(from, bytes));
  return memcpy((void*)to, (void*)from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D* copy, CUstream) {
  ENTER(true);
  REQUIRE(copy->WidthInBytes <= std::min(copy->srcPitch, copy->dstPitch) && copy->Height <= std::min(copy->srcHeight, copy->dstHeight));
  const CUdeviceptr from = copy->srcMemoryType == CU_MEMORYTYPE_HOST ? CUdeviceptr(copy->srcHost) : copy->srcDevice;
  const CUdeviceptr to = copy->dstMemoryType == CU_MEMORYTYPE_HOST ? CUdeviceptr(copy->dstHost) : copy->dstDevice;
  for (size_t z = 0; z < copy->Depth; ++z) {
    for (size_t y = 0; y < copy->Height; ++y) {
      const size_t read = (z * copy->srcHeight + y) * copy->srcPitch, written = (z * copy->dstHeight + y) * copy->dstPitch;
      REQUIRE(stays_inside(from, read + copy->WidthInBytes) && stays_inside(to, written + copy->WidthInBytes));
      memcpy((void*)(to + written), (void*)(from + read), copy->WidthInBytes);
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
  ENTER(false);
  const auto* found = owner(address);
  for (unsigned n = 0; n < count; ++n) {
    const int type = !found ? 0 : found->second.is_pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    REQUIRE(attributes[n] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE || attributes[n] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    *(int*)values[n] = attributes[n] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? type : found ? 0 : -2;
  }
  return CUDA_SUCCESS;
}

// An image is its length, and then a shared library.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER(true);
  const int file = memfd_create("module", 0);
  const ssize_t length = *(const ssize_t*)image;
  REQUIRE(write(file, (const char*)image + sizeof length, length) == length);
  void* const library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  REQUIRE(library);
  return *module = new CUmod_st{library, file}, ++live, CUDA_SUCCESS;
}

// The file stays open while the library is loaded, or the next one would have the same path.
CUresult cuModuleUnload(CUmodule module) {
  RELEASE(module);
  const std::string path = "/proc/self/fd/" + std::to_string(module->file);
  dlclose(module->library);
  if (!dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD)) close(module->file);
  return delete module, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER(true);
  const auto find = [&](std::string prefix) { return dlsym(module->library, (prefix + name).c_str()); };
  REQUIRE(find("enter_"));
  return *function = new CUfunc_st{module, find("enter_"), ((const int* (*)())find("facts_"))()}, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER(true);
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= settings.shared_kib << 10);
  return function->shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* extents,
    const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
    CUtensorMapFloatOOBfill) {
  ENTER(true);
  return encode(map, type, rank, address, extents, strides, box[0], box[1], swizzle);
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* extents,
    const cuuint64_t* strides, const int* lower, const int* upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
    CUtensorMapInterleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  ENTER(true);
  const CUresult status = encode(map, type, rank, address, extents, strides, channels, pixels, swizzle);
  std::copy_n(lower, 2, (int64_t*)map + 9), std::copy_n(upper, 2, (int64_t*)map + 11), std::copy_n(steps + 1, 2, (int64_t*)map + 13);
  return status;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) { ENTER(true); return *graph = new CUgraph_st, ++live, CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { RELEASE(graph); return CUDA_SUCCESS; }
CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) { ENTER(true); return *executable = CUgraphExec(graph), ++live, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { RELEASE(executable); return CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec executable, CUstream) { ENTER(true); return run(CUgraph(executable)); }
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* launch) { ENTER(true); return keep_arguments(node, launch); }

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t, const CUDA_KERNEL_NODE_PARAMS* launch) {
  ENTER(true);
  graph->nodes.push_back(*node = new CUgraphNode_st{graph});
  return keep_arguments(*node, launch);
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID attribute, const CUkernelNodeAttrValue* value) {
  ENTER(true);
  REQUIRE(attribute == CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
  return node->is_cooperative = value->cooperative, CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, size_t count) {
  ENTER(true);
  REQUIRE(count == 1 && (*from)->graph == graph && (*to)->graph == graph && !std::count((*to)->after.begin(), (*to)->after.end(), *from));
  return (*to)->after.push_back(*from), CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData* edge, size_t count) {
  REQUIRE(settings.release >= 12030 && !(*from)->body && !(*to)->body);
  REQUIRE(edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC && edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC);
  return cuGraphAddDependencies(graph, from, to, count);
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle* handle, CUgraph, CUcontext, unsigned, unsigned) {
  ENTER(true);
  return *handle = CUgraphConditionalHandle(new unsigned(0)), CUDA_SUCCESS;
}

CUresult cuGraphAddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t, CUgraphNodeParams* parameters) {
  ENTER(true);
  auto& loop = parameters->conditional;
  REQUIRE(parameters->type == CU_GRAPH_NODE_TYPE_CONDITIONAL && loop.type == CU_GRAPH_COND_TYPE_WHILE && loop.size == 1 && loop.ctx && !parameters->reserved2);
  graph->nodes.push_back(*node = new CUgraphNode_st{graph});
  (*node)->body = new CUgraph_st, (*node)->condition = (unsigned*)loop.handle;
  return loop.phGraph_out = &(*node)->body, CUDA_SUCCESS;
}

}
