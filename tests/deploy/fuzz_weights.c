// Opens an export on mutations of a weights file: fuzz_weights FILE COUNT. Prints how many opened.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static const char* const pieces[] = {"\"", "\\", "\\u", "\\ud83d", "\\udc00", "\\u0000", "{", "}", "[", "]", ",", ":", "-", " ", "0",
  "9223372036854775807", "99999999999999999999", "\"shape\":[", "\"dtype\":", "\"data_offsets\":[0,", "\"__metadata__\":", "null",
  "[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,", "%n%s"};

int main(int count, char** arguments) {
  static char whole[1 << 14], copy[1 << 15];
  FILE* file = fopen(arguments[count - 2], "rb");
  const size_t size = fread(whole, 1, sizeof whole, file);
  fclose(file);
  int opened = 0;
  for (int trial = atoi(arguments[count - 1]); trial > 0; --trial) {
    size_t length = size;
    uint64_t header;
    memcpy(copy, whole, size), memcpy(&header, whole, 8);
    for (int edits = 1 + rand() % 4; edits > 0 && header > 16; --edits) {
      const size_t at = 8 + rand() % (header - 8);
      const char* piece = rand() % 3 ? pieces[rand() % (sizeof pieces / sizeof *pieces)] : "";
      const size_t added = strlen(piece), removed = rand() % 2 ? rand() % 8 : 0;
      memmove(copy + at + added, copy + at + removed, length - at - removed), memcpy(copy + at, piece, added);
      header += added - removed, length += added - removed;
      if (rand() % 4 == 0) copy[at] = rand();
    }
    if (rand() % 4 == 0) header = rand() % 8 ? rand() % (header + 8) : (uint64_t)rand() << rand() % 34;
    if (rand() % 8 == 0) length = rand() % length;
    memcpy(copy, &header, 8);
    file = fopen("mutated", "wb");
    fwrite(copy, 1, length, file), fclose(file);
    model_instance* instance;
    const graphc_status status = model_open(&instance, 0, "mutated");
    if (status != GRAPHC_OK && (status != GRAPHC_BAD_WEIGHTS || instance || !strstr(model_last_error(), "mutated"))) return 1;
    opened += status == GRAPHC_OK;
    model_close(instance);
  }
  printf("%d\n", opened);
  return 0;
}
