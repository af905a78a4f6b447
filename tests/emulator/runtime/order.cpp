#include "order.h"

namespace emu {
namespace {

// Sorts the axes from the widest stride down, and folds into the run those that leave no gap.
void simplify(Access &access) {
    auto &axes = access.axes;
    std::sort(axes.begin(), axes.end(), [](auto &a, auto &b) { return a.stride_bytes > b.stride_bytes; });
    for (auto &axis : axes)
        if (axis.count == 0) access.bytes = 0;
    auto repeats_nothing = [](auto &axis) { return axis.count <= 1 || axis.stride_bytes == 0; };
    axes.erase(std::remove_if(axes.begin(), axes.end(), repeats_nothing), axes.end());
    for (; !axes.empty() && axes.back().stride_bytes == access.bytes; axes.pop_back())
        access.bytes *= axes.back().count;
}

// The part of an access whose first `depth` axes are fixed.
struct Part {
    const Access &whole;
    const char *address;
    size_t depth;

    bool is_run() const { return depth == whole.axes.size(); }
    const char *end() const {
        const char *last = address;
        for (size_t axis = depth; axis < whole.axes.size(); axis++)
            last += (whole.axes[axis].count - 1) * whole.axes[axis].stride_bytes;
        return last + whole.bytes;
    }
};

// Exact, since the layer interleaves tensors.
bool share_a_byte(const Part &a, const Part &b) {
    if (a.end() <= b.address || b.end() <= a.address) return false;
    if (a.is_run()) return b.is_run() || share_a_byte(b, a);
    auto [count, stride_bytes] = a.whole.axes[a.depth];
    for (int64_t index = 0; index < count; index++)
        if (share_a_byte({a.whole, a.address + index * stride_bytes, a.depth + 1}, b)) return true;
    return false;
}

bool overlap(const Access &a, const Access &b) {
    return a.bytes && b.bytes && share_a_byte({a, a.address, 0}, {b, b.address, 0});
}

const char *verb(const Access &access) { return access.written ? "writes" : "reads"; }

void expect_independent(const Work &later, const Work &earlier) {
    REQUIRE(!later.collective || !earlier.collective, INVALID_PARAMETER,
            "%s may run at the same time as %s on another stream: collectives must keep one order",
            later.name.c_str(), earlier.name.c_str());
    for (const Access &a : later.accesses)
        for (const Access &b : earlier.accesses)
            REQUIRE(!(a.written || b.written) || !overlap(a, b), INVALID_PARAMETER,
                    "a race: %s %s %s while %s %s it as %s on another stream, and no event orders them",
                    later.name.c_str(), verb(a), a.what, earlier.name.c_str(), verb(b), b.what);
}

} // namespace

Work::Work(std::string name, std::vector<Access> accesses, bool collective)
    : name(std::move(name)), accesses(std::move(accesses)), collective(collective) {
    for (Access &access : this->accesses) simplify(access);
}

Timeline::Timeline() {
    static uint64_t made;
    number = made++;
}

void Timeline::follow(const Clock &other) {
    for (auto [timeline, ticks] : other) clock[timeline] = std::max(clock[timeline], ticks);
}

uint64_t Timeline::ticks_seen_of(const Timeline &other) const {
    auto found = clock.find(other.number);
    return found == clock.end() ? 0 : found->second;
}

bool Timeline::follows(const Timeline &other) const {
    return ticks_seen_of(other) == other.ticks_seen_of(other);
}

void Timeline::add(std::shared_ptr<const Work> work, const std::vector<Timeline *> &others) {
    for (const Timeline *other : others) {
        uint64_t seen = ticks_seen_of(*other);
        for (auto at = other->unfinished.rbegin(); at != other->unfinished.rend() && at->first > seen; ++at)
            expect_independent(*work, *at->second);
    }
    tick();
    unfinished.push_back({clock[number], std::move(work)});
}

void host_has_seen(int device, const Clock &clock) {
    for (Timeline *timeline : timelines_on(device)) {
        auto seen = clock.find(timeline->number);
        auto &unfinished = timeline->unfinished;
        while (seen != clock.end() && !unfinished.empty() && unfinished.front().first <= seen->second)
            unfinished.pop_front();
    }
}

void expect_not_travelling(int device, const char *address, size_t bytes) {
    Access freed{"", address, int64_t(bytes), true};
    for (const Timeline *timeline : timelines_on(device))
        for (auto &[tick, work] : timeline->unfinished)
            for (const Access &access : work->accesses)
                REQUIRE(!work->collective || !overlap(freed, access), INVALID_PARAMETER,
                        "the memory is %s of %s, which may still travel", access.what, work->name.c_str());
}

} // namespace emu
