// The only kernel source that knows which of three builds it is in: bisheng, the simulator or the type check.
#pragma once

// PTO uses these two without including them.
#include <stddef.h>
#include <stdint.h>

#include <pto/pto-inst.hpp>

#include "sfa_kernels.h"

#if defined(__CPU_SIM)

// Defines the macros below so that every access to the unified buffer (UB) is checked.
#include "simulator.h"
#define SFA_VECTOR_CODE

#else

#if defined(__COSTMODEL)
// The type check instantiates the A2/A3 templates over stubs. Its header list lacks this instruction.
#include <pto/npu/a2a3/TExpandS.hpp>
#define SFA_VECTOR_CODE
#define SFA_TARGET "type check"
#define SFA_CORE() 0
#define SFA_LAUNCH_AND_RETURN(kernel, stream, cores, args) return kernel(args, cores), SFA_KERNELS_OK
#else
// bisheng compiles the file twice; the host pass sees only empty kernels and their launchers.
// The build recipe defines SFA_TARGET.
#if defined(__DAV_VEC__) || defined(__DAV_C220_VEC__)
#define SFA_VECTOR_CODE
#endif
#define SFA_CORE() get_block_idx()
#define SFA_LAUNCH_AND_RETURN(kernel, stream, cores, args) \
    do {                                                   \
        kernel<<<cores, nullptr, stream>>>(args, cores);   \
        return SFA_KERNELS_OK;                             \
    } while (0)
#endif

// Work issued later on pipe `to` waits for all that pipe `from` has been given.
#define SFA_HANDOFF(from, to)           \
    do {                                \
        set_flag(from, to, EVENT_ID0);  \
        wait_flag(from, to, EVENT_ID0); \
    } while (0)
// Vector instructions overlap each other unless this separates them.
#define SFA_VECTOR_BARRIER() pipe_barrier(PIPE_V)
#define SFA_GET(tile, index) (tile).GetValue(index)
#define SFA_SET(tile, index, value) (tile).SetValue(index, value)

// Packs the 32-bit entries of `from` whose bit in `mask` is set to the front of `to`, in order. PTO has this
// instruction only inside a TGATHER that rebuilds an index ramp on the scalar unit with each call.
#define SFA_COMPACT(to, from, mask)                                                     \
    do {                                                                                \
        set_mask_count();                                                               \
        set_vector_mask(0, (from).GetValidCol());                                       \
        vreducev2((__ubuf__ uint32_t *)(to).data(), (__ubuf__ uint32_t *)(from).data(), \
                  (__ubuf__ uint32_t *)(mask).data(), 1, 1, 0, 8, 0);                   \
        set_mask_norm();                                                                \
        set_vector_mask(-1, -1);                                                        \
    } while (0)
// How many entries the last SFA_COMPACT kept. The scalar unit must have waited for it.
#define SFA_COMPACTED() int(get_rsvd_cnt())

#endif

// A vector instruction that must finish before the next one starts.
#define SFA_STEP(instruction) \
    do {                      \
        instruction;          \
        SFA_VECTOR_BARRIER(); \
    } while (0)

#ifdef SFA_VECTOR_CODE
// An earlier kernel may have left the vector mask in any state.
#define SFA_KERNEL(name, Args, body)                       \
    __global__ AICORE void name(Args args, uint32_t cores) \
    {                                                      \
        set_mask_norm();                                   \
        set_vector_mask(-1, -1);                           \
        body(args, SFA_CORE(), cores);                     \
    }
#else
#define SFA_KERNEL(name, Args, body) \
    __global__ AICORE void name(Args, uint32_t) {}
#endif
