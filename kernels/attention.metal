// Decode attention over a shared prefix and a sequence's own suffix, read in place.
//
// One threadgroup handles one query, and up to MOST_HEADS of the REPEATS heads that share a KV
// head, so that those heads share each read. TEAM adjacent threads (a team) handle one key
// position, with SPAN elements each. Each team keeps its own online softmax, and all are merged at
// the end.
//
//   in:  queries [n, heads, SIZE] T, scale, window (0 for none), and for prefix and suffix:
//        table [n, 2] int (slot, length); keys and values [slots, kv heads, capacity, SIZE] T, or
//        packed to BITS bits with a scale and a bias for each GROUP, as mx.quantize makes them
//   out: mixed [n, heads, SIZE] T

namespace pmetal {

constant constexpr uint THREADS = 256;  // an M1 allows 384 however many registers a thread needs
constant constexpr uint MOST_HEADS = 4; // as in attention.py
constant constexpr uint SPAN = 8;

// Reads SPAN elements, from element `at` of a whole buffer. The pointer types are template
// arguments because a small input is constant, not device.
template <int BITS, int GROUP>
struct Format {
  template <typename Words, typename Floats>
  static void read(Words words, Floats scales, Floats biases, size_t at, thread float* x) {
    constexpr uint PER_WORD = 32 / BITS;
    const float scale = float(scales[at / GROUP]);
    const float bias = float(biases[at / GROUP]);
    const uint low = words[at / PER_WORD] >> (uint(at % PER_WORD) * BITS);
    const uint high = PER_WORD < SPAN ? words[at / PER_WORD + 1] : 0u;
    PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) {
      const uint code = ((i < PER_WORD ? low : high) >> (i % PER_WORD * BITS)) & ((1u << BITS) - 1);
      x[i] = metal::fma(float(code), scale, bias);
    }
  }
};

template <>
struct Format<0, 0> {
  template <typename Floats>
  static void read(Floats values, Floats, Floats, size_t at, thread float* x) {
    const Floats span = values + at;
    PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) x[i] = float(span[i]);
  }
};

// One thread's state: its SPAN elements of each head's query and weighted sum of values, and each
// head's running maximum (`peak`) and softmax denominator (`mass`).
template <uint HEADS>
struct ThreadState {
  float query[HEADS][SPAN];
  float sum[HEADS][SPAN];
  float peak[HEADS];
  float mass[HEADS];
};

// Attends to positions `begin` to `end` of one slot and KV head. `origin` is the offset of this
// thread's elements at position 0.
template <typename Stored, uint SIZE, uint TEAM, uint HEADS, typename Data, typename Floats>
inline __attribute__((always_inline)) void attend(
    thread ThreadState<HEADS>& state, uint me, size_t origin, uint begin, uint end,
    Data keys, Floats key_scales, Floats key_biases,
    Data values, Floats value_scales, Floats value_biases) {
  constexpr uint RUN = HEADS > 2 ? 2 : 4;  // positions that a team reads for each rescaling
  constexpr uint TEAMS = SIMD / TEAM;
  const uint team = me % SIMD / TEAM;

  // All threads of a SIMD group must loop together, because they shuffle. A thread that is past the
  // end reads the last position again, and gives it no weight.
  for (uint first = begin + me / SIMD * TEAMS * RUN; first < end; first += THREADS / TEAM * RUN) {
    float x[SPAN];
    float scores[RUN][HEADS];
    PMETAL_UNROLL for (uint r = 0; r < RUN; r++) {
      const uint position = metal::min(first + r * TEAMS + team, end - 1);
      Stored::read(keys, key_scales, key_biases, origin + position * SIZE, x);
      PMETAL_UNROLL for (uint h = 0; h < HEADS; h++) {
        float score = 0.0f;
        PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) {
          score = metal::fma(state.query[h][i], x[i], score);
        }
        PMETAL_UNROLL for (uint gap = 1; gap < TEAM; gap *= 2) {
          score += simd_shuffle_xor(score, ushort(gap));
        }
        scores[r][h] = score;
      }
    }

    PMETAL_UNROLL for (uint h = 0; h < HEADS; h++) {
      float higher = state.peak[h];
      PMETAL_UNROLL for (uint r = 0; r < RUN; r++) higher = metal::max(higher, scores[r][h]);
      const float shrink = metal::fast::exp2(state.peak[h] - higher);
      state.peak[h] = higher;
      state.mass[h] *= shrink;
      PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) state.sum[h][i] *= shrink;
    }

    PMETAL_UNROLL for (uint r = 0; r < RUN; r++) {
      const uint position = first + r * TEAMS + team;
      const size_t at = origin + metal::min(position, end - 1) * SIZE;
      Stored::read(values, value_scales, value_biases, at, x);
      PMETAL_UNROLL for (uint h = 0; h < HEADS; h++) {
        const float distance = scores[r][h] - state.peak[h];
        const float weight = position < end ? metal::fast::exp2(distance) : 0.0f;
        state.mass[h] += weight;
        PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) {
          state.sum[h][i] = metal::fma(weight, x[i], state.sum[h][i]);
        }
      }
    }
  }
}

// Sums x over a SIMD group's teams, among the threads that have the same index within their team.
template <uint TEAM>
inline float sum_of_teams(float x) {
  PMETAL_UNROLL for (uint gap = TEAM; gap < SIMD; gap *= 2) x += simd_shuffle_xor(x, ushort(gap));
  return x;
}

}  // namespace pmetal

// ---- kernel body ----
using namespace pmetal;
constexpr uint TILES = (REPEATS + MOST_HEADS - 1) / MOST_HEADS;  // threadgroups for a KV head
constexpr uint HEADS = (REPEATS + TILES - 1) / TILES;
constexpr uint TEAM = SIZE > 128 ? 32 : SIZE > 64 ? 16 : SIZE > 32 ? 8 : 4;
constexpr uint SIMDS = THREADS / SIMD;

// The queries of one prompt are adjacent in the grid, so their prefix stays in the GPU's cache.
const uint query = threadgroup_position_in_grid.y;
const uint kv_head = threadgroup_position_in_grid.z / TILES;
const uint first_repeat = threadgroup_position_in_grid.z % TILES * HEADS;
const uint kv_heads = prefix_keys_shape[1];
const size_t first_head = (size_t(query) * kv_heads + kv_head) * REPEATS + first_repeat;
const uint me = thread_index_in_threadgroup;
const bool has_span = me % TEAM * SPAN < SIZE;  // a team has spare threads if SIZE is 80, say
const uint span = has_span ? me % TEAM * SPAN : 0;

ThreadState<HEADS> state;
PMETAL_UNROLL for (uint h = 0; h < HEADS; h++) {
  const bool is_real = has_span && first_repeat + h < REPEATS;
  state.peak[h] = LOWEST;
  state.mass[h] = 0.0f;
  PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) {
    const float element = is_real ? float(queries[(first_head + h) * SIZE + span + i]) : 0.0f;
    state.query[h][i] = element * (scale * M_LOG2E_F);  // scores in base 2, for exp2
    state.sum[h][i] = 0.0f;
  }
}

const uint before = prefix_table[2 * query + 1];
const uint own = suffix_table[2 * query + 1];
const uint hidden = window > 0 && before + own > window ? before + own - window : 0;
const size_t prefix_row = size_t(prefix_table[2 * query]) * kv_heads + kv_head;
const size_t suffix_row = size_t(suffix_table[2 * query]) * kv_heads + kv_head;
attend<Format<PREFIX_BITS, PREFIX_GROUP>, SIZE, TEAM>(
    state, me, prefix_row * prefix_keys_shape[2] * SIZE + span, hidden, before,
    prefix_keys, prefix_keys_scales, prefix_keys_biases,
    prefix_values, prefix_values_scales, prefix_values_biases);
attend<Format<SUFFIX_BITS, SUFFIX_GROUP>, SIZE, TEAM>(
    state, me, suffix_row * suffix_keys_shape[2] * SIZE + span,
    hidden > before ? hidden - before : 0, own,
    suffix_keys, suffix_keys_scales, suffix_keys_biases,
    suffix_values, suffix_values_scales, suffix_values_biases);

// The teams are merged one head at a time, in at most 8 KB of threadgroup memory. Merging all heads
// at once would exceed Metal's 32 KB.
threadgroup float peaks[SIMDS];
threadgroup float masses[SIMDS];
threadgroup float sums[SIMDS][SIZE];

PMETAL_UNROLL for (uint h = 0; h < HEADS; h++) {
  const float simd_peak = simd_max(state.peak[h]);
  const float shrink = metal::fast::exp2(state.peak[h] - simd_peak);
  // All threads have finished reading the previous head.
  if (h > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
  post(peaks, simd_peak, me);
  post(masses, sum_of_teams<TEAM>(shrink * state.mass[h]), me);
  PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) {
    const float sum = sum_of_teams<TEAM>(shrink * state.sum[h][i]);
    if (has_span && me % SIMD < TEAM) sums[me / SIMD][span + i] = sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (me < SIZE && first_repeat + h < REPEATS) {
    float peak = LOWEST;
    PMETAL_UNROLL for (uint s = 0; s < SIMDS; s++) peak = metal::max(peak, peaks[s]);
    float mass = 0.0f;
    float sum = 0.0f;
    PMETAL_UNROLL for (uint s = 0; s < SIMDS; s++) {
      const float weight = metal::fast::exp2(peaks[s] - peak);
      mass += weight * masses[s];
      sum += weight * sums[s][me];
    }
    mixed[(first_head + h) * SIZE + me] = T(sum / mass);
  }
}
