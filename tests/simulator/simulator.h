// The simulator's half of kernels/port.h: runs the cores in turn, with every UB access going past the pipe
// checker and the counters.
//
// ASCEND_SFA_DROP_SYNC=file:line leaves out the synchronisation on that line, to test the checker.
// ASCEND_SFA_SIMULATOR_LOG names a file that gets each kernel's name when a process first runs it.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <source_location>
#include <string>

#include "counts.h"
#include "pipe_checker.h"

namespace simulator {

// A launcher's status after a race, beside those of sfa_kernels.h.
constexpr int32_t kPipeFault = 2;

// Where hardware leaves junk. As a position or a score, it would beat the real ones.
constexpr int kJunkByte = 0x7F;

using Site = std::source_location;

struct Core {
    uint32_t index = 0;
    PipeChecker checker;
    Site fault_site;
    const char *ub = pto::NPUMemoryModel::Instance().GetUBBase();
    SimulatorCounts counts{};
    // The number of the last load that was counted as overlapped.
    uint64_t last_overlapped = 0;
    // The last compaction's number on the vector pipe, and how many entries it kept.
    uint64_t compaction = 0;
    int compacted = 0;

    size_t offset(const void *address) const { return static_cast<const char *>(address) - ub; }

    void issue(int pipe, Site site)
    {
        if (!checker.fault) fault_site = site;
        checker.issue(pipe);
        counts.scalar_accesses += pipe == PIPE_S;
        counts.loads += pipe == PIPE_MTE2;
        counts.vector_instructions += pipe == PIPE_V;
        if (pipe == PIPE_V || pipe == PIPE_MTE3) count_loads_in_flight(pipe);
    }

    void count_loads_in_flight(int observer)
    {
        const uint64_t settled = std::max(
            {last_overlapped, checker.finished(PIPE_MTE2, observer), checker.finished(PIPE_MTE2, PIPE_S)});
        if (settled == checker.issued(PIPE_MTE2)) return;
        counts.overlapped_loads += checker.issued(PIPE_MTE2) - settled;
        last_overlapped = checker.issued(PIPE_MTE2);
    }

    template <class Tile> void access(int pipe, Tile &tile, void (PipeChecker::*kind)(int, size_t, size_t))
    {
        if (offset(tile.data()) % PipeChecker::kUnitBytes) checker.report("a tile starts within a unit");
        if (tile.GetValidRow() > Tile::Rows || tile.GetValidCol() > Tile::Cols || tile.GetValidCol() == 0)
            checker.report("a tile's valid size is 0 or past its capacity");
        for (size_t row = 0; row < tile.GetValidRow(); ++row) {
            (checker.*kind)(pipe, offset(tile.data() + row * Tile::Cols),
                            tile.GetValidCol() * sizeof(*tile.data()));
        }
    }
};

inline Core &core()
{
    thread_local Core core;
    return core;
}

inline bool is_kept(Site site = Site::current())
{
    static const char *const dropped = std::getenv("ASCEND_SFA_DROP_SYNC");
    return !dropped || !(site.file_name() + (":" + std::to_string(site.line()))).ends_with(dropped);
}

inline void hand_off(int from, int to)
{
    ++core().counts.handoffs;
    core().checker.hand_off(from, to);
}

template <class Tile> auto get(Tile &tile, size_t index, Site site = Site::current())
{
    Core &c = core();
    c.issue(PIPE_S, site);
    c.checker.read(PIPE_S, c.offset(tile.data() + index), sizeof(*tile.data()));
    if (index >= tile.GetValidCol()) c.checker.report("a scalar read past the tile");
    return tile.GetValue(index);
}

template <class Tile>
void set(Tile &tile, size_t index, typename Tile::DType value, Site site = Site::current())
{
    Core &c = core();
    c.issue(PIPE_S, site);
    c.checker.write(PIPE_S, c.offset(tile.data() + index), sizeof value);
    if (index >= tile.GetValidCol()) c.checker.report("a scalar write past the tile");
    tile.SetValue(index, value);
}

// Records an instruction on `pipe`. Operands that are no tiles, such as scalars and device tensors, are not
// UB.
template <class Target, class... Sources>
void record(Site site, int pipe, Target &target, Sources &&...sources)
{
    const auto touch = [pipe](auto &operand, auto kind) {
        if constexpr (pto::is_tile_data_v<std::remove_cvref_t<decltype(operand)>>)
            core().access(pipe, operand, kind);
    };
    core().issue(pipe, site);
    (touch(sources, &PipeChecker::read), ...);
    touch(target, &PipeChecker::write);
}

// PTO's simulator clears a tile's whole capacity as it loads. Hardware writes only each row, and junk up to
// the end of the row's last unit.
template <class Tile, class Tensor> void load(Tile &tile, Tensor &source, Site site = Site::current())
{
    record(site, PIPE_MTE2, tile);
    thread_local std::vector<typename Tile::DType> landing(Tile::Numel);
    Tile loaded = tile;
    loaded.data() = landing.data();
    pto::TLOAD(loaded, source);
    const size_t bytes = tile.GetValidCol() * sizeof(*tile.data());
    for (size_t row = 0; row < tile.GetValidRow(); ++row) {
        char *target = reinterpret_cast<char *>(tile.data() + row * Tile::Cols);
        std::memcpy(target, loaded.data() + row * Tile::Cols, bytes);
        std::memset(target + bytes, kJunkByte, -bytes % PipeChecker::kUnitBytes);
        core().counts.loaded_bytes += bytes;
    }
}

// Our reading of an instruction that PTO's simulator lacks. It promises nothing past the kept entries.
template <class Tile, class Mask> void compact(Tile &to, Tile &from, Mask &mask, Site site = Site::current())
{
    record(site, PIPE_V, to, from, mask);
    Core &c = core();
    c.compaction = c.checker.issued(PIPE_V);
    c.compacted = 0;
    for (size_t i = 0; i < from.GetValidCol(); ++i) {
        if (mask.data()[i / 8] >> i % 8 & 1) to.data()[c.compacted++] = from.data()[i];
    }
    std::memset(to.data() + c.compacted, kJunkByte, (to.GetValidCol() - c.compacted) * sizeof(*to.data()));
}

inline int compacted(Site site = Site::current())
{
    Core &c = core();
    c.issue(PIPE_S, site);
    if (c.checker.finished(PIPE_V, PIPE_S) < c.compaction)
        c.checker.report("a count races with its compaction");
    return c.compacted;
}

template <class Tile, class Mask, class Spare>
void select(Tile &to, Mask &mask, Tile &if_set, Tile &if_clear, Spare &spare, Site site = Site::current())
{
    record(site, PIPE_V, to, mask, if_set, if_clear);
    core().access(PIPE_V, spare, &PipeChecker::write);
    pto::TSEL(to, mask, if_set, if_clear, spare);
}

template <auto kernel, class Args> int32_t launch(const char *name, uint32_t cores, const Args &args)
{
    static std::once_flag logged;
    std::call_once(logged, [name] {
        if (const char *log = std::getenv("ASCEND_SFA_SIMULATOR_LOG"))
            std::ofstream(log, std::ios::app) << name << '\n';
    });
    Core &c = core();
    c.counts = {};
    for (c.index = 0; c.index < cores; ++c.index) {
        c.checker.start_core();
        const uint64_t stores = c.checker.issued(PIPE_MTE3);
        kernel(args, cores);
        c.counts.busy_cores += c.checker.issued(PIPE_MTE3) > stores;
        if (c.checker.fault) {
            std::fprintf(stderr, "pipe checker: %s, in %s at %s:%u\n", c.checker.fault, name,
                         c.fault_site.file_name(), c.fault_site.line());
            return kPipeFault;
        }
    }
    return SFA_KERNELS_OK;
}

}  // namespace simulator

SimulatorCounts sfa_simulator_counts() { return simulator::core().counts; }

#define SFA_TARGET "simulator"
#define SFA_CORE() simulator::core().index
#define SFA_LAUNCH_AND_RETURN(kernel, stream, cores, args) \
    return (void)stream, simulator::launch<kernel>(#kernel, cores, args)
#define SFA_HANDOFF(from, to) (simulator::is_kept() ? simulator::hand_off(from, to) : void())
#define SFA_VECTOR_BARRIER() (simulator::is_kept() ? simulator::core().checker.barrier(PIPE_V) : void())
#define SFA_GET simulator::get
#define SFA_SET simulator::set
#define SFA_COMPACT simulator::compact
#define SFA_COMPACTED simulator::compacted

// Every tile instruction that the kernels use needs a line here; the suite fails on one that has none.
#define SFA_CHECKED(pipe, name, ...) \
    (simulator::record(simulator::Site::current(), pipe, __VA_ARGS__), pto::name(__VA_ARGS__))
#define TLOAD(...) simulator::load(__VA_ARGS__)
#define TSEL(...) simulator::select(__VA_ARGS__)
#define TSTORE(...) SFA_CHECKED(PIPE_MTE3, TSTORE, __VA_ARGS__)
#define TADD(...) SFA_CHECKED(PIPE_V, TADD, __VA_ARGS__)
#define TADDS(...) SFA_CHECKED(PIPE_V, TADDS, __VA_ARGS__)
#define TCMPS(...) SFA_CHECKED(PIPE_V, TCMPS, __VA_ARGS__)
#define TCVT(...) SFA_CHECKED(PIPE_V, TCVT, __VA_ARGS__)
#define TEXP(...) SFA_CHECKED(PIPE_V, TEXP, __VA_ARGS__)
#define TEXPANDS(...) SFA_CHECKED(PIPE_V, TEXPANDS, __VA_ARGS__)
#define TLOG(...) SFA_CHECKED(PIPE_V, TLOG, __VA_ARGS__)
#define TMAX(...) SFA_CHECKED(PIPE_V, TMAX, __VA_ARGS__)
#define TMAXS(...) SFA_CHECKED(PIPE_V, TMAXS, __VA_ARGS__)
#define TMINS(...) SFA_CHECKED(PIPE_V, TMINS, __VA_ARGS__)
#define TMULS(...) SFA_CHECKED(PIPE_V, TMULS, __VA_ARGS__)
#define TSUB(...) SFA_CHECKED(PIPE_V, TSUB, __VA_ARGS__)
