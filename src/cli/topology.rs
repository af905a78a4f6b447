//! `topology`: the rank groups along each axis.

use std::collections::BTreeMap;
use std::io::Write;

use super::options::{TopologyArgs, describe};
use super::output::{folded, write_json};
use crate::topology::Axis;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print each axis's groups as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    topology: TopologyArgs,
    /// Pipeline stages
    #[arg(long, value_name = "N", default_value_t = 1)]
    pp: usize,
    /// Data-parallel replicas
    #[arg(long, value_name = "N", default_value_t = 1)]
    dp: usize,
}

const AXES: [(Axis, &str); 7] = [
    (Axis::Tp, "same tokens, different heads"),
    (Axis::Pcp, "same heads, different prefill tokens"),
    (Axis::Dcp, "together hold one main KV cache"),
    (Axis::Pp, "the same place in each pipeline stage"),
    (Axis::Dp, "the same place in each replica"),
    (Axis::IndexerShard, "together hold one indexer cache"),
    (Axis::IndexerQuerySplit, "hold the same indexer shard"),
];

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let topology = args.topology.topology()?.with_replicas(args.pp, args.dp)?;
    if args.json {
        let groups = AXES.map(|(axis, _)| (axis.name(), topology.groups(axis)));
        return write_json(out, &BTreeMap::from(groups));
    }
    writeln!(out, "{}", describe(&topology))?;
    writeln!(out, "ranks: {} (TP x PCP x PP x DP; DCP regroups them)", topology.world_size())?;
    for (axis, meaning) in AXES {
        if topology.group(axis, 0).size() > 1 {
            writeln!(out, "\n{}: {meaning}", axis.name())?;
            let groups: Vec<_> =
                topology.groups(axis).iter().map(|ranks| format!("{{{}}}", folded(ranks))).collect();
            let widest = groups.iter().map(String::len).max().unwrap_or(0);
            for line in groups.chunks((100 / (widest + 1)).max(1)) {
                writeln!(out, "  {}", line.join(" "))?;
            }
        }
    }
    Ok(())
}
