//! CANN's utility operators, with PyTorch's meaning. The output comes first.
//!
//! Unless a method says otherwise it takes strided views, each of which costs the operator one more kernel and
//! a dense copy in its workspace. docs/npu.md has the evidence for each rule here.

use std::ops::Range;

use super::call::{Absent, Operator, launch};
use super::job::Job;
use super::library::{Library, missing};
use super::sys;
use super::tensor::{Scalar, Tensor};
use crate::error::Result;

/// The most that one launch of a copy, gather or scatter moves through the operator's workspace.
pub const PIECE_BYTES: usize = 32 << 20;
/// The AI cores write a view with several levels of gaps only in runs of this many elements. Shorter ones
/// fall to the AI CPU.
const SHORTEST_RUN: usize = 32;
/// More launches than this take longer than the AI CPU.
const MOST_SLICES: usize = 16;

macro_rules! operators {
    ($($field:ident: $name:literal as $binding:ident,)+) => {
        pub struct Utility {
            $($field: Operator<sys::$binding>,)+
        }

        impl Utility {
            pub(super) fn load(libraries: &[&Library]) -> Result<Self> {
                Ok(Self {
                    $($field: libraries
                        .iter()
                        // SAFETY: the binding is the declaration of this name.
                        .find_map(|library| unsafe { Operator::load(library, $name) })
                        .ok_or_else(|| missing($name, libraries))?,)+
                })
            }
        }
    };
}

operators! {
    copy: "aclnnInplaceCopy" as aclnnInplaceCopyGetWorkspaceSize_fn,
    fill: "aclnnInplaceFillScalar" as aclnnInplaceFillScalarGetWorkspaceSize_fn,
    index_select: "aclnnIndexSelect" as aclnnIndexSelectGetWorkspaceSize_fn,
    scatter: "aclnnScatterNdUpdate" as aclnnScatterNdUpdateGetWorkspaceSize_fn,
    scatter_pages: "aclnnScatterPaKvCache" as aclnnScatterPaKvCacheGetWorkspaceSize_fn,
    quantize: "aclnnDynamicQuant" as aclnnDynamicQuantGetWorkspaceSize_fn,
    add: "aclnnAdd" as aclnnAddGetWorkspaceSize_fn,
    multiply: "aclnnMuls" as aclnnMulsGetWorkspaceSize_fn,
    multiply_tensors: "aclnnMul" as aclnnMulGetWorkspaceSize_fn,
    floor_divide: "aclnnFloorDivides" as aclnnFloorDividesGetWorkspaceSize_fn,
    at_most: "aclnnLeScalar" as aclnnLeScalarGetWorkspaceSize_fn,
    differs: "aclnnNeScalar" as aclnnNeScalarGetWorkspaceSize_fn,
    masked_fill: "aclnnInplaceMaskedFillScalar" as aclnnInplaceMaskedFillScalarGetWorkspaceSize_fn,
    log: "aclnnLog" as aclnnLogGetWorkspaceSize_fn,
    softmax: "aclnnSoftmax" as aclnnSoftmaxGetWorkspaceSize_fn,
    nan_to_num: "aclnnNanToNum" as aclnnNanToNumGetWorkspaceSize_fn,
    sort: "aclnnSort" as aclnnSortGetWorkspaceSize_fn,
    gather: "aclnnGather" as aclnnGatherGetWorkspaceSize_fn,
    attention_update: "aclnnAttentionUpdate" as aclnnAttentionUpdateGetWorkspaceSize_fn,
}

/// `0..len` in ranges of `step`.
pub fn ranges(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(step).map(move |start| start..len.min(start.saturating_add(step)))
}

/// How many indices of `axis` make a piece.
fn piece_len(tensor: &Tensor, axis: usize) -> usize {
    (PIECE_BYTES / tensor.narrow(axis, 0..1).byte_len()).max(1)
}

/// The axis and the step by which to cut a copy, if one launch would be too large or fall to the AI CPU.
fn cut(target: &Tensor) -> Option<(usize, usize)> {
    let outermost = target.shape().iter().position(|&len| len > 1)?;
    if target.byte_len() > PIECE_BYTES {
        return Some((outermost, piece_len(target, outermost)));
    }
    let stays_on_cores = |view: &Tensor| matches!(view.gaps(), (..=1, _) | (..=3, SHORTEST_RUN..));
    if stays_on_cores(target) {
        return None;
    }
    let helps = |&axis: &usize| target.dim(axis) <= MOST_SLICES && stays_on_cores(&target.narrow(axis, 0..1));
    (0..target.shape().len()).filter(helps).min_by_key(|&axis| target.dim(axis)).map(|axis| (axis, 1))
}

impl<'a> Job<'a> {
    fn utility(&self) -> &'a Utility {
        &self.libraries().utility
    }

    /// Converts the type, and repeats the source's axes of size 1.
    pub fn copy(&mut self, target: Tensor, source: Tensor) -> Result<()> {
        if target.is_empty() {
            return Ok(());
        }
        // A target whose axes are out of order would fall to the AI CPU.
        let source = source.in_order_of(&target);
        let target = target.in_order_of(&target);
        let alike = target.dtype() == source.dtype() && target.shape() == source.shape();
        if alike && target.is_dense() && source.is_dense() {
            let kind = sys::ACL_MEMCPY_DEVICE_TO_DEVICE;
            // SAFETY: both ranges are exactly the tensors'.
            return unsafe {
                self.queue.copy_bytes(target.address(), source.address(), target.byte_len(), kind)
            };
        }
        let Some((axis, step)) = cut(&target) else {
            return launch!(self, &self.utility().copy, target, source);
        };
        ranges(target.dim(axis), step).try_for_each(|range| {
            let part = if source.dim(axis) == 1 { source } else { source.narrow(axis, range.clone()) };
            self.copy(target.narrow(axis, range), part)
        })
    }

    /// Sets every element of a dense tensor. The runtime's memset would fill host memory and copy that over.
    pub fn fill(&mut self, target: Tensor, value: Scalar) -> Result<()> {
        assert!(target.is_dense(), "{target:?}");
        launch!(self, &self.utility().fill, target, value)
    }

    /// `target[i] = source[index[i]]`, from a dense source.
    pub fn gather_rows(&mut self, target: Tensor, source: Tensor, index: Tensor) -> Result<()> {
        assert!(source.is_dense(), "{source:?}");
        let step = if target.is_dense() { usize::MAX } else { piece_len(&target, 0) };
        ranges(target.dim(0), step).try_for_each(|rows| {
            let index = index.narrow(0, rows.clone());
            launch!(self, &self.utility().index_select, source, 0, index, target.narrow(0, rows))
        })
    }

    /// `target[index[i]] = source[i]`. The operator fails on a target with gaps inside its rows.
    pub fn scatter_rows(&mut self, target: Tensor, source: Tensor, index: Tensor) -> Result<()> {
        assert!(target.has_dense_items(), "{target:?}");
        let step = if source.is_dense() { usize::MAX } else { piece_len(&source, 0) };
        ranges(source.dim(0), step).try_for_each(|rows| {
            let index = index.narrow(0, rows.clone()).insert_axis(1);
            launch!(self, &self.utility().scatter, target, index, source.narrow(0, rows))
        })
    }

    /// Writes two `(pages [P,B,W], rows [T,W])` of one type. Negative slots are skipped, but `T` is at most
    /// `P * B` all the same. The kernel silently ignores every stride except that of the pages.
    pub fn scatter_pages(&mut self, planes: [(Tensor, Tensor); 2], slots: Tensor) -> Result<()> {
        assert!(planes.iter().all(|(pages, rows)| pages.has_dense_items() && rows.is_dense()), "{planes:?}");
        let [(key_pages, keys), (value_pages, values)] =
            planes.map(|(pages, rows)| (pages.insert_axis(2), rows.insert_axis(1)));
        let operator = &self.utility().scatter_pages;
        launch! {
            self, operator, keys, key_pages, slots, values, value_pages, Absent, Absent, Absent, c"Norm",
            c"None", Absent, Absent
        }
    }

    /// Quantises each dense last-axis row to int8 `values`, with an f32 scale.
    pub fn quantize(&mut self, values: Tensor, scales: Tensor, source: Tensor) -> Result<()> {
        launch!(self, &self.utility().quantize, source, Absent, values, scales)
    }

    /// `out = a + b`. The operator could scale `b` too, but would then compute int32 in f32.
    pub fn add(&mut self, out: Tensor, a: Tensor, b: Tensor) -> Result<()> {
        launch!(self, &self.utility().add, a, b, Scalar::Int(1), out)
    }

    /// Exact on int32.
    pub fn multiply(&mut self, out: Tensor, x: Tensor, factor: i32) -> Result<()> {
        launch!(self, &self.utility().multiply, x, Scalar::Int(factor), out)
    }

    pub fn multiply_tensors(&mut self, out: Tensor, a: Tensor, b: Tensor) -> Result<()> {
        launch!(self, &self.utility().multiply_tensors, a, b, out)
    }

    /// The exact quotient of int32, rounded down, or if it is negative possibly towards 0.
    ///
    /// An int64 divisor makes the operator work in int64, on the AI cores. With an int32 one it would use f32.
    pub fn divide(&mut self, out: Tensor, x: Tensor, divisor: i32) -> Result<()> {
        launch!(self, &self.utility().floor_divide, x, Scalar::Long(divisor.into()), out)
    }

    pub fn at_most(&mut self, mask: Tensor, x: Tensor, bound: Scalar) -> Result<()> {
        launch!(self, &self.utility().at_most, x, bound, mask)
    }

    pub fn differs(&mut self, mask: Tensor, x: Tensor, value: Scalar) -> Result<()> {
        launch!(self, &self.utility().differs, x, value, mask)
    }

    pub fn masked_fill(&mut self, target: Tensor, mask: Tensor, value: Scalar) -> Result<()> {
        launch!(self, &self.utility().masked_fill, target, mask, value)
    }

    pub fn log(&mut self, out: Tensor, x: Tensor) -> Result<()> {
        launch!(self, &self.utility().log, x, out)
    }

    pub fn softmax(&mut self, out: Tensor, x: Tensor, axis: usize) -> Result<()> {
        launch!(self, &self.utility().softmax, x, axis as i64, out)
    }

    /// Replaces NaN, +inf and -inf, in that order.
    pub fn nan_to_num(&mut self, out: Tensor, x: Tensor, [nan, high, low]: [f32; 3]) -> Result<()> {
        launch!(self, &self.utility().nan_to_num, x, nan, high, low, out)
    }

    /// A stable sort of each row of `[R,N]`.
    pub fn sort(&mut self, sorted: Tensor, order: Tensor, keys: Tensor, descending: bool) -> Result<()> {
        launch!(self, &self.utility().sort, keys, true, 1, descending, sorted, order)
    }

    /// `out[r,i] = x[r,order[r,i]]`.
    pub fn reorder(&mut self, out: Tensor, x: Tensor, order: Tensor) -> Result<()> {
        launch!(self, &self.utility().gather, x, 1, order, out)
    }

    /// Merges f32 parts `[R,D]` by their finite log-sum-exp `[R]`.
    pub fn attention_update(
        &mut self,
        out: Tensor,
        lse: Option<Tensor>,
        parts: &[Tensor],
        part_lse: &[Tensor],
    ) -> Result<()> {
        launch!(self, &self.utility().attention_update, part_lse, parts, i64::from(lse.is_some()), out, lse)
    }
}
