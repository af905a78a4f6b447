//! What an operation costs on a chip, in microseconds. `docs/performance.md` gives the sources and the errors.

use super::program::PatternKind;
use crate::config::{Hardware, LayerConfig, Routing};
use crate::topology::{Axis, Topology};

const KIB: f64 = 1024.0;
const MIB: f64 = KIB * KIB;

/// One rank's input in the published measurements of HCCL on A3.
const INPUT_BYTES: [f64; 12] = [
    KIB,
    64. * KIB,
    256. * KIB,
    512. * KIB,
    MIB,
    2. * MIB,
    4. * MIB,
    8. * MIB,
    16. * MIB,
    32. * MIB,
    64. * MIB,
    256. * MIB,
];

/// The times at those sizes, for some numbers of ranks.
type Measured = [(usize, [f64; 12])];

#[rustfmt::skip]
const ALL_GATHER_US: &Measured = &[
    (2, [5.46, 4.47, 9.93, 13.89, 91.15, 103.23, 116.62, 146.2, 170.62, 266.33, 535.23, 2167.36]),
    (4, [4.28, 7.01, 17.9, 31.24, 123.13, 137.75, 160.12, 152.96, 249.05, 462.45, 973.7, 3733.41]),
    (8, [6.66, 9.67, 20.93, 36.03, 164.42, 160.54, 180.0, 298.33, 557.07, 1100.34, 2188.82, 8682.43]),
    (16, [21.25, 25.73, 42.81, 66.0, 139.05, 239.2, 373.37, 622.97, 1274.03, 2415.33, 4846.7, 19121.6]),
    (32, [14.6, 108.31, 147.86, 189.8, 390.14, 617.51, 919.38, 1610.5, 2945.09, 5678.49, 11078.7, 43505.8]),
];

#[rustfmt::skip]
const ALL_TO_ALL_US: &Measured = &[
    (4, [10.33, 10.73, 10.88, 11.94, 14.62, 19.06, 31.96, 49.34, 89.0, 168.78, 365.83, 1636.63]),
    (8, [15.97, 15.87, 16.24, 15.97, 17.4, 22.56, 33.46, 55.3, 98.4, 185.08, 411.53, 1698.77]),
    (16, [18.67, 19.65, 19.47, 19.96, 20.96, 26.22, 38.64, 62.2, 112.46, 225.74, 499.49, 2028.1]),
    (32, [19.92, 20.59, 20.9, 21.82, 24.2, 31.39, 44.71, 73.0, 128.25, 239.37, 524.53, 2463.52]),
];

/// The index slots and the indexer heads that the figures of [`Hardware`] are for.
pub(crate) const MODEL_SLOTS: f64 = 2048.0;
pub(crate) const MODEL_INDEX_HEADS: f64 = 64.0;

/// The time model for one layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prices {
    hardware: Hardware,
    topology: Topology,
    index_heads: usize,
    index_row_bytes: usize,
}

impl Prices {
    /// The configuration's hardware, with any planning figure that the caller has changed.
    pub fn new(config: &LayerConfig) -> Self {
        let mut hardware = config.hardware.unwrap_or(Hardware::A3);
        let given = config.routing;
        let defaults = Routing::default();
        if given.link_gb_per_s != defaults.link_gb_per_s {
            hardware.link_gb_per_s = Some(given.link_gb_per_s);
        }
        if given.collective_latency_us != defaults.collective_latency_us {
            hardware.collective_latency_us = Some(given.collective_latency_us);
        }
        if given.indexer_tflops != defaults.indexer_tflops {
            let flops = 2.0 * MODEL_INDEX_HEADS * config.shape.index_dim as f64;
            hardware.indexer_pair_us = flops / (given.indexer_tflops * 1e6);
        }
        Self::on(hardware, config)
    }

    /// A model in which only the bytes received count.
    pub fn bytes_only(config: &LayerConfig) -> Self {
        let hardware = Hardware {
            attention_start_us: 0.0,
            attention_token_us: 0.0,
            attention_head_us: 0.0,
            indexer_start_us: 0.0,
            indexer_pair_us: 0.0,
            launch_us: 0.0,
            memory_gb_per_s: f64::INFINITY,
            collective_latency_us: Some(0.0),
            link_gb_per_s: Some(1.0),
            ..Hardware::A3
        };
        Self::on(hardware, config)
    }

    fn on(hardware: Hardware, config: &LayerConfig) -> Self {
        Self {
            hardware,
            topology: config.topology,
            index_heads: config.shape.index_heads,
            index_row_bytes: config.index_layout().row_bytes(),
        }
    }

    /// Each core takes whole tokens, and multiplies every slot whether it holds a key or not.
    pub fn attention(&self, tokens: usize, heads: usize, slots: usize) -> f64 {
        let hardware = &self.hardware;
        let rounds = tokens.div_ceil(hardware.attention_cores) as f64;
        let token_us = hardware.attention_token_us + hardware.attention_head_us * heads as f64;
        hardware.attention_start_us + rounds * token_us * slots as f64 / MODEL_SLOTS
    }

    /// Scoring `pairs`, or reading the `keys` if that takes longer.
    pub fn indexer(&self, pairs: f64, keys: f64) -> f64 {
        let scoring = pairs * self.hardware.indexer_pair_us * self.index_heads as f64 / MODEL_INDEX_HEADS;
        let reading = self.memory(keys * self.index_row_bytes as f64);
        self.hardware.indexer_start_us + scoring.max(reading)
    }

    /// Any other operation, by the larger of the bytes that it reads and writes.
    pub fn other(&self, bytes: f64) -> f64 {
        self.hardware.launch_us + self.memory(2.0 * bytes)
    }

    fn memory(&self, bytes: f64) -> f64 {
        bytes / (self.hardware.memory_gb_per_s * 1e3)
    }

    /// A collective in which a rank receives `bytes` from the other members.
    pub fn collective(&self, pattern: PatternKind, axis: Axis, bytes: f64) -> f64 {
        let hardware = &self.hardware;
        let group = self.topology.group(axis, 0);
        let measured = |bytes| measured_collective(pattern, group.size(), bytes);
        let latency = hardware.collective_latency_us.unwrap_or_else(|| measured(0.0));
        let inside = match hardware.link_gb_per_s {
            Some(rate) => bytes / (rate * 1e3),
            None => (measured(bytes) - measured(0.0)).max(0.0),
        };
        let Some((server_ranks, rate)) = hardware.server_ranks.zip(hardware.network_gb_per_s) else {
            return latency + inside;
        };
        let neighbours = group.ranks().take_while(|&rank| rank < server_ranks).count();
        let remote_share = (group.size() - neighbours) as f64 / (group.size() - 1).max(1) as f64;
        // An all-gather brings each remote share into a server once, and spreads it there.
        let receivers = if pattern == PatternKind::AllGather { neighbours as f64 } else { 1.0 };
        latency + inside.max(bytes * remote_share / receivers / (rate * 1e3))
    }
}

/// Interpolates among the times of the next larger group that was measured, at the same bytes received.
fn measured_collective(pattern: PatternKind, ranks: usize, received: f64) -> f64 {
    let table = if pattern == PatternKind::AllGather { ALL_GATHER_US } else { ALL_TO_ALL_US };
    let (ranks, times) =
        table.iter().find(|(measured, _)| *measured >= ranks).unwrap_or(&table[table.len() - 1]);
    let others = (ranks - 1) as f64;
    let input = match pattern {
        PatternKind::AllGather => received / others,
        PatternKind::AllToAll | PatternKind::Uneven => received * *ranks as f64 / others,
    };
    match INPUT_BYTES.iter().position(|&size| input <= size) {
        Some(0) => times[0],
        Some(above) => {
            let below = above - 1;
            let share = (input - INPUT_BYTES[below]) / (INPUT_BYTES[above] - INPUT_BYTES[below]);
            times[below] + share * (times[above] - times[below])
        }
        None => times[times.len() - 1] * input / INPUT_BYTES[INPUT_BYTES.len() - 1],
    }
}

/// The time of one way to do something, in the two parts that the choices trade against each other.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Estimate {
    /// Attention and scoring.
    pub work: f64,
    /// Collectives, copies and extra launches.
    pub overhead: f64,
}

impl Estimate {
    /// Most published points lie within this share of the model.
    const ERROR: f64 = 0.25;

    /// The time with the model's error counted against any overhead that is spent to save work. Comparing this
    /// keeps the plain way unless the gain is clear.
    pub fn cautious(self) -> f64 {
        self.work * (1.0 - Self::ERROR) + self.overhead * (1.0 + Self::ERROR)
    }

    pub fn overhead(overhead: f64) -> Self {
        Self { work: 0.0, overhead }
    }
}

impl std::ops::Add for Estimate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { work: self.work + other.work, overhead: self.overhead + other.overhead }
    }
}

/// The option with the least cautious time, and the earliest among equals.
pub(crate) fn fastest<T>(options: impl IntoIterator<Item = (T, Estimate)>) -> Option<(T, Estimate)> {
    options.into_iter().min_by(|(_, a), (_, b)| a.cautious().total_cmp(&b.cautious()))
}

#[cfg(test)]
mod tests;
