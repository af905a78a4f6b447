//! The KV pool: stores, the prefix lookup, and a rank's pages to a store and back.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::ptr;

use super::arguments::{Growing, array, create, given, growing, required, text, timeout};
use super::layer::SfaLayer;
use super::memory::{Planes, SfaCache};
use super::{SfaStatus, destroy, guard};
use crate::error::{Error, Result, ensure, ensure_size};
use crate::layer::{Layer, Pages};
use crate::pool::{Hit, KeySpace, Loaded, MemoryStore, Miss, MooncakeOptions, MooncakeStore, Prompt, Store};

/// A store of saved pages. Threads may share it.
pub struct SfaStore(Box<dyn Store>);

/// Keys and values that do not depend on TP, PCP, DCP, the interleave or the indexer shards.
pub const SFA_KEYS_PORTABLE: u32 = 1;
/// The caches include an MTP layer, so the last chunk of a hit is not loaded, and must be computed again.
pub const SFA_KEYS_DRAFT_LAYERS: u32 = 2;

/// A request's prefix, and where this rank keeps it.
/// A chunk is `block_size * dcp` tokens, or `block_size` with `SFA_KEYS_PORTABLE`.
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
    /// The request's blocks, one for each `block_size * dcp` tokens.
    pub block_ids: *const i32,
    pub num_blocks: usize,
    /// The caches of the stage's layers, in order.
    pub caches: *const *const SfaCache,
    pub num_caches: usize,
    /// The number of the first of those layers in the whole model. Only layerwise keys name it.
    pub first_layer: usize,
}

/// How far a lookup or a load got.
#[repr(C)]
pub struct SfaPoolResult {
    pub struct_size: usize,
    /// A lookup's hit, which is the `end` to load. After a load, the leading tokens that every rank of the stage has.
    pub tokens: usize,
    /// The key at which this rank stopped and why, as a C string. It is empty if there is none.
    pub miss: [c_char; 512],
}

impl SfaPoolResult {
    fn new(tokens: usize, miss: Option<Miss>) -> Self {
        let mut result = Self { struct_size: 0, tokens, miss: [0; _] };
        let text = miss.map(|miss| miss.to_string()).unwrap_or_default();
        let kept = &text[..text.floor_char_boundary(result.miss.len() - 1)];
        result.miss[..kept.len()].copy_from_slice(bytemuck::cast_slice(kept.as_bytes()));
        result
    }
}

/// How to reach a Mooncake store. Null and zero ask for the defaults.
#[repr(C)]
pub struct SfaMooncakeOptions {
    pub struct_size: usize,
    /// "HOST:PORT", or "etcd://HOST:PORT;HOST:PORT...". Required.
    pub master: *const c_char,
    /// The name by which other clients reach this one. Default "127.0.0.1".
    pub local_host: *const c_char,
    /// Default "tcp". vllm-ascend lends its memory over "ascend".
    pub protocol: *const c_char,
    /// Default "P2PHANDSHAKE".
    pub metadata_server: *const c_char,
    /// vllm-ascend's `tenant_id`. Any but "default" is refused, since Mooncake's C interface has no other.
    pub tenant: *const c_char,
    /// The NPU of the "ascend" transport. By default it is the calling thread's.
    pub npu: *const u32,
    /// The memory that this client lends to the store.
    pub lent_bytes: usize,
    /// The memory through which values on disk are read. Default 128 MiB.
    pub buffer_bytes: usize,
    /// The longest wait for one batch. Default 10 s.
    pub timeout_ms: u32,
}

impl SfaMooncakeOptions {
    /// # Safety
    /// The module's contract.
    unsafe fn connect(&self) -> Result<SfaStore> {
        // SAFETY: promised by the caller.
        let mut options = MooncakeOptions::new(unsafe { text("master", self.master) }?)?;
        for (name, given, option) in [
            ("local_host", self.local_host, &mut options.local_host),
            ("protocol", self.protocol, &mut options.protocol),
            ("metadata_server", self.metadata_server, &mut options.metadata_server),
            ("tenant", self.tenant, &mut options.tenant),
        ] {
            if !given.is_null() {
                // SAFETY: promised by the caller.
                *option = unsafe { text(name, given) }?.into();
            }
        }
        // SAFETY: promised by the caller.
        options.npu = unsafe { array("npu", self.npu, usize::from(!self.npu.is_null())) }?.first().copied();
        options.lent_bytes = self.lent_bytes;
        options.buffer_bytes = given(self.buffer_bytes).unwrap_or(options.buffer_bytes);
        options.timeout = timeout(self.timeout_ms).unwrap_or(options.timeout);
        Ok(SfaStore(Box::new(MooncakeStore::connect(&options)?)))
    }
}

growing!(SfaPrefix, SfaPoolResult, SfaMooncakeOptions);

impl SfaPrefix {
    /// # Safety
    /// The module's contract.
    unsafe fn keys(&self, layer: &Layer, flags: u32) -> Result<(KeySpace, Prompt)> {
        let unknown = flags & !(SFA_KEYS_PORTABLE | SFA_KEYS_DRAFT_LAYERS);
        ensure!(unknown == 0, "keys", "{unknown} is not made of SFA_KEYS values");
        // SAFETY: promised by the caller.
        let space = KeySpace::for_layer(unsafe { text("prefix.model", self.model) }?, layer.config())?;
        let mut space = given(self.layerwise_layers).into_iter().try_fold(space, KeySpace::layerwise)?;
        if flags & SFA_KEYS_PORTABLE != 0 {
            space = space.portable()?;
        }
        if flags & SFA_KEYS_DRAFT_LAYERS != 0 {
            space = space.with_draft_layers();
        }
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
    flags: u32,
    work: impl FnOnce(&mut Layer, &Pages<'_>, &KeySpace) -> Result<T>,
) -> Result<T> {
    let device = layer.backend().device();
    // SAFETY: promised by the caller, for the struct and all that it points to.
    let (prefix, (space, prompt), block_ids, planes) = unsafe {
        let prefix = SfaPrefix::read("prefix", prefix)?;
        let caches = array("prefix.caches", prefix.caches, prefix.num_caches)?;
        let planes = caches.iter().map(|&cache| Planes::read(cache, device)).collect::<Result<Vec<_>>>()?;
        let keys = prefix.keys(layer, flags)?;
        let block_ids = array("prefix.block_ids", prefix.block_ids, prefix.num_blocks)?;
        (prefix, keys, block_ids, planes)
    };
    let caches: Vec<_> = planes.iter().map(Planes::cache).collect();
    let tokens = prefix.start..prefix.end;
    let first_layer = prefix.first_layer;
    work(layer, &Pages { prompt: &prompt, tokens, block_ids, caches: &caches, first_layer }, &space)
}

/// # Safety
/// The module's contract.
unsafe fn lookup(layer: &SfaLayer, store: &SfaStore, prefix: *const SfaPrefix, flags: u32) -> Result<Hit> {
    // SAFETY: promised by the caller.
    let (space, prompt) = unsafe { SfaPrefix::read("prefix", prefix)?.keys(&layer.0, flags) }?;
    space.lookup(&prompt, 0, &*store.0)
}

/// # Safety
/// The module's contract.
unsafe fn load(
    layer: &mut SfaLayer,
    store: &SfaStore,
    prefix: *const SfaPrefix,
    flags: u32,
) -> Result<Loaded> {
    // SAFETY: promised by the caller.
    unsafe {
        with_pages(&mut layer.0, prefix, flags, |layer, pages, space| {
            layer.load_pages(pages, space, &*store.0)
        })
    }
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
    let options = SfaMooncakeOptions {
        struct_size: size_of::<SfaMooncakeOptions>(),
        master,
        local_host,
        protocol: ptr::null(),
        metadata_server: ptr::null(),
        tenant: ptr::null(),
        npu: ptr::null(),
        lent_bytes,
        buffer_bytes: 0,
        timeout_ms,
    };
    // SAFETY: the module's contract.
    unsafe { sfa_store_mooncake_with(&options, out) }
}

/// Connects to a Mooncake store over any of its transports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_store_mooncake_with(
    options: *const SfaMooncakeOptions,
    out: Option<&mut MaybeUninit<*mut SfaStore>>,
) -> SfaStatus {
    // SAFETY: the module's contract.
    guard(|| create(out, || unsafe { SfaMooncakeOptions::read("options", options)?.connect() }))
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
        let layer = required("layer", layer)?;
        let store = required("store", store)?;
        let hit_tokens = required("hit_tokens", hit_tokens)?;
        // SAFETY: the module's contract.
        hit_tokens.write(unsafe { lookup(layer, store, prefix, 0) }?.tokens);
        Ok(())
    })
}

/// `sfa_pool_lookup` under `keys`, which is 0 or `SFA_KEYS` values joined by `|`. It also says what ended the hit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_pool_lookup_with(
    layer: Option<&SfaLayer>,
    store: Option<&SfaStore>,
    prefix: *const SfaPrefix,
    keys: u32,
    out: *mut SfaPoolResult,
) -> SfaStatus {
    // SAFETY: the module's contract.
    guard(|| unsafe {
        let hit = lookup(required("layer", layer)?, required("store", store)?, prefix, keys)?;
        SfaPoolResult::new(hit.tokens, hit.miss).write(out)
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
    // SAFETY: the module's contract.
    unsafe { sfa_pool_save_with(layer, store, prefix, 0) }
}

/// `sfa_pool_save` under `keys`. With `SFA_KEYS_PORTABLE`, DCP and an interleave below the block size, it gathers
/// each block to its writer, so every rank of the stage must call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_pool_save_with(
    layer: Option<&mut SfaLayer>,
    store: Option<&SfaStore>,
    prefix: *const SfaPrefix,
    keys: u32,
) -> SfaStatus {
    guard(|| {
        let layer = &mut required("layer", layer)?.0;
        let store = &*required("store", store)?.0;
        // SAFETY: the module's contract.
        let saved = unsafe {
            with_pages(layer, prefix, keys, |layer, pages, space| layer.save_pages(pages, space, store))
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
        let layer = required("layer", layer)?;
        let store = required("store", store)?;
        let tokens = required("tokens", tokens)?;
        // SAFETY: the module's contract.
        tokens.write(unsafe { load(layer, store, prefix, 0) }?.tokens);
        Ok(())
    })
}

/// `sfa_pool_load` under `keys`. It also says what this rank could not load, and the likely cause of a wrong size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_pool_load_with(
    layer: Option<&mut SfaLayer>,
    store: Option<&SfaStore>,
    prefix: *const SfaPrefix,
    keys: u32,
    out: *mut SfaPoolResult,
) -> SfaStatus {
    // SAFETY: the module's contract.
    guard(|| unsafe {
        let layer = required("layer", layer)?;
        let store = required("store", store)?;
        // A refusal must come before any page is written.
        SfaPoolResult::declared_size("out", out)?;
        let loaded = load(layer, store, prefix, keys)?;
        SfaPoolResult::new(loaded.tokens, loaded.miss).write(out)
    })
}
