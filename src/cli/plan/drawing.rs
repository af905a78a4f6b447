//! `plan` for a person: which rank computes each token, and where each rank stores it.

use std::io::Write;
use std::ops::Range;

use super::cost::Routes;
use super::input::Step;
use crate::cli::output::{Table, plural, span};
use crate::error::ensure;
use crate::plan::{Planner, Request};
use crate::topology::{Placement, Position, Sharding};

/// The cells across a request's picture.
const CELLS: usize = 64;

/// How much of a large batch is drawn.
#[derive(clap::Args)]
#[command(next_help_heading = "Drawing")]
#[group(skip)]
pub(super) struct Args {
    /// Draw these requests only, by their place in the batch
    #[arg(long = "request", value_name = "N", value_delimiter = ',', conflicts_with_all = ["json", "cost"])]
    requests: Vec<usize>,
    /// Leave nothing out of long lists
    #[arg(long, conflicts_with_all = ["json", "cost"])]
    all: bool,
}

impl Args {
    fn limit(&self, items: usize) -> usize {
        if self.all { usize::MAX } else { items }
    }

    pub fn check(&self, step: &Step<'_>) -> crate::Result<()> {
        let count = step.requests.len();
        for request in &self.requests {
            ensure!(
                *request < count,
                "--request",
                "must be below the batch's {count} requests, got {request}"
            );
        }
        Ok(())
    }

    /// The requests asked for, or else the largest that fit about two screens, in batch order.
    fn chosen(&self, step: &Step<'_>) -> Vec<usize> {
        if !self.requests.is_empty() {
            return self.requests.clone();
        }
        let mut chosen: Vec<_> = (0..step.requests.len()).collect();
        chosen.sort_by_key(|&request| std::cmp::Reverse(step.requests[request].num_scheduled));
        let mut lines_left = self.limit(64);
        chosen.retain(|&request| {
            let lines = 4 + step.requests[request].num_scheduled.min(20);
            lines_left.checked_sub(lines).inspect(|&left| lines_left = left).is_some()
        });
        chosen.sort_unstable();
        chosen
    }

    /// `items` with spaces between them, the first `limit` only.
    fn list(&self, items: impl ExactSizeIterator<Item = String>, limit: usize) -> String {
        let count = items.len();
        let limit = self.limit(limit);
        let more = (count > limit).then(|| format!("and {} more", count - limit));
        items.take(limit).chain(more).collect::<Vec<_>>().join(" ")
    }
}

/// `routes` has an entry for each request, or none at all.
pub(super) fn draw(
    args: &Args,
    step: &Step<'_>,
    planner: &mut Planner,
    routes: &[Routes],
    out: &mut dyn Write,
) -> anyhow::Result<()> {
    let is_prefill: Vec<_> = planner.metadata()?.runs_as_prefill.iter().map(|&flag| flag == 1).collect();
    let prefills = is_prefill.iter().filter(|&&flag| flag).count();
    let decodes = step.requests.iter().filter(|request| request.num_scheduled > 0).count() - prefills;
    let tokens = step.requests.iter().map(|request| request.num_scheduled).sum();
    writeln!(
        out,
        "{} in {} and {}\n",
        plural(tokens, "token"),
        plural(prefills, "prefill"),
        plural(decodes, "decode")
    )?;
    draw_rows(args, step, planner, out)?;

    let chosen = args.chosen(step);
    for &index in &chosen {
        let request = &step.requests[index];
        let picture = Picture::new(args, step, planner, index);
        let kind = if is_prefill[index] { "prefill" } else { "decode" };
        let blocks = args.list(request.block_ids.iter().map(i32::to_string), 6);
        if request.num_scheduled == 0 {
            writeln!(out, "\nrequest {index}: no tokens in this step")?;
            continue;
        }
        writeln!(out, "\nrequest {index}: {kind} of {}, blocks {blocks}", span(picture.positions()))?;
        if let Some(route) = routes.get(index) {
            writeln!(out, "  routes: {route}")?;
        }
        picture.draw_lanes(out)?;
        picture.draw_slots(out)?;
    }
    if args.requests.is_empty() && chosen.len() < step.requests.len() {
        let hidden = plural(step.requests.len() - chosen.len(), "more request");
        writeln!(out, "\n{hidden}; --request N draws one, --all every one")?;
    }
    Ok(())
}

fn draw_rows(args: &Args, step: &Step<'_>, planner: &Planner, out: &mut dyn Write) -> std::io::Result<()> {
    let tp = step.topology.tp();
    let pcp = step.topology.pcp();
    let shown = args.limit(16);
    let mut table = Table::new(">>>><");
    table.row(["PCP rank", "ranks", "tokens", "padding", "rows, as request:positions"]);
    for rank in (0..pcp).take(shown) {
        let rows = planner.rows(rank);
        let tokens: usize = rows.iter().map(|row| row.len).sum();
        let rows = rows
            .iter()
            .map(|row| format!("{}:{}", row.request, span(row.start_pos..row.start_pos + row.len)));
        let ranks = span(rank * tp..(rank + 1) * tp);
        let padding = planner.padded_tokens() - tokens;
        table.row([rank.to_string(), ranks, tokens.to_string(), padding.to_string(), args.list(rows, 5)]);
    }
    table.write(out)?;
    if pcp > shown {
        writeln!(out, "  and {} more PCP ranks", pcp - shown)?;
    }
    Ok(())
}

/// One request's new tokens.
struct Picture<'a> {
    args: &'a Args,
    step: &'a Step<'a>,
    request: &'a Request<'a>,
    /// Its rows: the PCP rank and the positions.
    rows: Vec<(usize, Range<usize>)>,
}

impl<'a> Picture<'a> {
    fn new(args: &'a Args, step: &'a Step<'a>, planner: &Planner, request: usize) -> Self {
        let rows_on = |rank| {
            let rows = planner.rows(rank).iter().filter(move |row| row.request == request);
            rows.map(move |row| (rank, row.start_pos..row.start_pos + row.len))
        };
        let rows = (0..step.topology.pcp()).flat_map(rows_on).collect();
        Self { args, step, request: &step.requests[request], rows }
    }

    fn positions(&self) -> Range<usize> {
        self.request.num_computed..self.request.num_computed + self.request.num_scheduled
    }

    /// A lane for each rank that has some of the tokens, with a mark where it has them.
    fn draw_lanes(&self, out: &mut dyn Write) -> std::io::Result<()> {
        let topology = self.step.topology;
        let positions = self.positions();
        if positions.len() == 1 || topology.pcp() * topology.dcp() == 1 {
            return Ok(());
        }
        let cell_tokens = positions.len().div_ceil(CELLS);
        let cells =
            positions.clone().step_by(cell_tokens).map(|first| first..positions.end.min(first + cell_tokens));
        let mut table = Table::new("<");
        let mut add_lanes = |label: &str, ranks: usize, held: &dyn Fn(usize, Range<usize>) -> usize| {
            let holders: Vec<_> =
                (0..ranks).filter(|&rank| ranks > 1 && held(rank, positions.clone()) > 0).collect();
            for &rank in holders.iter().take(self.args.limit(8)) {
                let mark = |cell: Range<usize>| match held(rank, cell.clone()) {
                    0 => '.',
                    count if count == cell.len() => '#',
                    _ => '+',
                };
                table.row([format!("{label} {rank}"), cells.clone().map(mark).collect()]);
            }
            if holders.len() > self.args.limit(8) {
                table.row([format!("and {} more ranks", holders.len() - 8)]);
            }
        };
        add_lanes("computed on PCP", topology.pcp(), &|rank, cell| {
            let rows = self.rows.iter().filter(|(holder, _)| *holder == rank);
            rows.map(|(_, row)| row.end.min(cell.end).saturating_sub(row.start.max(cell.start))).sum()
        });
        let main = topology.main_sharding();
        add_lanes("stored on DCP", topology.dcp(), &|rank, cell| {
            main.local_len(rank, cell.end) - main.local_len(rank, cell.start)
        });
        if cell_tokens > 1 {
            table.row([String::new(), format!("{cell_tokens} tokens a cell: # all of them, + some, . none")]);
        }
        table.write(out)
    }

    /// A line for each run of positions with the same ranks and consecutive slots.
    fn draw_slots(&self, out: &mut dyn Write) -> std::io::Result<()> {
        let (topology, Range { mut start, end }) = (self.step.topology, self.positions());
        let stride = if topology.dcp() > 1 { topology.interleave() } else { topology.block_size() };
        let mut table = Table::new(">");
        table.row([
            "positions",
            "PCP rank",
            "block",
            "DCP rank",
            "KV slots",
            "indexer shard",
            "indexer slots",
        ]);
        for _ in 0..self.args.limit(8) {
            let holders: Vec<_> = self.rows.iter().filter(|(_, row)| row.contains(&start)).collect();
            let Some((rank, row)) = holders.first() else { break };
            let run = start..row.end.min((start + 1).next_multiple_of(stride));
            let [dcp_rank, slots] = self.stored(topology.main_sharding(), &run);
            let [shard, indexer_slots] = self.stored(topology.indexer_sharding(), &run);
            let pcp_rank = if holders.len() > 1 { "all".to_owned() } else { rank.to_string() };
            let shard = if topology.indexer_shards() == 1 { "all".to_owned() } else { shard };
            let block = self.request.block_ids[start / topology.block_tokens()].to_string();
            start = run.end;
            table.row([span(run), pcp_rank, block, dcp_rank, slots, shard, indexer_slots]);
        }
        table.write(out)?;
        if start < end {
            writeln!(out, "  and so on to position {}; --all lists every run", end - 1)?;
        }
        Ok(())
    }

    /// The shard that stores a run, and its slots there.
    fn stored<Cache: Copy>(&self, cache: Sharding<Cache>, run: &Range<usize>) -> [String; 2] {
        let (shard, _) = cache.locate(Position(run.start));
        let slots = match cache.place(shard, Position(run.start), self.request.block_ids) {
            Placement::Here(slot) => slot.get()..slot.get() + run.len(),
            Placement::OnShard(_) | Placement::Unmapped => 0..0,
        };
        [shard.to_string(), span(slots)]
    }
}
