// The part of the CUDA driver's ABI that the launcher uses, so that building it needs no toolkit.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void* Handle;  // a context, stream, event, module, function, graph or node
typedef unsigned long long Address;

enum {
  CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NO_DEVICE = 100, CUDA_ERROR_NOT_READY = 600,
  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9,
  CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
  CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE = 2, CU_MEMORYTYPE_UNIFIED = 4,
  CU_STREAM_NON_BLOCKING = 1, CU_EVENT_DISABLE_TIMING = 2, CU_MEMHOSTALLOC_DEVICEMAP = 2,
  CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2, CU_GRAPH_NODE_TYPE_CONDITIONAL = 13, CU_GRAPH_COND_TYPE_WHILE = 1,
  CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT16 = 6, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 = 9, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 11,
  CU_TENSOR_MAP_SWIZZLE_128B = 3, CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
};
#define CU_STREAM_PER_THREAD ((Handle)2)

typedef struct { _Alignas(128) uint64_t opaque[16]; } CUtensorMap;
typedef struct { unsigned char from_port, to_port, type, reserved[5]; } CUgraphEdgeData;
typedef union { int cooperative; _Alignas(8) char pad[64]; } CUlaunchAttributeValue;

typedef struct {
  Handle function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra;
  Handle kernel, context;
} CUDA_KERNEL_NODE_PARAMS;

typedef struct {
  int type, reserved[3];
  uint64_t condition;
  int conditional_type;
  unsigned size;
  Handle *bodies, context;
  long long unused[26];
} CUgraphNodeParams;

typedef struct {
  size_t x, y, z, level;
  int memory_type;
  void* host;
  Address device;
  void *array, *reserved;
  size_t pitch, height;
} CopySide;
typedef struct { CopySide from, to; size_t width, height, depth; } CUDA_MEMCPY3D;

// Each function's symbol, the first release that has it, and its parameters.
#define DRIVER_FUNCTIONS(X) \
  X(cuGetErrorName, 0, int, const char**) \
  X(cuInit, 0, unsigned) \
  X(cuDeviceGetCount, 0, int*) \
  X(cuDeviceGetName, 0, char*, int, int) \
  X(cuDeviceGetAttribute, 0, int*, int, int) \
  X(cuDevicePrimaryCtxRetain, 0, Handle*, int) \
  X(cuDevicePrimaryCtxRelease_v2, 0, int) \
  X(cuCtxPushCurrent_v2, 0, Handle) \
  X(cuCtxPopCurrent_v2, 0, Handle*) \
  X(cuStreamCreate, 0, Handle*, unsigned) \
  X(cuStreamDestroy_v2, 0, Handle) \
  X(cuStreamSynchronize, 0, Handle) \
  X(cuStreamWaitEvent, 0, Handle, Handle, unsigned) \
  X(cuEventCreate, 0, Handle*, unsigned) \
  X(cuEventDestroy_v2, 0, Handle) \
  X(cuEventRecord, 0, Handle, Handle) \
  X(cuEventQuery, 0, Handle) \
  X(cuEventSynchronize, 0, Handle) \
  X(cuMemAlloc_v2, 0, Address*, size_t) \
  X(cuMemFree_v2, 0, Address) \
  X(cuMemHostAlloc, 0, void**, size_t, unsigned) \
  X(cuMemHostGetDevicePointer_v2, 0, Address*, void*, unsigned) \
  X(cuMemFreeHost, 0, void*) \
  X(cuMemsetD8Async, 0, Address, unsigned char, size_t, Handle) \
  X(cuMemcpyAsync, 0, Address, Address, size_t, Handle) \
  X(cuMemcpy3DAsync_v2, 0, const CUDA_MEMCPY3D*, Handle) \
  X(cuPointerGetAttributes, 0, unsigned, int*, void**, Address) \
  X(cuModuleLoadData, 0, Handle*, const void*) \
  X(cuModuleUnload, 0, Handle) \
  X(cuModuleGetFunction, 0, Handle*, Handle, const char*) \
  X(cuFuncSetAttribute, 0, Handle, int, int) \
  X(cuTensorMapEncodeTiled, 0, CUtensorMap*, int, uint32_t, Address, const uint64_t*, const uint64_t*, \
    const uint32_t*, const uint32_t*, int, int, int, int) \
  X(cuTensorMapEncodeIm2col, 0, CUtensorMap*, int, uint32_t, Address, const uint64_t*, const uint64_t*, \
    const int*, const int*, uint32_t, uint32_t, const uint32_t*, int, int, int, int) \
  X(cuGraphCreate, 0, Handle*, unsigned) \
  X(cuGraphDestroy, 0, Handle) \
  X(cuGraphAddKernelNode_v2, 0, Handle*, Handle, const Handle*, size_t, const CUDA_KERNEL_NODE_PARAMS*) \
  X(cuGraphKernelNodeSetAttribute, 0, Handle, int, const CUlaunchAttributeValue*) \
  X(cuGraphAddDependencies, 0, Handle, const Handle*, const Handle*, size_t) \
  X(cuGraphInstantiateWithFlags, 0, Handle*, Handle, unsigned long long) \
  X(cuGraphExecDestroy, 0, Handle) \
  X(cuGraphExecKernelNodeSetParams_v2, 0, Handle, Handle, const CUDA_KERNEL_NODE_PARAMS*) \
  X(cuGraphLaunch, 0, Handle, Handle) \
  X(cuGraphAddDependencies_v2, 12030, Handle, const Handle*, const Handle*, const CUgraphEdgeData*, size_t) \
  X(cuGraphConditionalHandleCreate, 12030, uint64_t*, Handle, Handle, unsigned, unsigned) \
  X(cuGraphAddNode, 12030, Handle*, Handle, const Handle*, size_t, CUgraphNodeParams*)

#define DECLARE(name, release, ...) int (*name)(__VA_ARGS__);
typedef struct { DRIVER_FUNCTIONS(DECLARE) } Driver;
