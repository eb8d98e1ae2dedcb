// A step of a loop's control, in a CUDA graph's conditional node: it moves the position on, and
// decides whether the body runs again. `count`, `goes_on` and `is_stopping` may be null.
extern "C" __global__ void control_loop(
    cudaGraphConditionalHandle node, int* position, long long steps, long long direction, long long is_first,
    const long long* count, const bool* goes_on, const volatile char* is_stopping, long long polled_every) {
  const long long end = count ? *count : steps;
  const long long next = !is_first ? *position + direction : direction > 0 ? 0 : end - 1;
  *position = next;
  const bool is_stopped = is_stopping && !is_first && next % polled_every == 0 && *is_stopping;
  cudaGraphSetConditional(node, next >= 0 && next < end && (!goes_on || *goes_on) && !is_stopped);
}
