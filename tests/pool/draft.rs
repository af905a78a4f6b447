//! Draft layers, whose row for a position is made from the next token.

use ascend_sfa::cluster::{Chunk, Cluster, RequestId, Tokens};
use ascend_sfa::plan::LayerConfig;
use ascend_sfa::pool::{KeySpace, MemoryStore, Presence, Prompt};

use crate::common::oracle::{Activations, Rows, assert_close};
use crate::common::{cpu, small_config};
use crate::portable::layout;
use crate::{counting, hashed};

const LEN: usize = 35;
/// Where the two prompts part: the end of a block id at DCP2.
const FORK: usize = 16;

struct Request {
    prompt: Prompt,
    activations: Activations,
    layers: [Tokens; 1],
}

struct Deployment {
    config: LayerConfig,
    space: KeySpace,
    cluster: Cluster,
    store: MemoryStore,
}

impl Deployment {
    fn new(interleave: usize, portable: bool) -> Self {
        let mut config = small_config((2, 1, 2), 4);
        config.topology = layout((2, 1, 2), 4, interleave, 1);
        // Every token attends to every row, so that one wrong row shows.
        config.shape.topk = LEN;
        let space = KeySpace::for_layer("m", &config).unwrap().with_draft_layers();
        let space = if portable { space.portable().unwrap() } else { space };
        let cluster = Cluster::new(config, &[true], 32, |_| Ok(cpu())).unwrap();
        Self { config, space, cluster, store: MemoryStore::new() }
    }

    /// The prompt `0, 1, 2, ...`, with other tokens from `fork` on.
    fn request(&self, fork: usize) -> Request {
        let ids: Vec<_> = (0..=LEN).map(|position| position + usize::from(position >= fork) * LEN).collect();
        let table = Activations::random(&self.config, 2 * LEN + 1, false, &mut fastrand::Rng::with_seed(1));
        let shifted = |rows: &Rows| ids[1..].iter().map(|&id| rows[id].clone()).collect();
        let activations = Activations {
            q_nope: shifted(&table.q_nope),
            q_rope: shifted(&table.q_rope),
            kv_latent: shifted(&table.kv_latent),
            k_rope: shifted(&table.k_rope),
            index_q: shifted(&table.index_q),
            index_k: shifted(&table.index_k),
            weights: shifted(&table.weights),
        };
        let layers = [activations.tokens(&self.config, true)];
        Request { prompt: hashed(&ids[..LEN], self.space.chunk_tokens()), activations, layers }
    }

    /// Computes the request from `start` on, and checks each token against the formula.
    fn finish(&mut self, id: RequestId, request: &Request, start: usize) {
        let outputs =
            self.cluster.step(&[Chunk { request: id, layers: &request.layers, range: start..LEN }]).unwrap();
        let out = outputs[0][0].out.to_f32();
        for (position, row) in (start..).zip(out.chunks(out.len() / (LEN - start))) {
            let want = request.activations.out(&self.config, position, &Vec::from_iter(0..=position as i32));
            assert_close(row, &want, self.config.dtype, &(start, position));
        }
    }

    /// Loads, computes the rest and saves. Returns the tokens that were cached after the load.
    fn serve(&mut self, id: RequestId, request: &Request) -> usize {
        let start = self.cluster.load_prefix(id, &request.prompt, &self.space, &self.store).unwrap().tokens;
        self.finish(id, request, start);
        self.cluster.save_prefix(id, &request.prompt, &self.space, &self.store).unwrap();
        start
    }

    fn serve_new(&mut self, request: &Request) -> usize {
        let id = self.cluster.add_request(LEN);
        self.serve(id, request)
    }
}

#[test]
fn the_last_chunk_of_a_hit_is_computed_again_in_pages_of_the_requests_own() {
    for (interleave, portable, resumed) in [(4, false, 8), (4, true, 12), (1, true, 12)] {
        let mut deployment = Deployment::new(interleave, portable);
        let first = deployment.request(LEN);
        let second = deployment.request(FORK);
        let source = deployment.cluster.add_request(LEN);
        assert_eq!(deployment.serve(source, &first), 0);

        // The second shares the first block id with the first, which is still running.
        let id = deployment.cluster.add_request(LEN);
        assert_eq!(deployment.cluster.share_prefix(id, source, 8), Ok(8));
        assert_eq!(deployment.serve(id, &second), resumed);
        deployment.cluster.truncate(source, LEN - 1).unwrap();
        deployment.finish(source, &first, LEN - 1);
    }
}

#[test]
fn portable_keys_give_each_side_of_a_fork_its_own_last_row() {
    for interleave in [4, 2] {
        let mut deployment = Deployment::new(interleave, true);
        let first = deployment.request(LEN);
        let second = deployment.request(FORK);
        let starts = [&first, &second, &second, &first].map(|request| deployment.serve_new(request));
        assert_eq!(starts, [0, 12, 28, 28]);
    }
}

#[test]
fn a_hit_leaves_out_the_chunk_before_any_missing_key() {
    for portable in [false, true] {
        let space = Deployment::new(4, portable).space;
        let size = space.chunk_tokens();
        let prompt = counting(4 * size + 1, size);
        let keys: Vec<_> = space.keys(&prompt).unwrap().collect();
        let chunks = if portable { [1, 2, 3].repeat(2) } else { [0, 1, 2, 3].repeat(2) };
        assert_eq!(keys.len(), chunks.len());
        let new_tokens = |absent: &str| {
            let hit = space.lookup_with(&prompt, 0, |keys| {
                Ok(keys.iter().map(|key| Presence::from_code((key != absent).into())).collect())
            });
            hit.unwrap().new_tokens
        };
        assert_eq!(new_tokens(""), 3 * size);
        for (key, chunk) in keys.iter().zip(chunks) {
            assert_eq!(new_tokens(key), usize::saturating_sub(chunk, 1) * size, "{key}");
        }
    }
}
