//! A workload says which site sees which class, and when. It knows nothing of what a site does.

mod loops;
mod mix;
mod program;

use std::fmt;
use std::ops::Range;

use fastrand::Rng;
use rustc_hash::FxHashSet;

pub use mix::Degrees;

/// The number of selectors, where sites share them.
pub const SELECTORS: usize = 64;

/// The number of classes in the mix and in the realistic program.
pub const CLASSES: usize = 32;

/// The order in which a site sees its classes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Repeating,
    Random,
    /// At random, but the site's first class has most of the calls.
    Skewed,
    /// A site usually sees the class that it saw last. Its first class is the commonest.
    Runs,
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Order::Repeating => "repeating",
            Order::Random => "random",
            Order::Skewed => "skewed",
            Order::Runs => "runs",
        })
    }
}

#[derive(Clone, Default)]
pub struct Site {
    pub selector: usize,
    /// The classes that the site sees while it is timed.
    pub classes: Vec<usize>,
    /// A class that the site sees once, before it is timed.
    pub stray: Option<usize>,
    /// Whether the site has the same receiver as the one before it, and so loads none.
    pub keeps_receiver: bool,
    /// The number of unrelated instructions in front of the site.
    pub other_work: usize,
}

impl Site {
    pub fn new(selector: usize, classes: Vec<usize>) -> Site {
        Site { selector, classes, ..Site::default() }
    }
}

/// One call of a function, which then runs through its sites `trips` times.
#[derive(Clone, Copy)]
pub struct Activation {
    pub function: usize,
    pub trips: usize,
}

pub struct Workload {
    pub sites: Vec<Site>,
    /// The sites of each function.
    pub functions: Vec<Range<usize>>,
    /// The activations that make up a pass.
    pub activations: Vec<Activation>,
    pub order: Order,
    /// The receiver's class in each call of a pass.
    pub classes: Vec<usize>,
    /// The number of passes in a round.
    pub passes: usize,
}

impl Workload {
    /// Puts a random amount of other work in front of each site. Evenly spaced sites collide in the
    /// branch predictor, which makes some lengths of code look several times better than others.
    pub fn unevenly_spaced(mut self, rng: &mut Rng) -> Workload {
        for site in &mut self.sites {
            site.other_work = rng.usize(..4);
        }
        self
    }

    /// The most classes that a site sees.
    pub fn degree(&self) -> usize {
        self.sites.iter().map(|site| site.classes.len()).max().unwrap_or(1)
    }

    /// The site and the class of each call in a pass.
    pub fn calls(&self) -> impl Iterator<Item = (&Site, usize)> {
        let sites = sites_called(&self.functions, &self.activations).map(|site| &self.sites[site]);
        sites.zip(self.classes.iter().copied())
    }

    /// For each site, the class of each of its calls in a pass.
    pub fn classes_by_site(&self) -> Vec<Vec<usize>> {
        let mut by_site = vec![Vec::new(); self.sites.len()];
        for (site, &class) in sites_called(&self.functions, &self.activations).zip(&self.classes) {
            by_site[site].push(class);
        }
        by_site
    }

    pub fn calls_in_round(&self) -> usize {
        self.classes.len() * self.passes
    }

    /// Each selector and class that meet at a site, once, in the order of the sites.
    pub fn meetings(&self) -> Vec<(usize, usize)> {
        let mut seen = FxHashSet::default();
        let mut meetings = Vec::new();
        for site in &self.sites {
            for &class in site.classes.iter().chain(&site.stray) {
                if seen.insert((site.selector, class)) {
                    meetings.push((site.selector, class));
                }
            }
        }
        meetings
    }
}

/// The number of the site of each call that `activations` make.
fn sites_called(
    functions: &[Range<usize>],
    activations: &[Activation],
) -> impl Iterator<Item = usize> {
    activations.iter().flat_map(|activation| {
        let sites = &functions[activation.function];
        sites.clone().cycle().take(activation.trips * sites.len())
    })
}

pub fn shuffled(len: usize, rng: &mut Rng) -> Vec<usize> {
    let mut numbers: Vec<_> = (0..len).collect();
    rng.shuffle(&mut numbers);
    numbers
}

/// Zipf's law: the ranks from 0 up are drawn in the proportions 1, 1/2, 1/3 and so on.
struct Zipf {
    /// For each rank, the sum of the weights up to and including its own.
    sums: Vec<f64>,
}

impl Zipf {
    fn new(ranks: usize) -> Zipf {
        let mut sums = Vec::new();
        let mut sum = 0.0;
        for rank in 1..=ranks {
            sum += 1.0 / rank as f64;
            sums.push(sum);
        }
        Zipf { sums }
    }

    /// One of the first `ranks` ranks.
    fn draw(&self, ranks: usize, rng: &mut Rng) -> usize {
        let point = rng.f64() * self.sums[ranks - 1];
        self.sums.partition_point(|&sum| sum < point)
    }
}
