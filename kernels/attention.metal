// Decode attention over a paged KV cache, in two launches.
//
// The first splits each query's positions among several SIMD groups, so that a few long sequences
// still fill the GPU. A SIMD group takes one query, one split, and up to MOST_HEADS of the REPEATS
// heads that share a KV head. TEAM adjacent threads (a team) handle one position, with SPAN
// elements each. The second launch merges the splits' softmaxes and, with SINKS, each head's sink.
//
// A threadgroup holds the same split of adjacent queries. The sequences of a group are adjacent, so
// they read each block of their prompt together.
//
//   in:  queries [n, heads, SIZE] T, scale, cap (with CAPPED), window (0 for none), splits,
//        table [n, 2 + pages] int: the lengths of prompt and completion, then the pages of each,
//        pool0 to pool7 [tokens, 2, kv heads, width]: the cache's segments, as in kv_format.py,
//        starts [8] uint: the first page of each segment, sinks [heads] T
//   between: sums [n, heads, splits, SIZE] float, weights [n, heads, splits, 2] float (peak, mass)
//   out: mixed [n, heads, SIZE] T

namespace pmetal {

// These three are as in attention.py.
constant constexpr uint SIMDS = 8;  // an M1 allows 12 however many registers a thread needs
constant constexpr uint MOST_HEADS = 4;
constant constexpr uint PAGE = 32;
constant constexpr uint READ = 8;  // elements that are read together; a SPAN is one or two of these

// Reads one group's scale and bias, which fill one word if T has 16 bits.
template <typename T>
struct Factors {
  static void read(const device uint* words, uint group, thread float* factors) {
    const uint word = words[group];
    factors[0] = float(as_type<T>(ushort(word & 0xFFFFu)));
    factors[1] = float(as_type<T>(ushort(word >> 16)));
  }
};

template <>
struct Factors<float> {
  static void read(const device uint* words, uint group, thread float* factors) {
    factors[0] = as_type<float>(words[2 * group]);
    factors[1] = as_type<float>(words[2 * group + 1]);
  }
};

// Reads READ elements of one head's key or value, from element `at`.
template <typename T, int SIZE, int BITS, int GROUP>
struct Format {
  static void read(const device uint* words, uint at, thread float* x) {
    constexpr uint PER_WORD = 32 / BITS;
    float factors[2];
    Factors<T>::read(words + SIZE / PER_WORD, at / GROUP, factors);
    const uint low = words[at / PER_WORD] >> (at % PER_WORD * BITS);
    const uint high = PER_WORD < READ ? words[at / PER_WORD + 1] : 0u;
    PMETAL_UNROLL for (uint i = 0; i < READ; i++) {
      const uint code = ((i < PER_WORD ? low : high) >> (i % PER_WORD * BITS)) & ((1u << BITS) - 1);
      x[i] = metal::fma(float(code), factors[0], factors[1]);
    }
  }
};

template <typename T, int SIZE>
struct Format<T, SIZE, 0, 0> {
  static void read(const device T* values, uint at, thread float* x) {
    const device T* span = values + at;
    PMETAL_UNROLL for (uint i = 0; i < READ; i++) x[i] = float(span[i]);
  }
};

// One thread's state: its SPAN elements of each head's query and weighted sum of values, and each
// head's running maximum (`peak`) and softmax denominator (`mass`).
template <uint HEADS, uint SPAN>
struct ThreadState {
  float query[HEADS][SPAN];
  float sum[HEADS][SPAN];
  float peak[HEADS];
  float mass[HEADS];
};

// Attends to the RUN positions `first`, `first + TEAMS`, ... of one page. `keys` points to this
// head's key at the page's position 0, and `stride` leads to the next position's.
//
// All threads of a SIMD group must run this together, because they shuffle. A thread whose position
// is outside `begin` to `end` reads the nearest one inside, and gives it no weight.
template <typename Stored, uint TEAM, uint RUN, bool CAPPED, uint HEADS, uint SPAN, typename Word>
inline __attribute__((always_inline)) void attend(
    thread ThreadState<HEADS, SPAN>& state, const device Word* keys, uint stride, uint span,
    uint first, uint begin, uint end, float cap) {
  constexpr uint TEAMS = SIMD / TEAM;
  float x[SPAN];
  float scores[RUN][HEADS];
  PMETAL_UNROLL for (uint r = 0; r < RUN; r++) {
    const uint nearest = metal::min(metal::max(first + r * TEAMS, begin), end - 1);
    PMETAL_UNROLL for (uint i = 0; i < SPAN; i += READ) {
      Stored::read(keys + nearest % PAGE * stride, span + i, x + i);
    }
    PMETAL_UNROLL for (uint h = 0; h < HEADS; h++) {
      float score = 0.0f;
      PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) {
        score = metal::fma(state.query[h][i], x[i], score);
      }
      PMETAL_UNROLL for (uint gap = 1; gap < TEAM; gap *= 2) {
        score += simd_shuffle_xor(score, ushort(gap));
      }
      scores[r][h] = capped<CAPPED>(score, cap);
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
    const uint position = first + r * TEAMS;
    const uint nearest = metal::min(metal::max(position, begin), end - 1);
    PMETAL_UNROLL for (uint i = 0; i < SPAN; i += READ) {
      Stored::read(keys + nearest % PAGE * stride + stride / 2, span + i, x + i);
    }
    PMETAL_UNROLL for (uint h = 0; h < HEADS; h++) {
      const float distance = scores[r][h] - state.peak[h];
      const float weight = position == nearest ? metal::fast::exp2(distance) : 0.0f;
      state.mass[h] += weight;
      PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) {
        state.sum[h][i] = metal::fma(weight, x[i], state.sum[h][i]);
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
constexpr uint SPAN = SIZE > 256 ? 2 * READ : READ;
constexpr uint TILES = (REPEATS * SPAN / READ + MOST_HEADS - 1) / MOST_HEADS;  // for a KV head
constexpr uint HEADS = (REPEATS + TILES - 1) / TILES;
constexpr uint TEAM = SIZE > 128 ? 32 : SIZE > 64 ? 16 : SIZE > 32 ? 8 : 4;
constexpr uint RUN = HEADS > 2 ? 2 : 4;    // positions that a team reads for each rescaling
constexpr uint BLOCK = SIMD / TEAM * RUN;  // and that a SIMD group does; it divides PAGE

const uint lane = thread_index_in_threadgroup % SIMD;
const uint simd_number = threadgroup_position_in_grid.y * SIMDS + thread_index_in_threadgroup / SIMD;
const uint query = simd_number % uint(table_shape[0]);
const uint split = simd_number / uint(table_shape[0]);
if (split >= splits) return;

const uint kv_heads = pool0_shape[2];
const uint width = pool0_shape[3];
const uint stride = 2 * kv_heads * width;
const uint kv_head = threadgroup_position_in_grid.z / TILES;
const uint first_repeat = threadgroup_position_in_grid.z % TILES * HEADS;
const size_t first_head = (size_t(query) * kv_heads + kv_head) * REPEATS + first_repeat;
const bool has_span = lane % TEAM * SPAN < SIZE;  // a team has spare threads if SIZE is 80, say
const uint span = has_span ? lane % TEAM * SPAN : 0;

ThreadState<HEADS, SPAN> state;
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

// Positions count along the row's pages. The completion starts on a new page, after the prompt.
const auto row = table + size_t(query) * uint(table_shape[1]);
const uint before = row[0];
const uint own = row[1];
const uint own_start = (before + PAGE - 1) / PAGE * PAGE;
const uint hidden = window > 0 && before + own > window ? before + own - window : 0;

for (uint part = 0; part < 2; part++) {
  const uint begin = part == 0 ? hidden : own_start + (hidden > before ? hidden - before : 0);
  const uint end = part == 0 ? before : own_start + own;
  if (begin >= end) continue;
  // Block b belongs to split b % splits.
  const uint first_block = begin / BLOCK + (split + splits - begin / BLOCK % splits) % splits;
  for (uint first = first_block * BLOCK; first < end; first += splits * BLOCK) {
    const uint page = row[2 + first / PAGE];
    auto pool = pool0;
    uint start = 0;
    if (page >= starts[1]) {
      pool = pool1; start = starts[1];
      if (page >= starts[2]) { pool = pool2; start = starts[2]; }
      if (page >= starts[3]) { pool = pool3; start = starts[3]; }
      if (page >= starts[4]) { pool = pool4; start = starts[4]; }
      if (page >= starts[5]) { pool = pool5; start = starts[5]; }
      if (page >= starts[6]) { pool = pool6; start = starts[6]; }
      if (page >= starts[7]) { pool = pool7; start = starts[7]; }
    }
    const size_t origin = size_t(page - start) * PAGE * stride + kv_head * width;
    attend<Format<T, SIZE, BITS, GROUP>, TEAM, RUN, CAPPED>(
        state, pool + origin, stride, span, first + lane / TEAM, begin, end, cap * M_LOG2E_F);
  }
}

PMETAL_UNROLL for (uint h = 0; h < HEADS; h++) {
  const bool is_real = first_repeat + h < REPEATS;
  const size_t at = (first_head + h) * splits + split;
  const float peak = simd_max(state.peak[h]);
  const float shrink = metal::fast::exp2(state.peak[h] - peak);
  const float mass = sum_of_teams<TEAM>(shrink * state.mass[h]);
  if (is_real && lane == 0) {
    weights[2 * at] = peak;
    weights[2 * at + 1] = mass;
  }
  PMETAL_UNROLL for (uint i = 0; i < SPAN; i++) {
    const float sum = sum_of_teams<TEAM>(shrink * state.sum[h][i]);
    if (is_real && has_span && lane < TEAM) sums[at * SIZE + span + i] = sum;
  }
}

// ---- kernel body: merge ----
using namespace pmetal;
const uint me = thread_index_in_threadgroup;
if (me >= SIZE) return;
const uint splits = sums_shape[2];
const size_t head = threadgroup_position_in_grid.y;
const auto parts = weights + 2 * head * splits;

const float sink = SINKS ? float(sinks[head % uint(sums_shape[1])]) * M_LOG2E_F : LOWEST;
float peak = sink;
for (uint s = 0; s < splits; s++) peak = metal::max(peak, parts[2 * s]);
float mass = SINKS ? metal::fast::exp2(sink - peak) : 0.0f;
float sum = 0.0f;
for (uint s = 0; s < splits; s++) {
  const float weight = metal::fast::exp2(parts[2 * s] - peak);
  mass += weight * parts[2 * s + 1];
  sum += weight * sums[(head * splits + s) * SIZE + me];
}
mixed[head * SIZE + me] = T(sum / mass);
