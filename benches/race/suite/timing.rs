//! How long to measure, and how to get a steady figure from a noisy machine.

use std::time::Instant;

pub struct Effort {
    /// Whether the sizes are too small for times to mean anything.
    pub is_quick: bool,
    /// How often a cell is built anew, since a lucky layout can be worth a tenth.
    pub builds: u64,
    pub rounds: usize,
    /// Calls in a round, and so the length of a random order: far more than a predictor learns.
    pub calls: usize,
    /// The numbers of sites in the rows against data caches, in rising order.
    pub program_sizes: &'static [usize],
    /// The numbers of sites in the other rows, in rising order.
    pub site_counts: &'static [usize],
    /// The larger number of sites in the rows on scale.
    pub population: usize,
    /// The rows with many cells race only the cells whose label contains this.
    pub only: &'static str,
}

impl Effort {
    pub const FULL: Effort = Effort {
        is_quick: false,
        builds: 3,
        rounds: 25,
        calls: 1 << 18,
        program_sizes: &[256, 4096, 32_768],
        site_counts: &[1, 256, 4096],
        population: 1_000_000,
        only: "",
    };
    pub const QUICK: Effort = Effort {
        is_quick: true,
        builds: 1,
        rounds: 1,
        calls: 1 << 11,
        program_sizes: &[80],
        site_counts: &[1, 80],
        population: 2000,
        only: "",
    };

    pub fn most_sites(&self) -> usize {
        self.site_counts[self.site_counts.len() - 1]
    }

    pub fn includes(&self, label: &str) -> bool {
        label.contains(self.only)
    }

    /// For a cell with this many sites in machine code. Layouts differ by more than rounds do, and
    /// most of all in a small program, which is also the quickest to build.
    pub fn for_program(&self, sites: usize) -> Effort {
        if self.is_quick {
            return Effort { ..*self };
        }
        let builds = match sites {
            ..=256 => 6,
            257..=4096 => 3,
            _ => 2,
        };
        Effort { builds, rounds: 7, ..*self }
    }

    /// For a row that is over so soon that it can afford more builds.
    pub fn tripled(&self) -> Effort {
        Effort { builds: if self.is_quick { 1 } else { 3 * self.builds }, ..*self }
    }

    /// For a row with so many cells or sides that their number evens out the noise.
    pub fn brief(&self) -> Effort {
        Effort { builds: self.builds.min(2), rounds: self.rounds.div_ceil(2), ..*self }
    }

    /// Each side's geometric mean over the builds. `build` is given a seed.
    pub fn over_builds(&self, build: impl FnMut(u64) -> Vec<f64>) -> Vec<f64> {
        let builds: Vec<_> = (0..self.builds).map(build).collect();
        let mean = |side| geometric_mean(builds.iter().map(|times| times[side]));
        (0..builds[0].len()).map(mean).collect()
    }
}

/// One round of one competitor. It checks its results and returns nanoseconds per operation.
pub type Side<'a> = &'a dyn Fn() -> f64;

/// Each side's median in the quieter half of the rounds. Sides take turns, and turns at going first.
///
/// That is a lower quartile for which all sides use the same rounds. A shared machine flips between
/// two speeds, and separate quartiles can fall on opposite sides of the flip.
pub fn interleave(rounds: usize, sides: &[Side<'_>]) -> Vec<f64> {
    let mut samples = vec![vec![0.0; sides.len()]; rounds];
    for (round, times) in samples.iter_mut().enumerate() {
        for side in (0..sides.len()).map(|turn| (round + turn) % sides.len()) {
            times[side] = sides[side]();
        }
    }
    quiet_medians(samples)
}

/// What [`interleave`] makes of its samples: a list of every side's time for each round.
pub fn quiet_medians(mut samples: Vec<Vec<f64>>) -> Vec<f64> {
    let slowness = |times: &[f64]| times.iter().product::<f64>();
    samples.sort_by(|a, b| slowness(a).total_cmp(&slowness(b)));
    samples.truncate(samples.len().div_ceil(2));
    let median = |side| {
        let mut times: Vec<f64> = samples.iter().map(|times| times[side]).collect();
        times.sort_by(f64::total_cmp);
        times[(times.len() - 1) / 2]
    };
    (0..samples[0].len()).map(median).collect()
}

/// Nanoseconds for each of the `operations` that `work` does, and its result.
pub fn time<T>(operations: usize, work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_nanos() as f64 / operations as f64, result)
}

pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}
