//! The inputs that the release was given: the first tokens of a file in `tests/data/attention`.

use std::collections::HashMap;

use ascend_sfa::cluster::{IndexerTokens, Tokens};
use ascend_sfa::memory::{DType, Tensor};
use ascend_sfa::plan::AttentionShape;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

pub struct Request {
    file: Vec<u8>,
    tokens: usize,
}

impl Request {
    pub const INPUTS: [&str; 7] =
        ["q_nope", "q_rope", "kv_latent", "k_rope", "index_q", "index_k", "index_weights"];

    pub fn new(name: &str, tokens: usize) -> Self {
        Self { file: crate::read(&format!("tests/data/attention/{name}.safetensors")), tokens }
    }

    pub fn metadata(&self) -> HashMap<String, String> {
        SafeTensors::read_metadata(&self.file).unwrap().1.metadata().clone().unwrap()
    }

    pub fn view(&self, name: &str) -> TensorView<'_> {
        let whole = SafeTensors::deserialize(&self.file).unwrap().tensor(name).unwrap();
        let token_bytes = whole.data().len() / whole.shape()[0];
        let shape = [&[self.tokens], &whole.shape()[1..]].concat();
        TensorView::new(whole.dtype(), shape, &whole.data()[..self.tokens * token_bytes]).unwrap()
    }

    pub fn shape(&self) -> AttentionShape {
        let size = |name, axis: usize| self.view(name).shape()[axis];
        AttentionShape {
            heads: size("q_nope", 1),
            latent_dim: size("q_nope", 2),
            rope_dim: size("q_rope", 2),
            index_heads: size("index_q", 1),
            index_dim: size("index_q", 2),
            topk: size("topk", 1),
            scale: self.metadata()["scale"].parse().unwrap(),
        }
    }

    pub fn layer(&self, has_indexer: bool) -> Tokens {
        let tensor = |name| {
            let view = self.view(name);
            Tensor::from_bytes(DType::Bf16, view.shape(), view.data()).unwrap()
        };
        let indexer =
            IndexerTokens { q: tensor("index_q"), key: tensor("index_k"), weights: tensor("index_weights") };
        Tokens {
            q_nope: tensor("q_nope"),
            q_rope: tensor("q_rope"),
            kv_latent: tensor("kv_latent"),
            k_rope: tensor("k_rope"),
            indexer: has_indexer.then_some(indexer),
        }
    }
}
