// Copies a loop's first carry. Both buffers are aligned to 16 bytes.
extern "C" __global__ void copy_carry(char* to, const char* from, long long bytes) {
  const long long thread = blockIdx.x * blockDim.x + threadIdx.x, vectors = bytes / 16;
  for (long long n = thread; n < vectors; n += gridDim.x * blockDim.x) ((int4*)to)[n] = ((const int4*)from)[n];
  if (thread < bytes % 16) to[vectors * 16 + thread] = from[vectors * 16 + thread];
}
