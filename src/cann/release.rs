//! When a resource may be released: after the queued work, and after every graph that could refer to it.

use std::mem::ManuallyDrop;

use super::Libraries;
use super::runtime::warn_if_failed;
use crate::error::Result;

/// In the order of release.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Graph,
    Communicator,
    Memory,
}

type Destroy = Box<dyn FnOnce(&Libraries) -> Result<()> + Send>;

/// What releases one resource. Dropping it without running it leaks the resource.
pub(super) struct Release {
    kind: Kind,
    /// The number of graphs captured before the resource was made. Only later ones can refer to it.
    earlier_graphs: u64,
    /// A host program's graph refers to it, and nothing tells us when that graph goes.
    pub in_host_graph: bool,
    destroy: ManuallyDrop<Destroy>,
}

impl Release {
    /// The context must be current, and the streams idle or gone.
    pub fn run(self, libraries: &Libraries) {
        warn_if_failed(ManuallyDrop::into_inner(self.destroy)(libraries));
    }
}

/// What has been dropped but not yet released, and the graphs that may hold it back.
#[derive(Default)]
pub(super) struct Releases {
    dropped: Vec<Release>,
    graphs_made: u64,
    live_graphs: Vec<u64>,
}

impl Releases {
    pub fn prepare(&self, kind: Kind, destroy: Destroy) -> Release {
        let destroy = ManuallyDrop::new(destroy);
        Release { kind, earlier_graphs: self.graphs_made, in_host_graph: false, destroy }
    }

    pub fn add(&mut self, release: Release) {
        self.dropped.push(release);
        self.dropped.sort_by_key(|release| release.kind);
    }

    pub fn is_empty(&self) -> bool {
        self.dropped.is_empty()
    }

    /// Holds back all that exists now, until [`remove_graph`](Self::remove_graph) of the number returned.
    pub fn add_graph(&mut self) -> u64 {
        let number = self.graphs_made;
        self.graphs_made += 1;
        self.live_graphs.push(number);
        number
    }

    pub fn remove_graph(&mut self, number: u64) {
        self.live_graphs.retain(|&live| live != number);
    }

    /// What no graph can refer to.
    pub fn take_unused(&mut self) -> Vec<Release> {
        let newest_graph = self.live_graphs.last();
        let unused = |release: &mut Release| {
            let in_our_graph = newest_graph.is_some_and(|&number| number >= release.earlier_graphs);
            release.kind == Kind::Graph || !(in_our_graph || release.in_host_graph)
        };
        self.dropped.extract_if(.., unused).collect()
    }

    pub fn take_all(&mut self) -> Vec<Release> {
        std::mem::take(&mut self.dropped)
    }
}
