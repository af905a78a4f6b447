//! What `run` and `demo` leave behind: output files, the report and the verdict.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::Serialize;

use super::check::Check;
use super::{Served, tensor_file};
use crate::cli::options::{LayerSizes, describe, describe_types};
use crate::cli::output::{self, Table, plural, write_json};
use crate::error::{Error, Result, ensure};
use crate::plan::LayerConfig;

/// Where each request's results go. Empty without `--out-dir`.
pub(in crate::cli) struct OutputFiles(Vec<PathBuf>);

impl OutputFiles {
    /// Creates the folder, and refuses outputs that would replace one of `inputs` or each other.
    pub fn prepare(folder: Option<&Path>, names: &[PathBuf], inputs: &[PathBuf]) -> Result<Self> {
        let Some(folder) = folder else { return Ok(Self(Vec::new())) };
        let identity = |path: &PathBuf| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let inputs: Vec<_> = inputs.iter().filter_map(identity).collect();
        let paths: Vec<_> =
            names.iter().map(|name| folder.join(name.file_name().unwrap_or_default())).collect();
        for (index, path) in paths.iter().enumerate() {
            let shown = path.display();
            ensure!(
                !paths[..index].contains(path),
                "--out-dir",
                "two requests would both write {shown}; rename one"
            );
            ensure!(!path.is_dir(), "--out-dir", "{shown} is a folder");
        }
        let unwritable = |error| {
            Error::invalid("--out-dir", format_args!("cannot write in {}: {error}", folder.display()))
        };
        std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).map_err(unwritable)?;
        // Only now does a path such as `new/..` resolve.
        if let Some(path) =
            paths.iter().find(|path| identity(path).is_some_and(|file| inputs.contains(&file)))
        {
            let reason = format_args!("would overwrite the input {}; choose another folder", path.display());
            return Err(Error::invalid("--out-dir", reason));
        }
        Ok(Self(paths))
    }

    pub fn write(&self, config: &LayerConfig, served: &Served) -> anyhow::Result<()> {
        let metadata = [("scale", config.shape.scale.to_string()), ("topk", config.shape.topk.to_string())];
        let pool = config.pooling().is_on().then(|| ("index_pool", config.index_pool.to_string()));
        let metadata: HashMap<_, _> =
            metadata.into_iter().chain(pool).map(|(key, value)| (key.to_owned(), value)).collect();
        for (path, [out, topk]) in self.0.iter().zip(&served.results) {
            // int32 first, so that each tensor is aligned to its element.
            tensor_file::write(path, &[("topk", topk), ("out", out)], metadata.clone())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

/// One request in the report.
#[derive(Serialize)]
pub(in crate::cli) struct Outcome {
    pub name: String,
    pub cached_tokens: usize,
    pub tokens: usize,
    /// None if there was nothing to compare with.
    pub check: Option<Check>,
}

#[derive(Serialize)]
struct Report<'a> {
    passed: bool,
    dtype: String,
    #[serde(flatten)]
    served: &'a Served,
    requests: &'a [Outcome],
}

/// Prints the report, and fails if a check did.
pub(in crate::cli) fn report(
    config: &LayerConfig,
    served: &Served,
    outcomes: &[Outcome],
    as_json: bool,
    out: &mut dyn Write,
) -> anyhow::Result<()> {
    let mut checks = outcomes.iter().filter_map(|outcome| Some((&outcome.name, outcome.check.as_ref()?)));
    let failure = checks.find(|(_, check)| !check.passed);
    if as_json {
        write_json(
            out,
            &Report {
                passed: failure.is_none(),
                dtype: config.dtype.to_string(),
                served,
                requests: outcomes,
            },
        )?;
    } else {
        write_text(config, served, outcomes, out)?;
    }
    failure.map_or(Ok(()), |(name, check)| Err(anyhow::anyhow!("{name}: {check}")))
}

/// The lines that open a report on a running layer.
pub(in crate::cli) fn write_setup(
    config: &LayerConfig,
    backend: &str,
    out: &mut dyn Write,
) -> std::io::Result<()> {
    writeln!(out, "layer     {}, {}", LayerSizes::from(config), describe_types(config))?;
    writeln!(out, "topology  {}", describe(&config.topology))?;
    writeln!(out, "backend   {backend}")
}

fn write_text(
    config: &LayerConfig,
    served: &Served,
    outcomes: &[Outcome],
    out: &mut dyn Write,
) -> std::io::Result<()> {
    write_setup(config, &served.backend, out)?;
    let most_workspace = served.workspace_bytes.iter().max().map_or(0, |&bytes| bytes as u64);
    writeln!(out, "workspace {} on the rank that holds most", output::bytes(most_workspace))?;
    let steps = &served.steps;
    let tokens = outcomes.iter().map(|outcome| outcome.tokens).sum();
    writeln!(
        out,
        "served    {} in {} prefill, {} mixed and {} decode steps, in {}\n",
        plural(tokens, "token"),
        steps.prefill,
        steps.mixed,
        steps.decode,
        output::seconds(served.seconds)
    )?;
    let mut table = Table::new(">");
    table.row(["rank", "received", "collectives", "scored pairs"]);
    table.rank_rows((0..served.usage.ranks()).map(|rank| served.usage.cells(rank).into()));
    table.write(out)?;
    for Outcome { name, cached_tokens, tokens, check } in outcomes {
        let history =
            if *cached_tokens == 0 { String::new() } else { format!(" after {cached_tokens} cached") };
        writeln!(out, "\n{name}: {}{history}", plural(*tokens, "token"))?;
        match check {
            Some(check) => writeln!(out, "  {check}")?,
            None => writeln!(out, "  not compared: the file has neither `out` nor `topk`")?,
        }
    }
    Ok(())
}
