//! From runs to medians and ratios.

use crate::campaign::Run;
use crate::contender::Contender;
use crate::measure::{Kind, Measure};

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub median: f64,
    /// If not, the contender had no steady run, and this is the median of its disturbed ones.
    pub is_steady: bool,
}

/// All contenders at one size of one measure.
pub struct Row {
    /// The measure's index.
    pub measure: usize,
    pub kind: Kind,
    pub bytes: u64,
    figures: [Option<Figure>; Contender::ALL.len()],
}

impl Row {
    pub fn all(measures: &[Measure], runs: &[Run]) -> Vec<Self> {
        let mut rows = Vec::new();
        for (index, measure) in measures.iter().enumerate() {
            rows.extend(measure.sizes().map(|bytes| Self {
                measure: index,
                kind: measure.kind,
                bytes,
                figures: Contender::ALL.map(|contender| {
                    figure(runs.iter().filter(|run| run.entry == (index, contender)), bytes)
                }),
            }));
        }
        rows
    }

    pub fn figure(&self, contender: Contender) -> Option<Figure> {
        self.figures[contender as usize]
    }

    pub fn value(&self, contender: Contender) -> Option<f64> {
        Some(self.figure(contender)?.median)
    }

    /// The plug-in's figure over another's.
    pub fn ratio_to(&self, other: Contender) -> Option<f64> {
        Some(self.value(Contender::Verbs)? / self.value(other)?)
    }

    /// Whether both the plug-in and the other had a steady run.
    pub fn is_comparable_with(&self, other: Contender) -> bool {
        [Contender::Verbs, other].iter().all(|&c| self.figure(c).is_some_and(|f| f.is_steady))
    }

    /// The fastest peer, and how many times as fast the plug-in is.
    pub fn speedup_over_best_peer(&self) -> Option<(Contender, f64)> {
        let ours = self.value(Contender::Verbs)?;
        let speedup = |peer| Some((peer, self.kind.unit().speedup(ours, self.value(peer)?)));
        Contender::PEERS.into_iter().filter_map(speedup).min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

fn figure<'a>(runs: impl Iterator<Item = &'a Run> + Clone, bytes: u64) -> Option<Figure> {
    let among = |is_steady: bool| {
        let chosen = runs.clone().filter(|run| run.is_steady == is_steady);
        let points = chosen.flat_map(|run| run.outcome.iter().flatten());
        let values = points.filter(|point| point.0 == bytes).map(|point| point.1).collect();
        Some(Figure { median: median(values)?, is_steady })
    };
    among(true).or_else(|| among(false))
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::contender::Contender::*;

    pub fn row(kind: Kind, values: &[(Contender, f64, bool)]) -> Row {
        let measure =
            Measure { kind, osu_program: None, bytes: 8..=8, iterations: 1, window: None };
        let run = |&(contender, value, is_steady)| Run {
            entry: (0, contender),
            round: 1,
            is_repeat: false,
            probes_ns: None,
            is_steady,
            ended_badly: false,
            outcome: Ok(vec![(8, value)]),
        };
        Row::all(&[measure], &values.iter().map(run).collect::<Vec<_>>()).remove(0)
    }

    #[test]
    fn the_median_is_the_middle() {
        assert_eq!(median(vec![9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(vec![9.0, 1.0, 2.0, 3.0]), Some(2.5));
        assert_eq!(median(vec![]), None);
    }

    #[test]
    fn the_best_peer_has_the_least_time_or_the_most_throughput() {
        let values =
            [(Verbs, 2.0, true), (VerbsAgain, 0.5, true), (Openib, 8.0, true), (Ucx, 4.0, true)];
        let (latency, rate) = (row(Kind::Latency, &values), row(Kind::Rate, &values));
        assert_eq!(latency.speedup_over_best_peer(), Some((Ucx, 2.0)));
        assert_eq!(rate.speedup_over_best_peer(), Some((Openib, 0.25)));
        assert_eq!(latency.ratio_to(Ucx), Some(0.5));
        assert_eq!(row(Kind::Rate, &values[..2]).speedup_over_best_peer(), None);
    }

    #[test]
    fn disturbed_runs_count_only_where_there_is_no_other() {
        let row = row(Kind::Latency, &[(Verbs, 1.0, true), (Verbs, 5.0, false), (Ucx, 7.0, false)]);
        assert_eq!(row.figure(Verbs), Some(Figure { median: 1.0, is_steady: true }));
        assert_eq!(row.figure(Ucx), Some(Figure { median: 7.0, is_steady: false }));
    }
}
