//! What the plug-in aims at on each bed, and whether a run got there.

use std::fmt::{self, Formatter};
use std::ops::RangeInclusive;

use bed::instructions::Case;

use crate::contender::Contender::{self, Ucx, Verbs, VerbsPromised};
use crate::counts::Counts;
use crate::measure::Kind::{self, *};
use crate::measure::{KIB, MIB, Unit, size_text, sizes_text, value_text};
use crate::results::Row;
use crate::site::Place;

enum Target {
    /// At most this many of the plug-in's own.
    Instructions(Contender, Case, u64),
    /// The worst ratio to the best peer over some sizes: at most this for a time, else at least.
    Ratio(Kind, RangeInclusive<u64>, f64),
    /// At most `OVERLAP_FACTOR` times UCX's delay or `OVERLAP_FLOOR_US`, whichever is more.
    Overlap(Kind),
}

use Target::*;

const OVERLAP_FACTOR: f64 = 1.5;
const OVERLAP_FLOOR_US: f64 = 10.0;

const ON_THE_ADAPTER: &[Target] = &[
    // Each allows 40 for the replay log.
    Instructions(Verbs, Case::Lone, 470 + 40),
    Instructions(VerbsPromised, Case::Lone, 400 + 40),
    Instructions(Verbs, Case::Burst, 200),
    Instructions(Verbs, Case::Put, 250),
    Ratio(Latency, 8..=8, 0.95),
    Ratio(Rate, 8..=8, 1.25),
    Ratio(SendRate, 8..=8, 1.05),
    Overlap(OverlapIsend),
    Overlap(OverlapWaited),
    Overlap(OverlapSend),
    Overlap(OverlapAlternating),
    Ratio(Latency, 64..=MIB, 1.03),
    Ratio(Put, 8..=8, 1.03),
    Ratio(Get, 8..=8, 1.03),
    Ratio(LatencyMt, 8..=8, 1.03),
    Ratio(Bandwidth, 1..=MIB, 0.97),
    Ratio(Bibw, 1..=MIB, 0.97),
];

const ON_SOFT_ROCE: &[Target] = &[
    Ratio(Rate, 8..=8, 6.0),
    Ratio(Latency, 8..=8, 1.0),
    Ratio(Latency, 16..=MIB, 1.0),
    Ratio(Allreduce, 8..=KIB, 1.0),
    Ratio(Alltoall, 8..=KIB, 1.0),
    Ratio(Bandwidth, 64 * KIB..=MIB, 1.0),
    Ratio(Bibw, 64 * KIB..=MIB, 1.0),
];

#[derive(Debug, PartialEq)]
struct Outcome {
    goal: String,
    found: String,
    is_met: bool,
}

impl Target {
    fn name(&self) -> String {
        match self {
            Instructions(Verbs, case, _) => format!("instructions, {}", case.name()),
            Instructions(_, case, _) => format!("instructions, {}, promised", case.name()),
            Ratio(kind, bytes, _) => format!("{}, {}", kind.name(), sizes_text(bytes)),
            Overlap(kind) => kind.name().into(),
        }
    }

    /// `None` if the run lacks the plug-in's figure, or a peer's to compare it with.
    fn judge(&self, rows: &[Row], counts: Option<&Counts>) -> Option<Outcome> {
        Some(match *self {
            Instructions(contender, case, most) => {
                let count = counts?.get(contender, case)?.transport;
                Outcome {
                    goal: format!("≤ {most}"),
                    found: count.to_string(),
                    is_met: count <= most,
                }
            }
            Ratio(kind, ref bytes, bound) => {
                let rows = rows.iter().filter(|row| row.kind == kind && bytes.contains(&row.bytes));
                let speedups: Option<Vec<_>> =
                    rows.map(|row| Some((row, row.speedup_over_best_peer()?))).collect();
                let (row, (peer, _)) =
                    speedups?.into_iter().min_by(|a, b| a.1.1.total_cmp(&b.1.1))?;
                let (ratio, size) = (row.ratio_to(peer)?, size_text(row.bytes));
                let sign = if kind.unit() == Unit::Microseconds { '≤' } else { '≥' };
                Outcome {
                    goal: format!("{sign} {bound:.2}×"),
                    found: format!("{ratio:.2}× {}'s at {size}{}", peer.name(), doubt(row, peer)),
                    is_met: kind.unit().speedup(ratio, bound) >= 1.0,
                }
            }
            Overlap(kind) => {
                let row = rows.iter().find(|row| row.kind == kind)?;
                let most_us = OVERLAP_FLOOR_US.max(OVERLAP_FACTOR * row.value(Ucx)?);
                let delay_us = row.value(Verbs)?;
                Outcome {
                    goal: format!("≤ {} µs", value_text(most_us)),
                    found: format!("{} µs{}", value_text(delay_us), doubt(row, Ucx)),
                    is_met: delay_us <= most_us,
                }
            }
        })
    }
}

fn doubt(row: &Row, peer: Contender) -> &'static str {
    if row.is_comparable_with(peer) { "" } else { " †" }
}

pub fn write(
    f: &mut Formatter<'_>,
    place: &Place,
    rows: &[Row],
    counts: Option<&Counts>,
) -> fmt::Result {
    let targets = match place {
        Place::Adapter => ON_THE_ADAPTER,
        Place::SoftRoce => ON_SOFT_ROCE,
        Place::Hosts(_) => return Ok(()),
    };
    writeln!(
        f,
        "## Targets\n\n| Measure | Target | This run, at its worst size | |\n|---|--:|--:|---|"
    )?;
    let mut unmeasured = Vec::new();
    for target in targets {
        let Some(Outcome { goal, found, is_met }) = target.judge(rows, counts) else {
            unmeasured.push(target.name());
            continue;
        };
        let verdict = if is_met { "met" } else { "**missed**" };
        writeln!(f, "| {} | {goal} | {found} | {verdict} |", target.name())?;
    }
    if !unmeasured.is_empty() {
        writeln!(f, "\nNot compared in this run: {}.", unmeasured.join("; "))?;
    }
    writeln!(f)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::row;

    fn against_ucx(kind: Kind, bytes: u64, ours: f64, theirs: f64) -> Row {
        let mut row = row(kind, &[(Verbs, ours, true), (Ucx, theirs, true)]);
        row.bytes = bytes;
        row
    }

    #[test]
    fn a_ratio_is_judged_at_its_worst_size() {
        let judge = |kind, bound| {
            let rows =
                [(8, 9.0), (16, 1.1), (32, 0.9)].map(|(at, us)| against_ucx(kind, at, us, 1.0));
            let outcome = Ratio(kind, 16..=32, bound).judge(&rows, None).unwrap();
            (outcome.found, outcome.is_met)
        };
        assert_eq!(judge(Latency, 1.03), ("1.10× UCX's at 16 B".into(), false));
        assert_eq!(judge(Bandwidth, 0.97), ("0.90× UCX's at 32 B".into(), false));
        assert!(judge(Latency, 1.2).1 && judge(Bandwidth, 0.8).1);
    }

    #[test]
    fn a_target_with_no_peer_is_neither_met_nor_missed() {
        let rows = [row(Rate, &[(Verbs, 1.0, true)])];
        assert_eq!(Ratio(Rate, 8..=8, 1.0).judge(&rows, None), None);
    }

    #[test]
    fn an_overlap_may_take_the_longer_of_its_two_bounds() {
        let is_met = |(ours, theirs)| {
            let rows = [against_ucx(OverlapSend, 8, ours, theirs)];
            Overlap(OverlapSend).judge(&rows, None).unwrap().is_met
        };
        let delays_us = [(9.0, 1.0), (11.0, 1.0), (29.0, 20.0), (31.0, 20.0)];
        assert_eq!(delays_us.map(is_met), [true, false, true, false]);
    }
}
