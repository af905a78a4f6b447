//! The batch that `plan` reads.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::cli::json::{Object, Whole};
use crate::error::{Result, ensure_size};
use crate::plan::{Batch, Limits, MAX_POSITIONS, Request};
use crate::topology::Topology;

/// A batch with its name and answers, as the test data has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: Option<String>,
    input: Input,
    #[serde(rename = "expected")]
    _expected: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Input {
    #[serde(skip)]
    pub name: Option<String>,
    parallel: Parallel,
    max_model_len: Whole<usize>,
    #[serde(default)]
    num_speculative_tokens: Whole<usize>,
    requests: Vec<ListedRequest>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with tp, pcp, dcp, block_size and interleave")]
struct Parallel {
    tp: Whole<usize>,
    pcp: Whole<usize>,
    dcp: Whole<usize>,
    interleave: Option<Whole<usize>>,
    block_size: Whole<usize>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with num_computed, num_scheduled, prompt_len and block_ids"
)]
struct ListedRequest {
    num_computed: Whole<usize>,
    num_scheduled: Whole<usize>,
    prompt_len: Whole<usize>,
    #[serde(deserialize_with = "block_ids")]
    block_ids: Vec<i32>,
}

fn block_ids<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<i32>, D::Error> {
    Ok(Vec::<Whole<i32>>::deserialize(deserializer)?.into_iter().map(|id| id.0).collect())
}

/// A batch on its topology.
pub(super) struct Step<'a> {
    pub topology: Topology,
    pub limits: Limits,
    pub requests: Vec<Request<'a>>,
}

impl Step<'_> {
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(&self.requests)
    }
}

impl Input {
    pub fn read(object: &Object) -> Result<Self> {
        if !object.has_key("input") {
            return object.parse();
        }
        object.parse().map(|Case { name, input, .. }| Self { name, ..input })
    }

    pub fn step(&self, indexer_shards: usize) -> Result<Step<'_>> {
        let Parallel { tp, pcp, dcp, interleave, block_size } = self.parallel;
        let topology = Topology::new(tp.0, pcp.0, dcp.0)?
            .with_blocks(block_size.0, interleave.unwrap_or(block_size).0)?
            .with_indexer_shards(indexer_shards)?;
        let requests: Vec<_> = (self.requests.iter())
            .map(|listed| {
                Request::new(
                    listed.num_computed.0,
                    listed.num_scheduled.0,
                    listed.prompt_len.0,
                    &listed.block_ids,
                )
            })
            .collect();
        let batch = Batch::new(&requests);
        ensure_size("max_model_len", self.max_model_len.0, MAX_POSITIONS)?;
        batch.check_length(self.max_model_len.0)?;
        let speculative_tokens = self.num_speculative_tokens.0;
        let limits = Limits { speculative_tokens, ..Limits::for_batch(&topology, &batch) };
        Ok(Step { topology, limits, requests })
    }
}
