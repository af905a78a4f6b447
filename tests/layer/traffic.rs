//! Bytes and scored pairs at production sizes, against formulas worked out by hand.

use ascend_sfa::memory::DType;
use ascend_sfa::plan::{
    self, AttentionShape, Batch, Cost, LayerConfig, Limits, QuerySplit, Request, Route, Routes, Routing,
    TokenSplit,
};
use ascend_sfa::topology::Topology;
use serde_json::Value;

const DEEPSEEK: AttentionShape = AttentionShape {
    heads: 128,
    latent_dim: 512,
    rope_dim: 64,
    index_heads: 64,
    index_dim: 128,
    topk: 2048,
    scale: 0.135,
};

/// Calls `work` with a file of `tests/data/steps`, all of which are for TP4/PCP2/DCP8.
fn with_step<T>(
    name: &str,
    routing: Routing,
    shards: usize,
    work: impl FnOnce(&LayerConfig, &Batch<'_>) -> ascend_sfa::Result<T>,
) -> T {
    let text = std::fs::read(format!("{}/tests/data/steps/{name}.json", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let step: Value = serde_json::from_slice(&text).unwrap();
    let listed = step["requests"].as_array().unwrap();
    let blocks: Vec<Vec<i32>> =
        listed.iter().map(|r| serde_json::from_value(r["block_ids"].clone()).unwrap()).collect();
    let size = |request: &Value, key: &str| request[key].as_u64().unwrap() as usize;
    let request = |(r, ids)| {
        Request::new(
            size(r, "num_computed"),
            size(r, "num_scheduled"),
            size(r, "prompt_len"),
            Vec::as_slice(ids),
        )
    };
    let requests: Vec<_> = listed.iter().zip(&blocks).map(request).collect();
    let (topology, batch) =
        (Topology::new(4, 2, 8).unwrap().with_indexer_shards(shards).unwrap(), Batch::new(&requests));
    let mut config = LayerConfig::new(topology, DEEPSEEK, DType::Bf16, Limits::for_batch(&topology, &batch));
    config.routing = routing;
    // The token split spends bytes to save time.
    config.token_split = TokenSplit::Off;
    work(&config, &batch).unwrap()
}

fn busiest(name: &str, routing: Routing, shards: usize, figure: fn(&Cost) -> u64) -> u64 {
    with_step(name, routing, shards, plan::cost).iter().map(figure).max().unwrap()
}

/// Upstream's gather of so many blocks from seven shards, and its exchange of so many tokens.
const fn upstream_bytes(blocks: u64, tokens: u64) -> u64 {
    blocks * 7 * 128 * 1152 + tokens * (1152 + 256)
}

#[test]
fn the_gather_route_moves_what_upstream_moves() {
    let bytes = |name| busiest(name, Routing::upstream(), 1, |cost| cost.recv_bytes);
    assert_eq!(bytes("mixed"), upstream_bytes(128 * 32 + 4 * 4, 8192));
    assert_eq!(bytes("extend64"), upstream_bytes(128, 32));
    // Every rank scores every decode.
    assert_eq!(busiest("decode256", Routing::upstream(), 1, |cost| cost.scored_pairs), 256 * 32768);
}

#[test]
fn our_routes_move_a_fraction_of_that() {
    for routes in [Routes::Auto, Routes::LeastBytes] {
        let bytes = |name| busiest(name, Routing::new(routes, QuerySplit::Auto), 1, |cost| cost.recv_bytes);
        assert!(bytes("mixed") * 60 <= upstream_bytes(128 * 32 + 4 * 4, 8192), "{}", bytes("mixed"));
        assert!(bytes("extend64") * 6 <= upstream_bytes(128, 32), "{}", bytes("extend64"));
    }
}

#[test]
fn decodes_and_short_extensions_move_queries_and_long_prefills_gather() {
    let routes = |name, request: usize| {
        let routes = with_step(name, Routing::default(), 8, plan::routes)[request];
        (routes.attention, routes.indexer.unwrap())
    };
    assert_eq!(routes("mixed", 0), (Route::MoveQueries, Route::MoveQueries));
    assert_eq!(routes("extend64", 0), (Route::MoveQueries, Route::MoveQueries));
    assert_eq!(routes("mixed", 131), (Route::GatherHistory, Route::GatherHistory));
    assert_eq!(routes("prefill16k", 0), (Route::GatherHistory, Route::GatherHistory));
}

#[test]
fn a_gather_leaves_out_what_the_exchange_delivered() {
    let bytes = busiest("prefill16k", Routing::new(Routes::Auto, QuerySplit::Off), 1, |cost| cost.recv_bytes);
    assert_eq!(bytes, upstream_bytes(114_688 / 1024, 8192));
}

#[test]
fn the_automatic_split_gives_each_rank_an_even_share_for_every_shard_count() {
    for (name, one_device) in [("prefill16k", (114_689..=131_072).sum()), ("decode256", 256 * 32768u64)] {
        for shards in [1, 2, 4, 8] {
            let most = busiest(name, Routing::default(), shards, |cost| cost.scored_pairs);
            assert!(most as f64 <= 1.1 * one_device as f64 / 8.0, "{name} S = {shards}: {most}");
        }
    }
}
