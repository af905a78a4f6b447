//! Reading and writing host memory through a view.

use super::View;
use crate::memory::layout::{Layout, MAX_AXES};
use crate::memory::{DType, Device};

impl View<'_> {
    /// Copies the last-axis row at `index` out of host memory.
    pub(crate) fn load_row(&self, index: &[usize], row: &mut [u8]) {
        self.host_bytes().load_row(index, row);
    }

    /// Overwrites the last-axis row at `index` in host memory.
    pub(crate) fn store_row(&self, index: &[usize], row: &[u8]) {
        assert!(self.device == Device::Host && self.writable && row.len() == self.layout.row_bytes());
        let (start, (piece, step)) = (self.layout.row_offset(index), self.layout.row_pieces());
        for (i, bytes) in row.chunks_exact(piece).enumerate() {
            // SAFETY: the row is in bounds and writable. Slices of a view exist only inside `read`, where no view does.
            unsafe {
                std::ptr::copy_nonoverlapping(bytes.as_ptr(), self.address.add(start + i * step), piece)
            }
        }
    }

    /// Overwrites this host view with another of the same type and shape.
    pub(crate) fn copy_from(&self, source: &View<'_>) {
        assert!(self.device == Device::Host && source.device == Device::Host && self.writable);
        assert!(self.dtype() == source.dtype() && self.shape() == source.shape());
        let size = self.dtype().size();
        let mut shape = self.layout.shape;
        let to = self.layout.strides;
        let from = source.layout.strides;
        // Trailing axes that are dense on both sides move as one piece.
        let mut piece = 1;
        for axis in (0..MAX_AXES).rev() {
            if shape[axis] != 1 && (to[axis] != piece || from[axis] != piece) {
                break;
            }
            piece *= std::mem::replace(&mut shape[axis], 1);
        }
        let offset = |index: [usize; MAX_AXES], strides: [usize; MAX_AXES]| {
            index.iter().zip(strides).map(|(i, stride)| i * stride).sum::<usize>() * size
        };
        let pieces = if piece == 0 { 0 } else { shape.iter().product() };
        let mut index = [0; MAX_AXES];
        for _ in 0..pieces {
            // SAFETY: both pieces are in bounds, and `copy` allows them to overlap.
            unsafe {
                std::ptr::copy(
                    source.address.add(offset(index, from)),
                    self.address.add(offset(index, to)),
                    piece * size,
                );
            }
            for (i, n) in index.iter_mut().zip(shape).rev() {
                *i = if *i + 1 < n { *i + 1 } else { 0 };
                if *i > 0 {
                    break;
                }
            }
        }
    }

    /// Lends host views to `work` as slices that other threads may share.
    ///
    /// `work` is `Send`, so it cannot hold a view, and nothing can write while the slices live.
    pub(crate) fn read<const N: usize, T>(
        views: [View<'_>; N],
        work: impl FnOnce([HostBytes<'_>; N]) -> T + Send,
    ) -> T {
        work(views.each_ref().map(View::host_bytes))
    }

    fn host_bytes(&self) -> HostBytes<'_> {
        assert!(self.device == Device::Host);
        let bytes = match self.extent() {
            0 => &[],
            // SAFETY: the extent is valid host memory, and both callers drop the slice before any write.
            len => unsafe { std::slice::from_raw_parts(self.address, len) },
        };
        HostBytes { bytes, layout: self.layout }
    }
}

/// A host view's memory, frozen for reading.
#[derive(Clone, Copy)]
pub(crate) struct HostBytes<'a> {
    bytes: &'a [u8],
    layout: Layout,
}

impl<'a> HostBytes<'a> {
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    pub fn dim(&self, axis: usize) -> usize {
        self.layout.shape[axis]
    }

    /// The bytes from the first element to the end of the last, and each axis's stride in bytes.
    #[inline]
    pub fn raw(&self) -> (&'a [u8], [usize; MAX_AXES]) {
        (self.bytes, self.layout.strides.map(|stride| stride.wrapping_mul(self.dtype().size())))
    }

    /// The last-axis row at `index`, if its elements are adjacent.
    #[inline]
    pub fn dense_row(&self, index: &[usize]) -> Option<&'a [u8]> {
        let start = self.layout.row_offset(index);
        let len = self.layout.row_bytes();
        if len == 0 {
            Some(&[])
        } else {
            (self.layout.row_pieces().0 == len).then(|| &self.bytes[start..][..len])
        }
    }

    /// Copies the last-axis row at `index`.
    pub fn load_row(&self, index: &[usize], row: &mut [u8]) {
        assert!(row.len() == self.layout.row_bytes());
        let (start, (piece, step)) = (self.layout.row_offset(index), self.layout.row_pieces());
        for (i, bytes) in row.chunks_exact_mut(piece).enumerate() {
            bytes.copy_from_slice(&self.bytes[start + i * step..][..piece]);
        }
    }
}
