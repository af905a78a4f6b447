//! How finished selections reach the ranks that hold their tokens, and return to token order.

use super::builder::{Builder, Pick, Region};
use super::jobs::{Jobs, LANES, Lane};
use super::routes::Chosen;
use super::transfer::advance;
use super::{Shares, Transfer};
use crate::error::Result;
use crate::topology::{Axis, Group};

impl Builder<'_> {
    /// Lays the pool out after its `unscored` rows. Returns it, this rank's results and the collective between them.
    pub fn delivery(
        &mut self,
        jobs: &mut Jobs,
        unscored: usize,
    ) -> Result<(Region, Region, Option<Transfer>)> {
        let (topology, rank, record) = (self.topology, self.rank, self.records.indices.bytes);
        let is_shared =
            |lane: Lane, rank| jobs.get(lane, rank).lane_tokens > 0 && jobs.get(lane, rank).team.size > 1;
        let shares_any = |replicated: bool, rank| {
            LANES.iter().any(|&lane| lane.replicated == replicated && is_shared(lane, rank))
        };
        let axis = match shares_any(true, rank) {
            true => Some(Axis::Stage),
            false => {
                topology.group(Axis::Tp, rank).ranks().any(|rank| shares_any(false, rank)).then_some(Axis::Tp)
            }
        };
        let group = axis.map(|axis| topology.group(axis, rank));
        let givers = || group.into_iter().flat_map(Group::ranks).chain(group.is_none().then_some(rank));

        let mut end = unscored;
        for (giver, lane) in givers().flat_map(|giver| LANES.map(|lane| (giver, lane))) {
            let rows = advance(&mut end, given(jobs, lane, giver, rank));
            jobs.result_rows[giver][lane.index()] = rows.start;
        }
        let (jobs, pool) = (&*jobs, self.region(end, record));
        let results = pool.rows(unscored..end);
        let Some((axis, group)) = axis.zip(group) else { return Ok((pool, results, None)) };

        let found_by = |rank| LANES.iter().map(|&lane| jobs.get(lane, rank).tokens.len()).sum::<usize>();
        let found = self.region(found_by(rank), record);
        let to_all = |giver| {
            LANES
                .iter()
                .map(|&lane| jobs.get(lane, giver))
                .all(|job| job.tokens.is_empty() || job.team.size == group.size())
        };
        let name = "top-k indices";
        if group.ranks().all(|giver| to_all(giver) && found_by(giver) == found.rows) {
            return Ok((pool, found, Some(self.even(name, axis, Shares::AllGather, found, results))));
        }
        let sends = |member| {
            let mut next = 0;
            LANES.map(|lane| {
                let start = advance(&mut next, jobs.get(lane, rank).tokens.len()).start;
                start..start + given(jobs, lane, rank, group.rank(member))
            })
        };
        let mut next = 0;
        let recvs = |member| {
            advance(&mut next, LANES.iter().map(|&lane| given(jobs, lane, group.rank(member), rank)).sum())
        };
        Ok((pool, found, Some(self.uneven((name, axis), (found, sends), (results, recvs))?)))
    }

    /// Each token's row in the pool.
    pub fn pool_order(&mut self, routes: &Chosen, jobs: &Jobs) -> Result<Pick> {
        let (step, rank, pcp_rank) = (self.step, self.rank, self.place.pcp);
        let mut lane_rows = LANES.map(|lane| {
            jobs.get(lane, rank).team.ranks().flat_map(move |giver| {
                let first = jobs.result_rows[giver][lane.index()];
                first..first + jobs.get(lane, giver).tokens.len()
            })
        });
        let mut unscored_rows = 0..;
        let span = self.words.list(step.tokens(pcp_rank), |order| {
            for piece in step.pieces(pcp_rank) {
                let (lane, scored) = Lane::of(piece, routes);
                let (short, long) = order[piece.tokens()].split_at_mut(piece.len - scored.len);
                short.iter_mut().zip(&mut unscored_rows).for_each(|(entry, row)| *entry = row);
                long.iter_mut()
                    .zip(&mut lane_rows[lane.index()])
                    .for_each(|(entry, row)| *entry = row as i32);
            }
        })?;
        if !self.words.get(span).iter().zip(0..).all(|(&row, token)| row == token) {
            return Ok(Pick::List(span));
        }
        self.words.discard(span);
        Ok(Pick::Range(0..span.len))
    }
}

/// The results of one lane that `taker` gets from `giver`.
fn given(jobs: &Jobs, lane: Lane, giver: usize, taker: usize) -> usize {
    let job = jobs.get(lane, giver);
    if job.team == jobs.get(lane, taker).team { job.tokens.len() } else { 0 }
}
