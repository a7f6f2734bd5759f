//! Times patched sites against data caches in each tier, and prints the Markdown table that
//! `README.md` holds.
//!
//!     [LOX_BENCHMARKS=/path/to/directory] cargo bench -p picache-lox [-- NAME... TIER...]
//!
//! It runs `benches/programs`, and those in `LOX_BENCHMARKS` that declare a class. That can be
//! `test/benchmark` in munificent/craftinginterpreters. A program's last line of output is its
//! time.
//!
//! The programs in `benches/churn` make classes that die at once. They are the worst case for a
//! cache and are not typical, so they come after the mean and are not part of it.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

const TIERS: &[&str] = if cfg!(jit) { &["auto", "jit", "interpreter"] } else { &["interpreter"] };
const DISPATCHES: [&str; 2] = ["patched", "cache"];
/// A round is one process for each dispatch. They take turns, so that noise hits them alike.
/// Each benchmark gets rounds for this long in each tier, and at least `MIN_ROUNDS`.
const TIME_PER_BENCHMARK: Duration = Duration::from_secs(4);
const MIN_ROUNDS: usize = 3;

struct Benchmark {
    name: String,
    file: PathBuf,
    is_in_mean: bool,
    /// From its `// expect:` comments, or else from its first run, so that all modes must agree.
    results: Option<Vec<String>>,
}

fn benchmarks(directory: &Path, is_in_mean: bool) -> std::io::Result<Vec<Benchmark>> {
    let mut found = Vec::new();
    for entry in directory.read_dir()? {
        let file = entry?.path();
        if file.extension() != Some("lox".as_ref()) {
            continue;
        }
        let source = std::fs::read_to_string(&file)?;
        if source.lines().any(|line| line.trim_start().starts_with("class ")) {
            let name = file.file_stem().unwrap_or_default().display().to_string();
            let expected = source.lines().filter_map(|line| line.split_once("// expect: "));
            let results = Vec::from_iter(expected.map(|(_, text)| text.to_owned()));
            let results = (!results.is_empty()).then_some(results);
            found.push(Benchmark { name, file, is_in_mean, results });
        }
    }
    found.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(found)
}

/// The results that a program printed, and its time in seconds.
fn read_output(name: &str, output: &str) -> Option<(Vec<String>, f64)> {
    let mut lines = Vec::from_iter(output.lines().map(String::from));
    let mut number = || lines.pop()?.parse::<f64>().ok();
    let seconds = number()?;
    // This one runs for a fixed time, and prints a sum and how many batches it did.
    if name == "zoo_batch" {
        let (batches, sum) = (number()?, number()?);
        return Some((vec![(sum / batches).to_string()], 1000.0 * seconds / batches));
    }
    Some((lines, seconds))
}

/// In milliseconds.
fn run(benchmark: &mut Benchmark, tier: &str, dispatch: &str) -> Result<f64, String> {
    let Benchmark { name, file, results: expected, .. } = benchmark;
    let ended = Command::new(env!("CARGO_BIN_EXE_lox"))
        .args([format!("--tier={tier}"), format!("--dispatch={dispatch}")])
        .arg(file)
        .output()
        .map_err(|cause| format!("cannot run lox: {cause}"))?;
    let [output, errors] = [&ended.stdout, &ended.stderr].map(|it| String::from_utf8_lossy(it));
    match read_output(name, &output).filter(|_| ended.status.success()) {
        Some((results, seconds)) if *expected.get_or_insert(results.clone()) == results => {
            Ok(seconds * 1e3)
        }
        _ => Err(format!("{name}, {tier}, {dispatch}: expected {expected:?}\n{output}{errors}")),
    }
}

/// Noise only ever adds time, so this is steadier than the median.
fn first_decile(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 10]
}

fn race(benchmark: &mut Benchmark, tier: &str) -> Result<[f64; 2], String> {
    let mut times: [Vec<f64>; 2] = Default::default();
    let started = Instant::now();
    for round in (0..).take_while(|&n| n < MIN_ROUNDS || started.elapsed() < TIME_PER_BENCHMARK) {
        for side in [round % 2, 1 - round % 2] {
            times[side].push(run(benchmark, tier, DISPATCHES[side])?);
        }
    }
    Ok(times.map(first_decile))
}

/// Races each benchmark in each tier, and prints a line for each benchmark. Returns the geometric
/// mean of each tier's ratios.
fn report(benchmarks: &mut [Benchmark], tiers: &[&str]) -> Result<Vec<f64>, String> {
    let mut logarithms = vec![0.0; tiers.len()];
    for benchmark in benchmarks.iter_mut() {
        let mut line = format!("| {} |", benchmark.name);
        for (tier, sum) in tiers.iter().zip(&mut logarithms) {
            let [patched, cache] = race(benchmark, tier)?;
            line += &format!(" {patched:.1} | {:.2} |", patched / cache);
            *sum += (patched / cache).ln();
        }
        println!("{line}");
    }
    Ok(logarithms.iter().map(|sum| (sum / benchmarks.len() as f64).exp()).collect())
}

fn processor() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let fields = ["model name", "cpu family", "model", "CPU implementer", "CPU part"].map(|name| {
        let mut pairs = info.lines().filter_map(|line| line.split_once(':'));
        pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| format!(", {name}{value}"))
    });
    std::env::consts::ARCH.to_owned() + &String::from_iter(fields.into_iter().flatten())
}

fn measure(wanted: &[String]) -> Result<(), String> {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches");
    let mut directories = vec![(own.join("programs"), true), (own.join("churn"), false)];
    if let Some(directory) = std::env::var_os("LOX_BENCHMARKS") {
        directories.insert(0, (directory.into(), true));
    }
    let mut all = Vec::new();
    for (directory, is_in_mean) in directories {
        let found = benchmarks(&directory, is_in_mean);
        all.extend(found.map_err(|cause| format!("cannot read {}: {cause}", directory.display()))?);
    }
    let (tiers, names): (Vec<_>, Vec<_>) =
        wanted.iter().partition(|it| TIERS.contains(&it.as_str()));
    if let Some(unknown) = names.iter().find(|&&name| all.iter().all(|it| it.name != *name)) {
        return Err(format!("there is no benchmark or tier called {unknown}"));
    }
    all.retain(|it| names.is_empty() || names.contains(&&it.name));
    let (mut typical, mut apart): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.is_in_mean);

    let is_wanted = |tier: &&str| tiers.is_empty() || tiers.iter().any(|it| it == tier);
    let tiers = Vec::from_iter(TIERS.iter().copied().filter(is_wanted));

    println!("Processor: {}\n", processor());
    let headings = tiers.iter().map(|tier| format!(" `{tier}`, ms | ratio to `cache` |"));
    println!("| program |{}", String::from_iter(headings));
    println!("|---|{}", "--:|--:|".repeat(tiers.len()));
    if !typical.is_empty() {
        let means = report(&mut typical, &tiers)?;
        let columns = means.iter().map(|mean| format!(" | **{mean:.2}** |"));
        println!("| **geometric mean** |{}", String::from_iter(columns));
    }
    report(&mut apart, &tiers)?;
    Ok(())
}

fn main() -> ExitCode {
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    match measure(&wanted) {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("{message}");
            ExitCode::FAILURE
        }
    }
}
