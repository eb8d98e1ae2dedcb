// Keeps a stream busy until the host has filled its queue. It gives up after about 0.2 s, since a
// host whose queue is full is waiting for the stream.
extern "C" __global__ void hold(const volatile int* is_released) {
  const long long end = clock64() + 400'000'000;
  while (!*is_released && clock64() < end) {}
}
