//! The crate's one error type.

use std::fmt::Display;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong. Nothing was sent or written.
    #[error("{field}: {reason}")]
    Invalid {
        /// The argument or field at fault.
        field: String,
        /// What was expected, and what came.
        reason: String,
    },
    /// The request is well formed, but this backend or version cannot serve it.
    #[error("{what} is not supported: {remedy}")]
    Unsupported {
        /// The shape, mode or topology that was asked for.
        what: String,
        /// What to change.
        remedy: String,
    },
    /// A run-time library or device could not be found.
    #[error("{0}")]
    Unavailable(String),
    /// A call into the vendor's runtime failed.
    #[error("{call} failed with code {code}: {message}")]
    Device {
        /// The function that failed.
        call: String,
        /// Its status code.
        code: i64,
        /// The vendor's own explanation.
        message: String,
    },
    /// A collective did not complete: a peer failed, disagreed or never came.
    #[error("collective `{name}` failed: {reason}")]
    Collective {
        /// What the collective carries, such as `new KV`.
        name: String,
        /// The cause, naming the ranks involved.
        reason: String,
    },
    /// One rank of a cluster failed.
    #[error("rank {rank}: {cause}")]
    Rank {
        /// The rank that failed first.
        rank: usize,
        /// Its error.
        cause: Box<Error>,
    },
    /// The KV pool's store failed.
    #[error("KV store: {0}")]
    Store(String),
    /// Memory could not be reserved.
    #[error("out of memory: cannot reserve {bytes} bytes for {purpose}")]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
        /// What it was for.
        purpose: String,
    },
    /// A fault in this crate, such as a caught panic.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(field: impl Display, reason: impl Display) -> Self {
        Self::Invalid { field: field.to_string(), reason: reason.to_string() }
    }

    /// An [`Error::Unsupported`].
    pub fn unsupported(what: impl Display, remedy: impl Display) -> Self {
        Self::Unsupported { what: what.to_string(), remedy: remedy.to_string() }
    }

    /// An [`Error::Collective`].
    pub fn collective(name: impl Display, reason: impl Display) -> Self {
        Self::Collective { name: name.to_string(), reason: reason.to_string() }
    }

    /// Whether the caller's input is at fault, as opposed to the run.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Invalid { .. } | Self::Unsupported { .. } => true,
            Self::Rank { cause, .. } => cause.is_bad_input(),
            _ => false,
        }
    }

    /// Runs `work` and turns a panic into [`Error::Internal`], for use at thread and language boundaries.
    pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
            Err(Self::Internal(text.unwrap_or("panic").to_owned()))
        })
    }
}

/// Returns [`Error::Invalid`] for `field` unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $field:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::Error::invalid($field, format_args!($($reason)+)));
        }
    };
}
pub(crate) use ensure;

/// Checks that a size lies in `1..=max`.
pub(crate) fn ensure_size(field: &str, value: usize, max: usize) -> Result<()> {
    ensure!((1..=max).contains(&value), field, "must be from 1 to {max}, got {value}");
    Ok(())
}

/// An empty vector with room for `len` items, or an error where `Vec::with_capacity` would abort.
pub(crate) fn reserve<T>(len: usize, purpose: &str) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| Error::OutOfMemory {
        bytes: len.saturating_mul(size_of::<T>()),
        purpose: purpose.to_owned(),
    })?;
    Ok(items)
}
