//! Which attention and indexer operators are installed.
//!
//! One name has several signatures, and a wrong guess writes through a stray pointer. So an operator is
//! identified by the file that defines it and by the parameters that its header declares, never by trying a
//! call.

use std::fs;

use super::call::{Operator, first_phase};
use super::discover::Source;
use super::library::Nullable;
use super::sys;
use crate::error::{Error, Result};

const PACKAGES: &str = "install vllm-ascend 0.35 or 0.23 and put its \
                        _cann_ops_custom/vendors/custom_transformer folder in ASCEND_CUSTOM_OPP_PATH";

/// Who supplies an operator, which decides what it accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// vllm-ascend 0.35, under a name of its own.
    Renamed,
    /// A package that reuses CANN's name, as vllm-ascend 0.23 does.
    Package,
    BuiltIn,
}

pub struct Found<Plan: Nullable> {
    pub operator: Operator<Plan>,
    pub origin: Origin,
}

pub enum PackedAttention {
    WithLse(Found<sys::aclnnKvQuantSparseFlashAttentionGetWorkspaceSize_fn>),
    WithoutLse(Found<sys::aclnnKvQuantSparseFlashAttentionGetWorkspaceSize_builtin_fn>),
}

/// The int8 indexers that return no scores.
pub enum QuantIndexer {
    Package(Found<sys::aclnnLightningIndexerQuantGetWorkspaceSize_fn>),
    BuiltIn(Found<sys::aclnnQuantLightningIndexerGetWorkspaceSize_fn>),
}

/// vllm-ascend 0.35's int8 indexer, which can return scores.
pub struct ScoringIndexer {
    pub select: Found<sys::aclnnVllmAscendQuantLightningIndexerV2GetWorkspaceSize_fn>,
    pub metadata: Found<sys::aclnnVllmAscendQuantLightningIndexerV2MetadataGetWorkspaceSize_fn>,
}

/// Each is an error that gives the remedy where it is missing or unknown, and matters only to a layer that
/// needs it.
pub struct Operators {
    pub attention: Result<Found<sys::aclnnSparseFlashAttentionGetWorkspaceSize_fn>>,
    pub packed_attention: Result<PackedAttention>,
    pub indexer: Result<Found<sys::aclnnLightningIndexerGetWorkspaceSize_fn>>,
    pub quant_indexer: Result<QuantIndexer>,
    pub scoring_indexer: Result<ScoringIndexer>,
}

/// The operator, or why there is none.
pub fn installed<T>(operator: &Result<T>) -> Result<&T> {
    operator.as_ref().map_err(Error::clone)
}

/// An operator that a library defines, before its signature is settled.
struct Candidate<'a> {
    name: &'static str,
    source: &'a Source,
    origin: Origin,
}

impl Candidate<'_> {
    /// Binds the operator if its first phase has `parameters` parameters.
    ///
    /// # Safety
    /// `Plan` must be the declaration of this name that has so many.
    unsafe fn bind<Plan: Nullable>(&self, parameters: usize) -> Result<Found<Plan>> {
        let Self { name, source, origin } = *self;
        let unknown = |why: String| {
            Error::unsupported(
                format_args!("{name} of {}, {why},", source.library.path().display()),
                PACKAGES,
            )
        };
        match declared_parameters(source, name) {
            Some(count) if count != parameters => {
                return Err(unknown(format!("which takes {count} parameters where {parameters} are known")));
            }
            None if origin == Origin::Package => {
                return Err(unknown(format!("which no header in {} declares", source.headers.display())));
            }
            _ => {}
        }
        // SAFETY: the caller's promise, now that the count agrees.
        let operator = unsafe { Operator::load(&source.library, name) };
        operator
            .map(|operator| Found { operator, origin })
            .ok_or_else(|| unknown("which lacks a phase".into()))
    }
}

impl Operators {
    pub(super) fn identify(packages: &[Source], built_in: &[Source]) -> Self {
        let find = |names: &[(&'static str, Origin)]| {
            let found = names.iter().find_map(|&(name, origin)| {
                let source = match origin {
                    Origin::BuiltIn => built_in.iter().find(|source| source.library.exports(name)),
                    _ => packages.iter().find(|source| source.library.defines(name)),
                };
                source.map(|source| Candidate { name, source, origin })
            });
            found.ok_or_else(|| {
                Error::unsupported(format_args!("an installation without {}", names[0].0), PACKAGES)
            })
        };
        let any = |renamed, name| {
            find(&[(renamed, Origin::Renamed), (name, Origin::Package), (name, Origin::BuiltIn)])
        };
        let attention = any("aclnnSparseFlashAttentionVllm", "aclnnSparseFlashAttention");
        let packed = any("aclnnKvQuantSparseFlashAttentionVllm", "aclnnKvQuantSparseFlashAttention");
        let indexer =
            find(&[Origin::Package, Origin::BuiltIn].map(|origin| ("aclnnLightningIndexer", origin)));
        let quant = find(&[
            ("aclnnLightningIndexerQuant", Origin::Package),
            ("aclnnQuantLightningIndexer", Origin::BuiltIn),
        ]);
        let select = find(&[("aclnnVllmAscendQuantLightningIndexerV2", Origin::Renamed)]);
        let metadata = find(&[("aclnnVllmAscendQuantLightningIndexerV2Metadata", Origin::Renamed)]);
        // SAFETY: each count is that of the declaration that the field's type names.
        unsafe {
            Self {
                attention: attention.and_then(|found| found.bind(23)),
                packed_attention: packed.and_then(|found| match found.origin {
                    Origin::BuiltIn => found.bind(25).map(PackedAttention::WithoutLse),
                    _ => found.bind(28).map(PackedAttention::WithLse),
                }),
                indexer: indexer.and_then(|found| found.bind(17)),
                quant_indexer: quant.and_then(|found| match found.origin {
                    Origin::BuiltIn => found.bind(19).map(QuantIndexer::BuiltIn),
                    _ => found.bind(17).map(QuantIndexer::Package),
                }),
                scoring_indexer: select.and_then(|select| {
                    Ok(ScoringIndexer { select: select.bind(39)?, metadata: metadata?.bind(26)? })
                }),
            }
        }
    }

    /// Each job with its operator and file, or with why it has none.
    pub fn report(&self) -> [(&'static str, Result<String>); 5] {
        fn line<T>(found: &Result<T>, describe: impl Fn(&T) -> String) -> Result<String> {
            found.as_ref().map(describe).map_err(Error::clone)
        }
        let packed = line(&self.packed_attention, |operator| match operator {
            PackedAttention::WithLse(found) => found.describe(),
            PackedAttention::WithoutLse(found) => found.describe(),
        });
        let quant = line(&self.quant_indexer, |operator| match operator {
            QuantIndexer::Package(found) => found.describe(),
            QuantIndexer::BuiltIn(found) => found.describe(),
        });
        [
            ("attention", line(&self.attention, Found::describe)),
            ("int8 attention", packed),
            ("indexer", line(&self.indexer, Found::describe)),
            ("int8 indexer", quant),
            ("int8 indexer with scores", line(&self.scoring_indexer, |indexer| indexer.select.describe())),
        ]
    }
}

impl<Plan: Nullable> Found<Plan> {
    pub fn describe(&self) -> String {
        format!("{} of {}", self.operator.name, self.operator.file.display())
    }
}

/// The parameters of the operator's first phase, by the headers that came with its library.
fn declared_parameters(source: &Source, name: &str) -> Option<usize> {
    let folders = [source.headers.join("aclnnop"), source.headers.clone()];
    let files = folders.into_iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
    // CANN has over a thousand headers, so only likely ones are read.
    let likely = files.filter(|file| {
        ["sparse", "indexer"].iter().any(|word| file.file_name().to_string_lossy().contains(word))
    });
    let mut headers = likely.filter_map(|file| fs::read(file.path()).ok());
    headers.find_map(|header| count_parameters(&String::from_utf8_lossy(&header), &first_phase(name)))
}

fn count_parameters(header: &str, function: &str) -> Option<usize> {
    let (mut code, mut rest) = (String::new(), header);
    while let Some(start) = ["/*", "//"].iter().filter_map(|opener| rest.find(opener)).min() {
        let closer = if rest[start..].starts_with("/*") { "*/" } else { "\n" };
        code.extend([&rest[..start], " "]);
        rest = rest[start + 2..].split_once(closer).map_or("", |(_, after)| after);
    }
    code += rest;
    let mut lists = code.split(function).skip(1).filter_map(|after| after.trim_start().strip_prefix('('));
    Some(lists.next()?.split_once(')')?.0.split(',').count())
}

#[cfg(test)]
mod tests {
    use super::count_parameters;

    #[test]
    fn parameters_are_counted_in_the_declaration_and_not_in_comments() {
        let header =
            "/* f(a, b, c, d) */ // f(x)\nint f2(int a);\nint f (int a, // one, two\n int b /* (, */);";
        assert_eq!(count_parameters(header, "f"), Some(2));
        assert_eq!(count_parameters(header, "f2"), Some(1));
        assert_eq!(count_parameters(header, "g"), None);
    }
}
