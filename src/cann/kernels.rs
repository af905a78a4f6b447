//! The launchers of our own device kernels. Every tensor has dense rows, in the shape that csrc/sfa_kernels.h
//! gives.

use std::ffi::{c_char, c_void};
use std::path::{Path, PathBuf};
use std::ptr;

use super::job::Job;
use super::library::{Library, copy_text};
use super::sparse::Softmax;
use super::sys;
use super::tensor::{Tensor, Type};
use crate::device_kernels::Located;
use crate::error::Result;

const REMEDY: &str = "run `ascend-sfa build-kernels`";

struct Launcher<Arguments> {
    name: &'static str,
    launch: unsafe extern "C" fn(*mut c_void, u32, *const Arguments) -> i32,
}

impl<Arguments> Launcher<Arguments> {
    /// # Safety
    /// `name` must be the launcher that takes `Arguments`.
    unsafe fn load(library: &Library, name: &'static str) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { library.function(name) }.map(|launch| Self { name, launch })
    }

    fn run(&self, job: &Job<'_>, arguments: Arguments) -> Result<()> {
        // SAFETY: the arguments describe tensors of the job, and are read before the launcher returns.
        let status = unsafe { (self.launch)(job.queue.stream(), job.queue.vector_cores, &arguments) };
        job.queue.runtime().check(self.name, status)
    }
}

pub struct Kernels {
    pub file: PathBuf,
    /// What they were built for.
    pub target: String,
    list_visible: Launcher<sys::SfaListVisible>,
    remap: Launcher<sys::SfaRemap>,
    pack_partials: Launcher<sys::SfaPackPartials>,
    merge_partials: Launcher<sys::SfaMergePartials>,
    merge_candidates: Launcher<sys::SfaMergeCandidates>,
}

fn sizes<const N: usize>(tensor: &Tensor) -> [i64; N] {
    std::array::from_fn(|axis| tensor.dim(axis) as i64)
}

/// The strides of all axes but the last.
fn strides<const N: usize>(tensor: &Tensor) -> [i64; N] {
    assert!(tensor.has_dense_rows() && tensor.shape().len() == N + 1, "{tensor:?}");
    std::array::from_fn(|axis| tensor.strides()[axis] as i64)
}

fn pointer<T>(tensor: impl Into<Option<Tensor>>) -> *mut T {
    tensor.into().map_or(ptr::null_mut(), |tensor| tensor.address().cast())
}

impl Kernels {
    /// The kernels, or why there are none.
    pub(super) fn load(place: Located) -> Result<Self, String> {
        match place {
            Located::Off => Err("the device kernels are turned off".into()),
            Located::Missing(places) => {
                let places: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
                Err(format!("no device kernels at {}: {REMEDY}", places.join(" or ")))
            }
            Located::Found(file) => Self::open(&file)
                .map_err(|reason| format!("cannot use {}: {reason}: {REMEDY}", file.display())),
        }
        .inspect_err(|reason| log::info!("CANN's built-in operators will do the glue work: {reason}"))
    }

    fn open(file: &Path) -> Result<Self, String> {
        let library = Library::open(file)?;
        // SAFETY: `sfa_kernels_abi` has this type in every version, and vouches for the other declarations.
        let load = || unsafe {
            let version = library.function::<unsafe extern "C" fn() -> u32>("sfa_kernels_abi")?();
            (version == sys::SFA_KERNELS_ABI).then_some(())?;
            let target = library.function::<unsafe extern "C" fn() -> *const c_char>("sfa_kernels_target")?();
            Some(Self {
                file: file.to_owned(),
                target: copy_text(target)?,
                list_visible: Launcher::load(&library, "sfa_launch_list_visible")?,
                remap: Launcher::load(&library, "sfa_launch_remap")?,
                pack_partials: Launcher::load(&library, "sfa_launch_pack_partials")?,
                merge_partials: Launcher::load(&library, "sfa_launch_merge_partials")?,
                merge_candidates: Launcher::load(&library, "sfa_launch_merge_candidates")?,
            })
        };
        load().ok_or_else(|| "it was built for another version".into())
    }

    /// Whether the kernels take index rows of this length.
    pub fn serve_topk(&self, topk: usize) -> bool {
        topk <= sys::SFA_KERNELS_MAX_TOPK as usize
    }

    /// Whether they take these partial results.
    pub fn serve_parts(&self, parts: &Tensor) -> bool {
        matches!(parts.dtype(), Type::Bf16 | Type::F16) && parts.dim(3) <= sys::SFA_KERNELS_MAX_WIDTH as usize
    }

    pub fn list_visible(&self, job: &Job<'_>, indices: Tensor, counts: Tensor) -> Result<()> {
        let [tokens, topk] = sizes(&indices);
        let [indices_stride] = strides(&indices);
        let [] = strides(&counts);
        let arguments = sys::SfaListVisible {
            indices: pointer(indices),
            counts: pointer(counts),
            tokens,
            topk,
            indices_stride,
        };
        self.list_visible.run(job, arguments)
    }

    /// `shard` is its index, the number of shards and the interleave.
    pub fn remap(&self, job: &Job<'_>, local: Tensor, positions: Tensor, shard: [i32; 3]) -> Result<()> {
        let [tokens, topk] = sizes(&local);
        let [shard, shards, interleave] = shard.map(i64::from);
        let [local_stride] = strides(&local);
        let [positions_stride] = strides(&positions);
        let arguments = sys::SfaRemap {
            local: pointer(local),
            positions: pointer(positions),
            tokens,
            topk,
            local_stride,
            positions_stride,
            shard,
            shards,
            interleave,
        };
        self.remap.run(job, arguments)
    }

    pub fn pack_partials(
        &self,
        job: &Job<'_>,
        (out, lse): (Tensor, Option<Tensor>),
        (source, softmax): (Tensor, Option<Softmax>),
        live_tokens: Tensor,
    ) -> Result<()> {
        let [tokens, groups, heads, width] = sizes(&out);
        let [out_token_stride, out_group_stride, out_head_stride] = strides(&out);
        let [lse_token_stride, lse_group_stride] = lse.as_ref().map_or([0; 2], strides);
        let arguments = sys::SfaPackPartials {
            out: pointer(out),
            lse: pointer(lse),
            source: pointer(source),
            softmax_max: pointer(softmax.map(|softmax| softmax.max)),
            softmax_sum: pointer(softmax.map(|softmax| softmax.sum)),
            live_tokens: pointer(live_tokens),
            tokens,
            groups,
            heads,
            width,
            source_heads: source.dim(1) as i64,
            out_token_stride,
            out_group_stride,
            out_head_stride,
            lse_token_stride,
            lse_group_stride,
        };
        self.pack_partials.run(job, arguments)
    }

    pub fn merge_partials(
        &self,
        job: &Job<'_>,
        (out, lse): (Tensor, Option<Tensor>),
        (parts, part_lse): (Tensor, Tensor),
    ) -> Result<()> {
        let [shards, tokens, heads, width] = sizes(&parts);
        let [out_token_stride, out_head_stride] = strides(&out);
        let [lse_token_stride] = lse.as_ref().map_or([0], strides);
        let [parts_shard_stride, parts_token_stride, parts_head_stride] = strides(&parts);
        let [part_lse_shard_stride, part_lse_token_stride] = strides(&part_lse);
        let arguments = sys::SfaMergePartials {
            out: pointer(out),
            lse: pointer(lse),
            parts: pointer(parts),
            part_lse: pointer(part_lse),
            dtype: parts.dtype().code().into(),
            shards,
            tokens,
            heads,
            width,
            out_token_stride,
            out_head_stride,
            lse_token_stride,
            parts_shard_stride,
            parts_token_stride,
            parts_head_stride,
            part_lse_shard_stride,
            part_lse_token_stride,
        };
        self.merge_partials.run(job, arguments)
    }

    pub fn merge_candidates(
        &self,
        job: &Job<'_>,
        indices: Tensor,
        (candidates, scores): (Tensor, Tensor),
        interleave: i32,
    ) -> Result<()> {
        let [shards, tokens, topk] = sizes(&candidates);
        let [indices_stride] = strides(&indices);
        let [candidates_shard_stride, candidates_token_stride] = strides(&candidates);
        let [scores_shard_stride, scores_token_stride] = strides(&scores);
        let arguments = sys::SfaMergeCandidates {
            indices: pointer(indices),
            candidates: pointer(candidates),
            scores: pointer(scores),
            shards,
            tokens,
            topk,
            interleave: interleave.into(),
            indices_stride,
            candidates_shard_stride,
            candidates_token_stride,
            scores_shard_stride,
            scores_token_stride,
        };
        self.merge_candidates.run(job, arguments)
    }
}
