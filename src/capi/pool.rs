//! The KV pool: stores, the prefix lookup, and a rank's pages to a store and back.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::{Growing, array, create, given, growing, required, text, timeout};
use super::layer::SfaLayer;
use super::memory::{Planes, SfaCache};
use super::{SfaStatus, destroy, guard};
use crate::error::{Error, Result, ensure_size};
use crate::layer::{Layer, Pages};
use crate::pool::{KeySpace, MemoryStore, MooncakeOptions, MooncakeStore, Prompt, Store};

/// A store of saved pages. Threads may share it.
pub struct SfaStore(Box<dyn Store>);

/// A request's prefix, and where this rank keeps it. A chunk is `block_size * dcp` tokens.
#[repr(C)]
pub struct SfaPrefix {
    pub struct_size: usize,
    /// The model's name or path.
    pub model: *const c_char,
    /// For layerwise keys, the model's layers over all pipeline stages; else 0.
    pub layerwise_layers: usize,
    pub prompt_tokens: usize,
    /// A chained hash of `hash_bytes` for each whole chunk of the prompt, one after another.
    pub hashes: *const u8,
    pub hash_bytes: usize,
    /// The positions to save or load, rounded down to chunks. A lookup reads neither these nor later fields.
    pub start: usize,
    pub end: usize,
    /// The request's blocks, one for each chunk.
    pub block_ids: *const i32,
    pub num_blocks: usize,
    /// The caches of the stage's layers, in order.
    pub caches: *const *const SfaCache,
    pub num_caches: usize,
    /// The number of the first of those layers in the whole model. Only layerwise keys name it.
    pub first_layer: usize,
}

growing!(SfaPrefix);

impl SfaPrefix {
    /// # Safety
    /// The module's contract.
    unsafe fn keys(&self, layer: &Layer) -> Result<(KeySpace, Prompt)> {
        // SAFETY: promised by the caller.
        let space = KeySpace::for_layer(unsafe { text("prefix.model", self.model) }?, layer.config())?;
        let space = given(self.layerwise_layers).into_iter().try_fold(space, KeySpace::layerwise)?;
        ensure_size("prefix.hash_bytes", self.hash_bytes, 256)?;
        // An absurd length is refused before the hashes are followed.
        Prompt::new(self.prompt_tokens, [[]; 0])?;
        let bytes = self.prompt_tokens / space.chunk_tokens() * self.hash_bytes;
        // SAFETY: promised by the caller.
        let hashes = unsafe { array("prefix.hashes", self.hashes, bytes) }?;
        Ok((space, Prompt::new(self.prompt_tokens, hashes.chunks(self.hash_bytes))?))
    }
}

/// # Safety
/// The module's contract.
unsafe fn with_pages<T>(
    layer: &mut Layer,
    prefix: *const SfaPrefix,
    work: impl FnOnce(&mut Layer, &Pages<'_>, &KeySpace) -> Result<T>,
) -> Result<T> {
    let device = layer.backend().device();
    // SAFETY: promised by the caller, for the struct and all that it points to.
    let (prefix, (space, prompt), block_ids, planes) = unsafe {
        let prefix = SfaPrefix::read("prefix", prefix)?;
        let caches = array("prefix.caches", prefix.caches, prefix.num_caches)?;
        let planes = caches.iter().map(|&cache| Planes::read(cache, device)).collect::<Result<Vec<_>>>()?;
        let (keys, block_ids) =
            (prefix.keys(layer)?, array("prefix.block_ids", prefix.block_ids, prefix.num_blocks)?);
        (prefix, keys, block_ids, planes)
    };
    let caches: Vec<_> = planes.iter().map(Planes::cache).collect();
    let (tokens, first_layer) = (prefix.start..prefix.end, prefix.first_layer);
    work(layer, &Pages { prompt: &prompt, tokens, block_ids, caches: &caches, first_layer }, &space)
}

/// Creates an empty store in this process's memory.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_store_memory(out: Option<&mut MaybeUninit<*mut SfaStore>>) -> SfaStatus {
    guard(|| create(out, || Ok(SfaStore(Box::new(MemoryStore::new())))))
}

/// Connects over TCP to the Mooncake master at "HOST:PORT", and lends it `lent_bytes` of memory.
/// `local_host`, by which other clients reach this one, may be null for 127.0.0.1. `timeout_ms` bounds each batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_store_mooncake(
    master: *const c_char,
    local_host: *const c_char,
    lent_bytes: usize,
    timeout_ms: u32,
    out: Option<&mut MaybeUninit<*mut SfaStore>>,
) -> SfaStatus {
    let connect = || {
        // SAFETY: the module's contract.
        let mut options = MooncakeOptions::new(unsafe { text("master", master) }?)?;
        if !local_host.is_null() {
            // SAFETY: the module's contract.
            options.local_host = unsafe { text("local_host", local_host) }?.into();
        }
        (options.lent_bytes, options.timeout) = (lent_bytes, timeout(timeout_ms).unwrap_or(options.timeout));
        Ok(SfaStore(Box::new(MooncakeStore::connect(&options)?)))
    };
    guard(|| create(out, connect))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfa_store_destroy(store: Option<Box<SfaStore>>) {
    destroy(store);
}

/// Stores the tokens of the leading chunks whose keys all exist, for the layer's layout. A store that fails is a miss.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_pool_lookup(
    layer: Option<&SfaLayer>,
    store: Option<&SfaStore>,
    prefix: *const SfaPrefix,
    hit_tokens: Option<&mut MaybeUninit<usize>>,
) -> SfaStatus {
    guard(|| {
        let (layer, store, hit_tokens) =
            (required("layer", layer)?, required("store", store)?, required("hit_tokens", hit_tokens)?);
        // SAFETY: the module's contract.
        let (space, prompt) = unsafe { SfaPrefix::read("prefix", prefix)?.keys(&layer.0) }?;
        hit_tokens.write(space.lookup(&prompt, 0, &*store.0)?.tokens);
        Ok(())
    })
}

/// Saves the chunks that this rank is the writer of, unless they exist. It joins no collective.
/// `SFA_STATUS_STORE` says that a put failed; the layer is unharmed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_pool_save(
    layer: Option<&mut SfaLayer>,
    store: Option<&SfaStore>,
    prefix: *const SfaPrefix,
) -> SfaStatus {
    guard(|| {
        let (layer, store) = (&mut required("layer", layer)?.0, &*required("store", store)?.0);
        // SAFETY: the module's contract.
        let saved = unsafe {
            with_pages(layer, prefix, |layer, pages, space| layer.save_pages(pages, space, store))
        }?;
        saved.failure.map_or(Ok(()), |miss| Err(Error::Store(miss.to_string())))
    })
}

/// Loads this rank's pages, and stores how many leading tokens every rank of the stage now has. All must call it.
/// A value that is gone or has the wrong size is no error: it cuts that count back to its chunk.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_pool_load(
    layer: Option<&mut SfaLayer>,
    store: Option<&SfaStore>,
    prefix: *const SfaPrefix,
    tokens: Option<&mut MaybeUninit<usize>>,
) -> SfaStatus {
    guard(|| {
        let (layer, store, tokens) =
            (&mut required("layer", layer)?.0, &*required("store", store)?.0, required("tokens", tokens)?);
        // SAFETY: the module's contract.
        let loaded = unsafe {
            with_pages(layer, prefix, |layer, pages, space| layer.load_pages(pages, space, store))
        }?;
        tokens.write(loaded.tokens);
        Ok(())
    })
}
