// For each row of softmax(logits / temperature): the chosen token's log-prob, the entropy and,
// with GRADIENT, d log-prob / d logits. A threadgroup of LANES threads takes one row.
//
//   in:  logits [rows, vocab] T, tokens [rows] int, temperature
//   out: logprobs [rows] float, entropies [rows] float, gradient [rows, vocab] T

namespace pmetal {

// (onehot(token) - softmax) / temperature, for one logit.
inline float slope(float logit, bool chosen, float peak, float coldness, float per_weight) {
  return (chosen ? coldness : 0.0f) - metal::fast::exp(below(logit, peak, coldness)) * per_weight;
}

}  // namespace pmetal

// ---- kernel body ----
using namespace pmetal;
constexpr uint RUN = 8;  // neighbouring logits that a thread reads at once, for one rescaling

const uint row = threadgroup_position_in_grid.y;
const uint me = thread_index_in_threadgroup;
const uint vocab = logits_shape[1];
const size_t start = size_t(row) * vocab;
const float coldness = 1.0f / temperature;

// Online softmax. With d the distance below the peak, mass sums exp(d) and moment sums d exp(d).
float peak = -FLT_MAX;
float mass = 0.0f;
float moment = 0.0f;
for (uint first = me * RUN; first < vocab; first += LANES * RUN) {
  const auto run = logits + start + first;  // `auto`: a small input is constant, not device
  float x[RUN];
  if (first + RUN <= vocab) {
    PMETAL_UNROLL for (uint i = 0; i < RUN; i++) x[i] = float(run[i]);
  } else {
    PMETAL_UNROLL for (uint i = 0; i < RUN; i++) {
      x[i] = first + i < vocab ? float(run[i]) : -INFINITY;
    }
  }
  float higher = peak;
  PMETAL_UNROLL for (uint i = 0; i < RUN; i++) higher = metal::max(higher, x[i]);
  const float drop = below(peak, higher, coldness);
  const float shrink = metal::fast::exp(drop);
  moment = shrink * moment + (shrink * drop) * mass;
  mass *= shrink;
  peak = higher;
  PMETAL_UNROLL for (uint i = 0; i < RUN; i++) {
    const float distance = below(x[i], peak, coldness);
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

const float drop = below(peak, row_peak, coldness);
const float shrink = metal::fast::exp(drop);
post(masses, simd_sum(shrink * mass), me);
post(moments, simd_sum(shrink * moment + (shrink * drop) * mass), me);
threadgroup_barrier(mem_flags::mem_threadgroup);
const float row_mass = simd_sum(gather(masses, 0.0f, me));
const float row_moment = simd_sum(gather(moments, 0.0f, me));

const uint token = metal::min(uint(tokens[row]), vocab - 1);
if (me == 0) {
  const float log_mass = metal::precise::log(row_mass);
  logprobs[row] = below(float(logits[start + token]), row_peak, coldness) - log_mass;
  entropies[row] = log_mass - row_moment / row_mass;
}

if (GRADIENT) {
  const float per_weight = coldness / row_mass;
  for (uint first = me * RUN; first < vocab; first += LANES * RUN) {
    const auto run = logits + start + first;
    device T* slopes = gradient + start + first;
    if (first + RUN <= vocab) {
      PMETAL_UNROLL for (uint i = 0; i < RUN; i++) {
        slopes[i] = T(slope(float(run[i]), first + i == token, row_peak, coldness, per_weight));
      }
    } else {
      for (uint i = 0; first + i < vocab; i++) {
        slopes[i] = T(slope(float(run[i]), first + i == token, row_peak, coldness, per_weight));
      }
    }
  }
}
