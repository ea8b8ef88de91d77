//! Writes the results as a Markdown page.

use crate::options::FULL_ROUNDS;
use crate::results::{LAYOUTS, Plot, Results, RowResult, Side};
use crate::rows::Target;
use crate::trial::Gap;
use crate::units::Unit;

const HEADER: &str = "\
| row | work | coverb | min | against | median | min | ratio or value | quartiles | target | result |
|---|---|--:|--:|---|--:|--:|--:|--:|--:|---|";

const LEGEND: &str = "\
Each figure is the median over the rounds, and ratios are taken within a round. Times are whole round trips. \
The minimum is the fastest single call, or, where marked †, the lowest round.";

pub fn render(results: &Results) -> String {
    let Results { machine, rounds, .. } = results;
    let mut blocks = vec![
        "# coverb beside its peers".to_owned(),
        format!(
            "{}, Linux {}. Server on core {}, client on core {}. Rounds: {rounds} per row, {} per plotted point. \
             coverb's polling: {}. UCX: {}. Verbs rows: {}.",
            machine.cpu,
            machine.kernel,
            machine.cores.server,
            machine.cores.client,
            results.plot_rounds,
            results.coverb_poll.as_deref().unwrap_or("its default"),
            machine.ucx.as_deref().unwrap_or("missing"),
            machine.verbs,
        ),
    ];
    if *rounds < FULL_ROUNDS {
        blocks.push(format!(
            "**With fewer than {FULL_ROUNDS} rounds, these figures are only a smoke test.**"
        ));
    }
    if !results.rows.is_empty() {
        let lines: Vec<_> = results.rows.iter().map(line).collect();
        blocks.extend([format!("{HEADER}\n{}", lines.join("\n")), LEGEND.to_owned()]);
        blocks.push(
            results
                .rows
                .iter()
                .filter_map(|row| Some(note(&row.id, row.value.as_ref().err()?)))
                .collect(),
        );
    }
    blocks.extend(results.layouts.iter().map(|layouts| match layouts {
        Ok(verdict) => format!("Verbs struct layouts: {verdict}."),
        Err(gap) => note(LAYOUTS, gap),
    }));
    blocks.extend(results.plots.iter().map(figure));
    let blocks: Vec<_> =
        blocks.iter().map(|block| block.trim_end()).filter(|block| !block.is_empty()).collect();
    blocks.join("\n\n") + "\n"
}

fn line(row: &RowResult) -> String {
    let format = |value| row.value_unit.format(value);
    let mut cells = vec![format!("`{}`", row.id), row.work.clone()];
    cells.extend(side(&row.coverb, row.unit));
    cells.push(row.reference.as_ref().map(|reference| reference.name.clone()).unwrap_or_default());
    cells.extend(
        row.reference.as_ref().map(|reference| side(&reference.side, row.unit)).unwrap_or_default(),
    );
    cells.extend(row.value.as_ref().map_or_else(
        |_| Default::default(),
        |value| {
            [
                format(value.median),
                format!("{} to {}", format(value.lower_quartile), format(value.upper_quartile)),
            ]
        },
    ));
    cells.push(match row.target {
        Some(Target::AtMost(limit)) => format!("≤ {}", format(limit)),
        Some(Target::AtLeast(limit)) => format!("≥ {}", format(limit)),
        None => String::new(),
    });
    cells.push(String::from(match (&row.value, row.met) {
        (Err(gap), _) => word(gap),
        (_, Some(true)) => "met",
        (_, Some(false)) => "**missed**",
        (_, None) => "",
    }));
    format!("| {} |", cells.join(" | "))
}

fn side(side: &Result<Side, Gap>, unit: Unit) -> [String; 2] {
    match side {
        Ok(Side { summary, fastest_call_ns: Some(ns) }) => {
            [unit.format(summary.median), unit.format(*ns)]
        }
        Ok(Side { summary, .. }) => {
            [unit.format(summary.median), format!("{} †", unit.format(summary.min))]
        }
        Err(gap) => [word(gap).to_owned(), String::new()],
    }
}

fn word(gap: &Gap) -> &'static str {
    match gap {
        Gap::Missing(_) => "missing",
        Gap::Failed(_) => "**failed**",
    }
}

fn note(name: &str, gap: &Gap) -> String {
    format!("- `{name}` {}\n", gap.to_string().replace('\n', "; "))
}

fn figure(plot: &Plot) -> String {
    let notes: String =
        plot.curves.iter().filter_map(|curve| Some(note(&curve.label, curve.gap()?))).collect();
    format!("![{}]({}.svg)\n\n{notes}", plot.title, plot.id)
}
