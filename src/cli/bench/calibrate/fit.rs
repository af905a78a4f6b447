//! From timed operations to the figures of the time model, whose formulas are in `schedule/time.rs`.

use super::samples::{Operation, Role, Sample};
use crate::plan::Hardware;
use crate::schedule::{MODEL_INDEX_HEADS, MODEL_SLOTS};

const MOST_CORES: usize = 64;
/// The rate of something whose time did not grow with its bytes.
const MOST_GB_PER_S: f64 = 1e6;

/// Fits the samples that are meant for it. What they say nothing about stays as in `prior`.
pub(super) fn hardware(samples: &[Sample], index_heads: usize, prior: Hardware) -> Hardware {
    let mut hardware = prior;

    let attention = (1..=MOST_CORES).filter_map(|cores| {
        let fit = Fit::new(samples, |operation| {
            let Operation::Attend { tokens, heads, slots } = operation else { return None };
            let work = tokens.div_ceil(cores) as f64 * slots as f64 / MODEL_SLOTS;
            Some([1.0, work, work * heads as f64])
        });
        Some((cores, fit?))
    });
    if let Some((cores, fit)) = attention.min_by(|(_, a), (_, b)| a.squared_error.total_cmp(&b.squared_error))
    {
        let [start, token, head] = fit.figures;
        hardware.attention_cores = cores;
        hardware.attention_start_us = start;
        hardware.attention_token_us = token;
        hardware.attention_head_us = head;
    }

    let indexer = Fit::new(samples, |operation| {
        let Operation::Select { pairs, .. } = operation else { return None };
        Some([1.0, pairs as f64 * index_heads as f64 / MODEL_INDEX_HEADS])
    });
    if let Some(Fit { figures: [start, pair], .. }) = indexer {
        hardware.indexer_start_us = start;
        hardware.indexer_pair_us = pair;
    }

    let copies = Fit::new(samples, |operation| {
        let Operation::Copy { bytes } = operation else { return None };
        // Each byte is read and written.
        Some([1.0, 2.0 * bytes as f64])
    });
    if let Some(Fit { figures: [launch, byte], .. }) = copies {
        hardware.launch_us = launch;
        hardware.memory_gb_per_s = gb_per_s(byte);
    }

    let collectives = Fit::new(samples, |operation| {
        let Operation::Collective { recv_bytes, .. } = operation else { return None };
        Some([1.0, recv_bytes as f64])
    });
    if let Some(Fit { figures: [latency, byte], .. }) = collectives {
        hardware.collective_latency_us = Some(latency);
        hardware.link_gb_per_s = Some(gb_per_s(byte));
    }
    hardware
}

fn gb_per_s(us_a_byte: f64) -> f64 {
    if us_a_byte > 0.0 { (1e-3 / us_a_byte).min(MOST_GB_PER_S) } else { MOST_GB_PER_S }
}

/// The figures, none negative, with which `time = sum of figure x term` has the least squared relative error.
struct Fit<const N: usize> {
    figures: [f64; N],
    squared_error: f64,
}

impl<const N: usize> Fit<N> {
    /// Terms that grow together, as tokens and heads do, take a few thousand sweeps to tell apart.
    const SWEEPS: usize = 5000;

    /// Fits the operations that `terms` knows, whose terms must be positive. None if there are none.
    fn new(samples: &[Sample], terms: impl Fn(Operation) -> Option<[f64; N]>) -> Option<Self> {
        // Divided by its time, each sample asks that its terms sum to 1.
        let relative = |sample: &Sample| Some(terms(sample.operation)?.map(|term| term / sample.measured_us));
        let rows: Vec<_> =
            samples.iter().filter(|each| each.role == Role::Fit).filter_map(relative).collect();
        if rows.is_empty() {
            return None;
        }
        let sums: [f64; N] = std::array::from_fn(|i| rows.iter().map(|row| row[i]).sum());
        let products: [[f64; N]; N] =
            std::array::from_fn(|i| std::array::from_fn(|j| rows.iter().map(|row| row[i] * row[j]).sum()));

        // Coordinate descent: each figure in turn takes its best value that is not negative.
        let mut figures = [0.0; N];
        for _ in 0..Self::SWEEPS {
            for i in 0..N {
                let step = (sums[i] - dot(&products[i], &figures)) / products[i][i];
                figures[i] = (figures[i] + step).max(0.0);
            }
        }
        let squared_error = rows.iter().map(|row| (dot(row, &figures) - 1.0).powi(2)).sum();
        Some(Self { figures, squared_error })
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;
    use crate::schedule::PatternKind;

    /// The times of a made-up chip with an indexer of 32 heads.
    fn samples(cores: usize) -> Vec<Sample> {
        let mut samples = Vec::new();
        let mut add =
            |operation, measured_us| samples.push(Sample { operation, role: Role::Fit, measured_us });
        for (heads, slots) in [(8, 2048), (128, 2048), (32, 512)] {
            for tokens in [1_usize, 2, 3, 4, 8, 16, 20, 21, 24, 25, 32, 41, 48, 49, 96, 256] {
                let round_us = (40.0 + 0.5 * heads as f64) * slots as f64 / 2048.0;
                add(
                    Operation::Attend { tokens, heads, slots },
                    17.0 + tokens.div_ceil(cores) as f64 * round_us,
                );
            }
        }
        for size in [1_000, 100_000, 10_000_000] {
            add(Operation::Select { pairs: size as u64, keys: 100 }, 9.0 + size as f64 * 1e-4);
            // 400 GB/s is 400,000 bytes in a microsecond.
            add(Operation::Copy { bytes: size }, 3.0 + 2.0 * size as f64 / 400e3);
            let pattern = PatternKind::AllGather;
            add(Operation::Collective { pattern, recv_bytes: size }, 12.0 + size as f64 / 50e3);
        }
        samples
    }

    #[test]
    fn exact_times_give_their_figures_back() {
        for cores in [1, 2, 20, 24] {
            let fitted = hardware(&samples(cores), 32, Hardware::A3);
            assert_eq!(fitted.attention_cores, cores);
            for (got, expected) in [
                (fitted.attention_start_us, 17.0),
                (fitted.attention_token_us, 40.0),
                (fitted.attention_head_us, 0.5),
                (fitted.indexer_start_us, 9.0),
                (fitted.indexer_pair_us, 2e-4),
                (fitted.launch_us, 3.0),
                (fitted.memory_gb_per_s, 400.0),
                (fitted.collective_latency_us.unwrap(), 12.0),
                (fitted.link_gb_per_s.unwrap(), 50.0),
            ] {
                assert_relative_eq!(got, expected, max_relative = 1e-6);
            }
        }
    }

    #[test]
    fn checked_samples_do_not_move_the_fit() {
        let mut with_checks = samples(24);
        with_checks.push(Sample {
            operation: Operation::Copy { bytes: 64 },
            role: Role::Check,
            measured_us: 0.1,
        });
        assert_eq!(hardware(&with_checks, 32, Hardware::A3), hardware(&samples(24), 32, Hardware::A3));
    }

    #[test]
    fn times_that_are_all_noise_still_give_a_valid_file() {
        for seed in 0..8 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut noise = samples(24);
            noise.iter_mut().for_each(|sample| sample.measured_us = 10f64.powf(random.f64() * 10.0 - 3.0));
            Hardware::from_json(&hardware(&noise, 32, Hardware::A2).to_json()).unwrap();
        }
    }

    #[test]
    fn a_time_that_falls_with_size_gives_the_highest_rate() {
        let copy = |bytes, measured_us| Sample {
            operation: Operation::Copy { bytes },
            role: Role::Fit,
            measured_us,
        };
        let fitted = hardware(&[copy(1_000, 4.0), copy(1_000_000, 2.0)], 64, Hardware::A3);
        assert_eq!(fitted.memory_gb_per_s, 1e6);
        // This is where (x / 4 - 1)^2 + (x / 2 - 1)^2 is least.
        assert_relative_eq!(fitted.launch_us, 2.4, max_relative = 1e-9);
    }
}
