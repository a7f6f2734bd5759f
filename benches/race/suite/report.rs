//! Results as Markdown and as JSON.

use std::fmt;

use super::rows::{Group, Headline, Row};
use super::timing::{Effort, geometric_mean};

pub const HAND: &str = "hand-emitted";

/// A row's cells, or why it was skipped.
pub type Outcome = Result<Table, String>;

#[derive(Clone)]
pub struct Cell {
    /// One for each side.
    pub figures: Vec<f64>,
    pub details: Vec<String>,
}

/// A row's figures. Its ratio is that of the first side to the second.
pub struct Table {
    /// The headings of the columns that tell cells apart, with `|` between them.
    axes: &'static str,
    sides: Vec<&'static str>,
    has_ratio: bool,
    /// The headings of the last columns, which hold words.
    details: &'static [&'static str],
    cells: Vec<(String, Cell)>,
    pub note: Option<String>,
}

impl Table {
    pub fn new(axes: &'static str, sides: &[&'static str]) -> Table {
        Table {
            axes,
            sides: sides.to_vec(),
            has_ratio: true,
            details: &[],
            cells: Vec::new(),
            note: None,
        }
    }

    pub fn without_ratio(self) -> Table {
        Table { has_ratio: false, ..self }
    }

    pub fn with_details(self, details: &'static [&'static str]) -> Table {
        Table { details, ..self }
    }

    /// The table, or the reason that it has no cells.
    pub fn unless_empty(self) -> Outcome {
        if self.cells.is_empty() {
            Err("--only matches none of its cells".into())
        } else {
            Ok(self)
        }
    }

    pub fn push(&mut self, label: String, figures: Vec<f64>) {
        self.push_cell(label, Cell { figures, details: Vec::new() });
    }

    pub fn push_cell(&mut self, label: String, cell: Cell) {
        assert_eq!(
            (cell.figures.len(), cell.details.len()),
            (self.sides.len(), self.details.len())
        );
        self.cells.push((label, cell));
    }

    fn side(&self, side: usize) -> impl ExactSizeIterator<Item = f64> {
        self.cells.iter().map(move |(_, cell)| cell.figures[side])
    }

    fn mean(&self, side: usize) -> f64 {
        geometric_mean(self.side(side))
    }

    /// The highest ratio of any cell.
    fn worst_ratio(&self) -> f64 {
        self.side(0).zip(self.side(1)).map(|(ours, peer)| ours / peer).fold(0.0, f64::max)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The sides whose ratio to the second one is shown.
        let mut compared = Vec::new();
        let mut headings: Vec<_> = self.sides.iter().map(|&side| String::from(side)).collect();
        if self.has_ratio {
            compared.push(0);
            headings.push("ratio".into());
            for side in 2..self.sides.len() {
                compared.push(side);
                headings.push(format!("{} ratio", self.sides[side]));
            }
        }
        let axes = self.axes.split('|').count();
        let rule =
            ["---|".repeat(axes), "--:|".repeat(headings.len()), "---|".repeat(self.details.len())];
        headings.extend(self.details.iter().map(|&detail| String::from(detail)));
        writeln!(f, "| {} | {} |\n|{}", self.axes, headings.join(" | "), rule.concat())?;

        let mut write_line = |label: &str, cell: &Cell| {
            let mut columns: Vec<_> = cell.figures.iter().copied().map(figure).collect();
            for &side in &compared {
                columns.push(format!("{:.2}", cell.figures[side] / cell.figures[1]));
            }
            columns.extend(cell.details.iter().cloned());
            writeln!(f, "| {label} | {} |", columns.join(" | "))
        };
        for (label, cell) in &self.cells {
            write_line(label, cell)?;
        }
        if self.has_ratio && self.cells.len() > 1 {
            let figures = (0..self.sides.len()).map(|side| self.mean(side)).collect();
            let mean = Cell { figures, details: vec![String::new(); self.details.len()] };
            write_line(&format!("geometric mean{}", " |".repeat(axes - 1)), &mean)?;
        }
        if let Some(note) = &self.note {
            writeln!(f, "\n{note}")?;
        }
        Ok(())
    }
}

/// The least of `times`, and a list of them all with their names, from the least up.
pub fn fastest(names: &[String], times: &[f64]) -> (f64, String) {
    let mut ranked: Vec<_> = names.iter().zip(times).collect();
    ranked.sort_by(|a, b| a.1.total_cmp(b.1));
    let listed = ranked.iter().map(|&(name, &time)| format!("{name}: {}", figure(time)));
    (*ranked[0].1, listed.collect::<Vec<_>>().join("; "))
}

/// With commas between the thousands.
pub fn count(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

pub fn figure(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => count(value.round() as usize),
    }
}

pub fn json(Row { id, .. }: &Row, outcome: &Outcome) -> String {
    match outcome {
        Ok(table) => {
            let (ours, peer) = (table.mean(0), table.mean(1));
            format!(r#"{{"id": "{id}", "ours_ns": {ours:.4}, "peer_ns": {peer:.4}}}"#)
        }
        Err(why) => format!(r#"{{"id": "{id}", "skipped": {why:?}}}"#),
    }
}

/// The machine, and any reason to distrust the run.
pub fn conditions(effort: &Effort) -> String {
    let warning = match overload() {
        _ if effort.is_quick => {
            "\nA quick pass: every result was right, but the figures mean nothing.\n".into()
        }
        Some(load) => format!(
            "\nThe load average was {load}: longer rounds were interrupted, so ratios are off.\n"
        ),
        None => String::new(),
    };
    format!("CPU: {}\n{warning}", cpu())
}

/// A table for each group of rows. `docs/performance.md` holds these, and `scripts/chart.py` reads
/// them by the names of their columns.
pub fn summary(results: &[(&Row, Outcome)]) -> String {
    let mut text = String::new();
    for group in Group::ALL {
        let mut lines = String::new();
        for (row, outcome) in results {
            if let Some(headline) = row.headline.as_ref().filter(|it| it.group == group) {
                lines += &summary_line(row.id, headline, outcome);
            }
        }
        if !lines.is_empty() {
            text += &format!("\n### {}\n\n{}\n{lines}", group.title(), summary_head(group));
        }
    }
    text
}

/// What a summary without the cells would lose: the rows' notes, and why any row was skipped.
pub fn notes(results: &[(&Row, Outcome)]) -> String {
    let line = |(Row { id, .. }, outcome): &(&Row, Outcome)| match outcome {
        Ok(table) => table.note.as_ref().map(|note| format!("- `{id}`: {note}\n")),
        Err(why) => Some(format!("- `{id}`: Skipped: {why}.\n")),
    };
    let lines: String = results.iter().filter_map(line).collect();
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

/// A section for each row.
pub fn cells(results: &[(&Row, Outcome)]) -> String {
    let section = |(Row { id, about, .. }, outcome): &(&Row, Outcome)| match outcome {
        Ok(table) => format!("\n### {id}\n\n{about}\n\n{table}"),
        Err(why) => format!("\n### {id}\n\n{about}\n\nSkipped: {why}.\n"),
    };
    results.iter().map(section).collect()
}

fn summary_head(group: Group) -> &'static str {
    if group == Group::Itself {
        "| row | what is timed | baseline | time, ns | baseline, ns | ratio | highest cell |\n\
         |---|---|---|--:|--:|--:|--:|"
    } else {
        "| row | what is timed | peer | picache, ns | peer, ns | ratio | worst cell |\n\
         |---|---|---|--:|--:|--:|--:|"
    }
}

fn summary_line(id: &str, headline: &Headline, outcome: &Outcome) -> String {
    let words = format!("| `{id}` | {} | {} |", headline.work, headline.against);
    let Ok(table) = outcome else {
        return format!("{words} | | skipped | |\n");
    };
    let (ours, peer) = (table.mean(0), table.mean(1));
    let times = format!("{} | {}", figure(ours), figure(peer));
    format!("{words} {times} | {:.2} | {:.2} |\n", ours / peer, table.worst_ratio())
}

/// The load average, if more threads wanted to run than there are CPUs.
fn overload() -> Option<f64> {
    let loads = std::fs::read_to_string("/proc/loadavg").ok()?;
    let load = loads.split(' ').next()?.parse().ok()?;
    (load > std::thread::available_parallelism().ok()?.get() as f64).then_some(load)
}

/// A virtual machine may hide the model's name, and aarch64 has none, so the numbers are given too.
fn cpu() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name: &str| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    let numbers = ["cpu family", "model", "CPU implementer", "CPU part"].into_iter();
    let numbers = numbers.filter_map(|name| Some(format!("{name} {}", field(name)?)));
    let mut parts: Vec<_> =
        field("model name").map(String::from).into_iter().chain(numbers).collect();
    parts.push(std::env::consts::ARCH.into());
    parts.extend(std::thread::available_parallelism().map(|cores| format!("{cores} CPUs")));
    parts.join(", ")
}
