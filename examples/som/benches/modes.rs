//! Times the three dispatch modes on the benchmarks of a SOM checkout, and prints the Markdown
//! table that `README.md` holds.
//!
//!     SOM_CHECKOUT=/path/to/SOM cargo bench -p picache-som [-- NAME...]

use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

const MODES: [&str; 3] = ["patched", "cache", "lookup"];
/// A round is one process for each mode. The modes take turns, so that noise hits them alike.
/// Each benchmark gets rounds for this long, and at least `MIN_ROUNDS`.
const TIME_PER_BENCHMARK: Duration = Duration::from_secs(9);
const MIN_ROUNDS: usize = 3;
/// In each process. All but the first count as steady state, since everything is compiled by then.
const ITERATIONS: usize = 5;

/// A harness in `Examples`, and the directories beside it that its benchmarks need.
struct Harness(&'static str, &'static [&'static str]);

const CLASSIC: Harness = Harness(
    "Benchmarks/BenchmarkHarness.som",
    &["Richards", "DeltaBlue", "Json", "GraphSearch", "LanguageFeatures", "NBody"],
);
const ARE_WE_FAST_YET: Harness = Harness("AreWeFastYet/Harness.som", &["Core", "CD", "Havlak"]);

/// Each with the size of one iteration.
const BENCHMARKS: [(&str, Harness, u32); 16] = [
    ("Richards", CLASSIC, 2),
    ("DeltaBlue", CLASSIC, 2000),
    ("Json", CLASSIC, 3),
    ("CD", ARE_WE_FAST_YET, 10),
    ("Havlak", ARE_WE_FAST_YET, 1),
    ("GraphSearch", CLASSIC, 12),
    ("NBody", CLASSIC, 5000),
    ("Bounce", CLASSIC, 100),
    ("List", CLASSIC, 100),
    ("Towers", CLASSIC, 50),
    ("Queens", CLASSIC, 50),
    ("Permute", CLASSIC, 100),
    ("Storage", CLASSIC, 40),
    ("TreeSort", CLASSIC, 70),
    ("Fibonacci", CLASSIC, 50),
    ("Dispatch", CLASSIC, 100),
];

/// The time of each iteration, in milliseconds. The harness checks every result.
fn run(
    checkout: &Path,
    mode: &str,
    name: &str,
    harness: &Harness,
    size: u32,
) -> Result<Vec<f64>, String> {
    let program = Path::new("Examples").join(harness.0);
    let beside =
        harness.1.iter().map(|name| format!("{}:", program.with_file_name(name).display()));
    let class_path = beside.collect::<String>() + "Smalltalk";
    let output = Command::new(env!("CARGO_BIN_EXE_som"))
        .current_dir(checkout)
        .args([&format!("--dispatch={mode}"), "-cp", &class_path])
        .arg(program)
        .args([name, &ITERATIONS.to_string(), &size.to_string()])
        .output()
        .map_err(|cause| format!("cannot run in {}: {cause}", checkout.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let microseconds =
        |line: &str| line.split_once(" runtime: ")?.1.strip_suffix("us")?.parse().ok();
    let times: Vec<f64> = text.lines().filter_map(microseconds).map(|t: f64| t / 1e3).collect();
    if !output.status.success() || times.len() != ITERATIONS {
        return Err(format!("{name} failed:\n{text}{}", String::from_utf8_lossy(&output.stderr)));
    }
    Ok(times)
}

/// Noise only ever adds time, so this is steadier than the median.
fn first_decile(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 10]
}

/// A benchmark's times in milliseconds, in the order of `MODES`.
struct Times {
    name: &'static str,
    steady: [f64; 3],
    first: [f64; 3],
}

/// The time of `patched`, and its ratio to each other mode, as three columns.
fn columns([patched, cache, lookup]: [f64; 3]) -> String {
    format!("{patched:.1} | {:.2} | {:.2}", patched / cache, patched / lookup)
}

/// The geometric means of the ratios in `columns`, as two columns.
fn mean_columns(rows: &[[f64; 3]]) -> String {
    let mean = |peer: usize| {
        let logarithms = rows.iter().map(|times| (times[0] / times[peer]).ln());
        (logarithms.sum::<f64>() / rows.len() as f64).exp()
    };
    format!("**{:.2}** | **{:.2}**", mean(1), mean(2))
}

fn print_table(rows: &[Times]) {
    let ratios = "ratio to `cache` | ratio to `lookup`";
    println!("| benchmark | steady state, ms | {ratios} | first iteration, ms | {ratios} |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for row in rows {
        println!("| {} | {} | {} |", row.name, columns(row.steady), columns(row.first));
    }
    let steady = mean_columns(&Vec::from_iter(rows.iter().map(|row| row.steady)));
    let first = mean_columns(&Vec::from_iter(rows.iter().map(|row| row.first)));
    println!("| **geometric mean** | | {steady} | | {first} |");
}

fn measure(checkout: &Path, wanted: &[String]) -> Result<(), String> {
    if let Some(unknown) = wanted.iter().find(|name| BENCHMARKS.iter().all(|b| b.0 != *name)) {
        return Err(format!("there is no benchmark called {unknown}"));
    }
    let mut rows = Vec::new();
    for (name, harness, size) in &BENCHMARKS {
        if !wanted.is_empty() && !wanted.iter().any(|wanted| wanted == name) {
            continue;
        }
        eprintln!("{name}");
        let (mut steady, mut first): ([Vec<f64>; 3], [Vec<f64>; 3]) = Default::default();
        let started = Instant::now();
        for round in (0..).take_while(|&n| n < MIN_ROUNDS || started.elapsed() < TIME_PER_BENCHMARK)
        {
            for mode in (0..MODES.len()).map(|turn| (round + turn) % MODES.len()) {
                let times = run(checkout, MODES[mode], name, harness, *size)?;
                first[mode].push(times[0]);
                steady[mode].extend(&times[1..]);
            }
        }
        rows.push(Times { name, steady: steady.map(first_decile), first: first.map(first_decile) });
    }
    print_table(&rows);
    Ok(())
}

fn main() -> ExitCode {
    let Some(checkout) = std::env::var_os("SOM_CHECKOUT") else {
        eprintln!("skipped: set SOM_CHECKOUT to the absolute path of a checkout of SOM-st/SOM");
        return ExitCode::SUCCESS;
    };
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    match measure(Path::new(&checkout), &wanted) {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("{message}");
            ExitCode::FAILURE
        }
    }
}
