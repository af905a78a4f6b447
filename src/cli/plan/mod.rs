//! `plan`: a batch's layout or cost.

mod drawing;
mod input;
mod metadata;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use super::json;
use super::options::{self, DEFAULT_MODEL, LayerArgs, MODEL_HELP};
use crate::plan::Planner;
use input::{Input, Step};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A batch as a JSON object, or one a line; `-` is standard input
    file: PathBuf,
    /// Print JSON, one object a batch
    #[arg(long)]
    json: bool,
    /// Print what one layer costs each rank, in place of the layout
    #[arg(long)]
    cost: bool,
    #[arg(long, value_name = "NAME|FILE", default_value = DEFAULT_MODEL, help = MODEL_HELP)]
    model: PathBuf,
    /// Ranks that share one indexer cache: 1 replicates it, 0 means DCP
    #[arg(long, value_name = "N", default_value_t = 1)]
    indexer_shards: usize,
    #[command(flatten)]
    drawing: drawing::Args,
    #[command(flatten)]
    layer: LayerArgs,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let objects = json::read_objects(&args.file)?;
    let inputs = objects.iter().map(Input::read).collect::<Result<Vec<_>, _>>()?;
    // A fault in any batch is reported before the first result, so that output is whole or absent.
    let checked =
        inputs.iter().zip(&objects).map(|(input, object)| args.check(input).with_context(|| object.place()));
    let steps = checked.collect::<Result<Vec<_>, _>>()?;
    for (index, (step, input)) in steps.iter().zip(&inputs).enumerate() {
        if args.json {
            metadata::write(step, &mut split(step)?, out)?;
        } else {
            let name = input.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
            writeln!(
                out,
                "{}{name}{}",
                if index == 0 { "" } else { "\n\n" },
                options::describe(&step.topology)
            )?;
            drawing::draw(&args.drawing, step, &mut split(step)?, &[], out)?;
        }
    }
    Ok(())
}

impl Args {
    fn check<'a>(&self, input: &'a Input) -> crate::Result<Step<'a>> {
        let step = input.step(self.indexer_shards)?;
        split(&step)?.metadata()?;
        self.drawing.check(&step)?;
        Ok(step)
    }
}

fn split(step: &Step<'_>) -> crate::Result<Planner> {
    let mut planner = Planner::new(step.topology, step.limits, 0)?;
    planner.split(&step.batch()).map(|()| planner)
}
