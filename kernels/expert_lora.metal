// Adds to each row of an expert layer's output the LoRA term of that row's expert.
//
// One threadgroup handles one row. Its threads share out the inputs for A x, and then the outputs
// for the product with B.
//
//   in:  x [n, inputs] T, base [rows, outputs] T, experts [rows] uint, scale,
//        a [experts, RANK, inputs] float, b [experts, outputs, RANK] float.
//        Each row of x serves rows / n adjacent rows.
//   out: adapted [rows, outputs] T

// ---- kernel body ----
using namespace pmetal;
constexpr uint THREADS = 256;  // as in expert_lora.py
const uint me = thread_index_in_threadgroup;
const size_t row = threadgroup_position_in_grid.y;
const uint inputs = a_shape[2];
const uint outputs = b_shape[1];
const auto own = x + row / (uint(base_shape[0]) / uint(x_shape[0])) * inputs;
const auto down = a + size_t(experts[row]) * RANK * inputs;
const auto up = b + size_t(experts[row]) * outputs * RANK;

float low[RANK];
PMETAL_UNROLL for (uint r = 0; r < RANK; r++) low[r] = 0.0f;
for (uint i = me; i < inputs; i += THREADS) {
  const float element = float(own[i]);
  PMETAL_UNROLL for (uint r = 0; r < RANK; r++) {
    low[r] = metal::fma(element, down[r * inputs + i], low[r]);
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

for (uint i = me; i < outputs; i += THREADS) {
  float y = float(base[row * outputs + i]);
  PMETAL_UNROLL for (uint r = 0; r < RANK; r++) y = metal::fma(low[r], up[i * RANK + r], y);
  adapted[row * outputs + i] = T(y);
}
