// Compiled ahead of every kernel. The namespace keeps our names apart from Metal's and MLX's.
namespace pmetal {

// Of a loop with a fixed count. Unrolling it keeps the arrays that it indexes in registers.
#define PMETAL_UNROLL _Pragma("clang loop unroll(full)")

constant constexpr uint SIMD = 32;   // threads in a SIMD group, on every Apple GPU
constant constexpr uint LANES = 512; // threads that share a row of logits; as in logprob.py
constant constexpr float LOWEST = -1e30f;

// The tempered distance of a logit below a peak. It is finite for a masked logit, since 0 * inf
// is NaN. A comparison keeps a NaN logit, which max() would drop.
inline float below(float logit, float peak, float coldness) {
  const float distance = (logit - peak) * coldness;
  return distance < LOWEST ? LOWEST : distance;
}

// Reductions over LANES threads, in two halves around the caller's barrier, so that several can
// share one. Each SIMD group posts its result in `parts`, and then every thread gathers them.
template <typename V>
inline void post(threadgroup V* parts, V result, uint thread_id) {
  if (thread_id % SIMD == 0) parts[thread_id / SIMD] = result;
}

template <typename V>
inline V gather(threadgroup V* parts, V neutral, uint thread_id) {
  return thread_id % SIMD < LANES / SIMD ? parts[thread_id % SIMD] : neutral;
}

}  // namespace pmetal
