//! Which site sees which class, and when.

use std::fmt;

use fastrand::Rng;

use super::timing::Effort;

pub const SELECTORS: usize = 64;

/// Percent of calls at sites that see so many classes, from Rubinius running its specs (Evan
/// Phoenix, 2009). The last stands for "more than 10".
const MIX: [(usize, f64); 11] = [
    (1, 60.9),
    (2, 7.3),
    (3, 4.7),
    (4, 5.2),
    (5, 1.4),
    (6, 4.4),
    (7, 0.7),
    (8, 0.5),
    (9, 0.2),
    (10, 0.3),
    (16, 14.3),
];
/// The share of sites that saw one class, in the same run.
const MONOMORPHIC_SITES: f64 = 0.971;
const MIX_CLASSES: usize = 32;

/// The share of a skewed site's calls that its first class has.
const COMMONEST_SHARE: f64 = 0.8;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Order {
    Repeating,
    Random,
    /// At random, but a site's first class has most calls, and the rest fall off as 1, 1/2, 1/3.
    Skewed,
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Order::Repeating => "repeating",
            Order::Random => "random",
            Order::Skewed => "skewed",
        })
    }
}

/// A site's selector, and the classes that it sees: equally often, unless the order is skewed.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Send {
    pub selector: usize,
    pub classes: Vec<usize>,
}

/// The first `sites` sites are in an inner loop, which runs `repeats` times in a lap.
#[derive(Clone, Copy, Default)]
pub struct InnerLoop {
    pub sites: usize,
    pub repeats: usize,
}

/// A loop over sites, each lap of which calls them in order.
pub struct Workload {
    pub sends: Vec<Send>,
    pub inner: InnerLoop,
    pub order: Order,
    /// The site of each call in a lap.
    pub lap: Vec<usize>,
    /// The receiver's class in each call of a pass, which is a whole number of laps.
    pub classes: Vec<usize>,
    /// Passes in a round.
    pub passes: usize,
}

impl Workload {
    /// Every site sees the same classes.
    pub fn uniform(effort: &Effort, sites: usize, classes: usize, order: Order) -> Workload {
        Workload::spread(effort, sites, SELECTORS, classes, order)
    }

    /// As [`uniform`](Self::uniform), with the sites spread over so many selectors.
    pub fn spread(
        effort: &Effort,
        sites: usize,
        selectors: usize,
        classes: usize,
        order: Order,
    ) -> Workload {
        let send = |site| {
            let selector = site % selectors;
            let commonest = if order == Order::Skewed { selector } else { 0 };
            Send { selector, classes: (0..classes).map(|n| (commonest + n) % classes).collect() }
        };
        Workload::new(effort, (0..sites).map(send).collect(), InnerLoop::default(), order)
    }

    /// The same sites, each meeting all its classes in turn.
    pub fn in_turn(&self) -> Workload {
        let effort = Effort { calls: 1, ..Effort::QUICK };
        Workload::new(&effort, self.sends.clone(), self.inner, Order::Repeating)
    }

    /// One lap of monomorphic sites, each given as its selector and class.
    pub fn once(sites: impl Iterator<Item = (usize, usize)>) -> Workload {
        let sends: Vec<_> =
            sites.map(|(selector, class)| Send { selector, classes: vec![class] }).collect();
        Workload {
            inner: InnerLoop::default(),
            order: Order::Repeating,
            lap: (0..sends.len()).collect(),
            classes: sends.iter().map(|send| send.classes[0]).collect(),
            passes: 1,
            sends,
        }
    }

    /// The mix's shares of calls, with every site called equally often.
    pub fn even_mix(effort: &Effort, sites: usize, selectors: usize) -> Workload {
        Workload::mix(effort, selectors, apportion(&MIX, sites), InnerLoop::default())
    }

    /// The mix's shares of both calls and sites: the few polymorphic ones are in an inner loop.
    pub fn skewed_mix(effort: &Effort, sites: usize, selectors: usize) -> Workload {
        let monomorphic = (sites as f64 * MONOMORPHIC_SITES) as usize;
        let hot = sites - monomorphic;
        let hot_calls = monomorphic as f64 * (100.0 - MIX[0].1) / MIX[0].1;
        let repeats = (hot_calls / hot as f64).round() as usize;
        let degrees = [apportion(&MIX[1..], hot), vec![1; monomorphic]].concat();
        Workload::mix(effort, selectors, degrees, InnerLoop { sites: hot, repeats })
    }

    /// A site that sees `n` classes sees the `n` that are commonest for its selector.
    fn mix(effort: &Effort, selectors: usize, degrees: Vec<usize>, inner: InnerLoop) -> Workload {
        let mut rng = Rng::with_seed(1);
        let commonest: Vec<_> = (0..selectors).map(|_| shuffled(MIX_CLASSES, &mut rng)).collect();
        let send = |(site, degree)| {
            let selector = site % selectors;
            Send { selector, classes: Vec::from(&commonest[selector][..degree]) }
        };
        let sends = degrees.into_iter().enumerate().map(send).collect();
        Workload::new(effort, sends, inner, Order::Random)
    }

    pub fn new(effort: &Effort, sends: Vec<Send>, inner: InnerLoop, order: Order) -> Workload {
        let hot = (0..inner.repeats).flat_map(|_| 0..inner.sites);
        let lap: Vec<_> = hot.chain(inner.sites..sends.len()).collect();
        let degree = sends.iter().map(|send| send.classes.len()).max().unwrap_or(1);
        // A repeating order is kept short, so that reading it costs nothing.
        let calls = if order == Order::Repeating { effort.calls.min(2048) } else { effort.calls };
        let laps = calls.div_ceil(lap.len()).next_multiple_of(degree);

        let mut rng = Rng::with_seed(2);
        let receivers = |(site, send): (usize, &Send)| {
            let calls = laps * if site < inner.sites { inner.repeats } else { 1 };
            if order == Order::Skewed {
                return skewed(&send.classes, calls, &mut rng).into_iter();
            }
            // The classes rotate from one site to the next, and among the sites of one selector.
            let phase = (site + site / SELECTORS) % send.classes.len();
            let mut classes: Vec<_> =
                send.classes.iter().copied().cycle().skip(phase).take(calls).collect();
            if order == Order::Random {
                rng.shuffle(&mut classes);
            }
            classes.into_iter()
        };
        let mut receivers: Vec<_> = sends.iter().enumerate().map(receivers).collect();
        let sites = lap.iter().cycle().take(laps * lap.len());
        let classes: Vec<_> =
            sites.map(|&site| receivers[site].next().expect("one for each call")).collect();
        Workload { passes: effort.calls.div_ceil(classes.len()), sends, inner, order, lap, classes }
    }

    /// The most classes that a site sees.
    pub fn degree(&self) -> usize {
        self.sends.iter().map(|send| send.classes.len()).max().unwrap_or(1)
    }

    /// Whether some sites see more classes than others.
    pub fn is_mixed(&self) -> bool {
        self.sends.iter().any(|send| send.classes.len() != self.sends[0].classes.len())
    }

    /// The selector and class of each call in a pass.
    pub fn calls(&self) -> impl Iterator<Item = (usize, usize)> {
        let selectors = self.lap.iter().cycle().map(|&site| self.sends[site].selector);
        selectors.zip(self.classes.iter().copied())
    }

    pub fn calls_in_round(&self) -> usize {
        self.classes.len() * self.passes
    }

    /// Each selector and class that meet, once.
    pub fn pairs(&self) -> Vec<(usize, usize)> {
        let mut seen = rustc_hash::FxHashSet::default();
        let sends = self.sends.iter();
        let pairs = sends.flat_map(|send| send.classes.iter().map(|&class| (send.selector, class)));
        pairs.filter(|&pair| seen.insert(pair)).collect()
    }
}

pub fn shuffled(len: usize, rng: &mut Rng) -> Vec<usize> {
    let mut numbers: Vec<_> = (0..len).collect();
    rng.shuffle(&mut numbers);
    numbers
}

/// The classes of `calls` calls in a [skewed](Order::Skewed) order.
fn skewed(classes: &[usize], calls: usize, rng: &mut Rng) -> Vec<usize> {
    let total: f64 = (1..classes.len()).map(|rank| 1.0 / rank as f64).sum();
    let mut so_far = COMMONEST_SHARE;
    let bound = |rank| {
        let below = so_far;
        so_far += (1.0 - COMMONEST_SHARE) / (rank as f64 * total);
        below
    };
    let bounds: Vec<_> = (1..classes.len()).map(bound).collect();
    let draws = (0..calls).map(|_| rng.f64());
    draws.map(|draw| classes[bounds.partition_point(|&bound| bound <= draw)]).collect()
}

/// A number of classes for each of `sites` sites, in proportion to `shares`, in random order.
fn apportion(shares: &[(usize, f64)], sites: usize) -> Vec<usize> {
    let total: f64 = shares.iter().map(|&(_, share)| share).sum();
    let (mut degrees, mut so_far) = (Vec::new(), 0.0);
    for &(degree, share) in shares {
        so_far += share;
        degrees.resize((so_far / total * sites as f64).round() as usize, degree);
    }
    Rng::with_seed(3).shuffle(&mut degrees);
    degrees
}
