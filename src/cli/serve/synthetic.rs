//! Seeded random inputs at a layer's shapes.

use crate::Result;
use crate::cluster::{History, IndexerTokens, Tokens};
use crate::memory::Tensor;
use crate::plan::LayerConfig;

pub(in crate::cli) struct Synthetic<'a> {
    config: &'a LayerConfig,
    random: fastrand::Rng,
}

impl<'a> Synthetic<'a> {
    pub fn new(config: &'a LayerConfig) -> Self {
        Self { config, random: fastrand::Rng::with_seed(7) }
    }

    /// Values spread evenly over -1 to 1.
    fn tensor(&mut self, shape: &[usize]) -> Result<Tensor> {
        let dtype = self.config.dtype;
        let mut values = [0.0; 1024];
        let mut tensor = Tensor::zeros(dtype, shape)?;
        for piece in tensor.bytes_mut().chunks_mut(values.len() * dtype.size()) {
            values.fill_with(|| self.random.f32() * 2.0 - 1.0);
            dtype.encode(&values, piece);
        }
        Ok(tensor)
    }

    pub fn index_keys(&mut self, len: usize) -> Result<Tensor> {
        self.tensor(&[len, self.config.index_key_width()])
    }

    pub fn history(&mut self, len: usize) -> Result<History> {
        let shape = self.config.shape;
        Ok(History {
            kv_latent: self.tensor(&[len, shape.latent_dim])?,
            k_rope: self.tensor(&[len, shape.rope_dim])?,
            index_k: Some(self.index_keys(len)?),
        })
    }

    pub fn tokens(&mut self, len: usize) -> Result<Tokens> {
        let shape = self.config.shape;
        Ok(Tokens {
            q_nope: self.tensor(&[len, shape.heads, shape.latent_dim])?,
            q_rope: self.tensor(&[len, shape.heads, shape.rope_dim])?,
            kv_latent: self.tensor(&[len, shape.latent_dim])?,
            k_rope: self.tensor(&[len, shape.rope_dim])?,
            indexer: Some(IndexerTokens {
                q: self.tensor(&[len, shape.index_heads, shape.index_dim])?,
                key: self.index_keys(len)?,
                weights: self.tensor(&[len, shape.index_heads])?,
            }),
        })
    }
}
