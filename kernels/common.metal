// This file is prepended to every kernel. The namespace avoids clashes with Metal and MLX.
namespace pmetal {

// Unrolls a loop with a fixed count, so that the arrays that it indexes stay in registers.
#define PMETAL_UNROLL _Pragma("clang loop unroll(full)")

constant constexpr uint SIMD = 32;   // threads in a SIMD group, on every Apple GPU
constant constexpr uint LANES = 512; // threads that share a row of logits; as in logprob.py
constant constexpr float LOWEST = -1e30f;

// Returns (logit - peak) / temperature. It is at least LOWEST, because a masked logit would
// otherwise give 0 * inf, which is NaN. The comparison keeps a NaN logit, which max() would drop.
inline float below(float logit, float peak, float inv_temp) {
  const float distance = (logit - peak) * inv_temp;
  return distance < LOWEST ? LOWEST : distance;
}

// Returns cap * tanh(x / cap) if CAPPED. The fast tanh gives NaN for a large argument.
template <bool CAPPED>
inline float capped(float x, float cap) {
  return CAPPED ? cap * metal::precise::tanh(x / cap) : x;
}

// The two halves of a reduction over a threadgroup. Each SIMD group posts its result in `parts`,
// and then every thread gathers them. The caller puts a barrier between the two, so that several
// reductions can share it.
template <typename V>
inline void post(threadgroup V* parts, V result, uint thread_id) {
  if (thread_id % SIMD == 0) parts[thread_id / SIMD] = result;
}

template <typename V>
inline V gather(threadgroup V* parts, V neutral, uint thread_id) {
  return thread_id % SIMD < LANES / SIMD ? parts[thread_id % SIMD] : neutral;
}

}  // namespace pmetal
