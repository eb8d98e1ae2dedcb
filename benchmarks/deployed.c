// Times an export from C, with its operands on the GPU:  deployed CALLS [SIZE...]
// It reads each input from a file named by its number, and writes the first call's outputs to
// those that follow. It prints the seconds from the context to that call's end, and for a call.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

enum { ROUNDS = 6, MOST_OPERANDS = 16 };

#define CHECK(call) if (call) fprintf(stderr, "%s failed. %s\n", #call, model_last_error()), exit(1)

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static FILE* numbered(int number, const char* mode) {
  char name[16];
  sprintf(name, "%d", number);
  return fopen(name, mode);
}

int main(int count, char** arguments) {
  const graphc_interface* about = model_describe();
  const int calls = atoi(arguments[1]), inputs = about->input_count, operands = inputs + about->output_count;
  int64_t sizes[MOST_OPERANDS];
  for (int n = 2; n < count; ++n) sizes[n - 2] = atoi(arguments[n]);
  CUcontext context;
  CUstream stream;
  CHECK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
  CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  graphc_buffer buffers[MOST_OPERANDS];
  void* copies[MOST_OPERANDS];
  for (int n = 0; n < operands; ++n) {
    buffers[n].bytes = n < inputs ? about->inputs[n].bytes : about->outputs[n - inputs].bytes;
    CHECK(!(copies[n] = malloc(buffers[n].bytes)) || cuMemAlloc((CUdeviceptr*)&buffers[n].data, buffers[n].bytes));
    if (n < inputs) CHECK(cuMemcpyHtoD((CUdeviceptr)buffers[n].data, copies[n], fread(copies[n], 1, buffers[n].bytes, numbered(n, "rb"))));
  }
  CHECK(cuCtxSynchronize());

  double start = now();
  model_instance* instance;
  CHECK(model_open(&instance, 0, "model.safetensors"));
  CHECK(model_run(instance, sizes, buffers, buffers + inputs, stream) || model_wait(instance));
  printf("%.9f\n", now() - start);
  for (int n = inputs; n < operands; ++n) {
    CHECK(cuMemcpyDtoH(copies[n], (CUdeviceptr)buffers[n].data, buffers[n].bytes));
    fwrite(copies[n], 1, buffers[n].bytes, numbered(n, "wb"));
  }
  if (about->streamed) {
    FILE* const file = numbered(operands, "wb");
    const graphc_buffer row = {malloc(about->streamed->bytes), about->streamed->bytes};
    while (model_next_row(instance, row) == GRAPHC_OK) fwrite(row.data, 1, row.bytes, file);
  }

  for (int round = 0; round < ROUNDS; ++round) {
    start = now();
    for (int n = 0; n < calls; ++n) CHECK(model_run(instance, sizes, buffers, buffers + inputs, stream));
    CHECK(model_wait(instance));
    printf("%.9f\n", (now() - start) / calls);
  }
  model_close(instance);
  return 0;
}
