// Samples a token from each row of softmax(logits / temperature), and returns its log-prob. With
// CUTOFFS, a token whose logit is below its row's cutoff is never sampled. One threadgroup handles
// one row, and token i belongs to thread (lane) i % LANES. The Gumbel-max trick is used twice: to
// sample a lane, and then a token within that lane.
//
//   in:  logits [rows, vocab] T, keys [rows, 2] uint, temperatures [rows], cutoffs [rows]
//   out: tokens [rows] int, logprobs [rows] float

namespace pmetal {

// These two functions must give the same bits as noise.py.
inline uint scramble(uint x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

inline float gumbel(uint key_low, uint key_high, uint counter) {
  const uint bits = scramble(scramble(counter ^ key_low) ^ key_high);
  const float unit = (float(bits >> 9) + 0.5f) / 8388608.0f;
  return -metal::precise::log(-metal::precise::log(unit));  // fast::log is too coarse near 1
}

// Returns the index with the SIMD group's best score. Like argmax, it takes the lowest of equals.
inline uint simd_winner(float score, float best, uint index) {
  return simd_min(score == best ? index : UINT_MAX);
}

// Returns the threadgroup's argmax to every thread, or UINT_MAX if all scores are NaN.
inline uint winner(
    float score, uint index, threadgroup float* scores, threadgroup uint* indices, uint me) {
  const float best = simd_max(score);
  post(scores, best, me);
  post(indices, simd_winner(score, best, index), me);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const float finalist = gather(scores, -INFINITY, me);
  return simd_winner(finalist, simd_max(finalist), gather(indices, UINT_MAX, me));
}

}  // namespace pmetal

// ---- kernel body ----
using namespace pmetal;
constexpr uint RUN = 8;  // a thread reads this many logits for each rescaling

const uint row = threadgroup_position_in_grid.y;
const uint me = thread_index_in_threadgroup;
const uint vocab = logits_shape[1];
// `auto`, because MLX puts a small input in the constant address space.
const auto own = logits + size_t(row) * vocab;
const uint key_low = keys[2 * row];
const uint key_high = keys[2 * row + 1];
const float inv_temp = 1.0f / temperatures[row];
const float cutoff = CUTOFFS ? float(cutoffs[row]) : -INFINITY;

// Online softmax over the lane. `mass` covers all its tokens, and `allowed` those above the cutoff.
float peak = -FLT_MAX;
float mass = 0.0f;
float allowed = 0.0f;
for (uint first = me; first < vocab; first += LANES * RUN) {
  float x[RUN];
  float higher = peak;
  PMETAL_UNROLL for (uint i = 0; i < RUN; i++) {
    const uint token = first + i * LANES;
    x[i] = token < vocab ? float(own[token]) : -INFINITY;
    higher = metal::max(higher, x[i]);
  }
  const float shrink = metal::fast::exp(below(peak, higher, inv_temp));
  mass *= shrink;
  allowed *= shrink;
  peak = higher;
  PMETAL_UNROLL for (uint i = 0; i < RUN; i++) {
    const float weight = metal::fast::exp(below(x[i], peak, inv_temp));
    mass += weight;
    if (CUTOFFS && x[i] >= cutoff) allowed += weight;
  }
}

threadgroup float peaks[LANES / SIMD];
threadgroup float masses[LANES / SIMD];
threadgroup float scores[2][LANES / SIMD];  // one for each draw, which saves a barrier
threadgroup uint indices[2][LANES / SIMD];

post(peaks, simd_max(peak), me);
threadgroup_barrier(mem_flags::mem_threadgroup);
const float row_peak = simd_max(gather(peaks, -FLT_MAX, me));
const float drop = below(peak, row_peak, inv_temp);
post(masses, simd_sum(metal::fast::exp(drop) * mass), me);  // gathered after the next barrier

const float lane_score =
    metal::precise::log(CUTOFFS ? allowed : mass) + drop + gumbel(key_low, key_high, me);
const uint lane = winner(lane_score, me, scores[0], indices[0], me) % LANES;
const float row_mass = simd_sum(gather(masses, 0.0f, me));

// Only the sampled lane's logits are read a second time.
float best = -INFINITY;
uint candidate = 0;
for (uint token = lane + me * LANES; token < vocab; token += LANES * LANES) {
  const float x = float(own[token]);
  const float score = below(x, row_peak, inv_temp) + gumbel(key_low, key_high, token + LANES);
  if (x >= cutoff && score > best) {
    best = score;
    candidate = token;
  }
}
const uint drawn = winner(best, candidate, scores[1], indices[1], me);

if (me == 0) {
  tokens[row] = int(drawn);
  logprobs[row] = below(float(own[drawn]), row_peak, inv_temp) - metal::precise::log(row_mass);
}
