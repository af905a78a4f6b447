//! The KV pool: prefixes saved to a store and found again, with vllm-ascend's keys and values, or with
//! [portable](KeySpace::portable) ones that every layout can load.
//!
//! Under DCP a chunk of a prompt is spread over several keys, and it counts as cached only if all of them exist.
//!
//! ```
//! use ascend_sfa::pool::{KeySpace, MemoryStore, Prompt};
//! use ascend_sfa::topology::Topology;
//!
//! let space = KeySpace::new("org/model", Topology::new(2, 1, 2)?)?;
//! let prompt = Prompt::from_hex(600, ["c0ffee", "decade"])?;
//! let store = MemoryStore::new();
//! for key in space.keys(&prompt)?.take(3) {
//!     store.insert(&key, b"pages");
//! }
//! let hit = space.lookup(&prompt, 0, &store)?;
//! assert_eq!(hit.tokens, 256);
//! assert_eq!(hit.miss.map(|miss| (miss.chunk, miss.key.dcp)), Some((1, 1)));
//! # Ok::<(), ascend_sfa::Error>(())
//! ```

mod family;
mod key;
mod lookup;
mod memory_store;
mod mooncake;
mod prompt;
mod share;
mod space;
mod store;
mod transfer;

#[cfg(feature = "cli")]
pub(crate) use family::RowFormats;
pub use key::{Key, KeyFormat, Part};
pub use lookup::{Hit, Miss, Reason};
pub use memory_store::MemoryStore;
pub use mooncake::{MooncakeOptions, MooncakeStore};
pub use prompt::Prompt;
pub(crate) use share::{LayerPlane, LocalPages, Share};
pub use space::KeySpace;
pub use store::{Keys, Presence, Store};
pub(crate) use transfer::Transfer;
pub use transfer::{Loaded, Saved};
