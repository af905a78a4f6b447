//! One attention layer on one rank: exchange, write, select, remap, attend, merge.

mod agreement;
mod arguments;
mod cache;
mod execute;
mod inputs;
mod load;
mod pages;
mod run;
mod stages;
pub(crate) mod timing;
mod workspace;

use std::collections::VecDeque;

pub use arguments::{Arguments, IndexQueries};
pub use cache::{Cache, PagedCache};
pub use inputs::{IndexerInputs, Inputs, NewTokens};
pub use pages::Pages;

use crate::backend::Backend;
use crate::comm::{Communicator, Traffic};
use crate::config::{CacheFormat, Hardware, LayerConfig};
use crate::error::{Error, Result};
use crate::memory::{Buffer, DType};
use crate::plan::WriteCheck;
use crate::schedule::{Cost, Scheduler, TransferId};
use crate::topology::Coordinates;
use agreement::Agreement;
use load::LoadedStep;
use stages::Progress;
use timing::Timer;
use workspace::Workspace;

/// Runs the attention layers of a model on one rank.
///
/// [`load`](Self::load) a step once, then call [`forward`](Self::forward), or its stages in order, for each layer.
/// Every rank of the stage must make the same calls, even one without tokens. Ranks whose configurations or batches
/// differ all get an error that names the difference.
///
/// Tensors hold this rank's tokens in the order of [`Planner::rows`](crate::plan::Planner::rows), and this rank's
/// heads. They may have more rows than the step has tokens; the rest is left alone. A call checks its arguments
/// before it sends or writes anything, so after a refusal it can be repeated with the right ones.
///
/// The workspace grows with the steps, up to [`LayerConfig::workspace_bytes`], unless [`reserve`](Self::reserve)
/// takes it all at once. Beyond that nothing is allocated, and no steady step waits for the device.
///
/// ```
/// use std::time::Duration;
///
/// use ascend_sfa::backend::reference;
/// use ascend_sfa::comm::local_ranks;
/// use ascend_sfa::layer::{IndexerInputs, Inputs, Layer};
/// use ascend_sfa::memory::{DType, View};
/// use ascend_sfa::plan::{AttentionShape, Batch, LayerConfig, Limits, Planner, Request};
/// use ascend_sfa::topology::Topology;
///
/// let topology = Topology::new(1, 1, 1)?;
/// let limits = Limits::new(16, 4, 128);
/// let shape =
///     AttentionShape { heads: 1, latent_dim: 1, rope_dim: 0, index_heads: 1, index_dim: 1, topk: 2, scale: 1.0 };
/// let config = LayerConfig::new(topology, shape, DType::F32, limits);
/// let communicator = local_ranks(&topology, Duration::from_secs(60)).remove(0);
/// let mut layer = Layer::new(config, 0, reference(), Box::new(communicator))?;
/// let cache = layer.allocate_cache(1, true)?;
///
/// // Once a step: a prompt of three tokens, in block 0.
/// let mut planner = Planner::new(topology, limits, 0)?;
/// planner.split(&Batch::new(&[Request::new(0, 3, 3, &[0])]))?;
/// layer.load(&planner)?;
///
/// // Once a layer. The indexer dislikes the second token, and queries of 0 weigh the selected ones equally.
/// let indexer = IndexerInputs {
///     q: View::of(&[1.0f32; 3], &[3, 1, 1])?,
///     key: View::of(&[5.0f32, 1.0, 3.0], &[3, 1])?,
///     weights: View::of(&[1.0f32; 3], &[3, 1])?,
/// };
/// let inputs = Inputs {
///     q_nope: View::of(&[0.0f32; 3], &[3, 1, 1])?,
///     q_rope: None,
///     kv_latent: View::of(&[10.0f32, 20.0, 50.0], &[3, 1])?,
///     k_rope: None,
///     indexer: Some(indexer),
/// };
/// let mut topk = [0i32; 6];
/// let mut out = [0.0f32; 3];
/// cache.with(|cache| {
///     layer.forward(&inputs, cache, View::of_mut(&mut topk, &[3, 2])?, View::of_mut(&mut out, &[3, 1, 1])?)
/// })?;
/// assert_eq!(topk, [0, -1, 0, 1, 0, 2]);
/// assert_eq!(out, [10.0, 15.0, 30.0]);
/// # Ok::<(), ascend_sfa::Error>(())
/// ```
pub struct Layer {
    config: LayerConfig,
    rank: usize,
    place: Coordinates,
    scheduler: Scheduler,
    /// None if the host writes the caches.
    write_check: Option<WriteCheck>,
    agreement: Agreement,
    /// One for the main step and each draft step.
    steps: Vec<LoadedStep>,
    active: usize,
    progress: Progress,
    /// The active step's collectives that are under way, oldest first.
    travelling: VecDeque<TransferId>,
    workspace: Workspace,
    /// Where the used corner of a sparse table is uploaded to.
    table_corner: Buffer,
    pub(crate) timer: Timer,
    // Dropped after the buffers, which may need them.
    communicator: Box<dyn Communicator>,
    backend: Box<dyn Backend>,
}

/// The parts of a new layer whose making can fail on one rank alone.
struct Prepared {
    scheduler: Scheduler,
    write_check: Option<WriteCheck>,
    agreement: Agreement,
    steps: Vec<LoadedStep>,
    table_corner: Buffer,
}

impl Layer {
    /// Refuses a configuration that the backend cannot serve, and a workspace that is too small for its limits.
    /// It waits for no other rank.
    pub fn new(
        config: LayerConfig,
        rank: usize,
        mut backend: Box<dyn Backend>,
        mut communicator: Box<dyn Communicator>,
    ) -> Result<Self> {
        config.check()?;
        let place = config.topology.coordinates(rank)?;
        // One host's operators or memory may differ from the others', which would then wait for it.
        let Prepared { scheduler, write_check, agreement, steps, table_corner } =
            Self::prepare(config, backend.as_mut()).inspect_err(|error| communicator.abort(error))?;
        Ok(Self {
            config,
            rank,
            place,
            scheduler,
            write_check,
            agreement,
            steps,
            active: 0,
            progress: Progress::default(),
            travelling: VecDeque::with_capacity(8),
            workspace: Workspace::empty()?,
            table_corner,
            timer: Timer::default(),
            communicator,
            backend,
        })
    }

    fn prepare(mut config: LayerConfig, backend: &mut dyn Backend) -> Result<Prepared> {
        config.hardware =
            config.hardware.or(backend.hardware().and_then(Hardware::named)).or(Some(Hardware::A3));
        if config.index_format_may_vary() {
            backend.accept(&LayerConfig { index_cache: CacheFormat::Auto, ..config })?;
        }
        // Scores matter only to a sharded indexer cache.
        let index_scores = backend.accept(&config)?.index_scores || config.topology.indexer_shards() == 1;
        let scheduler = Scheduler::new(&config, index_scores)?;
        let steps = (0..=config.limits.speculative_tokens).map(|_| LoadedStep::new(&scheduler, backend));
        let steps = steps.collect::<Result<_>>()?;
        let write_check =
            (!config.host_writes_cache).then(|| WriteCheck::new(&config.topology, &config.limits));
        Ok(Prepared {
            write_check: write_check.transpose()?,
            agreement: Agreement::new(&config, backend, index_scores),
            steps,
            table_corner: backend.allocate(scheduler.setting().largest_table_corner() * DType::I32.size())?,
            scheduler,
        })
    }

    /// Its configuration.
    pub fn config(&self) -> &LayerConfig {
        &self.config
    }

    /// Its backend, for moving tensors and for waiting.
    pub fn backend(&mut self) -> &mut dyn Backend {
        self.backend.as_mut()
    }

    #[cfg(feature = "cli")]
    pub(crate) fn backend_and_communicator(&mut self) -> (&mut dyn Backend, &mut dyn Communicator) {
        (self.backend.as_mut(), self.communicator.as_mut())
    }

    /// The workspace that it holds now, in bytes.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.held()
    }

    /// What its communicator has carried so far.
    pub fn traffic(&self) -> Traffic {
        self.communicator.traffic()
    }

    /// All its layers' work so far, as counted in the communicator and the backend. The ranks' check of each step is
    /// left out.
    pub fn usage(&self) -> Cost {
        let all = self.traffic();
        let checks = self.agreement.traffic;
        Cost {
            recv_bytes: all.recv_bytes.saturating_sub(checks.recv_bytes),
            collectives: all.collectives.saturating_sub(checks.collectives),
            scored_pairs: self.backend.scored_pairs(),
        }
    }

    /// Tells the other ranks that this one has failed outside the layer, so that they stop waiting for it.
    pub fn abort(&mut self, cause: &Error) {
        self.travelling.clear();
        self.communicator.abort(cause);
    }

    /// Memory that collectives can use: the communicator's own if it has any, else the backend's.
    fn collective_memory(&mut self, bytes: usize) -> Result<Buffer> {
        self.communicator.workspace(bytes)?.map_or_else(|| self.backend.allocate(bytes), Ok)
    }
}
