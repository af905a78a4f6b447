//! The figures of a device that the time model needs.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure};

/// What operations cost on one kind of device. Every `auto` choice minimises the time that these figures give.
///
/// The figures for Atlas A2 and A3 are fitted to other people's published profiles. `ascend-sfa bench --calibrate`
/// measures them on the device at hand.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Hardware {
    /// The fixed cost of an attention call, in microseconds.
    pub attention_start_us: f64,
    /// The tokens that attend at once: each core takes whole tokens.
    pub attention_cores: usize,
    /// A core's time for one token with 2048 index slots, apart from its heads.
    pub attention_token_us: f64,
    /// What each head adds to that.
    pub attention_head_us: f64,
    /// The fixed cost of an indexer call.
    pub indexer_start_us: f64,
    /// The time to score one query-key pair with 64 heads.
    pub indexer_pair_us: f64,
    /// The fixed cost of any other operation.
    pub launch_us: f64,
    /// The rate of the device's memory, in GB/s.
    pub memory_gb_per_s: f64,
    /// The fixed cost of a collective. None takes it from HCCL's published times on A3.
    pub collective_latency_us: Option<f64>,
    /// The rate at which a rank receives. None takes it from the same times.
    pub link_gb_per_s: Option<f64>,
    /// The ranks in one server, if a slower network joins the servers.
    pub server_ranks: Option<usize>,
    /// The rate of that network for each rank.
    pub network_gb_per_s: Option<f64>,
}

impl Hardware {
    /// The names that [`named`](Self::named) knows.
    pub const NAMES: [&str; 2] = ["a2", "a3"];

    /// One die of an Atlas A3.
    pub const A3: Self = Self {
        attention_start_us: 26.0,
        attention_cores: 24,
        attention_token_us: 56.8,
        attention_head_us: 0.192,
        indexer_start_us: 22.0,
        indexer_pair_us: 134e-6,
        launch_us: 2.5,
        memory_gb_per_s: 1200.0,
        collective_latency_us: None,
        link_gb_per_s: None,
        server_ranks: None,
        network_gb_per_s: None,
    };

    /// An Atlas A2 (910B3): A3's figures for 20 cores at 1.8 GHz in place of 24 at 1.85, with RoCE between
    /// servers of 8.
    pub const A2: Self = Self {
        attention_cores: 20,
        attention_token_us: Self::A3.attention_token_us * 1.85 / 1.8,
        attention_head_us: Self::A3.attention_head_us * 1.85 / 1.8,
        indexer_pair_us: Self::A3.indexer_pair_us * (24.0 * 1.85) / (20.0 * 1.8),
        server_ranks: Some(8),
        network_gb_per_s: Some(25.0),
        ..Self::A3
    };

    /// The figures of `a2` or `a3`, in either case.
    pub fn named(name: &str) -> Option<Self> {
        match name.to_lowercase().as_str() {
            "a2" => Some(Self::A2),
            "a3" => Some(Self::A3),
            _ => None,
        }
    }

    /// The figures of `a2` or `a3`, or those in the JSON file at this path.
    pub fn open(name_or_path: &std::path::Path) -> Result<Self> {
        if let Some(known) = Self::named(&name_or_path.to_string_lossy()) {
            return Ok(known);
        }
        let given = name_or_path.display();
        let bytes = std::fs::read(name_or_path).map_err(|error| {
            Error::invalid("hardware", format_args!("`{given}` is not a2, a3 or a readable file: {error}"))
        })?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        Self::parse(&text, &format!("{given}: "))
    }

    /// The figures in a JSON object with the names of these fields.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::parse(text, "")
    }

    fn parse(text: &str, origin: &str) -> Result<Self> {
        let unreadable = |error| Error::invalid("hardware", format_args!("{origin}{error}"));
        let hardware: Self = serde_json::from_str(text).map_err(unreadable)?;
        hardware.check().map(|()| hardware)
    }

    /// What [`from_json`](Self::from_json) reads.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("numbers always serialise")
    }

    pub(super) fn check(&self) -> Result<()> {
        let times = [
            ("attention_start_us", Some(self.attention_start_us)),
            ("attention_token_us", Some(self.attention_token_us)),
            ("attention_head_us", Some(self.attention_head_us)),
            ("indexer_start_us", Some(self.indexer_start_us)),
            ("indexer_pair_us", Some(self.indexer_pair_us)),
            ("launch_us", Some(self.launch_us)),
            ("collective_latency_us", self.collective_latency_us),
        ];
        for (field, time) in times {
            let Some(time) = time else { continue };
            ensure!(time.is_finite() && time >= 0.0, "hardware", "{field} must be 0 or more, got {time}");
        }
        let sizes = [
            ("attention_cores", Some(self.attention_cores as f64)),
            ("memory_gb_per_s", Some(self.memory_gb_per_s)),
            ("link_gb_per_s", self.link_gb_per_s),
            ("server_ranks", self.server_ranks.map(|ranks| ranks as f64)),
            ("network_gb_per_s", self.network_gb_per_s),
        ];
        for (field, size) in sizes {
            let Some(size) = size else { continue };
            ensure!(size.is_finite() && size > 0.0, "hardware", "{field} must be above 0, got {size}");
        }
        let whole = self.server_ranks.is_some() == self.network_gb_per_s.is_some();
        ensure!(whole, "hardware", "server_ranks and network_gb_per_s must be given together");
        Ok(())
    }
}
