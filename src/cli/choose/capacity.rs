//! How a device's memory is shared among weights, workspace and caches, and how many tokens the caches hold.

use serde::Serialize;

use super::scores_shards_in_place;
use crate::error::{Result, ensure};
use crate::plan::{LayerConfig, Model};
use crate::schedule::Setting;
use crate::topology::Topology;

const GB: f64 = 1e9;
const MOST_GB: f64 = 1e6;

/// About the share of DeepSeek-V3.2's and GLM-5's parameters that are not in routed experts.
const DENSE_SHARE: f64 = 0.03;

#[derive(clap::Args)]
#[command(next_help_heading = "Memory")]
pub(super) struct MemoryArgs {
    /// The memory that each device has left for caches, in GB
    #[arg(long, value_name = "GB", default_value_t = 16.0, conflicts_with = "weights_gb")]
    cache_gb: f64,
    /// The size of the checkpoint, in GB. The caches then get what weights and workspace leave of --device-gb
    #[arg(long, value_name = "GB")]
    weights_gb: Option<f64>,
    /// The part of the weights that is not in routed experts, and so is divided by TP alone [default: 3%]
    #[arg(long, value_name = "GB", requires = "weights_gb", conflicts_with = "cache_gb")]
    dense_gb: Option<f64>,
    /// The memory that each device has for weights, workspace and caches, in GB
    #[arg(
        long,
        value_name = "GB",
        default_value_t = 56.0,
        requires = "weights_gb",
        conflicts_with = "cache_gb"
    )]
    device_gb: f64,
}

impl MemoryArgs {
    pub fn check(&self) -> Result<()> {
        let sizes = [
            ("--cache-gb", Some(self.cache_gb)),
            ("--weights-gb", self.weights_gb),
            ("--device-gb", Some(self.device_gb)),
        ];
        for (option, size) in sizes {
            let Some(size) = size else { continue };
            ensure!(
                size > 0.0 && size <= MOST_GB,
                option,
                "must be above 0 and at most {MOST_GB}, got {size}"
            );
        }
        if let Some((dense, weights)) = self.dense_gb.zip(self.weights_gb) {
            let is_a_part = (0.0..=weights).contains(&dense);
            ensure!(is_a_part, "--dense-gb", "must be from 0 to the {weights} of --weights-gb, got {dense}");
        }
        Ok(())
    }

    /// The words after "N devices" in a report.
    pub fn describe(&self) -> String {
        match self.weights_gb {
            Some(weights) => format!("with {} GB each, for {weights} GB of weights in all", self.device_gb),
            None => format!("with {} GB each for caches", self.cache_gb),
        }
    }

    /// vLLM spreads the experts over TP x PCP, and gives each PCP rank its own copy of the rest.
    fn weight_bytes(&self, topology: &Topology) -> Option<u64> {
        let weights = self.weights_gb?;
        let dense = self.dense_gb.unwrap_or(weights * DENSE_SHARE);
        let experts = weights - dense;
        let on_a_device = dense / topology.tp() as f64 + experts / topology.stage_size() as f64;
        Some((on_a_device * GB).round() as u64)
    }
}

/// The bytes are those of one device.
#[derive(Serialize)]
pub(super) struct Capacity {
    /// None unless the weights' size is given.
    pub weight_bytes: Option<u64>,
    /// The most workspace that any step would get. None if there is no bound.
    pub workspace_bound: Option<usize>,
    /// The part of that which the steps within the limits can use, and which the plugin reserves.
    pub workspace_bytes: u64,
    pub cache_bytes: u64,
    /// The tokens that the caches of all layers hold.
    pub kv_tokens: u64,
    /// How many requests of the whole context that is.
    pub requests: u64,
}

impl Capacity {
    pub fn new(memory: &MemoryArgs, model: &Model, config: &LayerConfig) -> Result<Self> {
        let budget = Setting::new(config, scores_shards_in_place(model, config))?.budget;
        let workspace_bytes = budget.enough as u64;
        let weight_bytes = memory.weight_bytes(&config.topology);
        let cache_bytes = match weight_bytes {
            Some(weights) => ((memory.device_gb * GB) as u64).saturating_sub(weights + workspace_bytes),
            None => (memory.cache_gb * GB) as u64,
        };

        let (main, indexer) = config.cache_bytes_per_block();
        let layer_bytes = |&has_indexer: &bool| if has_indexer { main + indexer } else { main };
        let block_bytes: usize = model.indexer_layers.iter().map(layer_bytes).sum();
        let blocks = cache_bytes / block_bytes as u64;
        let block_tokens = config.topology.block_tokens();
        let request_blocks = config.limits.max_model_len.div_ceil(block_tokens);
        Ok(Self {
            weight_bytes,
            workspace_bound: budget.bound,
            workspace_bytes,
            cache_bytes,
            kv_tokens: blocks * block_tokens as u64,
            requests: blocks / request_blocks as u64,
        })
    }
}
