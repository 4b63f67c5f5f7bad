// Computes, for each row of softmax(logits / temperature), the chosen token's log-prob, the entropy
// and, with GRADIENT, d log-prob / d logits. One threadgroup of LANES threads handles one row.
// With CAPPED, cap * tanh(logit / cap) takes each logit's place.
//
//   in:  logits [rows, vocab] T, tokens [rows] int, temperature, cap
//   out: logprobs [rows] float, entropies [rows] float, gradient [rows, vocab] T

namespace pmetal {

// Returns one element of (onehot(token) - softmax) / temperature.
template <bool CAPPED>
inline float slope(float logit, bool chosen, float peak, float inv_temp, float per_weight, float cap) {
  const float x = capped<CAPPED>(logit, cap);
  const float of_x = (chosen ? inv_temp : 0.0f) - metal::fast::exp(below(x, peak, inv_temp)) * per_weight;
  return CAPPED ? of_x * (1.0f - (x / cap) * (x / cap)) : of_x;
}

}  // namespace pmetal

// ---- kernel body ----
using namespace pmetal;
constexpr uint RUN = 8;  // a thread reads this many adjacent logits for each rescaling

const uint row = threadgroup_position_in_grid.y;
const uint me = thread_index_in_threadgroup;
const uint vocab = logits_shape[1];
const size_t start = size_t(row) * vocab;
const float inv_temp = 1.0f / temperature;

// Online softmax. With d = (logit - peak) / temperature, `mass` sums exp(d),
// and `moment` sums d * exp(d).
float peak = -FLT_MAX;
float mass = 0.0f;
float moment = 0.0f;
for (uint first = me * RUN; first < vocab; first += LANES * RUN) {
  // `auto`, because MLX puts a small input in the constant address space.
  const auto run = logits + start + first;
  float x[RUN];
  if (first + RUN <= vocab) {
    PMETAL_UNROLL for (uint i = 0; i < RUN; i++) x[i] = capped<CAPPED>(float(run[i]), cap);
  } else {
    PMETAL_UNROLL for (uint i = 0; i < RUN; i++) {
      x[i] = first + i < vocab ? capped<CAPPED>(float(run[i]), cap) : -INFINITY;
    }
  }
  float higher = peak;
  PMETAL_UNROLL for (uint i = 0; i < RUN; i++) higher = metal::max(higher, x[i]);
  const float drop = below(peak, higher, inv_temp);
  const float shrink = metal::fast::exp(drop);
  moment = shrink * moment + (shrink * drop) * mass;
  mass *= shrink;
  peak = higher;
  PMETAL_UNROLL for (uint i = 0; i < RUN; i++) {
    const float distance = below(x[i], peak, inv_temp);
    const float weight = metal::fast::exp(distance);
    mass += weight;
    moment += weight * distance;
  }
}

threadgroup float peaks[LANES / SIMD];
threadgroup float masses[LANES / SIMD];
threadgroup float moments[LANES / SIMD];

post(peaks, simd_max(peak), me);
threadgroup_barrier(mem_flags::mem_threadgroup);
const float row_peak = simd_max(gather(peaks, -FLT_MAX, me));

const float drop = below(peak, row_peak, inv_temp);
const float shrink = metal::fast::exp(drop);
post(masses, simd_sum(shrink * mass), me);
post(moments, simd_sum(shrink * moment + (shrink * drop) * mass), me);
threadgroup_barrier(mem_flags::mem_threadgroup);
const float row_mass = simd_sum(gather(masses, 0.0f, me));
const float row_moment = simd_sum(gather(moments, 0.0f, me));

const uint token = metal::min(uint(tokens[row]), vocab - 1);
if (me == 0) {
  const float log_mass = metal::precise::log(row_mass);
  const float logit = capped<CAPPED>(float(logits[start + token]), cap);
  logprobs[row] = below(logit, row_peak, inv_temp) - log_mass;
  entropies[row] = log_mass - row_moment / row_mass;
}

if (GRADIENT) {
  const float per_weight = inv_temp / row_mass;
  for (uint first = me * RUN; first < vocab; first += LANES * RUN) {
    const auto run = logits + start + first;
    device T* slopes = gradient + start + first;
    if (first + RUN <= vocab) {
      PMETAL_UNROLL for (uint i = 0; i < RUN; i++) {
        slopes[i] = T(
            slope<CAPPED>(float(run[i]), first + i == token, row_peak, inv_temp, per_weight, cap));
      }
    } else {
      for (uint i = 0; first + i < vocab; i++) {
        slopes[i] = T(
            slope<CAPPED>(float(run[i]), first + i == token, row_peak, inv_temp, per_weight, cap));
      }
    }
  }
}
