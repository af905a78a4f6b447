// Which work of two streams may run at once, by vector clocks. Races are found when the work is queued, so they
// do not depend on the order in which the emulator happens to run it.
#pragma once

#include <deque>

#include "runtime.h"

namespace emu {

// For each timeline, by its number: how many of its ticks are known to have passed.
using Clock = std::map<uint64_t, uint64_t>;

// What one task touches.
struct Work {
    Work(std::string name, std::vector<Access> accesses, bool collective);
    std::string name;
    std::vector<Access> accesses;
    bool collective;
};

// The work of one stream, or of one stream within one capture.
class Timeline {
  public:
    Timeline();
    const Clock &now() const { return clock; }
    void tick() { clock[number]++; }
    // Orders its later work after all that `other` has seen.
    void follow(const Clock &other);
    // Whether all of `other` comes before its later work.
    bool follows(const Timeline &other) const;
    // Appends work, and refuses it if it conflicts with work of `others` that may run at the same time.
    void add(std::shared_ptr<const Work> work, const std::vector<Timeline *> &others);

  private:
    uint64_t ticks_seen_of(const Timeline &other) const;
    friend void host_has_seen(int device, const Clock &clock);
    friend void expect_not_travelling(int device, const char *address, size_t bytes);

    uint64_t number;
    Clock clock;
    // The work that the host has not seen finish, each with its tick.
    std::deque<std::pair<uint64_t, std::shared_ptr<const Work>>> unfinished;
};

// Of the device's streams, outside any capture.
std::vector<Timeline *> timelines_on(int device);
// The host has waited for this much, so whatever it queues from now on comes later.
void host_has_seen(int device, const Clock &clock);
// Refuses memory that a collective may still use.
void expect_not_travelling(int device, const char *address, size_t bytes);

} // namespace emu
