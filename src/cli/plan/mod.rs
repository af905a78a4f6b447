//! `plan`: a batch's layout, cost or program.

mod cost;
mod drawing;
mod explain;
mod input;
mod metadata;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use super::json;
use super::options::{self, DEFAULT_MODEL, LayerArgs, LayerSizes, MODEL_HELP};
use super::output::write_json;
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
    /// Print the operations of one layer, as the NPU backend would queue them
    #[arg(long, conflicts_with = "cost")]
    explain: bool,
    /// The rank to explain [default: 0, or with --json every rank]
    #[arg(long, value_name = "R", requires = "explain")]
    rank: Option<usize>,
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

/// What is to be printed for a batch.
enum View {
    Metadata,
    Drawing(Vec<cost::Routes>),
    Cost(Box<cost::Report>),
    Explanation(explain::Report),
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let sizes = LayerSizes::from(&options::model(&args.model)?);
    let objects = json::read_objects(&args.file)?;
    let inputs = objects.iter().map(Input::read).collect::<Result<Vec<_>, _>>()?;
    // A fault in any batch is reported before the first result, so that output is whole or absent.
    let prepare =
        |(input, object): (_, &json::Object)| args.prepare(input, sizes).with_context(|| object.place());
    let views = inputs.iter().zip(&objects).map(prepare).collect::<Result<Vec<_>, _>>()?;
    for (index, ((step, view), input)) in views.iter().zip(&inputs).enumerate() {
        if !args.json {
            let name = input.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
            let gap = if index == 0 { "" } else { "\n\n" };
            writeln!(out, "{gap}{name}{}", options::describe(&step.topology))?;
        }
        match view {
            View::Metadata => metadata::write(step, &mut split(step)?, out)?,
            View::Drawing(routes) => drawing::draw(&args.drawing, step, &mut split(step)?, routes, out)?,
            View::Cost(report) if args.json => write_json(out, report)?,
            View::Explanation(report) if args.json => write_json(out, report)?,
            View::Cost(report) => {
                args.write_layer(step, sizes, out)?;
                report.write(out)?;
            }
            View::Explanation(report) => {
                args.write_layer(step, sizes, out)?;
                report.write(out)?;
            }
        }
    }
    Ok(())
}

impl Args {
    fn write_layer(&self, step: &Step<'_>, sizes: LayerSizes, out: &mut dyn Write) -> anyhow::Result<()> {
        let types = options::describe_types(&self.layer.config(step.topology, sizes, step.limits)?);
        Ok(writeln!(out, "one layer of {sizes}, {types}\n")?)
    }

    fn prepare<'a>(&self, input: &'a Input, sizes: LayerSizes) -> crate::Result<(Step<'a>, View)> {
        let step = input.step(self.indexer_shards)?;
        let config = || self.layer.config(step.topology, sizes, step.limits);
        let view = if self.cost {
            View::Cost(Box::new(cost::Report::new(&config()?, &step)?))
        } else if self.explain {
            let rank = self.rank.or((!self.json).then_some(0));
            View::Explanation(explain::Report::new(&config()?, &step, rank)?)
        } else if self.json {
            split(&step)?.metadata()?;
            View::Metadata
        } else {
            split(&step)?.metadata()?;
            self.drawing.check(&step)?;
            // A layout needs no model, so a TP size that this one does not fit only leaves out the routes.
            let fits = sizes.shape.heads.is_multiple_of(step.topology.tp());
            View::Drawing(if fits { cost::Routes::of(&config()?, &step)? } else { Vec::new() })
        };
        Ok((step, view))
    }
}

fn split(step: &Step<'_>) -> crate::Result<Planner> {
    let mut planner = Planner::new(step.topology, step.limits, 0)?;
    planner.split(&step.batch()).map(|()| planner)
}
