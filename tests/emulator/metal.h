// The part of the Metal Shading Language that the kernels use, as C++. Anything else is a compile
// error. It includes no system header, so a kernel cannot lean on libc by accident.
#pragma once
#include "machine.h"

using ushort = unsigned short;
using uint = unsigned int;
using int32_t = int;
using uint32_t = uint;
using size_t = unsigned long;
struct uint3 { uint x, y, z; };

#define INFINITY __builtin_inff()
#define FLT_MAX __FLT_MAX__
#define UINT_MAX 0xFFFFFFFFu
#define M_LOG2E_F 1.44269504088896340736f
#define thread

#ifdef LINT  // clang keeps numbered address spaces apart, as Metal does its named ones
#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
using float16_t = _Float16;
using bfloat16_t = __bf16;
#else
#define device
#define constant
#define threadgroup
#if defined(__aarch64__)
using float16_t = __fp16;
#else
using float16_t = _Float16;
#endif
struct bfloat16_t {
  ushort top;  // of a float
  explicit bfloat16_t(float x) {  // explicit, as in Metal
    const uint bits = __builtin_bit_cast(uint, x);
    const uint to_even = 0x7FFF + (bits >> 16) % 2;
    top = __builtin_isnan(x) ? 0x7FFF : (bits + to_even) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint(top) << 16); }
};
#endif

namespace machine {
template <typename V>
V from_lane(const uint* words, uint lane) { return __builtin_bit_cast(V, words[lane]); }

template <typename V, typename Combine>
__attribute__((no_sanitize_thread)) V reduce(V x, int line, Combine combine) {
  const uint* words = exchange(__builtin_bit_cast(uint, x), line);
  V result = __builtin_bit_cast(V, words[0]);
  for (uint i = 1; i < 32; i++) result = combine(result, __builtin_bit_cast(V, words[i]));
  return result;
}
}  // namespace machine

template <typename To, typename From>
To as_type(From x) { return __builtin_bit_cast(To, x); }

namespace metal {
// Overloads and not templates: mixed argument types are as ambiguous here as they are in Metal.
inline float max(float a, float b) { return a != a || b > a ? b : a; }  // a NaN loses
inline float min(float a, float b) { return a != a || b < a ? b : a; }
inline uint max(uint a, uint b) { return b > a ? b : a; }
inline uint min(uint a, uint b) { return b < a ? b : a; }
inline int max(int a, int b) { return b > a ? b : a; }
inline int min(int a, int b) { return b < a ? b : a; }
inline float abs(float x) { return __builtin_fabsf(x); }
inline float round(float x) { return __builtin_roundf(x); }
inline float fma(float a, float b, float c) { return a * b + c; }
namespace fast {
inline float exp2(float x) { return x < -126.0f ? 0.0f : __builtin_exp2f(x); }  // no denormals
inline float exp(float x) { return exp2(x * M_LOG2E_F); }
}  // namespace fast
namespace precise {
inline float log(float x) { return __builtin_logf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
}  // namespace precise

// The caller's line tells the scheduler whether all threads wait at the same place.
enum class mem_flags { mem_none, mem_device, mem_threadgroup };
inline void threadgroup_barrier(mem_flags flags, int line = __builtin_LINE()) {
  machine::barrier(flags == mem_flags::mem_threadgroup, line);
}
template <typename V>
V simd_sum(V x, int line = __builtin_LINE()) {
  return machine::reduce(x, line, [](V a, V b) { return a + b; });
}
template <typename V>
V simd_max(V x, int line = __builtin_LINE()) {
  return machine::reduce(x, line, [](V a, V b) { return max(a, b); });
}
template <typename V>
V simd_min(V x, int line = __builtin_LINE()) {
  return machine::reduce(x, line, [](V a, V b) { return min(a, b); });
}
template <typename V>
V simd_shuffle_xor(V x, ushort mask, int line = __builtin_LINE()) {
  const uint* words = machine::exchange(__builtin_bit_cast(uint, x), line);
  return machine::from_lane<V>(words, machine::lane() ^ mask);
}
}  // namespace metal

using namespace metal;  // as MLX's preamble does
#pragma GCC poison double
