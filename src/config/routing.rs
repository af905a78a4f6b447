//! The policies by which a step's work is divided.

use strum::{Display, EnumString, IntoStaticStr, VariantArray, VariantNames};

use crate::error::{Result, ensure};

/// How each request's queries meet its sharded history.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Routes {
    /// The least modelled time.
    #[default]
    Auto,
    /// The fewest bytes.
    LeastBytes,
    /// As vllm-ascend does: a step with any prefill gathers the history of every request.
    Gather,
}

/// Whether ranks that hold the same queries divide the indexer's work.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum QuerySplit {
    /// Where the scoring saved outweighs gathering the indices.
    #[default]
    Auto,
    /// Always: each query-key pair has one scorer.
    On,
    /// Never.
    Off,
}

/// Whether a TP group swaps heads for tokens, so that each rank attends with all heads for some of the tokens.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum TokenSplit {
    /// Where the attention saved outweighs the swaps, and only with [`Routes::Auto`].
    #[default]
    Auto,
    /// Wherever several ranks of a TP group hold the same keys.
    On,
    /// Never.
    Off,
}

/// The policy that picks routes. Every rank must use the same.
///
/// Each of the three figures replaces its part of the [`Hardware`](super::Hardware) model once it differs from
/// its default.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Routing {
    /// How queries meet history.
    pub routes: Routes,
    /// Whether indexer work is divided.
    pub query_split: QuerySplit,
    /// The rate at which a rank receives, in GB/s. Default 100.
    pub link_gb_per_s: f64,
    /// The fixed cost of a collective, in microseconds. Default 30.
    pub collective_latency_us: f64,
    /// The rate at which a rank's indexer scores, in TFLOP/s. Default 50.
    pub indexer_tflops: f64,
}

impl Default for Routing {
    fn default() -> Self {
        Self::new(Routes::Auto, QuerySplit::Auto)
    }
}

impl Routing {
    /// A policy with the default figures.
    pub fn new(routes: Routes, query_split: QuerySplit) -> Self {
        Self { routes, query_split, link_gb_per_s: 100.0, collective_latency_us: 30.0, indexer_tflops: 50.0 }
    }

    /// The same policy with the figures that are given, each of which then replaces its part of the hardware's.
    pub fn with_figures(
        self,
        link_gb_per_s: Option<f64>,
        collective_latency_us: Option<f64>,
        indexer_tflops: Option<f64>,
    ) -> Self {
        // A field that equals its default counts as not given, so that value moves to the next float.
        let mark = |given: Option<f64>, held: f64, default: f64| match given {
            Some(value) if value == default => value.next_up(),
            Some(value) => value,
            None => held,
        };
        let defaults = Self::default();
        Self {
            link_gb_per_s: mark(link_gb_per_s, self.link_gb_per_s, defaults.link_gb_per_s),
            collective_latency_us: mark(
                collective_latency_us,
                self.collective_latency_us,
                defaults.collective_latency_us,
            ),
            indexer_tflops: mark(indexer_tflops, self.indexer_tflops, defaults.indexer_tflops),
            ..self
        }
    }

    /// vllm-ascend's behaviour.
    pub fn upstream() -> Self {
        Self::new(Routes::Gather, QuerySplit::Off)
    }

    pub(crate) fn is_upstream(&self) -> bool {
        self.routes == Routes::Gather && self.query_split == QuerySplit::Off
    }

    pub(super) fn check(&self) -> Result<()> {
        for (field, rate) in [("link_gb_per_s", self.link_gb_per_s), ("indexer_tflops", self.indexer_tflops)]
        {
            ensure!(rate.is_finite() && rate > 0.0, field, "must be positive and finite, got {rate}");
        }
        let latency = self.collective_latency_us;
        ensure!(
            latency.is_finite() && latency >= 0.0,
            "collective_latency_us",
            "must be 0 or more, got {latency}"
        );
        Ok(())
    }
}
