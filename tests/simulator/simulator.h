// The simulator's half of kernels/port.h: runs the cores in turn, with every UB access going past the pipe
// checker.
//
// ASCEND_SFA_DROP_SYNC=file:line leaves out the synchronisation on that line, to test the checker.
// ASCEND_SFA_SIMULATOR_LOG names a file that gets each kernel's name when a process first runs it.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <source_location>
#include <string>

#include "pipe_checker.h"

namespace simulator {

// A launcher's status after a race, beside those of sfa_kernels.h.
constexpr int32_t kPipeFault = 2;

using Site = std::source_location;

struct Core {
    uint32_t index = 0;
    PipeChecker checker;
    Site fault_site;
    const char *ub = pto::NPUMemoryModel::Instance().GetUBBase();

    size_t offset(const void *address) const { return static_cast<const char *>(address) - ub; }

    void issue(int pipe, Site site)
    {
        if (!checker.fault) fault_site = site;
        checker.issue(pipe);
    }

    template <class Tile> void access(int pipe, Tile &tile, void (PipeChecker::*kind)(int, size_t, size_t))
    {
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

template <class Tile> auto get(Tile &tile, size_t index, Site site = Site::current())
{
    Core &c = core();
    c.issue(PIPE_S, site);
    c.checker.read(PIPE_S, c.offset(tile.data() + index), sizeof(*tile.data()));
    if (index >= tile.GetValidCol()) c.checker.fault = "a scalar read past the tile";
    return tile.GetValue(index);
}

template <class Tile>
void set(Tile &tile, size_t index, typename Tile::DType value, Site site = Site::current())
{
    Core &c = core();
    c.issue(PIPE_S, site);
    c.checker.write(PIPE_S, c.offset(tile.data() + index), sizeof value);
    if (index >= tile.GetValidCol()) c.checker.fault = "a scalar write past the tile";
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

template <auto kernel, class Args> int32_t launch(const char *name, uint32_t cores, const Args &args)
{
    static std::once_flag logged;
    std::call_once(logged, [name] {
        if (const char *log = std::getenv("ASCEND_SFA_SIMULATOR_LOG"))
            std::ofstream(log, std::ios::app) << name << '\n';
    });
    Core &c = core();
    for (c.index = 0; c.index < cores; ++c.index) {
        c.checker.start_core();
        kernel(args, cores);
        if (c.checker.fault) {
            std::fprintf(stderr, "pipe checker: %s, in %s at %s:%u\n", c.checker.fault, name,
                         c.fault_site.file_name(), c.fault_site.line());
            return kPipeFault;
        }
    }
    return SFA_KERNELS_OK;
}

}  // namespace simulator

#define SFA_TARGET "simulator"
#define SFA_CORE() simulator::core().index
#define SFA_LAUNCH_AND_RETURN(kernel, stream, cores, args) \
    return (void)stream, simulator::launch<kernel>(#kernel, cores, args)
#define SFA_HANDOFF(from, to) (simulator::is_kept() ? simulator::core().checker.hand_off(from, to) : void())
#define SFA_VECTOR_BARRIER() (simulator::is_kept() ? simulator::core().checker.barrier(PIPE_V) : void())
#define SFA_GET simulator::get
#define SFA_SET simulator::set

// Every tile instruction that the kernels use needs a line here; the suite fails on one that has none.
#define SFA_CHECKED(pipe, name, ...) \
    (simulator::record(simulator::Site::current(), pipe, __VA_ARGS__), pto::name(__VA_ARGS__))
#define TLOAD(...) SFA_CHECKED(PIPE_MTE2, TLOAD, __VA_ARGS__)
#define TSTORE(...) SFA_CHECKED(PIPE_MTE3, TSTORE, __VA_ARGS__)
#define TADD(...) SFA_CHECKED(PIPE_V, TADD, __VA_ARGS__)
#define TCVT(...) SFA_CHECKED(PIPE_V, TCVT, __VA_ARGS__)
#define TEXP(...) SFA_CHECKED(PIPE_V, TEXP, __VA_ARGS__)
#define TEXPANDS(...) SFA_CHECKED(PIPE_V, TEXPANDS, __VA_ARGS__)
#define TLOG(...) SFA_CHECKED(PIPE_V, TLOG, __VA_ARGS__)
#define TMULS(...) SFA_CHECKED(PIPE_V, TMULS, __VA_ARGS__)
