// A copy as a kernel, whose arguments a CUDA graph can change: a loop's first carry, or a transfer.
template <typename Word>
__device__ void copy_words(char* to, const char* from, long long bytes) {
  const long long thread = blockIdx.x * blockDim.x + threadIdx.x, words = bytes / sizeof(Word);
  for (long long n = thread; n < words; n += gridDim.x * blockDim.x) ((Word*)to)[n] = ((const Word*)from)[n];
  if (thread < bytes % sizeof(Word)) to[words * sizeof(Word) + thread] = from[words * sizeof(Word) + thread];
}

// With `rows`, it copies only so many.
extern "C" __global__ void copy_bytes(char* to, const char* from, long long bytes, const int* rows, long long row_bytes) {
  if (rows) bytes = *rows * row_bytes;
  const unsigned long long both = (unsigned long long)to | (unsigned long long)from;
  if (both % 16 == 0) copy_words<int4>(to, from, bytes);
  else if (both % 4 == 0) copy_words<int>(to, from, bytes);
  else copy_words<char>(to, from, bytes);
}
