//! Each contender's instructions for common operations, on the software adapter.

use std::cmp::min_by_key;
use std::fmt::{self, Display, Formatter};
use std::path::Path;

use anyhow::{Context, Result};
use bed::instructions::{self, Case, Count};

use crate::contender::Contender::{self, *};
use crate::measure::Kind;
use crate::site::Site;

const RUNS: usize = 3;

/// `Display` gives the table.
pub struct Counts(Vec<(Contender, Result<Vec<Count>>)>);

impl Counts {
    /// Leaves each contender's profiles in a directory of its own under `profiles`.
    pub fn run(site: &Site, profiles: &Path) -> Result<Self> {
        let mut counts = Vec::new();
        for (contender, directory) in
            [(Verbs, "unpromised"), (VerbsPromised, "promised"), (Openib, "openib"), (Ucx, "ucx")]
        {
            if site.lineup.obstacle(contender, site.place, Kind::Put).is_some() {
                continue;
            }
            eprintln!("{} instructions  {}", site.name(), contender.name());
            let mut cases = Case::ALL.to_vec();
            // UCX's flush and its long send wait for the peer, so their counts would be of polling.
            let waits = |case: &Case| matches!(case, Case::Put | Case::Get | Case::Long);
            cases.retain(|case| contender != Ucx || !waits(case));
            let launch = |program: &Path, arguments: &[String]| {
                site.run(contender, Kind::Put, program, arguments)?.checked().map(drop)
            };
            let count = || instructions::count(site.mpi, &cases, &profiles.join(directory), launch);
            match least_of(count) {
                Err(error) if !contender.is_peer() => {
                    return Err(error).context("cannot count the plug-in's instructions");
                }
                outcome => counts.push((contender, outcome)),
            }
        }
        Ok(Self(counts))
    }

    pub fn get(&self, contender: Contender, case: Case) -> Option<&Count> {
        let (_, counts) = self.0.iter().find(|counts| counts.0 == contender)?;
        counts.as_ref().ok()?.iter().find(|count| count.case == case)
    }

    /// All that is known of each peer that could not be counted.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(_, outcome)| Some(format!("{:#}", outcome.as_ref().err()?)))
    }
}

/// A rank that stalls under callgrind pauses its coalescing, so one run's count can be far too high.
fn least_of(count: impl Fn() -> Result<Vec<Count>>) -> Result<Vec<Count>> {
    let least = |(a, b): (Count, Count)| min_by_key(a, b, |it| it.transport);
    (1..RUNS).try_fold(count()?, |best, _| Ok(best.into_iter().zip(count()?).map(least).collect()))
}

impl Display for Counts {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Contender | {} |", Case::ALL.map(Case::name).join(" | "))?;
        writeln!(f, "|---|{}", "--:|".repeat(Case::ALL.len()))?;
        for (contender, outcome) in &self.0 {
            let cells = Case::ALL.map(|case| match self.get(*contender, case) {
                Some(Count { transport, all, .. }) => format!("{transport} ({all})"),
                None if outcome.is_err() => "failed".into(),
                None => "–".into(),
            });
            writeln!(f, "| {} | {} |", contender.name(), cells.join(" | "))?;
        }
        writeln!(
            f,
            "\nThe transport's own instructions, and in brackets all that are inside the MPI calls, \
             from the best of {RUNS} runs. \
             Lone and burst are for a message of 8 B at both ends, alone or as one of 64. Idle is a \
             progress call that finds nothing. Put and get are of 8 B, with a flush, at the origin. \
             Long is a lone message of 8 KiB. UCX's last three cannot be counted without its \
             polling.\n"
        )
    }
}
