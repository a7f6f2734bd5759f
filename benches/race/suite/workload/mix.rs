//! The mix: a loop whose sites are equally hot, and whose selectors each have their own classes.

use fastrand::Rng;

use super::{CLASSES, Order, Site, Workload, shuffled};
use crate::suite::timing::Effort;

/// The percentage of calls at sites that see each number of classes, from Rubinius running its
/// specs (Evan Phoenix, 2009). Its remaining 14% are at sites that see more than 10.
const RUBINIUS: [(usize, f64); 10] = [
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
];
/// The number of classes that stands for "more than 10".
const MEGAMORPHIC_DEGREE: usize = 16;

/// How many classes the sites see. That number is a site's degree.
#[derive(Clone, Copy)]
pub enum Degrees {
    /// Each degree has the share that it had in Rubinius.
    Rubinius,
    /// Every site has this degree.
    All(usize),
    /// Every site sees one class, and has a stray one.
    OneAndStray,
}

/// The degree at `quantile`, from 0 to 1, of Rubinius's calls.
pub(super) fn rubinius_degree(quantile: f64) -> usize {
    let mut percent = 0.0;
    for (degree, share) in RUBINIUS {
        percent += share;
        if 100.0 * quantile < percent {
            return degree;
        }
    }
    MEGAMORPHIC_DEGREE
}

/// For each selector, all the classes from its commonest to its rarest.
pub(super) fn ranked_classes(selectors: usize, rng: &mut Rng) -> Vec<Vec<usize>> {
    (0..selectors).map(|_| shuffled(CLASSES, rng)).collect()
}

impl Workload {
    /// A site of degree `n` sees the `n` commonest classes of its selector.
    pub fn mix(
        effort: &Effort,
        site_count: usize,
        selectors: usize,
        degrees: Degrees,
        order: Order,
        rng: &mut Rng,
    ) -> Workload {
        let ranked = ranked_classes(selectors, rng);
        let mut sites = Vec::new();
        for (number, place) in shuffled(site_count, rng).into_iter().enumerate() {
            let selector = number % selectors;
            let degree = match degrees {
                Degrees::Rubinius => rubinius_degree((place as f64 + 0.5) / site_count as f64),
                Degrees::All(degree) => degree,
                Degrees::OneAndStray => 1,
            };
            let mut site = Site::new(selector, ranked[selector][..degree].to_vec());
            if let Degrees::OneAndStray = degrees {
                site.stray = Some(ranked[selector][1]);
            }
            sites.push(site);
        }
        Workload::looping(effort, sites, order).unevenly_spaced(rng)
    }
}
