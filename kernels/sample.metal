// Draws a token from each row of softmax(logits / temperature), and gives its log-prob. With
// CUTOFFS, a logit below its row's cutoff is never drawn. A threadgroup takes one row, and token i
// belongs to thread i % LANES. The draw is Gumbel-max twice over: a lane, then a token within it.
//
//   in:  logits [rows, vocab] T, keys [rows, 2] uint, temperatures [rows], cutoffs [rows]
//   out: tokens [rows] int, logprobs [rows] float

namespace pmetal {

// These two give the same bits as noise.py.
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

// The index that goes with the SIMD group's best score: the lowest in a tie, as argmax has it.
inline uint simd_winner(float score, float best, uint index) {
  return simd_min(score == best ? index : UINT_MAX);
}

// The same over the threadgroup, in every thread. UINT_MAX if all scores are NaN.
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
constexpr uint RUN = 8;  // reads that a thread has in flight, for one rescaling

const uint row = threadgroup_position_in_grid.y;
const uint me = thread_index_in_threadgroup;
const uint vocab = logits_shape[1];
const auto own = logits + size_t(row) * vocab;  // `auto`: a small input is constant, not device
const uint key_low = keys[2 * row];
const uint key_high = keys[2 * row + 1];
const float coldness = 1.0f / temperatures[row];
const float cutoff = CUTOFFS ? float(cutoffs[row]) : -INFINITY;

// Online softmax over the lane: the mass of all its tokens, and of those that may be drawn.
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
  const float shrink = metal::fast::exp(below(peak, higher, coldness));
  mass *= shrink;
  allowed *= shrink;
  peak = higher;
  PMETAL_UNROLL for (uint i = 0; i < RUN; i++) {
    const float weight = metal::fast::exp(below(x[i], peak, coldness));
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
const float drop = below(peak, row_peak, coldness);
post(masses, simd_sum(metal::fast::exp(drop) * mass), me);  // gathered after the next barrier

const float lane_score =
    metal::precise::log(CUTOFFS ? allowed : mass) + drop + gumbel(key_low, key_high, me);
const uint lane = winner(lane_score, me, scores[0], indices[0], me) % LANES;
const float row_mass = simd_sum(gather(masses, 0.0f, me));

// Only the winning lane, one logit in LANES, is read again.
float best = -INFINITY;
uint candidate = 0;
for (uint token = lane + me * LANES; token < vocab; token += LANES * LANES) {
  const float x = float(own[token]);
  const float score = below(x, row_peak, coldness) + gumbel(key_low, key_high, token + LANES);
  if (x >= cutoff && score > best) {
    best = score;
    candidate = token;
  }
}
const uint drawn = winner(best, candidate, scores[1], indices[1], me);

if (me == 0) {
  tokens[row] = int(drawn);
  logprobs[row] = below(float(own[drawn]), row_peak, coldness) - metal::precise::log(row_mass);
}
