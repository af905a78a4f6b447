//! Starts the ranks, times collectives among all of them, and then the first one's operations.

use super::compute::Bench;
use super::samples::{Operation, Role, Sample, least_us};
use crate::backend::Backend;
use crate::cli::serve::BackendArgs;
use crate::comm::{Collective, Communicator, Pattern};
use crate::error::Result;
use crate::plan::{Hardware, LayerConfig};
use crate::schedule::PatternKind;
use crate::topology::{Axis, Topology};

/// The size of a rank's receive buffer. Ranks must make the same calls, so these cannot follow the clock.
const RECEIVED_KIB: [usize; 7] = [4, 32, 128, 1 << 10, 4 << 10, 8 << 10, 16 << 10];
/// Many ranks take smaller sizes, so that their receive buffers together stay within this.
const MOST_BYTES_OF_ALL: usize = 128 << 20;
const CALLS: usize = 4;

pub(super) struct Measured {
    pub backend: String,
    /// The built-in figures of the backend's chip, if it has any.
    pub chip: Option<Hardware>,
    pub samples: Vec<Sample>,
}

pub(super) fn measure(backends: &BackendArgs, config: &LayerConfig, rounds: usize) -> Result<Measured> {
    let mut cluster = backends.start(*config, [1])?;
    let mut ranks = cluster.on_each_rank(|rank, backend, communicator| {
        let mut samples = collectives(backend, communicator, &config.topology, rank, rounds)?;
        if rank == 0 {
            samples.extend(Bench { backend, config, rounds }.measure()?);
        }
        let chip = backend.hardware().and_then(Hardware::named);
        Ok(Measured { backend: backend.describe(), chip, samples })
    })?;
    Ok(ranks.swap_remove(0))
}

fn collectives(
    backend: &mut dyn Backend,
    communicator: &mut dyn Communicator,
    topology: &Topology,
    rank: usize,
    rounds: usize,
) -> Result<Vec<Sample>> {
    let size = topology.stage_size();
    if size == 1 {
        return Ok(Vec::new());
    }
    let shares = RECEIVED_KIB
        .map(|kib| ((kib << 10).min(MOST_BYTES_OF_ALL / size) / size).max(1).next_multiple_of(64));
    let most_bytes = shares[shares.len() - 1] * size;
    let send = backend.allocate(most_bytes)?;
    let recv = backend.allocate(most_bytes)?;
    // Host pages that were never written are all one page, which is too quick to read.
    backend.upload(send.bytes(), &vec![1; most_bytes])?;

    let mut samples = Vec::new();
    for (kind, pattern, sent_shares) in
        [(PatternKind::AllGather, Pattern::AllGather, 1), (PatternKind::AllToAll, Pattern::AllToAll, size)]
    {
        for (step, share) in shares.into_iter().enumerate() {
            let collective = Collective {
                name: "calibration",
                axis: topology.collective_axis(Axis::Stage),
                size,
                index: rank,
                pattern,
                send: send.bytes().narrow(0, 0..share * sent_shares)?,
                recv: recv.bytes().narrow(0, 0..share * size)?,
            };
            let mut call = |_: &mut dyn Backend| {
                communicator.start(&collective)?;
                communicator.wait(&collective)
            };
            // This warms up, and brings the ranks together.
            call(backend)?;
            samples.push(Sample {
                operation: Operation::Collective { pattern: kind, recv_bytes: share * (size - 1) },
                role: Role::of_step(step),
                measured_us: least_us(backend, rounds, CALLS, &mut call)?,
            });
        }
    }
    Ok(samples)
}
