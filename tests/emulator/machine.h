// What a compiled kernel and the scheduler in machine.cpp know of each other.
#pragma once

namespace machine {
struct Thread {
  unsigned index;     // in its threadgroup
  unsigned group[3];  // the threadgroup's place in the grid
};

void barrier(bool orders_threadgroup_memory, int line);
// Waits for the other 31 threads of the SIMD group, and returns the word that each one brought.
const unsigned* exchange(unsigned word, int line);
unsigned lane();
void* threadgroup_memory(const char* name, unsigned long bytes);
}  // namespace machine
