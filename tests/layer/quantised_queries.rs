//! Indexer queries that the host has quantised, and an indexer cache whose format differs by layer.

use ascend_sfa::layer::{Cache, IndexQueries, Layer};
use ascend_sfa::memory::{DType, Tensor};
use ascend_sfa::plan::{Batch, CacheFormat, Planner, QuerySplit, Request, Routes, Routing};
use ascend_sfa::{Error, Result};
use fastrand::Rng;

use crate::common::oracle::as_set;
use crate::common::ranks::on_each_rank;
use crate::common::{cpu, host_ranks, small_config};

const LEN: usize = 32;
const HEADS: usize = 2;
const WIDTH: usize = 4;
const TOPK: usize = 6;

/// Small integers and powers of two, so that every score is exact. Each list has a row for each position.
struct Values {
    q: Vec<f32>,
    q_scales: Vec<f32>,
    weights: Vec<f32>,
    keys: Vec<f32>,
    key_scales: Vec<f32>,
}

impl Values {
    fn new() -> Self {
        let mut rng = Rng::with_seed(9);
        let mut draw = |width: usize, values: &[f32]| {
            (0..LEN * width).map(|_| values[rng.usize(..values.len())]).collect()
        };
        let integers = [-3.0, -1.0, 0.0, 1.0, 2.0, 5.0];
        Self {
            q: draw(HEADS * WIDTH, &integers),
            q_scales: draw(HEADS, &[0.25, 1.0, 8.0]),
            weights: draw(HEADS, &integers),
            keys: draw(WIDTH, &integers),
            key_scales: draw(1, &[0.5, 1.0, 4.0]),
        }
    }

    fn topk(&self, t: usize, scaled: bool) -> Vec<i32> {
        let head = |h: usize, s: usize| {
            let dot: f32 =
                (0..WIDTH).map(|d| self.q[(t * HEADS + h) * WIDTH + d] * self.keys[s * WIDTH + d]).sum();
            let scale = if scaled { self.q_scales[t * HEADS + h] * self.key_scales[s] } else { 1.0 };
            self.weights[t * HEADS + h] * scale * dot.max(0.0)
        };
        let score = |s: i32| (0..HEADS).map(|h| head(h, s as usize)).sum::<f32>();
        let mut visible: Vec<i32> = (0..=t as i32).collect();
        visible.sort_by(|&a, &b| score(b).partial_cmp(&score(a)).unwrap());
        visible.truncate(TOPK);
        visible.sort_unstable();
        visible
    }
}

/// The rows of `values` at `positions`.
fn rows(dtype: DType, values: &[f32], positions: &[usize], shape: &[usize]) -> Tensor {
    let width = values.len() / LEN;
    let picked: Vec<_> = positions.iter().flat_map(|&t| &values[t * width..][..width]).copied().collect();
    Tensor::from_f32(dtype, shape, &picked).unwrap()
}

#[test]
fn quantised_queries_select_by_their_scales_on_every_route_and_beside_an_unquantised_layer() {
    let values = Values::new();
    for (shards, routes, new) in
        [(1, Routes::Auto, LEN), (4, Routes::Gather, LEN), (4, Routes::LeastBytes, 7), (2, Routes::Auto, 1)]
    {
        let mut config = small_config((2, 2, 4), 4);
        config.topology = config.topology.with_indexer_shards(shards).unwrap();
        config.index_cache = CacheFormat::Int8;
        config.host_writes_cache = true;
        config.routing = Routing::new(routes, QuerySplit::On);
        let connect = host_ranks(&config.topology, cpu);
        let outcomes = on_each_rank(4, |rank| -> Result<()> {
            let (backend, communicator) = connect(rank)?;
            let mut layer = Layer::new(config, rank, backend, communicator)?;
            let mut planner = Planner::new(config.topology, config.limits, rank)?;
            planner.split(&Batch::new(&[Request::new(
                LEN - new,
                new,
                if new == 1 { 1 } else { LEN },
                &[0, 1],
            )]))?;
            layer.load(&planner)?;
            let own: Vec<_> = planner
                .rows(rank / 2)
                .iter()
                .flat_map(|row| row.start_pos..row.start_pos + row.len)
                .collect();
            let stored: Vec<_> = (0..LEN).filter(|position| position / 4 % shards == rank % shards).collect();
            let pages = |dtype, values, width| rows(dtype, values, &stored, &[stored.len() / 4, 4, width]);
            let by_head = |dtype, values| rows(dtype, values, &own, &[own.len(), HEADS]);
            let q = |dtype| rows(dtype, &values.q, &own, &[own.len(), HEADS, WIDTH]);
            let mut select = |queries: IndexQueries<'_>, planes: &[&Tensor], scaled| {
                let mut topk = Tensor::zeros(DType::I32, &[own.len(), TOPK])?;
                let index: Vec<_> = planes.iter().map(|plane| plane.view()).collect();
                layer.select_with(&queries, &Cache { main: &[], index: &index }, topk.view_mut())?;
                for (&position, row) in own.iter().zip(topk.as_slice()?.chunks(TOPK)) {
                    assert_eq!(
                        as_set(row),
                        values.topk(position, scaled),
                        "{shards} shards, position {position}"
                    );
                }
                Ok(())
            };

            let (q8, q_scales, half_weights) =
                (q(DType::I8), by_head(DType::F16, &values.q_scales), by_head(DType::F16, &values.weights));
            let quantised = IndexQueries::quantized(q8.view(), q_scales.view(), half_weights.view());
            select(
                quantised,
                &[&pages(DType::I8, &values.keys, WIDTH), &pages(DType::F16, &values.key_scales, 1)],
                true,
            )?;

            let plain_keys = pages(DType::F32, &values.keys, WIDTH);
            let plain = select(
                IndexQueries::new(q(DType::F32).view(), by_head(DType::F32, &values.weights).view()),
                &[&plain_keys],
                false,
            );
            let field = |result| match result {
                Ok(()) => String::new(),
                Err(Error::Invalid { field, .. }) => field,
                Err(other) => panic!("{other}"),
            };
            assert_eq!(field(plain), if shards == 1 { "" } else { "indexer cache" });
            assert_eq!(
                field(select(quantised, &[&plain_keys], true)),
                if shards == 1 { "index_q_scale" } else { "indexer cache" }
            );
            Ok(())
        });
        outcomes.into_iter().for_each(Result::unwrap);
    }
}
