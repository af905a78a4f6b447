// What the simulator counts during a launch, summed over its cores.
#pragma once

#include <cstdint>

struct SimulatorCounts {
    // Reads and writes of single UB entries, and reads of a compaction's count.
    int64_t scalar_accesses;
    int64_t loads, loaded_bytes;
    // The loads during which a vector instruction or a store is free to run.
    int64_t overlapped_loads;
    int64_t handoffs;
    int64_t vector_instructions;
    // The cores that stored something.
    int64_t busy_cores;
};

// Those of this thread's last launch.
extern "C" SimulatorCounts sfa_simulator_counts();
