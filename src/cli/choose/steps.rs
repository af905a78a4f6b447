//! What a layout's prefill step and decode step cost.

use serde::Serialize;

use super::scores_shards_in_place;
use crate::cli::options;
use crate::cli::usage::Usage;
use crate::error::Result;
use crate::plan::{Batch, Cost, LayerConfig, Model, Request};
use crate::schedule::Preview;
use crate::topology::Topology;

#[derive(Serialize)]
pub(super) struct Steps {
    /// The modelled time of all attention layers, as an NPU would run them.
    pub prefill_ms: f64,
    pub decode_ms: f64,
    pub prefill: StepCost,
    pub decode: StepCost,
}

/// One layer's cost on the busiest rank, for an indexer that returns scores.
#[derive(Serialize)]
pub(super) struct StepCost {
    pub recv_bytes: u64,
    collectives: u64,
    scored_pairs: u64,
    upstream_recv_bytes: u64,
    upstream_scored_pairs: u64,
}

impl Steps {
    /// The last `prefill_tokens` of the longest prompt, and a decode of as many such requests as the limits allow.
    pub fn new(model: &Model, config: &LayerConfig, prefill_tokens: usize) -> Result<Self> {
        let context = config.limits.max_model_len;
        let request_blocks = context.div_ceil(config.topology.block_tokens());
        let ids: Vec<i32> = (0..).take(config.limits.max_requests * request_blocks).collect();
        let prefill =
            [Request::new(context - prefill_tokens, prefill_tokens, context, &ids[..request_blocks])];
        let decodes: Vec<_> =
            ids.chunks(request_blocks).map(|ids| Request::new(context - 1, 1, context - 1, ids)).collect();

        let (prefill_ms, prefill) = price(model, config, &Batch::new(&prefill))?;
        let (decode_ms, decode) = price(model, config, &Batch::new(&decodes))?;
        Ok(Self { prefill_ms, decode_ms, prefill, decode })
    }
}

fn price(model: &Model, config: &LayerConfig, batch: &Batch<'_>) -> Result<(f64, StepCost)> {
    let npu_scores = scores_shards_in_place(model, config);
    let on_npu = Busiest::new(config, batch, npu_scores)?;
    let scores_matter = config.topology.indexer_shards() > 1;
    let ours =
        if scores_matter && !npu_scores { Busiest::new(config, batch, true)?.cost } else { on_npu.cost };
    let theirs = Busiest::new(&options::upstream(config)?, batch, true)?.cost;

    let layer_us = |&has_indexer: &bool| if has_indexer { on_npu.selecting_us } else { on_npu.sharing_us };
    let total_us: f64 = model.indexer_layers.iter().map(layer_us).sum();
    let cost = StepCost {
        recv_bytes: ours.recv_bytes,
        collectives: ours.collectives,
        scored_pairs: ours.scored_pairs,
        upstream_recv_bytes: theirs.recv_bytes,
        upstream_scored_pairs: theirs.scored_pairs,
    };
    Ok((total_us / 1e3, cost))
}

/// The largest figures of any rank that is priced.
struct Busiest {
    cost: Cost,
    /// The time of a layer with an indexer, and of one that shares an earlier layer's top-k.
    selecting_us: f64,
    sharing_us: f64,
}

impl Busiest {
    fn new(config: &LayerConfig, batch: &Batch<'_>, index_scores: bool) -> Result<Self> {
        let mut preview = Preview::for_backend(config, batch, index_scores)?;
        let mut costs = Vec::new();
        let mut selecting_us = 0.0;
        let mut sharing_us = 0.0;
        for rank in priced_ranks(&config.topology) {
            let (forecast, without_indexer_us) = preview.forecast_with_sharing(rank)?;
            costs.push(forecast.cost);
            selecting_us = forecast.time_us.max(selecting_us);
            sharing_us = without_indexer_us.max(sharing_us);
        }
        Ok(Self { cost: Usage::from_iter(costs).busiest(), selecting_us, sharing_us })
    }
}

/// Every rank of a small stage. Of a large one, the ends of both axes, where uneven shares and the latest
/// tokens fall.
fn priced_ranks(topology: &Topology) -> Vec<usize> {
    let ranks = topology.stage_size();
    if ranks <= 16 {
        return (0..ranks).collect();
    }
    let mut corners = vec![0, topology.tp() - 1, ranks - topology.tp(), ranks - 1];
    corners.sort_unstable();
    corners.dedup();
    corners
}
