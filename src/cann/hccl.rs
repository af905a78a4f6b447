//! One HCCL communicator. Everything travels as bytes.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use super::library::functions;
use super::memory::Memory;
use super::overlap::Overlap;
use super::owned::Owned;
use super::queue::Queue;
use super::release::Kind;
use super::{Libraries, sys};
use crate::error::{Error, Result, ensure};
use crate::memory::View;

pub const ROOT_INFO_BYTES: usize = sys::SFA_HCCL_ROOT_INFO_BYTES as usize;
const BYTES: sys::HcclDataType = sys::HCCL_DATA_TYPE_INT8;
/// The size of each of [`Comm::spare`]'s two halves.
const SPARE_BYTES: usize = 64;

functions! {
    /// libhccl.so.
    Hccl {
        HcclGetRootInfo: HcclGetRootInfo_fn,
        HcclCommInitRootInfo: HcclCommInitRootInfo_fn,
        HcclCommDestroy: HcclCommDestroy_fn,
        HcclAllGather: HcclAllGather_fn,
        HcclAlltoAll: HcclAlltoAll_fn,
        HcclAlltoAllV: HcclAlltoAllV_fn,
        HcclBatchSendRecv: HcclBatchSendRecv_fn,
    }
}

/// Calls an HCCL function and checks its status. The caller supplies the `unsafe`.
macro_rules! hccl {
    ($libraries:expr, $name:ident($($argument:expr),*)) => {{
        let hccl = $libraries.hccl.as_ref().map_err(Error::clone)?;
        $libraries.runtime.check(stringify!($name), (hccl.$name)($($argument),*))
    }};
}

/// One side of an uneven collective: a buffer, and its range for each member.
#[derive(Clone, Copy)]
pub struct Shares<'a> {
    pub buffer: View<'a>,
    pub ranges: &'a [Range<usize>],
}

/// One side of `HcclAlltoAllV`, kept so that a call need not allocate.
#[derive(Default)]
struct Lists {
    counts: Vec<u64>,
    offsets: Vec<u64>,
}

impl Lists {
    /// Takes the ranges, and returns the address that they count from.
    fn fill(&mut self, shares: Shares<'_>, spare: *mut u8) -> *const c_void {
        self.counts.clear();
        self.offsets.clear();
        for range in shares.ranges {
            self.counts.push(range.len() as u64);
            self.offsets.push(if range.is_empty() { 0 } else { range.start as u64 });
        }
        let idle = shares.ranges.iter().all(Range::is_empty);
        if idle { spare.cast() } else { shares.buffer.address().cast() }
    }
}

/// The items of `HcclBatchSendRecv`, kept for the same reason.
#[derive(Default)]
struct Items(Vec<sys::HcclSendRecvItem>);

// SAFETY: the pointers in them are device addresses, which the host never follows.
unsafe impl Send for Items {}

/// The queue's context must be current in every call.
pub struct Comm {
    owned: Owned,
    size: usize,
    /// Stands in for a side with no bytes, because HCCL refuses null and equal buffers.
    spare: Memory,
    send_lists: Lists,
    recv_lists: Lists,
    items: Items,
}

impl Comm {
    /// What a group's first member must send to the others.
    pub fn root_info(queue: &Queue) -> Result<[u8; ROOT_INFO_BYTES]> {
        let mut info = [0; ROOT_INFO_BYTES];
        // SAFETY: the array has the layout of `HcclRootInfo`.
        unsafe { hccl!(queue.libraries, HcclGetRootInfo(info.as_mut_ptr().cast())) }.map(|()| info)
    }

    /// Blocks until every member has come, or `HCCL_CONNECT_TIMEOUT` has passed.
    pub fn connect(
        queue: &Arc<Queue>,
        info: &[u8; ROOT_INFO_BYTES],
        size: usize,
        index: usize,
    ) -> Result<Self> {
        // Now, since a first collective may come in a capture.
        queue.collective_stream()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the array has the layout of `HcclRootInfo`, and the last pointer is to a local.
        unsafe {
            hccl!(
                queue.libraries,
                HcclCommInitRootInfo(size as u32, info.as_ptr().cast(), index as u32, &mut raw)
            )
        }?;
        // SAFETY: `Owned` calls it once, when no collective is queued.
        let destroy = |libraries: &Libraries, raw| unsafe { hccl!(libraries, HcclCommDestroy(raw)) };
        Ok(Self {
            owned: Owned::new(queue, Kind::Communicator, raw, destroy),
            size,
            spare: Memory::device(queue, 2 * SPARE_BYTES)?,
            send_lists: Lists::default(),
            recv_lists: Lists::default(),
            items: Items::default(),
        })
    }

    fn check(&self, send: View<'_>, recv: View<'_>) -> Result<()> {
        for (name, view) in [("send", send), ("recv", recv)] {
            view.expect_on(name, self.owned.queue.device())?;
            ensure!(view.is_dense(), name, "must be dense");
        }
        ensure!(recv.is_writable(), "recv", "is read-only");
        Ok(())
    }

    fn check_shares(&self, send: Shares<'_>, recv: Shares<'_>) -> Result<()> {
        self.check(send.buffer, recv.buffer)?;
        for (name, Shares { buffer, ranges }) in [("send", send), ("recv", recv)] {
            let bytes = buffer.extent();
            let inside = ranges.iter().all(|range| range.end <= bytes || range.is_empty());
            ensure!(
                inside && ranges.len() == self.size,
                name,
                "needs {} ranges within {bytes} bytes, got {ranges:?}",
                self.size
            );
        }
        Ok(())
    }

    pub fn all_gather(&self, overlap: &mut Overlap, send: View<'_>, recv: View<'_>) -> Result<()> {
        self.check(send, recv)?;
        let share = send.extent();
        let size = self.size;
        ensure!(recv.extent() == share * size, "recv", "must hold {size} shares of {share} bytes");
        let source = send.address().cast();
        let target = recv.address().cast();
        let libraries = &self.owned.queue.libraries;
        let comm = self.owned.raw();
        overlap.start(recv, |stream| match share as u64 {
            0 => Ok(()),
            // SAFETY: the sizes were checked against the views.
            share => unsafe { hccl!(libraries, HcclAllGather(source, target, share, BYTES, comm, stream)) },
        })
    }

    pub fn all_to_all(&self, overlap: &mut Overlap, send: View<'_>, recv: View<'_>) -> Result<()> {
        self.check(send, recv)?;
        let total = send.extent();
        let even = recv.extent() == total && total.is_multiple_of(self.size);
        ensure!(even, "recv", "must hold {} equal shares of the {total} bytes sent", self.size);
        let source = send.address().cast();
        let target = recv.address().cast();
        let libraries = &self.owned.queue.libraries;
        let comm = self.owned.raw();
        overlap.start(recv, |stream| match (total / self.size) as u64 {
            0 => Ok(()),
            // SAFETY: the sizes were checked against the views.
            share => unsafe {
                hccl!(libraries, HcclAlltoAll(source, share, BYTES, target, share, BYTES, comm, stream))
            },
        })
    }

    /// An uneven all-to-all as one collective. A member with nothing to move must still call.
    pub fn uneven(&mut self, overlap: &mut Overlap, send: Shares<'_>, recv: Shares<'_>) -> Result<()> {
        self.check_shares(send, recv)?;
        let source = self.send_lists.fill(send, self.spare.address());
        let target = self.recv_lists.fill(recv, self.spare.address().wrapping_add(SPARE_BYTES));
        // SAFETY: the ranges were checked against the views, and HCCL copies the lists before it returns.
        overlap.start(recv.buffer, |stream| unsafe {
            hccl!(
                self.owned.queue.libraries,
                HcclAlltoAllV(
                    source,
                    self.send_lists.counts.as_ptr().cast(),
                    self.send_lists.offsets.as_ptr().cast(),
                    BYTES,
                    target,
                    self.recv_lists.counts.as_ptr().cast(),
                    self.recv_lists.offsets.as_ptr().cast(),
                    BYTES,
                    self.owned.raw(),
                    stream
                )
            )
        })
    }

    /// The same as a send and a receive for each share that is not empty.
    pub fn pairwise(&mut self, overlap: &mut Overlap, send: Shares<'_>, recv: Shares<'_>) -> Result<()> {
        self.check_shares(send, recv)?;
        let items = &mut self.items.0;
        items.clear();
        for (direction, shares) in [(sys::HCCL_SEND, send), (sys::HCCL_RECV, recv)] {
            for (member, range) in shares.ranges.iter().enumerate().filter(|(_, range)| !range.is_empty()) {
                items.push(sys::HcclSendRecvItem {
                    sendRecvType: direction,
                    buf: shares.buffer.address().wrapping_add(range.start).cast(),
                    count: range.len() as u64,
                    dataType: BYTES,
                    remoteRank: member as u32,
                });
            }
        }
        let libraries = &self.owned.queue.libraries;
        let comm = self.owned.raw();
        overlap.start(recv.buffer, |stream| match items.len() as u32 {
            0 => Ok(()),
            // SAFETY: the ranges were checked against the views, and HCCL reads the items before it returns.
            count => unsafe { hccl!(libraries, HcclBatchSendRecv(items.as_mut_ptr(), count, comm, stream)) },
        })
    }
}
