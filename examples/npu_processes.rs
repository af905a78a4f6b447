//! One process for each rank, on one host or several, under any launcher that sets `RANK` and `WORLD_SIZE`.
//!
//! ```console
//! cargo build --release --example npu_processes
//! torchrun --nproc-per-node 4 --no-python target/release/examples/npu_processes "$(mktemp -d)"
//! ```
//!
//! The argument is an empty folder that all ranks can reach. HCCL's root info passes through it; a server
//! would use its own control channel. Each process takes NPU `LOCAL_RANK`, or else `RANK`.

mod npu_common;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use anyhow::Context;
use ascend_sfa::Error;
use ascend_sfa::backend::ascend::{Cann, Location, Npu, Options};
use ascend_sfa::comm::hccl;
use ascend_sfa::layer::Layer;
use ascend_sfa::plan::{Batch, Planner, Request};
use ascend_sfa::topology::{Axis, Group, Topology};
use npu_common::{Activations, LENGTH, PROMPT, Sample};

fn variable(name: &str) -> anyhow::Result<usize> {
    let text = env::var(name).with_context(|| format!("the launcher must set {name}"))?;
    text.parse().with_context(|| format!("{name} is `{text}`"))
}

/// The group's first member writes a file for each of the others, who wait for it and remove it.
fn broadcast(folder: &Path, axis: Axis, group: Group, info: &mut [u8]) -> io::Result<()> {
    let file = |rank| folder.join(format!("{}-{rank}", axis.name()));
    if group.index() == 0 {
        return group.ranks().skip(1).try_for_each(|rank| {
            let draft = file(rank).with_extension("draft");
            fs::write(&draft, &*info).and_then(|()| fs::rename(draft, file(rank)))
        });
    }
    let own = file(group.rank(group.index()));
    let start = Instant::now();
    while !own.exists() && start.elapsed() < Duration::from_secs(120) {
        thread::sleep(Duration::from_millis(10));
    }
    io::Read::read_exact(&mut fs::File::open(&own)?, info).and_then(|()| fs::remove_file(own))
}

fn main() -> anyhow::Result<()> {
    let outcome = serve();
    Cann::finalize()?;
    outcome
}

fn serve() -> anyhow::Result<()> {
    let folder = env::args_os().nth(1).map(PathBuf::from).filter(|folder| folder.is_dir());
    let folder =
        folder.context("usage: npu_processes FOLDER, where FOLDER exists and all ranks can reach it")?;
    let rank = variable("RANK")?;
    let world = variable("WORLD_SIZE")?;
    let device = if env::var_os("LOCAL_RANK").is_some() { variable("LOCAL_RANK")? } else { rank };

    // Two ranks split the heads, where they can. The rest split the prompt, and all of them the cache.
    let tp = if world.is_multiple_of(2) { 2 } else { 1 };
    let config = npu_common::config(Topology::new(tp, world / tp, world)?)?;
    let place = config.topology.coordinates(rank)?;
    let npu = Npu::open(&Cann::load(&Location::default())?, device.try_into()?, Options::default())?;
    let communicator = hccl::connect(&npu, &config.topology, rank, |axis, group, info| {
        broadcast(&folder, axis, group, info).map_err(|error| Error::collective("root info", error))
    })?;
    let mut layer = Layer::new(config, rank, npu.backend(), communicator)?;
    let mut planner = Planner::new(config.topology, config.limits, rank)?;
    let block_ids: Vec<_> = (0..LENGTH.div_ceil(config.topology.block_tokens()) as i32).collect();
    let cache = layer.allocate_cache(block_ids.len(), true)?;

    let heads = place.tp * config.local_heads()..(place.tp + 1) * config.local_heads();
    let sample = Sample::new()?;
    let activations = Activations::new(layer.backend(), heads)?;
    let (inputs, topk, out) = activations.arguments();
    let decodes = (PROMPT..LENGTH).map(|position| (position, 1));
    for (computed, scheduled) in std::iter::once((0, PROMPT)).chain(decodes) {
        // Every rank plans the whole batch, and so derives the same collectives without talking.
        planner.split(&Batch::new(&[Request::new(computed, scheduled, PROMPT, &block_ids)]))?;
        layer.load(&planner)?;
        let rows = planner.rows(place.pcp);
        let positions: Vec<_> = rows.iter().flat_map(|row| row.start_pos..row.start_pos + row.len).collect();
        activations.fill(layer.backend(), &sample, &positions)?;
        cache.with(|cache| layer.forward(&inputs, cache, topk, out))?;
        activations.check(layer.backend(), &sample, &positions)?;
    }
    println!("rank {rank} of {world} matches the reference on {}", layer.backend().describe());
    Ok(())
}
