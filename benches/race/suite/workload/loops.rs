//! Workloads that are one loop, in which every lap calls each site once.

use fastrand::Rng;

use super::{Activation, Order, SELECTORS, Site, Workload, Zipf};
use crate::suite::timing::Effort;

/// A longer loop is cut into functions of this many sites. That keeps each site within a
/// conditional branch of its out-of-line code on aarch64.
const SITES_PER_FUNCTION: usize = 1024;

/// The share of a skewed site's calls that its first class has.
const COMMONEST_SHARE: f64 = 0.8;

/// A pass in a repeating order has about this many calls, so that reading it costs nothing.
const REPEATING_CALLS: usize = 2048;

impl Workload {
    /// A loop in which every site sees the classes from 0 up to `degree`.
    pub fn uniform(effort: &Effort, sites: usize, degree: usize, order: Order) -> Workload {
        let site = |number| Site::new(number % SELECTORS, (0..degree).collect());
        Workload::looping(effort, (0..sites).map(site).collect(), order)
    }

    /// A loop over `sites`, with enough laps for a round to be timed.
    pub fn looping(effort: &Effort, sites: Vec<Site>, order: Order) -> Workload {
        let degree = sites.iter().map(|site| site.classes.len()).max().unwrap_or(1);
        let in_round = effort.calls.max(16 * sites.len());
        let in_pass = if order == Order::Repeating { REPEATING_CALLS } else { in_round };
        let laps = in_pass.div_ceil(sites.len()).next_multiple_of(degree);
        let workload = Workload::with_laps(sites, order, laps);
        Workload { passes: in_round.div_ceil(workload.classes.len()), ..workload }
    }

    /// One lap of monomorphic sites, each given as its selector and class.
    pub fn once(sites: impl Iterator<Item = (usize, usize)>) -> Workload {
        let sites = sites.map(|(selector, class)| Site::new(selector, vec![class]));
        Workload::with_laps(sites.collect(), Order::Repeating, 1)
    }

    /// One lap of the same loop, in which each site sees its stray class.
    pub fn strays(&self) -> Workload {
        Workload::once(self.sites.iter().map(|site| (site.selector, site.stray.expect("a stray"))))
    }

    /// Laps of the same functions, in which each site sees its first `laps` classes in turn.
    pub fn first_classes(&self, laps: usize) -> Workload {
        let lap = (0..self.functions.len()).map(|function| Activation { function, trips: 1 });
        let mut classes = Vec::new();
        for rank in 0..laps {
            classes.extend(self.sites.iter().map(|site| site.classes[rank % site.classes.len()]));
        }
        Workload {
            sites: self.sites.clone(),
            functions: self.functions.clone(),
            activations: lap.cycle().take(laps * self.functions.len()).collect(),
            order: Order::Repeating,
            classes,
            passes: 1,
        }
    }

    fn with_laps(sites: Vec<Site>, order: Order, laps: usize) -> Workload {
        let starts = (0..sites.len()).step_by(SITES_PER_FUNCTION);
        let functions: Vec<_> =
            starts.map(|start| start..sites.len().min(start + SITES_PER_FUNCTION)).collect();
        let activations = match functions.len() {
            1 => vec![Activation { function: 0, trips: laps }],
            count => {
                let lap = (0..count).map(|function| Activation { function, trips: 1 });
                lap.cycle().take(laps * count).collect()
            }
        };

        let mut rng = Rng::with_seed(2);
        let zipf = Zipf::new(super::CLASSES);
        let mut classes = Vec::with_capacity(laps * sites.len());
        for lap in 0..laps {
            for (number, site) in sites.iter().enumerate() {
                let degree = site.classes.len();
                let rank = match order {
                    // The classes rotate from one site to the next, and among one selector's sites.
                    Order::Repeating => (lap + number + number / SELECTORS) % degree,
                    Order::Random => rng.usize(..degree),
                    Order::Skewed if degree == 1 || rng.f64() < COMMONEST_SHARE => 0,
                    Order::Skewed => 1 + zipf.draw(degree - 1, &mut rng),
                    Order::Runs => unreachable!("only the realistic program has runs"),
                };
                classes.push(site.classes[rank]);
            }
        }
        Workload { sites, functions, activations, order, classes, passes: 1 }
    }
}
