//! Requests with their activations and blocks, and the steps that serve them.

use ascend_sfa::plan::{Batch, GraphShape, LayerConfig, Planner, Request, Row};
use fastrand::Rng;

use super::oracle::Activations;

#[derive(Clone)]
pub struct Sequence {
    pub prompt_len: usize,
    pub blocks: Vec<i32>,
    pub layers: Vec<Activations>,
}

/// A request's share of a step.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// None for padding.
    pub sequence: Option<usize>,
    pub computed: usize,
    pub scheduled: usize,
    /// Its last tokens are drafts that will be rejected. They are all NaN.
    pub rejected: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Step {
    pub entries: Vec<Entry>,
    pub graph: Option<GraphShape>,
    pub padded_tokens: Option<usize>,
    /// A runner's own split.
    pub rows: Option<Vec<Vec<Row>>>,
}

/// How a runner calls a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    Forward,
    Stages,
    /// The stages, with the queries and the history sent before the selection.
    StagesSendingEarly,
}

#[derive(Clone)]
pub struct Trace {
    pub config: LayerConfig,
    pub calls: Calls,
    /// Which layers have an indexer.
    pub indexer_layers: Vec<bool>,
    /// Whether indexer inputs are small integers.
    pub ties: bool,
    pub sequences: Vec<Sequence>,
    pub steps: Vec<Step>,
    pub num_blocks: usize,
}

impl Entry {
    pub fn new(sequence: usize, computed: usize, scheduled: usize) -> Self {
        Self { sequence: Some(sequence), computed, scheduled, rejected: 0 }
    }

    pub fn padding(tokens: usize) -> Self {
        Self { sequence: None, computed: 0, scheduled: tokens, rejected: 0 }
    }
}

impl Step {
    /// From (sequence, computed, scheduled).
    pub fn of(entries: &[(usize, usize, usize)]) -> Self {
        Self { entries: entries.iter().map(|&(s, c, n)| Entry::new(s, c, n)).collect(), ..Self::default() }
    }
}

impl Trace {
    /// Requests of (prompt length, total length) in shuffled blocks that fill the cache, and no steps yet.
    pub fn new(
        config: LayerConfig,
        indexer_layers: &[bool],
        lengths: &[(usize, usize)],
        ties: bool,
        rng: &mut Rng,
    ) -> Self {
        let count = |len: usize| len.div_ceil(config.topology.block_tokens());
        let mut ids: Vec<i32> = (0..lengths.iter().map(|&(_, len)| count(len) as i32).sum()).collect();
        rng.shuffle(&mut ids);
        let num_blocks = ids.len().max(1);
        let mut sequence = |&(prompt_len, len): &(usize, usize)| Sequence {
            prompt_len,
            blocks: ids.drain(..count(len)).collect(),
            layers: indexer_layers.iter().map(|_| Activations::random(&config, len, ties, rng)).collect(),
        };
        let sequences = lengths.iter().map(&mut sequence).collect();
        Self {
            config,
            calls: Calls::Forward,
            indexer_layers: indexer_layers.to_vec(),
            ties,
            sequences,
            steps: Vec::new(),
            num_blocks,
        }
    }

    /// One layer, with the given steps of (sequence, computed, scheduled).
    pub fn scripted(
        config: LayerConfig,
        lengths: &[(usize, usize)],
        steps: &[&[(usize, usize, usize)]],
    ) -> Self {
        let steps = steps.iter().map(|entries| Step::of(entries)).collect();
        Self { steps, ..Self::new(config, &[true], lengths, true, &mut Rng::with_seed(1)) }
    }

    /// Up to four requests with prompts of up to `longest` tokens: chunked prefills, mixed batches, shared prefixes,
    /// ragged drafts with rejections, padding and empty rows anywhere, idle steps, graph shapes and runners' splits.
    pub fn random(
        config: LayerConfig,
        indexer_layers: &[bool],
        longest: usize,
        ties: bool,
        rng: &mut Rng,
    ) -> Self {
        let drafts = config.limits.speculative_tokens;
        let mut prompt =
            || if rng.u8(..4) == 0 { rng.usize(1..=longest.min(8)) } else { rng.usize(1..=longest) };
        let prompts = [prompt(), prompt(), prompt(), prompt()];
        let ends: Vec<_> = prompts[..rng.usize(1..=4)].iter().map(|prompt| prompt + rng.usize(..6)).collect();
        let lengths: Vec<_> =
            prompts.iter().zip(&ends).map(|(&prompt, end)| (prompt, end + drafts)).collect();
        let mut trace = Self::new(config, indexer_layers, &lengths, ties, rng);
        let mut done = vec![0; ends.len()];
        let mut arrived = 0;
        while done != ends {
            let mut entries = Vec::new();
            let arrivals = (arrived + rng.usize(..=2)).min(ends.len());
            for id in 0..arrivals {
                if id >= arrived && id > 0 && rng.bool() {
                    // The prefix may be one that request 0 computes in this very step.
                    done[id] = trace.share_prefix(id, done[0].min(prompts[id] - 1));
                }
                let (computed, left) = (done[id], ends[id] - done[id]);
                let (accepted, rejected) = match prompts[id].saturating_sub(computed) {
                    _ if left == 0 || rng.u8(..12) == 0 => (0, 0),
                    0 => {
                        let accepted = rng.usize(1..=left.min(1 + drafts));
                        (accepted, rng.usize(..=1 + drafts - accepted))
                    }
                    prompt => (
                        prompt.min(
                            [prompt, rng.usize(1..=prompt), rng.usize(1..=4), rng.usize(4..=12)]
                                [rng.usize(..4)],
                        ),
                        0,
                    ),
                };
                if accepted > 0 || rng.u8(..4) == 0 {
                    entries.push(Entry { rejected, ..Entry::new(id, computed, accepted + rejected) });
                }
                done[id] += accepted;
            }
            arrived = arrivals;
            if rng.u8(..5) == 0 {
                entries.push(Entry::padding(rng.usize(1..=3)));
            }
            rng.shuffle(&mut entries);
            let step = trace.dress(entries, rng);
            trace.steps.push(step);
        }
        trace
    }

    /// Gives sequence `id` the whole blocks among sequence 0's first `len` tokens, and returns their tokens.
    fn share_prefix(&mut self, id: usize, len: usize) -> usize {
        let (first, block_tokens) = (self.sequences[0].clone(), self.config.topology.block_tokens());
        let (sequence, blocks) = (&mut self.sequences[id], len / block_tokens);
        sequence.blocks[..blocks].copy_from_slice(&first.blocks[..blocks]);
        sequence
            .layers
            .iter_mut()
            .zip(&first.layers)
            .for_each(|(own, other)| own.share_prefix(other, blocks * block_tokens));
        blocks * block_tokens
    }

    /// Makes some steps captured, padded or split by a runner.
    fn dress(&self, entries: Vec<Entry>, rng: &mut Rng) -> Step {
        let tokens: usize = entries.iter().map(|entry| entry.scheduled).sum();
        let context = entries.iter().map(|entry| entry.computed + entry.scheduled).fold(1, usize::max);
        let decodes = entries
            .iter()
            .all(|entry| entry.sequence.is_none_or(|id| entry.computed >= self.sequences[id].prompt_len));
        let mut step = Step { entries, ..Step::default() };
        match rng.u8(..8) {
            0..=3 if decodes => {
                let requests = step.entries.len() + rng.usize(1..=2);
                step.graph = Some(GraphShape {
                    requests,
                    tokens: tokens + rng.usize(1..=5),
                    context: context + rng.usize(..9),
                });
            }
            0 => step.padded_tokens = Some(rng.usize(..=tokens + 3)),
            1 if self.config.topology.pcp() > 1 => {
                step.rows = Some(random_rows(&step.entries, self.config.topology.pcp(), rng))
            }
            _ => {}
        }
        step
    }

    pub fn plan(&self, step: &Step, planner: &mut Planner) -> ascend_sfa::Result<()> {
        self.with_batch(step, |batch| match &step.rows {
            Some(rows) => planner.use_rows(batch, &rows.iter().map(Vec::as_slice).collect::<Vec<_>>()),
            None => planner.split(batch),
        })
    }

    /// Calls `work` with the batch of a step.
    pub fn with_batch<T>(&self, step: &Step, work: impl FnOnce(&Batch<'_>) -> T) -> T {
        let request = |entry: &Entry| match entry.sequence.map(|id| &self.sequences[id]) {
            Some(sequence) => {
                Request::new(entry.computed, entry.scheduled, sequence.prompt_len, &sequence.blocks)
            }
            None => Request::padding(entry.scheduled),
        };
        let requests: Vec<_> = step.entries.iter().map(request).collect();
        let mut batch = Batch::new(&requests);
        (batch.graph, batch.padded_tokens) = (step.graph, step.padded_tokens);
        work(&batch)
    }
}

/// A split that no rule gives: each request is replicated, or cut in two for any two ranks.
fn random_rows(entries: &[Entry], pcp: usize, rng: &mut Rng) -> Vec<Vec<Row>> {
    let mut rows = vec![Vec::new(); pcp];
    for (request, &Entry { computed, scheduled, .. }) in entries.iter().enumerate() {
        let (row, cut) =
            (|offset, len| Row { request, start_pos: computed + offset, len }, rng.usize(..=scheduled));
        if rng.bool() {
            rows.iter_mut().for_each(|rank| rank.push(row(0, scheduled)));
        } else {
            rows[rng.usize(..pcp)].push(row(cut, scheduled - cut));
            rows[rng.usize(..pcp)].push(row(0, cut));
        }
    }
    rows
}
