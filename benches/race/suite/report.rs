//! Results as Markdown and as JSON.

use std::fmt;

use super::rows::Row;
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

    pub fn side(&self, side: usize) -> impl ExactSizeIterator<Item = f64> {
        self.cells.iter().map(move |(_, cell)| cell.figures[side])
    }

    fn mean(&self, side: usize) -> f64 {
        geometric_mean(self.side(side))
    }

    fn hand(&self) -> Option<usize> {
        self.sides.iter().position(|&side| side == HAND)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut ratios, mut headings) = (Vec::new(), self.sides.clone());
        if self.has_ratio {
            ratios.push(0);
            headings.push("ratio");
        }
        if let Some(hand) = self.hand() {
            ratios.push(hand);
            headings.push("hand-emitted ratio");
        }
        let [axes, details] =
            [self.axes.split('|').count(), self.details.len()].map(|n| "---|".repeat(n));
        let rule = format!("|{axes}{}{details}", "--:|".repeat(headings.len()));
        headings.extend(self.details);
        writeln!(f, "| {} | {} |\n{rule}", self.axes, headings.join(" | "))?;
        for (label, Cell { figures, details }) in &self.cells {
            let ratios = ratios.iter().map(|&side| format!("{:.2}", figures[side] / figures[1]));
            let columns = figures.iter().copied().map(figure).chain(ratios).chain(details.clone());
            writeln!(f, "| {label} | {} |", columns.collect::<Vec<_>>().join(" | "))?;
        }
        self.note.iter().try_for_each(|note| writeln!(f, "\n{note}"))
    }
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

pub fn verdict(value: f64, target: f64) -> &'static str {
    if value <= target { "met" } else { "missed" }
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

/// A line for each row that has a target.
pub fn summary(results: &[(&Row, Outcome)]) -> String {
    const HEAD: &str = "| row | ours, ns | peer, ns | ratio | target | result | hand-emitted ratio |\n\
                        |---|--:|--:|--:|--:|---|--:|";
    let lines: Vec<_> =
        results.iter().filter_map(|(row, outcome)| summary_line(row, outcome)).collect();
    if lines.is_empty() { String::new() } else { format!("\n{HEAD}\n{}\n", lines.join("\n")) }
}

/// What a summary without the cells would lose: verdicts that are not on a ratio, and skips.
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

fn summary_line(row: &Row, outcome: &Outcome) -> Option<String> {
    let (id, target) = (row.id, row.target?);
    let Ok(table) = outcome else {
        return Some(format!("| {id} | | | | {target:.2} | skipped | |"));
    };
    let (ours, peer) = (table.mean(0), table.mean(1));
    let hand = table.hand().map(|hand| format!("{:.2}", table.mean(hand) / peer));
    let (ratio, hand) = (ours / peer, hand.unwrap_or_default());
    let (ours, peer, verdict) = (figure(ours), figure(peer), verdict(ratio, target));
    Some(format!("| {id} | {ours} | {peer} | {ratio:.2} | {target:.2} | {verdict} | {hand} |"))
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
