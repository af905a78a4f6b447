//! Any topology, batch and runner's rows: the planner refuses them as bad input, or places every token once.
#![no_main]

use arbitrary::Arbitrary;
use ascend_sfa::Result;
use ascend_sfa::memory::DType;
use ascend_sfa::plan::{
    self, AttentionShape, Batch, CacheFormat, GraphShape, LayerConfig, Limits, Planner, QuerySplit, Request,
    Routes, Routing, Row,
};
use ascend_sfa::topology::Topology;

/// Mostly small, so that most batches are legal.
#[derive(Arbitrary, Clone, Copy, Debug)]
enum Size {
    Tiny(u8),
    Small(u8),
    Large(u16),
    NearOverflow(u8),
}

impl Size {
    fn get(self) -> usize {
        match self {
            Self::Tiny(n) => usize::from(n % 8),
            Self::Small(n) => n.into(),
            Self::Large(n) => usize::from(n % 4096),
            Self::NearOverflow(n) => (usize::MAX >> (n & 33)) - usize::from(n >> 6),
        }
    }
}

#[derive(Arbitrary, Debug)]
struct AnyRequest {
    lengths: [Size; 3],
    is_padding: bool,
    /// Its own block ids, or else just enough consecutive ones.
    block_ids: Option<Vec<i32>>,
}

#[derive(Arbitrary, Debug)]
struct Case {
    sizes: [u8; 6],
    policy: [u8; 4],
    index_pool: u8,
    graph: Option<[Size; 3]>,
    padded_tokens: Option<Size>,
    /// Changes to our own rows, which a runner then hands back: the rank, the row, the field and its value.
    row_edits: Vec<(u8, u8, u8, Size)>,
    requests: Vec<AnyRequest>,
}

impl Case {
    fn topology(&self) -> Result<Topology> {
        let [tp, pcp, dcp, runs, interleave, shards] = self.sizes.map(|size| usize::from(size % 6) + 1);
        let dcp = [1, pcp, tp * pcp, tp * pcp, 2, 3][dcp - 1];
        Topology::new(tp, pcp, dcp)?
            .with_blocks(runs * interleave, interleave)?
            .with_indexer_shards(shards - 1)
    }

    fn config(&self, topology: Topology, limits: Limits) -> LayerConfig {
        let [routes, split, topk, flags] = self.policy.map(usize::from);
        let pool = [1, 1, 2, 3][usize::from(self.index_pool % 4)];
        let (heads, topk) = (topology.tp() * 2, (topk + 1) * pool);
        let shape = AttentionShape {
            heads,
            latent_dim: 24,
            rope_dim: flags & 8,
            index_heads: 3,
            index_dim: 5,
            topk,
            scale: 1.0,
        };
        let mut config = LayerConfig::new(topology, shape, DType::Bf16, limits);
        let formats = [CacheFormat::Auto, CacheFormat::Int8];
        (config.kv_cache, config.index_cache) = (formats[flags & 1], formats[flags >> 1 & 1]);
        config.index_pool = pool;
        config.host_writes_cache = flags & 4 != 0;
        config.routing = Routing::new(
            [Routes::Auto, Routes::LeastBytes, Routes::Gather][routes % 3],
            [QuerySplit::Auto, QuerySplit::On, QuerySplit::Off][split % 3],
        );
        config
    }

    fn plan(&self) -> Result<()> {
        let topology = self.topology()?;
        let mut next_id = 0..;
        let mut block_ids = |request: &AnyRequest| {
            let len = request.lengths[0].get().saturating_add(request.lengths[1].get()).min(1 << 13);
            let enough = || next_id.by_ref().take(len.div_ceil(topology.block_tokens())).collect();
            request.block_ids.clone().unwrap_or_else(enough)
        };
        let blocks: Vec<Vec<i32>> = self.requests.iter().take(12).map(&mut block_ids).collect();
        let requests: Vec<_> = (self.requests.iter().zip(&blocks))
            .map(|(request, ids)| match request.lengths.map(Size::get) {
                [_, tokens, _] if request.is_padding => Request::padding(tokens),
                [computed, scheduled, prompt] => Request::new(computed, scheduled, prompt, ids),
            })
            .collect();
        let mut batch = Batch::new(&requests);
        batch.padded_tokens = self.padded_tokens.map(Size::get);
        batch.graph = (self.graph.map(|sizes| sizes.map(Size::get)))
            .map(|[requests, tokens, context]| GraphShape { requests, tokens, context });
        let limits = Limits::for_batch(&topology, &batch);
        let config = self.config(topology, limits);

        let mut planner = Planner::new(topology, limits, 0)?;
        planner.split(&batch)?;
        check_slots(&mut planner, topology, &batch)?;
        assert_eq!(plan::cost(&config, &batch)?.len(), topology.stage_size());

        let mut rows: Vec<Vec<Row>> = (0..topology.pcp()).map(|rank| planner.rows(rank).to_vec()).collect();
        self.row_edits.iter().for_each(|&edit| edit_rows(&mut rows, edit));
        let taken = planner.use_rows(&batch, &rows.iter().map(Vec::as_slice).collect::<Vec<_>>());
        assert!(taken.is_ok() || !self.row_edits.is_empty(), "our own rows are refused: {taken:?}");
        taken.and_then(|()| check_slots(&mut planner, topology, &batch))
    }
}

fn edit_rows(rows: &mut [Vec<Row>], (rank, index, field, value): (u8, u8, u8, Size)) {
    let (ranks, value) = (rows.len(), value.get());
    let own = &mut rows[usize::from(rank) % ranks];
    let Some(index) = usize::from(index).checked_rem(own.len()) else { return };
    match field % 5 {
        0 => own[index].request = value,
        1 => own[index].start_pos = value,
        2 => own[index].len = value,
        3 => own.swap(0, index),
        _ => {
            let moved = own.remove(index);
            rows[value % ranks].push(moved);
        }
    }
}

/// Each rank writes exactly the slots of the real tokens that it owns, by the layout's formula.
fn check_slots(planner: &mut Planner, topology: Topology, batch: &Batch<'_>) -> Result<()> {
    let (block, run, dcp) = (topology.block_size(), topology.interleave(), topology.dcp());
    for rank in [0, topology.stage_size() - 1] {
        let shard = topology.coordinates(rank)?.dcp;
        let mut written: Vec<_> = planner
            .metadata_of(rank)?
            .slot_mapping
            .iter()
            .filter(|&&slot| slot >= 0)
            .map(|&slot| slot as usize)
            .collect();
        let mut expected = Vec::new();
        for request in batch.requests.iter().filter(|request| !request.is_padding) {
            let positions = request.num_computed..request.num_computed + request.num_scheduled;
            let local = positions.filter(|x| x / run % dcp == shard).map(|x| x / (run * dcp) * run + x % run);
            expected.extend(local.map(|y| request.block_ids[y / block] as usize * block + y % block));
        }
        written.sort_unstable();
        expected.sort_unstable();
        assert_eq!(written, expected, "rank {rank}");
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    if let Err(error) = case.plan() {
        assert!(error.is_bad_input(), "{error}");
    }
});
