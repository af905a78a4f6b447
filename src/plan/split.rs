//! Which PCP rank gets which tokens: by vllm-ascend's rule, or as a model runner says.

use std::ops::Range;

use super::step::{Row, Step};
use crate::error::{Result, ensure};

/// The head and tail of an `n`-token prefill on `rank` of `pcp`. Pairing early with late tokens evens out the keys.
fn zigzag(n: usize, rank: usize, pcp: usize, even_tails: bool) -> [Range<usize>; 2] {
    let width = n.div_ceil(2 * pcp);
    let mirrored = pcp - 1 - rank;
    let chunk = |index: usize| (index * width).min(n)..((index + 1) * width).min(n);
    if !even_tails || (2 * pcp - 1) * width < n {
        return [chunk(rank), chunk(pcp + mirrored)];
    }
    let share = (n - pcp * width) / pcp;
    let extra = (n - pcp * width) % pcp;
    let start = pcp * width + mirrored * share + mirrored.min(extra);
    [chunk(rank), start..start + share + usize::from(mirrored < extra)]
}

impl Step {
    /// Splits the requests as vllm-ascend 0.35 does.
    pub(crate) fn split(&mut self) {
        let pcp = self.topology.pcp();
        let has_dcp = self.topology.dcp() > 1;
        let Self { requests, rows, row_ends, .. } = self;
        if pcp == 1 {
            let whole = requests.iter().enumerate();
            rows.extend(whole.map(|(request, entry)| Row {
                request,
                start_pos: entry.computed,
                len: entry.scheduled,
            }));
            row_ends[0] = rows.len();
            return;
        }
        for entry in requests.iter_mut() {
            let too_short = entry.scheduled < 3 * pcp && entry.scheduled != 2 * pcp;
            entry.replicated = has_dcp && (!entry.is_prefill || too_short);
        }
        for (rank, end) in row_ends.iter_mut().enumerate() {
            let first = rows.len();
            let active = || requests.iter().enumerate().filter(|(_, entry)| entry.scheduled > 0);
            for (turn, (request, entry)) in active().filter(|(_, entry)| !entry.is_prefill).enumerate() {
                if entry.replicated || turn % pcp == rank {
                    rows.push(Row { request, start_pos: entry.computed, len: entry.scheduled });
                }
            }
            for (request, entry) in active().filter(|(_, entry)| entry.is_prefill) {
                let n = entry.scheduled;
                let parts = if entry.replicated { [0..n, 0..0] } else { zigzag(n, rank, pcp, has_dcp) };
                let parts = parts.into_iter().filter(|part| !part.is_empty());
                rows.extend(parts.map(|part| Row {
                    request,
                    start_pos: entry.computed + part.start,
                    len: part.len(),
                }));
            }
            if let Some(entry) = requests.first().filter(|_| rows.len() == first) {
                rows.push(Row { request: 0, start_pos: entry.computed, len: 0 });
            }
            *end = rows.len();
        }
    }

    /// Takes a runner's rows. Each request must be whole on every rank, or cut into pieces that cover it once.
    pub(super) fn take_rows(&mut self, ranks: &[&[Row]], sorted: &mut Vec<(Row, usize)>) -> Result<()> {
        let pcp = self.topology.pcp();
        let capacity = self.limits.row_capacity(&self.topology);
        ensure!(
            ranks.len() == pcp,
            "rows",
            "expected a list for each of {pcp} PCP ranks, got {}",
            ranks.len()
        );
        sorted.clear();
        for (rank, rows) in ranks.iter().enumerate() {
            let field = format_args!("rows[{rank}]");
            ensure!(rows.len() <= capacity, field, "{} rows exceed the limit of {capacity}", rows.len());
            for (i, row) in rows.iter().enumerate() {
                let scheduled = self.requests.get(row.request).map(|entry| (entry.computed, entry.scheduled));
                let inside = scheduled.is_some_and(|(c, n)| {
                    let end = row.start_pos.saturating_add(row.len);
                    if row.len == 0 {
                        end <= self.limits.max_model_len
                    } else {
                        c <= row.start_pos && end <= c + n
                    }
                });
                ensure!(
                    inside,
                    format_args!("{field}[{i}]"),
                    "{row:?} is outside the batch's scheduled tokens"
                );
            }
            self.rows.extend_from_slice(rows);
            self.row_ends[rank] = self.rows.len();
            sorted.extend(rows.iter().filter(|row| row.len > 0).map(|&row| (row, rank)));
        }
        sorted.sort_unstable();
        let mut rest = &sorted[..];
        for (request, entry) in self.requests.iter_mut().enumerate() {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|(row, _)| row.request == request));
            let whole =
                |(rank, &(row, holder)): (usize, &(Row, usize))| row.len == entry.scheduled && holder == rank;
            entry.replicated = pcp == 1 || (own.len() == pcp && own.iter().enumerate().all(whole));
            let end = own
                .iter()
                .try_fold(entry.computed, |next, (row, _)| (row.start_pos == next).then_some(next + row.len));
            ensure!(
                (pcp > 1 && entry.replicated) || end == Some(entry.computed + entry.scheduled),
                "rows",
                "request {request} must be whole on every PCP rank, or cut into pieces that hold each token once"
            );
        }
        let replicated =
            |rank| self.rows(rank).iter().filter(|row| row.len > 0 && self.requests[row.request].replicated);
        let agree = (1..pcp).all(|rank| replicated(rank).eq(replicated(0)));
        ensure!(agree, "rows", "replicated requests must come in the same order on every PCP rank");
        let mixed = self.graph.is_some() && self.decodes_are_sharded() && replicated(0).next().is_some();
        ensure!(!mixed, "rows", "in a captured step without DCP, each token must be on one PCP rank");
        Ok(())
    }
}
