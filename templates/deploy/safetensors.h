// Reading the header of a safetensors file, which is JSON and may be anything.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { MOST_AXES = 64, DEEPEST_VALUE = 32 };

typedef struct { char *at, *end; } Json;

typedef struct {
  const char *name, *code;
  int rank;
  int64_t shape[MOST_AXES], offsets[2];
} StoredTensor;

static bool take(Json* json, char wanted) {
  while (json->at < json->end && memchr(" \t\r\n", *json->at, 4)) ++json->at;
  return json->at < json->end && *json->at == wanted && ++json->at;
}

// Returns the UTF-16 code unit that four hexadecimal digits spell, or -1.
static int take_code_unit(Json* json) {
  static const char digits[] = "0123456789abcdefABCDEF";
  int unit = 0;
  for (int n = 0; n < 4; ++n) {
    const char* digit = json->at < json->end ? memchr(digits, *json->at++, 22) : NULL;
    if (!digit) return -1;
    unit = 16 * unit + (int)(digit - digits) - (digit - digits >= 16 ? 6 : 0);
  }
  return unit;
}

static char* put_utf8(char* to, int point) {
  const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *to++ = (char)(more ? 0xff80 >> more | point >> 6 * more : point ? point : 0xff);  // no name has a zero
  for (int n = more - 1; n >= 0; --n) *to++ = (char)(0x80 | (point >> 6 * n & 0x3f));
  return to;
}

// Returns a string, decoded in place, or null. No escape is shorter than what it stands for.
static const char* take_string(Json* json) {
  static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  if (!take(json, '"')) return NULL;
  char *const text = json->at, *to = text;
  while (json->at < json->end) {
    const char next = *json->at++;
    if (next == '"') return *to = 0, text;
    if ((unsigned char)next < ' ' || json->at == json->end) break;
    if (next != '\\') {
      *to++ = next;
    } else if (*json->at == 'u') {
      ++json->at;
      int point = take_code_unit(json);
      if (point >> 10 == 0xd800 >> 10 && json->end - json->at >= 2 && !memcmp(json->at, "\\u", 2)) {
        json->at += 2;
        const int low = take_code_unit(json);
        point = low < 0 ? -1 : 0x10000 + ((point & 0x3ff) << 10 | (low & 0x3ff));
      }
      if (point < 0) break;
      to = put_utf8(to, point);
    } else {
      const char* escape = memchr(escapes, *json->at++, 8);
      if (!escape) break;
      *to++ = meanings[escape - escapes];
    }
  }
  return NULL;
}

// Reads a list of at most `most` whole numbers. Returns how many there are, or -1.
static int take_numbers(Json* json, int64_t* numbers, int most) {
  int count = 0;
  if (!take(json, '[')) return -1;
  while (!take(json, ']')) {
    if (count == most || (count && !take(json, ',')) || take(json, '-')) return -1;
    const char* const first = json->at;
    int64_t number = 0;
    for (; json->at < json->end && *json->at >= '0' && *json->at <= '9'; ++json->at) {
      if (number >= INT64_MAX / 10) return -1;
      number = 10 * number + (*json->at - '0');
    }
    if (json->at == first) return -1;
    numbers[count++] = number;
  }
  return count;
}

static bool skip_value(Json* json, int depth) {
  const char closing = take(json, '{') ? '}' : take(json, '[') ? ']' : 0;
  if (closing) {
    for (bool is_first = true; !take(json, closing); is_first = false) {
      if (depth == DEEPEST_VALUE || !(is_first || take(json, ','))) return false;
      if (closing == '}' && !(take_string(json) && take(json, ':'))) return false;
      if (!skip_value(json, depth + 1)) return false;
    }
    return true;
  }
  if (json->at < json->end && *json->at == '"') return take_string(json);
  const char* const first = json->at;
  while (json->at < json->end && memchr("+-.0123456789Eaeflnrstu", *json->at, 23)) ++json->at;
  return json->at > first;
}

// Reads an entry of the header. The file's metadata leaves `code` null.
static bool take_entry(Json* json, StoredTensor* tensor) {
  int offsets = -1;
  tensor->code = NULL, tensor->rank = -1;
  if (!(tensor->name = take_string(json)) || !take(json, ':')) return false;
  if (!strcmp(tensor->name, "__metadata__")) return skip_value(json, 0);
  if (!take(json, '{')) return false;
  do {
    const char* const key = take_string(json);
    if (!key || !take(json, ':')) return false;
    if (!strcmp(key, "dtype")) tensor->code = take_string(json);
    else if (!strcmp(key, "shape")) tensor->rank = take_numbers(json, tensor->shape, MOST_AXES);
    else if (!strcmp(key, "data_offsets")) offsets = take_numbers(json, tensor->offsets, 2);
    else if (!skip_value(json, 0)) return false;
  } while (take(json, ','));
  return take(json, '}') && tensor->code && tensor->rank >= 0 && offsets == 2 && tensor->offsets[0] <= tensor->offsets[1];
}
