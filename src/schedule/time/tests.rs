//! The model against other people's published measurements, within the errors that `docs/performance.md` states.

use serde_json::Value;

use super::*;
use crate::config::{AttentionShape, Limits};
use crate::memory::DType;
use crate::plan::Model;

fn published(what: &str) -> Vec<Value> {
    let rows: Vec<Value> =
        serde_json::from_str(include_str!("../../../tests/data/device-times.json")).unwrap();
    rows.into_iter().filter(|row| row["what"] == what).collect()
}

fn size(row: &Value, field: &str) -> usize {
    row["shape"][field].as_u64().unwrap() as usize
}

fn prices(row: &Value, ranks: usize, index_heads: usize) -> Prices {
    let shape = AttentionShape { index_heads, ..Model::named("deepseek-v3.2").unwrap().shape };
    let config =
        LayerConfig::new(Topology::new(ranks, 1, 1).unwrap(), shape, DType::Bf16, Limits::new(1, 1, 1));
    Prices::on(if row["hardware"] == "A3" { Hardware::A3 } else { Hardware::A2 }, &config)
}

/// The model's error on each published point of one kind.
fn errors(what: &str, model: impl Fn(&Value) -> f64) -> Vec<f64> {
    published(what).iter().map(|row| model(row) / row["figure"].as_f64().unwrap() - 1.0).collect()
}

#[test]
fn attention_is_within_a_tenth() {
    let errors = errors("sparse_attention", |row| {
        prices(row, 1, 64).attention(size(row, "tokens"), size(row, "heads"), 2048)
    });
    assert_eq!(errors.len(), 14);
    let whole_percents: Vec<_> = errors.iter().map(|error| (100.0 * error).round()).collect();
    assert!(whole_percents.iter().all(|percent| (-6.0..=9.0).contains(percent)), "{errors:?}");
}

#[test]
fn the_indexer_is_within_a_factor_of_two_and_with_attention_within_a_quarter() {
    let alone = errors("indexer", |row| {
        let [[count, queries, keys]]: [[f64; 3]; 1] =
            serde_json::from_value(row["shape"]["requests"].clone()).unwrap();
        prices(row, 1, size(row, "heads"))
            .indexer(count * queries * (keys - (queries - 1.0) / 2.0), count * keys)
    });
    assert_eq!(alone.len(), 3);
    assert!(alone.iter().all(|error| (-0.5..=1.0).contains(error)), "{alone:?}");

    let together = errors("indexer_plus_attention", |row| {
        let prices = prices(row, 1, size(row, "index_heads"));
        let keys = size(row, "keys") as f64;
        prices.indexer(size(row, "tokens") as f64 * keys, keys)
            + prices.attention(size(row, "tokens"), size(row, "heads"), 2048)
    });
    assert_eq!(together.len(), 4);
    assert!(together.iter().all(|error| error.abs() <= 0.25), "{together:?}");
}

#[test]
fn collectives_follow_the_benchmark_and_five_of_six_serving_traces() {
    for (what, pattern) in [("all_gather", PatternKind::AllGather), ("all_to_all", PatternKind::AllToAll)] {
        for row in published(what) {
            let ranks = size(&row, "ranks");
            let inputs = row["shape"]["input_bytes_per_rank"].as_array().unwrap();
            for (input, time) in inputs.iter().zip(row["figure"].as_array().unwrap()) {
                let share = input.as_f64().unwrap()
                    / if pattern == PatternKind::AllToAll { ranks as f64 } else { 1.0 };
                let modelled = measured_collective(pattern, ranks, share * (ranks - 1) as f64);
                assert!((modelled - time.as_f64().unwrap()).abs() < 0.01, "{what} of {ranks}: {input}");
            }
        }
    }
    let serving = errors("all_gather_in_serving", |row| {
        let ranks = size(row, "ranks");
        prices(row, ranks, 64).collective(
            PatternKind::AllGather,
            Axis::Tp,
            (size(row, "input_bytes_per_rank") * (ranks - 1)) as f64,
        )
    });
    assert_eq!(serving.iter().filter(|error| error.abs() <= 0.25).count(), 5, "{serving:?}");
}
