//! CANN's utility operators, with PyTorch's meaning. They take strided views, and the output comes first.

use super::call::{Absent, Operator, launch};
use super::job::Job;
use super::library::{Library, missing};
use super::sys;
use super::tensor::{Scalar, Tensor};
use crate::error::Result;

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
    index_select: "aclnnIndexSelect" as aclnnIndexSelectGetWorkspaceSize_fn,
    scatter: "aclnnScatterNdUpdate" as aclnnScatterNdUpdateGetWorkspaceSize_fn,
    scatter_pages: "aclnnScatterPaKvCache" as aclnnScatterPaKvCacheGetWorkspaceSize_fn,
    quantize: "aclnnDynamicQuant" as aclnnDynamicQuantGetWorkspaceSize_fn,
    add: "aclnnAdd" as aclnnAddGetWorkspaceSize_fn,
    floor_divide: "aclnnFloorDivides" as aclnnFloorDividesGetWorkspaceSize_fn,
    at_most: "aclnnLeScalar" as aclnnLeScalarGetWorkspaceSize_fn,
    differs: "aclnnNeScalar" as aclnnNeScalarGetWorkspaceSize_fn,
    masked_fill: "aclnnInplaceMaskedFillScalar" as aclnnInplaceMaskedFillScalarGetWorkspaceSize_fn,
    log: "aclnnLog" as aclnnLogGetWorkspaceSize_fn,
    nan_to_num: "aclnnNanToNum" as aclnnNanToNumGetWorkspaceSize_fn,
    sort: "aclnnSort" as aclnnSortGetWorkspaceSize_fn,
    gather: "aclnnGather" as aclnnGatherGetWorkspaceSize_fn,
    attention_update: "aclnnAttentionUpdate" as aclnnAttentionUpdateGetWorkspaceSize_fn,
}

impl<'a> Job<'a> {
    fn utility(&self) -> &'a Utility {
        &self.libraries().utility
    }

    /// Converts the type and broadcasts.
    pub fn copy(&mut self, target: Tensor, source: Tensor) -> Result<()> {
        let alike = target.dtype() == source.dtype() && target.shape() == source.shape();
        if target.is_empty() {
            Ok(())
        } else if alike && target.is_dense() && source.is_dense() {
            let kind = sys::ACL_MEMCPY_DEVICE_TO_DEVICE;
            // SAFETY: both ranges are exactly the tensors'.
            unsafe { self.queue.copy_bytes(target.address(), source.address(), target.byte_len(), kind) }
        } else {
            launch!(self, &self.utility().copy, target, source)
        }
    }

    /// `target[i] = source[index[i]]`.
    pub fn gather_rows(&mut self, target: Tensor, source: Tensor, index: Tensor) -> Result<()> {
        launch!(self, &self.utility().index_select, source, 0, index, target)
    }

    /// `target[index[i]] = source[i]`.
    pub fn scatter_rows(&mut self, target: Tensor, source: Tensor, index: Tensor) -> Result<()> {
        launch!(self, &self.utility().scatter, target, index.insert_axis(1), source)
    }

    /// Writes two `(pages [P,B,W], rows [T,W])` of one type. Negative slots are skipped.
    pub fn scatter_pages(&mut self, planes: [(Tensor, Tensor); 2], slots: Tensor) -> Result<()> {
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

    /// `out = a + factor * b`.
    pub fn add(&mut self, out: Tensor, a: Tensor, factor: Scalar, b: Tensor) -> Result<()> {
        launch!(self, &self.utility().add, a, b, factor, out)
    }

    pub fn floor_divide(&mut self, out: Tensor, x: Tensor, divisor: i32) -> Result<()> {
        launch!(self, &self.utility().floor_divide, x, Scalar::Int(divisor), out)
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
