// Computes silu(gate) * up or, with GRADIENT, the gradients of gate and up from the cotangent of
// that value. Each thread handles RUN adjacent elements.
//
//   in:  gate [n] T, up [n] T, cotangent [n] T
//   out: first [n] T (the value, or gate's gradient), second [n] T (up's gradient)

// ---- kernel body ----
constexpr uint THREADS = 256;  // as in swiglu.py
constexpr uint RUN = 4;

const size_t size = gate_shape[0];
const size_t group = threadgroup_position_in_grid.y;
const size_t start = (group * THREADS + thread_index_in_threadgroup) * RUN;
PMETAL_UNROLL for (uint n = 0; n < RUN; n++) {
  const size_t i = start + n;
  if (i < size) {
    const float x = float(gate[i]);
    const float decay = metal::fast::exp(x < 0.0f ? x : -x);  // at most 1, so it cannot overflow
    const float sigmoid = (x < 0.0f ? decay : 1.0f) / (1.0f + decay);
    const float silu = x * sigmoid;
    if (GRADIENT) {
      const float slope = float(cotangent[i]);
      first[i] = T(slope * float(up[i]) * (silu + sigmoid * (1.0f - silu)));
      second[i] = T(slope * silu);
    } else {
      first[i] = T(silu * float(up[i]));
    }
  }
}
