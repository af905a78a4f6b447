//! One HCCL communicator. Everything travels as bytes, on the queue's stream.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use super::library::functions;
use super::queue::Queue;
use super::resource::{Kind, Memory, Owned};
use super::{Libraries, sys};
use crate::error::{Error, Result, ensure};
use crate::memory::View;

pub const ROOT_INFO_BYTES: usize = sys::SFA_HCCL_ROOT_INFO_BYTES as usize;
const BYTES: sys::HcclDataType = sys::HCCL_DATA_TYPE_INT8;

functions! {
    /// libhccl.so.
    Hccl {
        HcclGetRootInfo: HcclGetRootInfo_fn,
        HcclCommInitRootInfo: HcclCommInitRootInfo_fn,
        HcclCommDestroy: HcclCommDestroy_fn,
        HcclAllGather: HcclAllGather_fn,
        HcclAlltoAll: HcclAlltoAll_fn,
        HcclAlltoAllV: HcclAlltoAllV_fn,
    }
}

/// Calls an HCCL function and checks its status. The caller supplies the `unsafe`.
macro_rules! hccl {
    ($libraries:expr, $name:ident($($argument:expr),*)) => {{
        let hccl = $libraries.hccl.as_ref().map_err(Error::clone)?;
        $libraries.runtime.check(stringify!($name), (hccl.$name)($($argument),*))
    }};
}

/// # Safety
/// `comm` must be a communicator that nothing uses any more.
pub(super) unsafe fn destroy(libraries: &Libraries, comm: sys::HcclComm) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { hccl!(libraries, HcclCommDestroy(comm)) }
}

/// The queue's context must be current in every call.
pub struct Comm {
    owned: Owned,
    size: usize,
    /// Stands in for a side with no bytes, because HCCL refuses null and equal buffers.
    spare: Memory,
    /// Send counts, send offsets, receive counts and receive offsets.
    shares: [Vec<u64>; 4],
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
        let mut raw = ptr::null_mut();
        // SAFETY: the array has the layout of `HcclRootInfo`, and the last pointer is to a local.
        unsafe {
            hccl!(
                queue.libraries,
                HcclCommInitRootInfo(size as u32, info.as_ptr().cast(), index as u32, &mut raw)
            )
        }?;
        let owned = Owned::new(queue, Kind::Communicator, raw);
        Ok(Self { owned, size, spare: Memory::device(queue, 128)?, shares: Default::default() })
    }

    fn check(&self, send: View<'_>, recv: View<'_>) -> Result<&Queue> {
        for (name, view) in [("send", send), ("recv", recv)] {
            view.expect_on(name, self.owned.queue.device())?;
            ensure!(view.is_dense(), name, "must be dense");
        }
        ensure!(recv.is_writable(), "recv", "is read-only");
        Ok(&self.owned.queue)
    }

    pub fn all_gather(&self, send: View<'_>, recv: View<'_>) -> Result<()> {
        let (queue, share) = (self.check(send, recv)?, send.extent());
        ensure!(
            recv.extent() == share * self.size,
            "recv",
            "must hold {} shares of {share} bytes",
            self.size
        );
        if share == 0 {
            return Ok(());
        }
        let (send, recv, comm) = (send.address().cast(), recv.address().cast(), self.owned.raw());
        // SAFETY: the sizes were checked against the views.
        unsafe {
            hccl!(queue.libraries, HcclAllGather(send, recv, share as u64, BYTES, comm, queue.stream()))
        }
    }

    pub fn all_to_all(&self, send: View<'_>, recv: View<'_>) -> Result<()> {
        let (queue, total) = (self.check(send, recv)?, send.extent());
        let even = recv.extent() == total && total.is_multiple_of(self.size);
        ensure!(even, "recv", "must hold {} equal shares of the {total} bytes sent", self.size);
        if total == 0 {
            return Ok(());
        }
        let (send, recv, share) = (send.address().cast(), recv.address().cast(), (total / self.size) as u64);
        let (comm, stream) = (self.owned.raw(), queue.stream());
        // SAFETY: the sizes were checked against the views.
        unsafe { hccl!(queue.libraries, HcclAlltoAll(send, share, BYTES, recv, share, BYTES, comm, stream)) }
    }

    /// Each side is a buffer and its range for each member. A member with nothing to move must still call.
    pub fn uneven(
        &mut self,
        send: (View<'_>, &[Range<usize>]),
        recv: (View<'_>, &[Range<usize>]),
    ) -> Result<()> {
        self.check(send.0, recv.0)?;
        let mut buffers = [ptr::null_mut(); 2];
        for (side, (name, (view, ranges))) in [("send", send), ("recv", recv)].into_iter().enumerate() {
            let inside = ranges.len() == self.size
                && ranges.iter().all(|range| range.end <= view.extent() || range.is_empty());
            ensure!(
                inside,
                name,
                "needs {} ranges within {} bytes, got {ranges:?}",
                self.size,
                view.extent()
            );
            let (counts, offsets) = (2 * side, 2 * side + 1);
            self.shares[counts].splice(.., ranges.iter().map(|range| range.len() as u64));
            self.shares[offsets]
                .splice(.., ranges.iter().map(|range| if range.is_empty() { 0 } else { range.start as u64 }));
            let idle = ranges.iter().all(Range::is_empty);
            buffers[side] = if idle { self.spare.address().wrapping_add(64 * side) } else { view.address() };
        }
        let [send_counts, send_offsets, recv_counts, recv_offsets] =
            self.shares.each_ref().map(|list| list.as_ptr().cast());
        let ([send, recv], queue) = (buffers.map(|buffer| buffer.cast_const().cast()), &self.owned.queue);
        let (comm, stream) = (self.owned.raw(), queue.stream());
        // SAFETY: the ranges were checked against the views, and HCCL copies the lists before it returns.
        unsafe {
            hccl!(
                queue.libraries,
                HcclAlltoAllV(
                    send,
                    send_counts,
                    send_offsets,
                    BYTES,
                    recv,
                    recv_counts,
                    recv_offsets,
                    BYTES,
                    comm,
                    stream
                )
            )
        }
    }
}
