//! Each rank's work, predicted or counted, as reports show it.

use serde::Serialize;

use super::output;
use crate::cluster::Cluster;
use crate::plan::Cost;

/// A list with an entry for each rank, for each field of [`Cost`].
#[derive(Serialize)]
pub(super) struct Usage {
    recv_bytes: Vec<u64>,
    collectives: Vec<u64>,
    scored_pairs: Vec<u64>,
}

impl FromIterator<Cost> for Usage {
    fn from_iter<I: IntoIterator<Item = Cost>>(costs: I) -> Self {
        let fields = costs.into_iter().map(|cost| (cost.recv_bytes, cost.collectives, cost.scored_pairs));
        let (recv_bytes, collectives, scored_pairs) = fields.collect();
        Self { recv_bytes, collectives, scored_pairs }
    }
}

impl Usage {
    /// What the ranks have counted since [`Cluster::usage`] returned `before`.
    pub fn since(before: &[Cost], cluster: &Cluster) -> Self {
        let growth = |(before, now): (&Cost, Cost)| Cost {
            recv_bytes: now.recv_bytes - before.recv_bytes,
            collectives: now.collectives - before.collectives,
            scored_pairs: now.scored_pairs - before.scored_pairs,
        };
        before.iter().zip(cluster.usage()).map(growth).collect()
    }

    pub fn ranks(&self) -> usize {
        self.recv_bytes.len()
    }

    /// The largest value of each field.
    pub fn busiest(&self) -> Cost {
        let most = |values: &[u64]| values.iter().copied().max().unwrap_or(0);
        Cost {
            recv_bytes: most(&self.recv_bytes),
            collectives: most(&self.collectives),
            scored_pairs: most(&self.scored_pairs),
        }
    }

    /// A rank's bytes, collectives and pairs, for a table.
    pub fn cells(&self, rank: usize) -> [String; 3] {
        [
            output::bytes(self.recv_bytes[rank]),
            self.collectives[rank].to_string(),
            output::count(self.scored_pairs[rank]),
        ]
    }
}
