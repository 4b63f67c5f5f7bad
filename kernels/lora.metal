// Adds the LoRA term, scale * (x A) B, to the outputs of up to three projections of one input.
//
// One threadgroup handles one row of one projection. Its threads share out the inputs for x A, and
// then the outputs for the product with B.
//
//   in:  x [n, ..., inputs] T, base [n, columns] T, scale,
//        a0 to a2 [inputs, RANK] W, b0 to b2 [RANK, outputs] W,
//        parts [3, 3] uint: the first column in `base`, the number of outputs (a multiple
//        of RUN), and the outputs of the projections before it
//   out: adapted T: each projection's [n, outputs], one after another

namespace pmetal {

// These two are as in lora.py.
constant constexpr uint THREADS = 256;
constant constexpr uint RUN = 4;  // adjacent outputs of one thread

}  // namespace pmetal

// ---- kernel body ----
using namespace pmetal;
const uint me = thread_index_in_threadgroup;
const size_t row = threadgroup_position_in_grid.y;
const uint part = threadgroup_position_in_grid.z;
const auto a = part == 0 ? a0 : part == 1 ? a1 : a2;
const auto b = part == 0 ? b0 : part == 1 ? b1 : b2;
const uint inputs = a0_shape[0];
const uint outputs = parts[3 * part + 1];

float low[RANK];
PMETAL_UNROLL for (uint r = 0; r < RANK; r++) low[r] = 0.0f;
for (uint i = me; i < inputs; i += THREADS) {
  const float element = float(x[row * inputs + i]);
  const auto factors = a + i * RANK;
  PMETAL_UNROLL for (uint r = 0; r < RANK; r++) {
    low[r] = metal::fma(element, float(factors[r]), low[r]);
  }
}

threadgroup float sums[RANK][THREADS / SIMD];
PMETAL_UNROLL for (uint r = 0; r < RANK; r++) {
  const float sum = simd_sum(low[r]);
  if (me % SIMD == 0) sums[r][me / SIMD] = sum;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
PMETAL_UNROLL for (uint r = 0; r < RANK; r++) {
  float sum = 0.0f;
  PMETAL_UNROLL for (uint s = 0; s < THREADS / SIMD; s++) sum += sums[r][s];
  low[r] = scale * sum;
}

const auto before = base + row * uint(base_shape[1]) + parts[3 * part];
const auto after = adapted + size_t(base_shape[0]) * parts[3 * part + 2] + row * outputs;
for (uint first = me * RUN; first < outputs; first += THREADS * RUN) {
  float y[RUN];
  PMETAL_UNROLL for (uint i = 0; i < RUN; i++) y[i] = 0.0f;
  PMETAL_UNROLL for (uint r = 0; r < RANK; r++) {
    const auto factors = b + r * outputs + first;
    PMETAL_UNROLL for (uint i = 0; i < RUN; i++) y[i] = metal::fma(low[r], float(factors[i]), y[i]);
  }
  PMETAL_UNROLL for (uint i = 0; i < RUN; i++) after[first + i] = T(float(before[first + i]) + y[i]);
}
