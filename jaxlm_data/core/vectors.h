/* 32 bytes at a time, in the vector types of GCC and Clang. They compile for any CPU. */
#pragma once

#include <stdint.h>

typedef uint64_t Lanes __attribute__((vector_size(32)));
typedef uint32_t Halves __attribute__((vector_size(32)));
typedef uint8_t Octets __attribute__((vector_size(32)));

/* Rearranges the elements of `value`, taken as `type`, in a constant order. */
#ifdef __clang__
#define PICK(type, value, ...) \
  (Lanes) __builtin_shufflevector((type)(value), (type)(value), __VA_ARGS__)
#else
#define PICK(type, value, ...) (Lanes) __builtin_shuffle((type)(value), (type){__VA_ARGS__})
#endif
