// Runs a kernel's threads as fibers, and watches each of their memory accesses.
//
// A kernel is compiled with -fsanitize=thread only for the calls that this puts before every load
// and store. They are answered here, so a race is found by rule and not by a lucky schedule, and a
// stray access is stopped before it happens.
#undef _FORTIFY_SOURCE  // which forbids a longjmp to another stack
#include "machine.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace machine {
using Kernel = void (*)(char* const* buffers, const Thread& thread);
constexpr unsigned SIMD = 32, MOST_THREADS = 1024, STACK = 32 << 10, MOST_SHARED = 32 << 10;
constexpr unsigned SEVERAL = ~0u;
constexpr size_t MOAT = 4096;  // around each region, so that an overrun lands in no other

// The last write to a pair of bytes, and the reads. Time advances at each barrier.
struct History { unsigned writer, written, reader, read; };
struct Region {
  const char* name;
  char* data;
  size_t bytes;
  History* history;  // null for an input
};
enum Wait { AT_SIMD_OPERATION, AT_BARRIER, FINISHED };
struct Fiber {
  Thread thread;
  jmp_buf place;
  bool started;
  Wait wait;
  int line;
  unsigned word;
};

alignas(16) static char stacks[MOST_THREADS][STACK];
static Fiber fibers[MOST_THREADS], *running;
static jmp_buf scheduler, failure;
static Kernel kernel;
static char* buffers[32];
static Region regions[64];
static unsigned buffer_count, region_count, now, group_start, words[SIMD];
static bool barrier_orders;
static char message[256];

[[noreturn]] static void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  _longjmp(failure, 1);
}

static Region& add_region(const char* name, size_t bytes, bool writable) {
  char* data = (char*)malloc(bytes + 2 * MOAT) + MOAT;
  History* history = writable ? (History*)calloc(bytes / 2 + 1, sizeof(History)) : nullptr;
  return regions[region_count++] = {name, data, bytes, history};
}

static void check_order(const Region& region, History& past, bool writes) {
  const unsigned me = running->thread.index;
  const bool is_output = &region < regions + buffer_count;
  const bool fresh = is_output ? past.written == 0 : past.written < group_start;
  if (fresh && !writes) fail("`%s` is read before it is written", region.name);
  const bool other_group = is_output && !fresh && past.written < group_start;
  const bool other_write = !fresh && (is_output || past.written == now) && past.writer != me;
  if (other_group || other_write || (writes && past.read == now && past.reader != me))
    fail("race on `%s`: two threads use one element with no barrier between", region.name);
  if (writes) {
    past.writer = me, past.written = now;
  } else {
    past.reader = past.read == now && past.reader != me ? SEVERAL : me, past.read = now;
  }
}

static void check_access(const char* at, size_t bytes, bool writes) {
  if (size_t(at - stacks[0]) < sizeof stacks) return;
  if (size_t(at - (char*)words) < sizeof words) return;
  if (size_t(at - (char*)&running->thread) < sizeof(Thread)) return;
  if (size_t(at - (char*)buffers) < sizeof buffers) return;
  for (unsigned i = 0; i < region_count; i++) {
    const Region& region = regions[i];
    if (size_t(at - region.data + MOAT) >= region.bytes + 2 * MOAT) continue;
    if (at < region.data || at + bytes > region.data + region.bytes)
      fail("out of bounds: byte %ld of `%s`", long(at - region.data), region.name);
    if (!region.history && writes) fail("the input `%s` is written", region.name);
    for (size_t b = 0; region.history && b < bytes; b += 2)
      check_order(region, region.history[(at - region.data + b) / 2], writes);
    return;
  }
  fail("out of bounds: far from any buffer");
}

static void wait(Wait why, int line) {
  running->wait = why, running->line = line;
  if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}
unsigned lane() { return running->thread.index % SIMD; }
void barrier(bool orders, int line) {
  barrier_orders = orders;
  wait(AT_BARRIER, line);
}
const unsigned* exchange(unsigned word, int line) {
  running->word = word;
  wait(AT_SIMD_OPERATION, line);
  return words;
}
void* threadgroup_memory(const char* name, unsigned long bytes) {
  size_t total = bytes;
  for (unsigned i = buffer_count; i < region_count; total += regions[i++].bytes)
    if (regions[i].name == name) return regions[i].data;
  if (total > MOST_SHARED) fail("%zu bytes of threadgroup memory, over Metal's 32 KB", total);
  return add_region(name, bytes, true).data;
}

// A fiber outlives its thread, since making one takes a system call and a longjmp does not.
static void serve() {
  for (;; wait(FINISHED, 0)) kernel(buffers, running->thread);
}

static void resume(Fiber& fiber) {
  running = &fiber;
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[&fiber - fibers];
  context.uc_stack.ss_size = STACK;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

static Wait common_wait(const Fiber* first, unsigned count) {
  for (const Fiber* other = first; other < first + count; other++)
    if (other->wait != first->wait || other->line != first->line)
      fail("threads diverge at the barrier or SIMD operation on line %d",
           other->line > first->line ? other->line : first->line);
  return first->wait;
}

static void run_threadgroup(unsigned threads, unsigned y, unsigned z) {
  group_start = ++now;
  for (unsigned i = 0; i < threads; i++) fibers[i].thread = {i, {0, y, z}};
  for (;; now += barrier_orders) {
    for (Fiber* simd = fibers; simd < fibers + threads; simd += SIMD) {
      do {
        for (unsigned i = 0; i < SIMD; i++) resume(simd[i]);
        for (unsigned i = 0; i < SIMD; i++) words[i] = simd[i].word;
      } while (common_wait(simd, SIMD) == AT_SIMD_OPERATION);
    }
    if (common_wait(fibers, threads) == FINISHED) return;
  }
}

static void check_written(const Region& output) {
  size_t written = 0;
  for (size_t i = 0; i < output.bytes / 2; i++) written += output.history[i].written != 0;
  if (written && written < output.bytes / 2) fail("part of `%s` is never written", output.name);
  if (!written) memset(output.data, 0xFF, output.bytes);  // NaN, for whoever relies on it
}

// Returns null, or what went wrong. The buffers from `first_output` on are copied back.
extern "C" const char* run(Kernel function, unsigned threads, unsigned height, unsigned depth,
                           unsigned count, unsigned first_output, const char* const* names,
                           char* const* data, const size_t* bytes) {
  kernel = function, buffer_count = count, region_count = now = 0, message[0] = 0;
  for (unsigned i = 0; i < count; i++) {
    buffers[i] = add_region(names[i], bytes[i], i >= first_output).data;
    memcpy(buffers[i], data[i], bytes[i]);
  }
  if (_setjmp(failure)) {
    for (Fiber& fiber : fibers) fiber.started = false;  // they stopped in the middle of the kernel
  } else {
    for (unsigned z = 0; z < depth; z++)
      for (unsigned y = 0; y < height; y++) run_threadgroup(threads, y, z);
    for (unsigned i = first_output; i < count; i++) {
      check_written(regions[i]);
      memcpy(data[i], buffers[i], bytes[i]);
    }
  }
  for (unsigned i = 0; i < region_count; i++) {
    free(regions[i].data - MOAT);
    free(regions[i].history);
  }
  return message[0] ? message : nullptr;
}

// What the compiler's instrumentation calls.
#define WATCH(bytes)                                                           \
  extern "C" void __tsan_read##bytes(char* at) { check_access(at, bytes, false); } \
  extern "C" void __tsan_write##bytes(char* at) { check_access(at, bytes, true); }
WATCH(1) WATCH(2) WATCH(4) WATCH(8) WATCH(16)
extern "C" void __tsan_read_range(char* at, size_t bytes) { check_access(at, bytes, false); }
extern "C" void __tsan_write_range(char* at, size_t bytes) { check_access(at, bytes, true); }
extern "C" void __tsan_init() {}
extern "C" void __ubsan_handle_out_of_bounds(void*, size_t index) {
  fail("out of bounds: index %ld of an array", long(index));
}
extern "C" void __ubsan_handle_shift_out_of_bounds(void*, size_t, size_t by) {
  fail("a shift by %ld bits", long(by));
}
}  // namespace machine
