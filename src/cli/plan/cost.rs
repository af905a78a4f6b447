//! `plan --cost`: what one layer costs each rank, beside vllm-ascend's way.

use std::collections::HashSet;
use std::io::Write;

use serde::Serialize;

use super::input::Step;
use crate::Result;
use crate::cli::options;
use crate::cli::output::{self, Table, plural};
use crate::cli::usage::Usage;
use crate::plan::{self, LayerConfig, RequestRoutes};
use crate::schedule::Preview;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    ours: Side,
    /// For each request.
    routes: Vec<Routes>,
    upstream: Side,
}

#[derive(Serialize)]
struct Side {
    #[serde(flatten)]
    usage: Usage,
    /// What the batch's blocks take on each rank, in the layer's two caches.
    cache_bytes: u64,
    /// For each rank: the workspace that this step takes, and the layer's modelled time.
    workspace_bytes: Vec<usize>,
    time_us: Vec<f64>,
    /// The most workspace that any step would get. None if there is no bound.
    workspace_bound: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Routes {
    attention: &'static str,
    indexer: &'static str,
}

impl Routes {
    pub fn of(config: &LayerConfig, step: &Step<'_>) -> Result<Vec<Self>> {
        let named = |RequestRoutes { attention, indexer }| Self {
            attention: attention.into(),
            indexer: indexer.map_or("not-needed", Into::into),
        };
        Ok(plan::routes(config, &step.batch())?.into_iter().map(named).collect())
    }
}

impl std::fmt::Display for Routes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "attention {}, indexer {}", self.attention, self.indexer)
    }
}

impl Side {
    fn new(config: &LayerConfig, step: &Step<'_>) -> Result<Self> {
        let mut preview = Preview::new(config, &step.batch())?;
        let ranks = (0..config.topology.stage_size())
            .map(|rank| preview.forecast(rank))
            .collect::<Result<Vec<_>>>()?;
        let blocks: HashSet<_> = step.requests.iter().flat_map(|request| request.block_ids).collect();
        let (main, indexer) = config.cache_bytes_per_block();
        Ok(Self {
            usage: ranks.iter().map(|rank| rank.cost).collect(),
            cache_bytes: (blocks.len() as u64).saturating_mul((main + indexer) as u64),
            workspace_bytes: ranks.iter().map(|rank| rank.workspace_bytes).collect(),
            time_us: ranks.iter().map(|rank| rank.time_us).collect(),
            workspace_bound: preview.workspace_bound(),
        })
    }

    fn most_workspace(&self) -> u64 {
        self.workspace_bytes.iter().max().map_or(0, |&bytes| bytes as u64)
    }

    fn longest_nanoseconds(&self) -> u64 {
        self.time_us.iter().map(|time| (time * 1e3) as u64).max().unwrap_or(0)
    }
}

impl Report {
    pub fn new(config: &LayerConfig, step: &Step<'_>) -> Result<Self> {
        let upstream = options::upstream(config)?;
        Ok(Self {
            ours: Side::new(config, step)?,
            routes: Routes::of(config, step)?,
            upstream: Side::new(&upstream, step)?,
        })
    }

    pub fn write(&self, out: &mut dyn Write) -> std::io::Result<()> {
        let ours = &self.ours.usage;
        let theirs = &self.upstream.usage;
        let mut table = Table::new(">");
        table.row(["rank", "received", "upstream", "collectives", "upstream", "scored pairs", "upstream"]);
        table.rank_rows((0..ours.ranks()).map(|rank| {
            ours.cells(rank).into_iter().zip(theirs.cells(rank)).flat_map(<[_; 2]>::from).collect()
        }));
        table.write(out)?;

        let ours = ours.busiest();
        let theirs = theirs.busiest();
        let mut table = Table::new("<>><");
        table.row(["busiest rank", "ours", "upstream"]);
        for (what, show, ours, theirs) in [
            ("received", output::bytes as fn(u64) -> String, ours.recv_bytes, theirs.recv_bytes),
            ("scored pairs", output::count, ours.scored_pairs, theirs.scored_pairs),
            ("cache for these blocks", output::bytes, self.ours.cache_bytes, self.upstream.cache_bytes),
            ("workspace", output::bytes, self.ours.most_workspace(), self.upstream.most_workspace()),
            (
                "modelled time",
                nanoseconds,
                self.ours.longest_nanoseconds(),
                self.upstream.longest_nanoseconds(),
            ),
        ] {
            table.row([what.to_owned(), show(ours), show(theirs), ratio(ours, theirs)]);
        }
        writeln!(out)?;
        table.write(out)?;

        let mut routes = self.routes.clone();
        routes.sort_unstable();
        writeln!(out)?;
        routes
            .chunk_by(PartialEq::eq)
            .try_for_each(|same| writeln!(out, "  {}: {}", plural(same.len(), "request"), same[0]))
    }
}

fn nanoseconds(time: u64) -> String {
    output::seconds(time as f64 / 1e9)
}

fn ratio(ours: u64, theirs: u64) -> String {
    let times = ours.max(theirs) as f64 / ours.min(theirs) as f64;
    match times.is_finite() && times >= 1.05 {
        true => format!("{times:.1}x {}", if ours < theirs { "less" } else { "more" }),
        false => String::new(),
    }
}
