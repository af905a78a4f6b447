//! The check that all ranks of a stage have the same configuration, operators and batch.
//!
//! Each rank's fingerprint goes to all in one small collective, ahead of the step's first layer. On the host the
//! result is read at once. On a device only the first is: later ones are copied to a mailbox without waiting, and
//! looked at in the following steps.

use std::fmt::Debug;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::backend::Backend;
use crate::comm::Traffic;
use crate::config::{LayerConfig, Limits};
use crate::error::{Error, Result};
use crate::memory::{Device, View};
use crate::plan::Step;
use crate::schedule::FINGERPRINT_BYTES;

/// What the first words of a fingerprint are hashes of.
const FIXED_PARTS: [&str; 13] = [
    "the configuration (topology)",
    "the configuration (shape)",
    "the configuration (dtype)",
    "the configuration (limits)",
    "the configuration (kv_cache or index_cache)",
    "the configuration (routing)",
    "the configuration (host_writes_cache)",
    "the configuration (workspace_bytes)",
    "the configuration (token_split)",
    "the configuration (batch_invariant)",
    "the configuration (hardware)",
    "the configuration (check_steps)",
    "the operator package or its options",
];

#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
struct Fingerprint {
    fixed: [u64; FIXED_PARTS.len()],
    batch: u64,
    requests: u32,
    tokens: u32,
    /// On a device, of the batches before. A later post may overwrite one that was never read.
    earlier_batches: u64,
}

pub(super) struct Agreement {
    /// The parts that no step changes.
    own: Fingerprint,
    received: Vec<Fingerprint>,
    checks_steps: bool,
    on_device: bool,
    /// Whether the ranks have once been seen to agree.
    settled: bool,
    /// What the checks have carried, which is not a layer's work.
    pub traffic: Traffic,
}

/// A loaded step's fingerprint, and when it was last exchanged.
#[derive(Clone, Copy, Default)]
pub(super) struct StepCheck {
    fingerprint: Fingerprint,
    ran_eagerly: bool,
    in_capture: Option<usize>,
}

impl StepCheck {
    pub fn fingerprint(&self) -> [u8; FINGERPRINT_BYTES] {
        bytemuck::cast(self.fingerprint)
    }
}

impl Agreement {
    pub fn new(config: &LayerConfig, backend: &dyn Backend, index_scores: bool) -> Self {
        // Caches may differ in size.
        let limits = Limits { num_blocks: None, ..config.limits };
        let parts: [&dyn Debug; FIXED_PARTS.len()] = [
            &config.topology,
            &(config.shape, config.index_pool),
            &config.dtype,
            &limits,
            &(config.kv_cache, config.index_cache),
            &config.routing,
            &config.host_writes_cache,
            &config.workspace_bytes,
            &config.token_split,
            &config.batch_invariant,
            &config.hardware,
            &config.check_steps,
            &(backend.edition(), index_scores),
        ];
        let fixed = parts.map(|part| xxh3_64(format!("{part:?}").as_bytes()));
        Self {
            own: Fingerprint { fixed, ..Fingerprint::default() },
            received: vec![Fingerprint::default(); config.topology.stage_size()],
            checks_steps: config.check_steps && config.topology.stage_size() > 1,
            on_device: backend.device() != Device::Host,
            settled: false,
            traffic: Traffic::default(),
        }
    }

    pub fn check_of(&mut self, step: &Step) -> StepCheck {
        let mut fingerprint = self.own;
        if self.checks_steps {
            fingerprint.batch = step.digest();
            fingerprint.requests = step.requests.len() as u32;
            fingerprint.tokens = step.requests.iter().map(|entry| entry.scheduled as u32).sum();
        }
        // The host does not see a replay, so a captured step counts once it is loaded.
        if step.graph.is_some() {
            self.remember(&fingerprint);
        }
        StepCheck { fingerprint, ..StepCheck::default() }
    }

    fn remember(&mut self, fingerprint: &Fingerprint) {
        if self.on_device && self.settled {
            self.own.earlier_batches =
                xxh3_64_with_seed(&fingerprint.batch.to_le_bytes(), self.own.earlier_batches);
        }
    }

    /// Whether the exchange must be queued now. Each capture gets its own, so that every replay carries one.
    pub fn is_due(&self, check: &StepCheck, capture: Option<usize>) -> bool {
        match capture {
            Some(_) => self.settled && self.checks_steps && check.in_capture != capture,
            None => !self.settled || (self.checks_steps && !check.ran_eagerly),
        }
    }

    /// Takes the fingerprints that the exchange leaves in `gathered`.
    pub fn receive(
        &mut self,
        backend: &mut dyn Backend,
        gathered: View<'_>,
        check: &mut StepCheck,
        capture: Option<usize>,
    ) -> Result<()> {
        if !self.on_device || !self.settled {
            backend.download(bytemuck::cast_slice_mut(&mut self.received), gathered)?;
            self.difference().map_or(Ok(()), Err)?;
            self.settled = true;
        }
        if self.on_device && self.checks_steps {
            backend.post(gathered)?;
            self.remember(&check.fingerprint);
        }
        check.ran_eagerly |= capture.is_none();
        check.in_capture = capture;
        Ok(())
    }

    /// Reports a difference that a device has posted. It never waits for the device.
    pub fn check_mailbox(&mut self, backend: &mut dyn Backend) -> Result<()> {
        if !(self.on_device && self.settled && self.checks_steps) {
            return Ok(());
        }
        let mut read = || {
            backend.read_mailbox(bytemuck::cast_slice_mut(&mut self.received));
            self.difference().map(|error| (error, xxh3_64(bytemuck::cast_slice(&self.received))))
        };
        let Some(mut seen) = read() else { return Ok(()) };
        // A post that is still arriving looks like a difference too, but does not stay the same.
        loop {
            std::thread::sleep(Duration::from_millis(20));
            match read() {
                None => return Ok(()),
                Some(again) if again == seen => return Err(seen.0),
                Some(again) => seen = again,
            }
        }
    }

    fn difference(&self) -> Option<Error> {
        let first = self.received[0];
        let (rank, other) = self.received.iter().enumerate().find(|(_, other)| **other != first)?;
        let what = match (0..FIXED_PARTS.len()).find(|&part| first.fixed[part] != other.fixed[part]) {
            Some(part) => FIXED_PARTS[part].to_owned(),
            None if first.batch == other.batch => "an earlier step's batch".to_owned(),
            None if (first.requests, first.tokens) == (other.requests, other.tokens) => {
                "the step's batch (its lengths, block ids, rows or padding)".to_owned()
            }
            None => format!(
                "the step's batch ({} requests with {} tokens, against {} with {})",
                first.requests, first.tokens, other.requests, other.tokens
            ),
        };
        Some(Error::collective(
            "agreement",
            format_args!("ranks disagree: ranks 0 and {rank} differ in {what}"),
        ))
    }
}
