//! Through the Python package and a real store, a prefill is continued by other processes with another layout.

use ascend_sfa::pool::{KeySpace, Prompt};
use ascend_sfa::topology::Topology;
use serde::Deserialize;
use serde_json::json;

use crate::server::{Script, Server, flood};

/// As in deployments.py.
const BLOCK: usize = 16;

#[derive(Debug, Deserialize)]
struct Report {
    prompt: usize,
    hit: usize,
    loaded: usize,
    miss: Option<String>,
    written: usize,
}

/// What each rank of one deployment reported. It has checked its outputs against those of transformers.
#[derive(Debug, Deserialize)]
struct Reports(Vec<Report>);

impl Reports {
    /// The hit and the tokens loaded, on which all ranks agree, and the values that they wrote together.
    fn summary(&self) -> [usize; 3] {
        let Report { hit, loaded, .. } = self.0[0];
        assert!(self.0.iter().all(|rank| (rank.hit, rank.loaded) == (hit, loaded)), "{self:?}");
        [hit, loaded, self.0.iter().map(|rank| rank.written).sum()]
    }
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn a_prefill_is_continued_at_another_layout_also_after_eviction_and_without_its_lender() {
    let python = Script::start(&std::env::var("TORCH_PYTHON").unwrap(), "deployments.py", &[]);
    let server = Server::start(16, &["--default_kv_lease_ttl=600000"]);
    let deploy = |sizes: [usize; 3], interleave: usize, shards: usize| -> Reports {
        serde_json::from_value(python.ask(json!([server.address, sizes, interleave, shards]))).unwrap()
    };
    let prefill = |interleave, shards| deploy([2, 2, 4], interleave, shards);
    let decode = || deploy([2, 1, 2], BLOCK, 1);

    // With an interleave of 1 the save gathers over gloo.
    let first = prefill(1, 2);
    let blocks = first.0[0].prompt / BLOCK;
    let whole = blocks * BLOCK;
    assert_eq!(first.summary(), [0, 0, 2 * blocks]);
    assert_eq!(decode().summary(), [whole, whole, 0]);

    // A lookup leases five blocks, which is no whole block id of either layout. Eviction takes the others.
    server.python(json!(["clear"]));
    assert_eq!(prefill(BLOCK, 1).summary(), [0, 0, 2 * blocks]);
    let store = server.connect();
    let space =
        KeySpace::new("m", Topology::new(1, 1, 1).unwrap().with_blocks(BLOCK, BLOCK).unwrap()).unwrap();
    let start = Prompt::new(5 * BLOCK, (0..5).map(|block| [block])).unwrap();
    assert_eq!(space.portable().unwrap().lookup(&start, 0, &store).unwrap().tokens, 5 * BLOCK);
    flood(&store, 40);
    assert_eq!(decode().summary()[..2], [5 * BLOCK, 5 * BLOCK]);

    // The master has not noticed yet, so the keys still hit.
    server.lender.process.signal("KILL");
    let orphaned = decode();
    let [hit, loaded, _] = orphaned.summary();
    assert!(hit >= 5 * BLOCK && loaded == 0, "{orphaned:?}");
    assert!(
        orphaned.0.iter().all(|rank| rank.miss.as_ref().unwrap().contains("may be gone")),
        "{orphaned:?}"
    );
}
