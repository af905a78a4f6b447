//! Making pooled index keys, and turning selected pools into positions, with CANN's built-in operators.

use super::glue::{in_tiles, tokens_in_tile};
use crate::backend::ExpandPools;
use crate::cann::Scalar::Int;
use crate::cann::{Job, Tensor, Type, ranges};
use crate::error::Result;

/// In f32 throughout, and rounded once.
pub fn pool_keys(job: &mut Job<'_>, keys: Tensor, tokens: Tensor) -> Result<()> {
    let [_, size, _] = tokens.dims();
    let [pools, width] = keys.dims();
    in_tiles(job, &[pools, size, width], [Type::F32; 3], |job, pools, temporaries| {
        // With a pool's tokens on the first axis, each term of the sum is dense.
        let [values, gates, weights] = temporaries.map(|tile| tile.reshape(&[size, pools.len(), width]));
        let tokens = tokens.narrow(0, pools.clone()).swap_axes(0, 1);
        job.copy(values, tokens.narrow(2, 0..width))?;
        job.copy(gates, tokens.narrow(2, width..2 * width))?;
        job.softmax(weights, gates, 0)?;
        let terms = gates;
        job.multiply_tensors(terms, values, weights)?;

        let mut left = size;
        while left > 1 {
            let folded = left / 2;
            let sums = terms.narrow(0, 0..folded);
            job.add(sums, sums, terms.narrow(0, left - folded..left))?;
            left -= folded;
        }
        job.copy(keys.narrow(0, pools.clone()), terms.narrow(0, 0..1).reshape(&[pools.len(), width]))
    })
}

pub fn expand_pools(job: &mut Job<'_>, op: &ExpandPools<'_>) -> Result<()> {
    let [tokens, selected] = Tensor::from(op.pools).dims();
    let columns = op.indices.dim(1);
    // A full row can end only in its tail, which spares a long prefill three passes over its rows.
    let ending = if op.all_full { selected * op.size..columns } else { 0..columns };
    let step = tokens_in_tile(tokens, expansion_bytes(columns));
    let numbers = job.iota(columns + 1)?;
    let tile = ExpansionTile {
        numbers,
        negated_columns: job.temporary(Type::I32, &[1, ending.len()])?,
        starts: job.temporary(Type::I32, &[step, selected + 1])?,
        pools: job.temporary(Type::I32, &[step, selected])?,
        present: job.temporary(Type::Bool, &[step, selected])?,
        positions: job.temporary(Type::I32, &[step, selected + 1, op.size])?,
        left: job.temporary(Type::I32, &[step, ending.len()])?,
        past: job.temporary(Type::Bool, &[step, ending.len()])?,
    };
    job.multiply(tile.negated_columns, numbers.narrow(0, ending).insert_axis(0), -1)?;
    ranges(tokens, step).try_for_each(|tokens| tile.expand(job, op, tokens))
}

/// An upper bound on the temporaries of one token.
pub fn expansion_bytes(columns: usize) -> usize {
    16 * (columns + 1)
}

/// The temporaries of an expansion, with room for the largest tile.
struct ExpansionTile {
    /// 0, 1, 2 and so on.
    numbers: Tensor,
    /// The columns at which a row may end.
    negated_columns: Tensor,
    /// The first position of each selected pool, and then of the unfinished one.
    starts: Tensor,
    pools: Tensor,
    present: Tensor,
    positions: Tensor,
    /// For each column at which a row may end, its entries from there on, and whether there are none.
    left: Tensor,
    past: Tensor,
}

impl ExpansionTile {
    fn expand(&self, job: &mut Job<'_>, op: &ExpandPools<'_>, tokens: std::ops::Range<usize>) -> Result<()> {
        let selected = op.pools.dim(1);
        let columns = op.indices.dim(1);
        let of_tile = |tensor: Tensor| tensor.narrow(0, 0..tokens.len());
        let given = |view| Tensor::from(view).narrow(0, tokens.clone());

        let mut pools = given(op.pools);
        if !op.all_full {
            // Each -1 becomes the number of its own column.
            let raised = of_tile(self.pools);
            job.differs(of_tile(self.present), pools, Int(-1))?;
            job.copy(raised, self.numbers.narrow(0, 1..selected + 1).insert_axis(0))?;
            job.masked_fill(raised, of_tile(self.present), Int(0))?;
            job.add(raised, raised, pools)?;
            pools = raised;
        }
        let starts = of_tile(self.starts);
        job.multiply(starts.narrow(1, 0..selected), pools, op.size as i32)?;
        job.copy(starts.narrow(1, selected..selected + 1), given(op.tail_starts).insert_axis(1))?;
        let offsets = self.numbers.narrow(0, 0..op.size).reshape(&[1, 1, op.size]);
        job.add(of_tile(self.positions), starts.insert_axis(2), offsets)?;

        let positions = of_tile(self.positions).reshape(&[tokens.len(), columns + 1]).narrow(1, 0..columns);
        let ending = columns - self.left.dim(1)..columns;
        job.add(of_tile(self.left), given(op.lengths).insert_axis(1), self.negated_columns)?;
        job.at_most(of_tile(self.past), of_tile(self.left), Int(0))?;
        job.masked_fill(positions.narrow(1, ending), of_tile(self.past), Int(-1))?;
        job.copy(given(op.indices), positions)
    }
}
