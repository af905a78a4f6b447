//! A hit that cannot load says what probably stored the value.

use ascend_sfa::cluster::{Chunk, Cluster};
use ascend_sfa::plan::LayerConfig;
use ascend_sfa::pool::{KeySpace, MemoryStore, Prompt, Reason, Store};

use crate::common::cpu;
use crate::common::oracle::Activations;
use crate::portable::{config_on, layout};

const LEN: usize = 33;

/// A deployment whose host hashes four tokens at a time whatever the layout, as vLLM can.
struct Deployment {
    config: LayerConfig,
    layers: usize,
    portable: bool,
}

fn deployment(dcp: usize, block: usize, layers: usize) -> Deployment {
    Deployment { config: config_on(layout((4, 1, dcp), block, block, 1)), layers, portable: false }
}

impl Deployment {
    /// Loads, computes the rest and saves. Returns why the load stopped at a value of the wrong size, if it did.
    fn serve(&self, store: &dyn Store) -> Option<String> {
        let space = KeySpace::for_layer("m", &self.config).unwrap();
        let space = if self.portable { space.portable().unwrap() } else { space };
        let ends = (1..=LEN / space.chunk_tokens()).map(|chunk| [(chunk * space.chunk_tokens()) as u8]);
        let prompt = Prompt::new(LEN, ends).unwrap();
        let mut cluster = Cluster::new(self.config, &vec![true; self.layers], 9, |_| Ok(cpu())).unwrap();
        let request = cluster.add_request(LEN);
        let loaded = cluster.load_prefix(request, &prompt, &space, store).unwrap();
        let activations = Activations::random(&self.config, LEN, false, &mut fastrand::Rng::with_seed(1));
        let layers = Vec::from_iter((0..self.layers).map(|_| activations.tokens(&self.config, true)));
        cluster.step(&[Chunk { request, layers: &layers, range: loaded.tokens..LEN }]).unwrap();
        cluster.save_prefix(request, &prompt, &space, store).unwrap();
        loaded
            .miss
            .filter(|miss| matches!(miss.reason, Reason::WrongSize { .. }))
            .map(|miss| miss.to_string())
    }
}

fn cause(store: &dyn Store, first: &Deployment, second: &Deployment) -> String {
    assert_eq!(first.serve(store), None);
    // The second fills in its own missing keys, so that its next lookup hits.
    second.serve(store);
    second.serve(store).expect("a value of the wrong size")
}

/// `new_store` gives an empty store. The values that are found are smaller than expected, then larger.
pub fn names_the_other_dcp(mut new_store: impl FnMut() -> Box<dyn Store>) {
    for (theirs, ours) in [(2, 4), (4, 2)] {
        let text = cause(&*new_store(), &deployment(theirs, 4, 1), &deployment(ours, 4, 1));
        assert!(text.contains(&format!("DCP = {theirs} instead of {ours}")), "{text}");
        assert!(text.contains("same model name") && text.contains("portable keys"), "{text}");
    }
}

#[test]
fn another_dcp_is_named() {
    names_the_other_dcp(|| Box::new(MemoryStore::new()));
}

#[test]
fn other_layers_block_sizes_and_widths_are_named() {
    let portable = |deployment| Deployment { portable: true, ..deployment };
    let mut wider = deployment(1, 4, 3);
    wider.config.shape.latent_dim += 1;
    for (first, second, words) in [
        (deployment(2, 4, 4), deployment(2, 4, 3), "4 layers instead of 3 (an MTP layer"),
        (deployment(1, 8, 3), deployment(1, 4, 3), "block size 8 instead of 4"),
        (portable(deployment(4, 4, 2)), portable(deployment(2, 4, 3)), "2 layers instead of 3"),
        (portable(wider), portable(deployment(2, 4, 3)), "other widths"),
    ] {
        let text = cause(&MemoryStore::new(), &first, &second);
        assert!(text.contains(words), "{text}");
    }
}
