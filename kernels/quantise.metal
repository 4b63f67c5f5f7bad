// Quantises new keys and values, and lays them out as the paged KV cache stores them.
//
// One thread handles GROUP elements. It chooses their scale and bias as mx.quantize does: the
// extreme that is further from zero is stored exactly, and so is zero.
//
//   in:  keys and values [n, kv heads, SIZE] T
//   out: records [n, 2, kv heads, width] uint: the codes, then each group's scale and bias as T

namespace pmetal {

template <typename T>
struct Factors {
  static void write(device uint* words, uint group, float scale, float bias) {
    words[group] = uint(as_type<ushort>(T(scale))) | (uint(as_type<ushort>(T(bias))) << 16);
  }
};

template <>
struct Factors<float> {
  static void write(device uint* words, uint group, float scale, float bias) {
    words[2 * group] = as_type<uint>(scale);
    words[2 * group + 1] = as_type<uint>(bias);
  }
};

}  // namespace pmetal

// ---- kernel body ----
using namespace pmetal;
constexpr uint GROUPS = SIZE / GROUP;
constexpr uint PER_WORD = 32 / BITS;
constexpr uint WIDTH = SIZE / PER_WORD + GROUPS * uint(sizeof(T)) / 2;
constexpr float STEPS = float((1 << BITS) - 1);

const uint kv_heads = keys_shape[1];
const uint number = threadgroup_position_in_grid.y * SIMD + thread_index_in_threadgroup;
const uint record = number / GROUPS;
const uint group = number % GROUPS;
const uint token = record / (2 * kv_heads);
if (token >= uint(keys_shape[0])) return;
const size_t origin = (size_t(token) * kv_heads + record % kv_heads) * SIZE + group * GROUP;
const auto x = (record / kv_heads % 2 == 0 ? keys : values) + origin;

float low = float(x[0]);
float high = low;
for (uint i = 1; i < GROUP; i++) {
  low = metal::min(low, float(x[i]));
  high = metal::max(high, float(x[i]));
}
const bool from_low = metal::abs(low) > metal::abs(high);
const float edge = from_low ? low : high;
const float step = metal::max((high - low) / STEPS, 1e-7f) * (from_low ? 1.0f : -1.0f);
const float steps_to_edge = metal::round(edge / step);
const float scale = steps_to_edge == 0.0f ? step : edge / steps_to_edge;
const float bias = steps_to_edge == 0.0f ? 0.0f : edge;

const auto words = records + size_t(record) * WIDTH;
for (uint w = 0; w < GROUP / PER_WORD; w++) {
  uint word = 0;
  PMETAL_UNROLL for (uint i = 0; i < PER_WORD; i++) {
    const float code = metal::round((float(x[w * PER_WORD + i]) - bias) / scale);
    word |= uint(metal::min(metal::max(code, 0.0f), STEPS)) << (i * BITS);
  }
  words[group * (GROUP / PER_WORD) + w] = word;
}
Factors<T>::write(words + SIZE / PER_WORD, group, scale, bias);
