// Finds races on the unified buffer (UB) between the pipes of one core, which PTO's simulator runs in order.
//
// Each pipe numbers its instructions and knows, as a vector clock, how far every pipe has certainly come. A
// flag carries one pipe's knowledge to another. Only the scalar pipe finishes an instruction before it starts
// the next.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace simulator {

class PipeChecker {
  public:
    static constexpr size_t kUnitBytes = 32;

    // The first fault since `start_core`, or null.
    const char *fault = nullptr;

    // A kernel starts with idle pipes and a UB that holds nothing of use.
    void start_core()
    {
        finished_.fill(issued_);
        ++generation_;
        fault = nullptr;
    }

    void issue(int pipe) { ++issued_[pipe]; }

    // How many instructions `pipe` has been given, and how many of them `observer` knows to be finished.
    uint64_t issued(int pipe) const { return issued_[pipe]; }
    uint64_t finished(int pipe, int observer) const { return finished_[observer][pipe]; }

    void report(const char *what)
    {
        if (!fault) fault = what;
    }

    void read(int pipe, size_t offset, size_t bytes)
    {
        for (size_t i = offset / kUnitBytes; i * kUnitBytes < offset + bytes; ++i) {
            Unit &unit = units_.at(i);
            if (unit.generation != generation_) report("a read of UB that was never written");
            if (!is_ordered(pipe, unit.writer, unit.written)) report("a read races with an earlier write");
            if (unit.read[pipe] != issued_[pipe]) unit.read_before[pipe] = unit.read[pipe];
            unit.read[pipe] = issued_[pipe];
        }
    }

    void write(int pipe, size_t offset, size_t bytes)
    {
        for (size_t i = offset / kUnitBytes; i * kUnitBytes < offset + bytes; ++i) {
            Unit &unit = units_.at(i);
            if (!is_ordered(pipe, unit.writer, unit.written)) report("a write races with an earlier write");
            for (int reader = 0; reader < kPipes; ++reader) {
                if (!is_ordered(pipe, reader, unit.read[reader]) ||
                    !is_ordered(pipe, reader, unit.read_before[reader]))
                    report("a write races with an earlier read");
            }
            unit = Unit{generation_, pipe, issued_[pipe], {}, {}};
        }
    }

    void hand_off(int from, int to)
    {
        for (int pipe = 0; pipe < kPipes; ++pipe) {
            const uint64_t known = pipe == from ? issued_[from] : finished_[from][pipe];
            finished_[to][pipe] = std::max(finished_[to][pipe], known);
        }
    }

    void barrier(int pipe) { finished_[pipe][pipe] = issued_[pipe]; }

  private:
    static constexpr int kPipes = PIPE_MTE3 + 1;
    static constexpr size_t kUbBytes = 192 * 1024;
    using Clock = std::array<uint64_t, kPipes>;

    struct Unit {
        uint64_t generation = 0;
        int writer = 0;
        uint64_t written = 0;
        // Each pipe's last two readers, since the last may be the very instruction that writes in place.
        Clock read{}, read_before{};
    };

    // Whether the instruction that `pipe` is running comes after instruction `number` of `other`, or is it.
    bool is_ordered(int pipe, int other, uint64_t number) const
    {
        return number <= finished_[pipe][other] ||
               (other == pipe && (pipe == PIPE_S || number == issued_[pipe]));
    }

    uint64_t generation_ = 0;
    Clock issued_{};
    std::array<Clock, kPipes> finished_{};
    std::vector<Unit> units_ = std::vector<Unit>(kUbBytes / kUnitBytes);
};

}  // namespace simulator
