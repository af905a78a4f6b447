//! What an operation reads and writes: the caller's tensors, the step's lists, and parts of virtual buffers.

use std::ops::Range;

use super::records::Field;
use crate::config::CacheKind;
use crate::memory::{DType, Layout};
use crate::plan::Span;

/// A virtual buffer of a program. Its size, lifetime and place in the workspace follow from its uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Buf(pub usize);

/// One of the caller's tensors that has a row for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Argument {
    KvLatent,
    KRope,
    IndexKey,
    QNope,
    QRope,
    Topk,
    Out,
}

/// A strided tensor inside a virtual buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tensor {
    pub buf: Buf,
    pub offset: usize,
    pub layout: Layout,
}

impl Tensor {
    pub fn dense<const N: usize>(buf: Buf, dtype: DType, shape: [usize; N]) -> Self {
        Self { buf, offset: 0, layout: Layout::dense(dtype, shape) }
    }

    pub fn narrow(self, axis: usize, range: Range<usize>) -> Self {
        let (skipped, layout) = self.layout.narrow(axis, range);
        Self { offset: self.offset + skipped, layout, ..self }
    }

    /// The part at `index` of `axis`, without that axis.
    pub fn at(self, axis: usize, index: usize) -> Self {
        let part = self.narrow(axis, index..index + 1);
        Self { layout: part.layout.remove_axis(axis), ..part }
    }

    /// `[groups, rows / groups, ...]`.
    pub fn split_rows(self, groups: usize) -> Self {
        Self { layout: self.layout.split_rows(groups), ..self }
    }

    /// `[rows / groups, groups, ...]`, for rows that lie one group after another.
    pub fn by_token(self, groups: usize) -> Self {
        Self { layout: self.layout.split_rows(groups).swap_axes(0, 1), ..self }
    }

    /// The bytes of its buffer from its first element to the end of its last.
    pub fn span(&self) -> Range<usize> {
        self.offset..self.offset.saturating_add(self.layout.extent())
    }
}

/// Equal records, one after another in a virtual buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub buf: Buf,
    pub offset: usize,
    pub rows: usize,
    pub record: usize,
}

impl Region {
    pub fn new(buf: Buf, rows: usize, record: usize) -> Self {
        Self { buf, offset: 0, rows, record }
    }

    pub fn bytes(self) -> usize {
        self.rows.saturating_mul(self.record)
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        Self { offset: self.offset + rows.start * self.record, rows: rows.len(), ..self }
    }

    /// One field of each record.
    pub fn field(self, field: Field) -> Tensor {
        Tensor {
            buf: self.buf,
            offset: self.offset + field.offset,
            layout: field.layout(self.rows, self.record),
        }
    }

    /// All of it, as bytes.
    pub fn whole(self) -> Tensor {
        Tensor { offset: self.offset, ..Tensor::dense(self.buf, DType::I8, [self.bytes()]) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operand {
    /// Consecutive rows of the caller's tensor.
    Given {
        argument: Argument,
        first: usize,
        rows: usize,
    },
    /// A plane of the caller's cache.
    Cache {
        kind: CacheKind,
        plane: usize,
    },
    /// The caller's tensor for the tokens of unfinished pools.
    Tails,
    /// One of the step's lists.
    List(Span),
    /// One of the step's lists, as rows of `columns` entries.
    Table {
        entries: Span,
        columns: usize,
    },
    Workspace(Tensor),
}

impl Operand {
    pub fn given(argument: Argument, rows: Range<usize>) -> Self {
        Self::Given { argument, first: rows.start, rows: rows.len() }
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self::Workspace(tensor)
    }
}

/// One or two tensors that go together: the planes of a cache, or a query's two parts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pair {
    pub first: Operand,
    pub second: Option<Operand>,
}

impl Pair {
    pub fn in_workspace(first: Tensor, second: Option<Tensor>) -> Self {
        Self { first: first.into(), second: second.map(Operand::from) }
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        std::iter::once(&self.first).chain(&self.second)
    }
}

/// Some of a rank's tokens. A range needs no gather.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Pick {
    Range(Range<usize>),
    List(Span),
}

impl Pick {
    pub fn len(&self) -> usize {
        match self {
            Self::Range(range) => range.len(),
            Self::List(span) => span.len,
        }
    }
}
