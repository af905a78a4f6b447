//! Which attention and indexer operators are installed.
//!
//! One name has several signatures, and a wrong guess writes through a stray pointer. So an operator is
//! identified by the file that defines it and by the parameters that its header declares, never by trying a
//! call.

use std::fs;
use std::path::Path;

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
    /// What its package's `version.info` says.
    version: String,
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
    /// Why each package that was left out cannot serve this chip.
    pub passed_over: Vec<String>,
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
        let version = if origin == Origin::BuiltIn { String::new() } else { package_version(source) };
        operator
            .map(|operator| Found { operator, origin, version })
            .ok_or_else(|| unknown("which lacks a phase".into()))
    }
}

fn package_folder(package: &Source) -> &Path {
    package.headers.ancestors().nth(2).unwrap_or(&package.headers)
}

fn package_version(package: &Source) -> String {
    let text = fs::read_to_string(package_folder(package).join("version.info")).unwrap_or_default();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Whether CANN looks for the device code of `chip`, such as Ascend910B3, in a folder named `family`.
fn is_of_family(chip: &str, family: &str) -> bool {
    let chip = chip.to_lowercase();
    // The first Ascend 910's folder has a name that begins those of A2 and A3.
    let later = ["ascend910b", "ascend910_93"].into_iter().find(|later| chip.starts_with(later));
    later.map_or(chip.starts_with(family), |later| later == family)
}

/// Why `package` cannot serve `chip`, if all its device code is for other chips. Its operators would pass every
/// check here and fail at their first call.
fn wrong_chip(package: &Source, chip: &str) -> Option<String> {
    let folder = package_folder(package);
    let entries = fs::read_dir(folder.join("op_impl/ai_core/tbe/kernel")).ok()?.flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    let mut families: Vec<_> = names.filter(|name| name.starts_with("ascend")).collect();
    families.sort();
    let chip_is_known = chip.starts_with("Ascend");
    if !chip_is_known || families.is_empty() || families.iter().any(|family| is_of_family(chip, family)) {
        return None;
    }
    Some(format!(
        "the operator package {} has device code for {} only, so build vllm-ascend for {chip}",
        folder.display(),
        families.join(" and ")
    ))
}

impl Operators {
    pub(super) fn identify(packages: &[Source], built_in: &[Source], chip: &str) -> Self {
        let mut serving = Vec::new();
        let mut passed_over = Vec::new();
        for package in packages {
            match wrong_chip(package, chip) {
                None => serving.push(package),
                Some(reason) => {
                    log::warn!("{reason}");
                    passed_over.push(reason);
                }
            }
        }
        let find = |names: &[(&'static str, Origin)]| {
            let found = names.iter().find_map(|&(name, origin)| {
                let source = match origin {
                    Origin::BuiltIn => built_in.iter().find(|source| source.library.exports(name)),
                    _ => serving.iter().copied().find(|source| source.library.defines(name)),
                };
                source.map(|source| Candidate { name, source, origin })
            });
            found.ok_or_else(|| {
                let remedy = passed_over.first().map_or(PACKAGES, String::as_str);
                Error::unsupported(format_args!("an installation without {}", names[0].0), remedy)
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
                passed_over,
            }
        }
    }

    /// Each job with its operator, or with why it has none.
    fn jobs(&self) -> [(&'static str, Result<&dyn Identity>); 5] {
        let packed = installed(&self.packed_attention).map(|operator| match operator {
            PackedAttention::WithLse(found) => found as &dyn Identity,
            PackedAttention::WithoutLse(found) => found,
        });
        let quant = installed(&self.quant_indexer).map(|operator| match operator {
            QuantIndexer::Package(found) => found as &dyn Identity,
            QuantIndexer::BuiltIn(found) => found,
        });
        [
            ("attention", installed(&self.attention).map(|found| found as _)),
            ("int8 attention", packed),
            ("indexer", installed(&self.indexer).map(|found| found as _)),
            ("int8 indexer", quant),
            ("int8 indexer with scores", installed(&self.scoring_indexer).map(|found| &found.select as _)),
        ]
    }

    /// Each job with its operator and file, or with why it has none. Then the packages that were left out.
    pub fn report(&self) -> impl Iterator<Item = (&'static str, Result<String>)> {
        let jobs = self.jobs().map(|(label, found)| (label, found.map(Identity::describe)));
        jobs.into_iter().chain(self.passed_over.iter().map(|reason| ("not used", Ok(reason.clone()))))
    }

    /// The operators and their packages' versions. It names no path, since hosts may differ in those.
    pub fn edition(&self) -> String {
        let installed = self.jobs().into_iter().filter_map(|(_, found)| found.ok());
        installed.map(Identity::edition).collect::<Vec<_>>().join(", ")
    }
}

/// What operators of any signature can say of themselves.
trait Identity {
    fn describe(&self) -> String;
    fn edition(&self) -> String;
}

impl<Plan: Nullable> Identity for Found<Plan> {
    fn describe(&self) -> String {
        Found::describe(self)
    }

    fn edition(&self) -> String {
        let name = self.operator.name;
        match (self.origin, self.version.as_str()) {
            (Origin::BuiltIn, _) => format!("{name} of CANN"),
            (_, "") => format!("{name} of a package"),
            (_, version) => format!("{name} of a package with {version}"),
        }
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
    let mut code = String::new();
    let mut rest = header;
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
    use super::{count_parameters, is_of_family};

    #[test]
    fn each_chip_is_of_one_family() {
        // The pairs are those of CANN's own table, in opbase.
        let pairs = [
            ("Ascend910B4-1", "ascend910b"),
            ("Ascend910_9362", "ascend910_93"),
            ("Ascend310P1", "ascend310p"),
        ];
        for (chip, own) in pairs {
            for family in ["ascend910", "ascend910b", "ascend910_93", "ascend310p"] {
                assert_eq!(is_of_family(chip, family), family == own, "{chip} and {family}");
            }
        }
    }

    #[test]
    fn parameters_are_counted_in_the_declaration_and_not_in_comments() {
        let header =
            "/* f(a, b, c, d) */ // f(x)\nint f2(int a);\nint f (int a, // one, two\n int b /* (, */);";
        assert_eq!(count_parameters(header, "f"), Some(2));
        assert_eq!(count_parameters(header, "f2"), Some(1));
        assert_eq!(count_parameters(header, "g"), None);
    }
}
