//! The single-device answer, straight from the formulas in f64. It shares no code with the backends.

use ascend_sfa::cluster::{IndexerTokens, Tokens};
use ascend_sfa::memory::{DType, Tensor};
use ascend_sfa::plan::{CacheFormat, LayerConfig};

/// A row of values for each token.
pub type Rows = Vec<Vec<f32>>;

/// One layer's activations for a whole request, exact in the layer's type.
#[derive(Clone, Default)]
pub struct Activations {
    pub q_nope: Rows,
    pub q_rope: Rows,
    pub kv_latent: Rows,
    pub k_rope: Rows,
    pub index_q: Rows,
    /// With pools, each token's key and then its gate.
    pub index_k: Rows,
    pub weights: Rows,
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// What int8 leaves of `values`, with a scale for each `group` that is stored as `store` rounds it.
fn through_int8(values: &[f32], group: usize, store: fn(f32) -> f32) -> Vec<f32> {
    let requantise = |group: &[f32]| {
        let scale = group.iter().map(|x| x.abs()).fold(0.0, f32::max) / 127.0;
        group
            .iter()
            .map(|x| if scale == 0.0 { 0.0 } else { (x / scale).round_ties_even() * store(scale) })
            .collect::<Vec<_>>()
    };
    values.chunks(group).flat_map(requantise).collect()
}

impl Activations {
    /// With `ties`, indexer inputs are small integers, so that scores are exact and often equal.
    pub fn random(config: &LayerConfig, len: usize, ties: bool, rng: &mut fastrand::Rng) -> Self {
        let shape = config.shape;
        let mut rows = |width: usize, whole: bool| -> Rows {
            let mut value = || if whole { rng.i32(-1..=2) as f32 } else { rng.f32() * 2.0 - 1.0 };
            let mut row = || (0..width).map(|_| value()).collect::<Vec<_>>();
            (0..len).map(|_| Tensor::from_f32(config.dtype, &[width], &row()).unwrap().to_f32()).collect()
        };
        let mut activations = Self {
            q_nope: rows(shape.heads * shape.latent_dim, false),
            q_rope: rows(shape.heads * shape.rope_dim, false),
            kv_latent: rows(shape.latent_dim, false),
            k_rope: rows(shape.rope_dim, false),
            index_q: rows(shape.index_heads * shape.index_dim, ties),
            index_k: rows(config.index_key_width(), ties),
            weights: rows(shape.index_heads, ties),
        };
        // Gates so far apart that each channel takes one token's value, which keeps pooled keys whole.
        for (position, row) in activations.index_k.iter_mut().enumerate().filter(|_| ties) {
            let pool = config.index_pool;
            let spread = |gate: &mut f32| *gate = 128.0 * (*gate * pool as f32 + (position % pool) as f32);
            row[shape.index_dim..].iter_mut().for_each(spread);
        }
        activations
    }

    /// Takes the keys of `other`'s first `len` tokens, as a request with the same prefix has them.
    pub fn share_prefix(&mut self, other: &Self, len: usize) {
        self.kv_latent[..len].clone_from_slice(&other.kv_latent[..len]);
        self.k_rope[..len].clone_from_slice(&other.k_rope[..len]);
        self.index_k[..len].clone_from_slice(&other.index_k[..len]);
    }

    /// The same as a cluster takes them.
    pub fn tokens(&self, config: &LayerConfig, has_indexer: bool) -> Tokens {
        let shape = config.shape;
        let tensor = |rows: &Rows, row: &[usize]| {
            Tensor::from_f32(config.dtype, &[&[rows.len()], row].concat(), &rows.concat()).unwrap()
        };
        Tokens {
            q_nope: tensor(&self.q_nope, &[shape.heads, shape.latent_dim]),
            q_rope: tensor(&self.q_rope, &[shape.heads, shape.rope_dim]),
            kv_latent: tensor(&self.kv_latent, &[shape.latent_dim]),
            k_rope: tensor(&self.k_rope, &[shape.rope_dim]),
            indexer: has_indexer.then(|| IndexerTokens {
                q: tensor(&self.index_q, &[shape.index_heads, shape.index_dim]),
                key: tensor(&self.index_k, &[config.index_key_width()]),
                weights: tensor(&self.weights, &[shape.index_heads]),
            }),
        }
    }

    /// The key of a token, or of a pool of them, in the layer's type.
    fn key(config: &LayerConfig, tokens: &[Vec<f32>]) -> Vec<f32> {
        if let [token] = tokens {
            return token.clone();
        }
        let width = config.shape.index_dim;
        let channel = |c: usize| {
            let peak = tokens.iter().map(|token| token[width + c]).fold(f32::MIN, f32::max);
            let weight = |token: &Vec<f32>| (f64::from(token[width + c]) - f64::from(peak)).exp();
            let total: f64 = tokens.iter().map(weight).sum();
            tokens.iter().map(|token| weight(token) / total * f64::from(token[c])).sum::<f64>() as f32
        };
        Tensor::from_f32(config.dtype, &[width], &(0..width).map(channel).collect::<Vec<_>>())
            .unwrap()
            .to_f32()
    }

    /// Token `t`'s score for each position up to its own, or for each pool that ends there or before.
    pub fn scores(&self, config: &LayerConfig, t: usize) -> Vec<f64> {
        let width = config.shape.index_dim;
        let stored = |row: &[f32]| match config.index_cache {
            CacheFormat::Int8 => through_int8(row, width, |scale| half::f16::from_f32(scale).to_f32()),
            _ => row.to_vec(),
        };
        let q = stored(&self.index_q[t]);
        let score = |key: Vec<f32>| {
            q.chunks(width).zip(&self.weights[t]).map(|(q, &w)| f64::from(w) * dot(q, &key).max(0.0)).sum()
        };
        let pools = self.index_k[..=t].chunks_exact(config.index_pool);
        pools.map(|tokens| score(stored(&Self::key(config, tokens)))).collect()
    }

    /// Token `t`'s best positions, ascending. Ties go to the earlier one.
    pub fn topk(&self, config: &LayerConfig, t: usize) -> Vec<i32> {
        let scores = self.scores(config, t);
        let mut order: Vec<i32> = (0..scores.len() as i32).collect();
        order.sort_by(|&a, &b| scores[b as usize].partial_cmp(&scores[a as usize]).unwrap());
        order.truncate(config.shape.topk / config.index_pool);
        order.sort_unstable();
        positions_of(config, t, &order)
    }

    /// Token `t`'s output over `selected`, all heads in a row.
    pub fn out(&self, config: &LayerConfig, t: usize, selected: &[i32]) -> Vec<f64> {
        let (shape, int8) = (config.shape, config.kv_cache == CacheFormat::Int8);
        let stored = |row: &[f32]| if int8 { through_int8(row, 128, |scale| scale) } else { row.to_vec() };
        let keys: Vec<_> = selected
            .iter()
            .map(|&s| (stored(&self.kv_latent[s as usize]), &self.k_rope[s as usize]))
            .collect();
        let head = |h: usize| {
            let nope = &self.q_nope[t][h * shape.latent_dim..][..shape.latent_dim];
            let rope = &self.q_rope[t][h * shape.rope_dim..][..shape.rope_dim];
            let logit = |(latent, key_rope): &(Vec<f32>, &Vec<f32>)| {
                f64::from(shape.scale) * (dot(nope, latent) + dot(rope, key_rope))
            };
            let weights: Vec<f64> = keys.iter().map(|key| logit(key).exp()).collect();
            let total: f64 = weights.iter().sum();
            let value = |d: usize| {
                keys.iter().zip(&weights).map(|((latent, _), w)| w / total * f64::from(latent[d])).sum()
            };
            (0..shape.latent_dim).map(value).collect::<Vec<f64>>()
        };
        (0..shape.heads).flat_map(head).collect()
    }
}

/// The positions of some keys, and those of token `t`'s unfinished pool.
pub fn positions_of(config: &LayerConfig, t: usize, keys: &[i32]) -> Vec<i32> {
    let (pool, seen) = (config.index_pool as i32, t as i32 + 1);
    keys.iter().flat_map(|key| key * pool..(key + 1) * pool).chain(seen - seen % pool..seen).collect()
}

/// The valid entries of a top-k row, ascending. They must come first, and be distinct.
pub fn as_set(row: &[i32]) -> Vec<i32> {
    let mut set: Vec<i32> = row.iter().copied().take_while(|&x| x >= 0).collect();
    assert!(row[set.len()..].iter().all(|&x| x == -1), "valid entries must come first: {row:?}");
    set.sort_unstable();
    assert!(set.windows(2).all(|pair| pair[0] < pair[1]), "a position is repeated: {row:?}");
    set
}

/// The allowed error in an average of values within 1, which is rounded to `dtype` up to three times.
pub fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => 3.0 / 256.0,
        DType::F16 => 3.0 / 2048.0,
        _ => 1e-5,
    }
}

pub fn assert_close(got: &[f32], want: &[f64], dtype: DType, what: &dyn std::fmt::Debug) {
    assert_eq!(got.len(), want.len());
    for (&got, &want) in got.iter().zip(want) {
        assert!(
            approx::abs_diff_eq!(f64::from(got), want, epsilon = rounding(dtype)),
            "{what:?}: got {got}, expected {want}"
        );
    }
}
