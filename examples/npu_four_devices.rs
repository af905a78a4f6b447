//! TP2/PCP2/DCP4 on four NPUs in one process: a prefill, then decode steps.
//!
//! `cargo run --release --example npu_four_devices`

mod npu_common;

use ascend_sfa::backend::ascend::{Cann, Location, Options};
use ascend_sfa::cluster::{Chunk, Cluster};
use ascend_sfa::comm::hccl::ThreadRanks;
use ascend_sfa::topology::Topology;
use npu_common::{BLOCKS, LENGTH, PROMPT, Sample};

fn main() -> anyhow::Result<()> {
    let outcome = serve();
    Cann::finalize()?;
    outcome
}

fn serve() -> anyhow::Result<()> {
    let config = npu_common::config(Topology::new(2, 2, 4)?)?;
    let ranks =
        ThreadRanks::new(&Cann::load(&Location::default())?, &config.topology, None, Options::default())?;
    let mut cluster = Cluster::with_communicators(config, &[true], BLOCKS, |rank| ranks.open(rank))?;

    let sample = Sample::new()?;
    let request = cluster.add_request(PROMPT);
    let decodes = (PROMPT..LENGTH).map(|position| position..position + 1);
    for range in std::iter::once(0..PROMPT).chain(decodes) {
        let positions: Vec<_> = range.clone().collect();
        let outputs = cluster.step(&[Chunk { request, layers: &sample.layers, range }])?;
        sample.check(&positions, 0..config.shape.heads, &outputs[0][0].out)?;
    }

    println!("{LENGTH} tokens match the reference on {}", cluster.describe());
    for (rank, cost) in cluster.usage().iter().enumerate() {
        println!("rank {rank} received {} bytes in {} collectives", cost.recv_bytes, cost.collectives);
    }
    Ok(())
}
