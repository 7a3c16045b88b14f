//! Runs the contenders in turn, round after round, and repeats what the machine disturbed.

use anyhow::Result;
use bed::Output;

use crate::contender::Contender;
use crate::measure::{Measure, size_text, value_text};
use crate::parse::{self, Point};
use crate::probe::Probe;
use crate::programs::Programs;
use crate::site::Site;

/// How often one run may be repeated. A round's repeats are also capped, at half of its runs.
pub const MAX_REPEATS: usize = 2;

/// A contender that has failed this often at a measure is not tried there again.
const MAX_FAILURES: usize = 2;

#[derive(Clone, Debug)]
pub struct Failure {
    pub reason: String,
    /// All that the job printed.
    pub transcript: String,
}

impl Failure {
    pub fn new(reason: impl ToString, output: &Output) -> Self {
        Self { reason: reason.to_string(), transcript: output.to_string() }
    }
}

/// A contender at a measure, which is given by its index.
pub type Entry = (usize, Contender);

#[derive(Clone, Debug)]
pub struct Run {
    pub entry: Entry,
    pub round: usize,
    pub is_repeat: bool,
    /// Before and after, on a bed that is probed.
    pub probes_ns: Option<[f64; 2]>,
    pub is_steady: bool,
    /// A peer's job that failed only after its last figure. openib can, in `MPI_Finalize`.
    pub ended_badly: bool,
    pub outcome: Result<Vec<Point>, Failure>,
}

pub struct Campaign<'a> {
    pub site: &'a Site<'a>,
    programs: &'a Programs,
    pub measures: Vec<Measure>,
    pub rounds: usize,
    pub probe: Option<Probe>,
    pub runs: Vec<Run>,
    pub osu_version: Option<String>,
    /// As the plug-in's summary gives it.
    pub port: Option<bed::Port>,
}

impl<'a> Campaign<'a> {
    pub fn run(
        site: &'a Site,
        programs: &'a Programs,
        measures: Vec<Measure>,
        rounds: usize,
    ) -> Result<Self> {
        let probe = site.cpus.filter(|_| !measures.is_empty()).map(Probe::new);
        let (runs, osu_version, port) = (Vec::new(), None, None);
        let mut campaign =
            Self { site, programs, measures, rounds, probe, runs, osu_version, port };
        for round in 1..=rounds {
            campaign.run_round(round)?;
        }
        Ok(campaign)
    }

    pub fn obstacle(&self, (measure, contender): Entry) -> Option<&'static str> {
        self.site.lineup.obstacle(contender, self.site.place, self.measures[measure].kind)
    }

    fn run_round(&mut self, round: usize) -> Result<()> {
        let entries = self.entries(round);
        for (index, &entry) in entries.iter().enumerate() {
            self.run_once(entry, round, false, &format!("{}/{}", index + 1, entries.len()))?;
        }
        let mut allowance = entries.len().div_ceil(2);
        for _ in 0..MAX_REPEATS {
            let mut disturbed = entries.clone();
            disturbed.retain(|&entry| {
                !self
                    .runs_of(entry)
                    .any(|r| r.round == round && (r.is_steady || r.outcome.is_err()))
            });
            disturbed.sort_by_key(|&entry| self.runs_of(entry).filter(|r| r.is_steady).count());
            for entry in disturbed.into_iter().take(allowance) {
                self.run_once(entry, round, true, "repeat")?;
                allowance -= 1;
            }
        }
        Ok(())
    }

    fn runs_of(&self, entry: Entry) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(move |run| run.entry == entry)
    }

    /// A measure's contenders run back to back, and another of them goes first in each round.
    fn entries(&self, round: usize) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (index, measure) in self.measures.iter().enumerate() {
            let mut field: Vec<_> = self.site.contenders().map(|c| (index, c)).collect();
            field.retain(|&entry| {
                let failures = self.runs_of(entry).filter(|run| run.outcome.is_err()).count();
                entry.1.enters(measure) && self.obstacle(entry).is_none() && failures < MAX_FAILURES
            });
            let turns = (round - 1) % field.len().max(1);
            field.rotate_left(turns);
            entries.extend(field);
        }
        entries
    }

    fn run_once(&mut self, entry: Entry, round: usize, is_repeat: bool, step: &str) -> Result<()> {
        let (measure, contender) = (&self.measures[entry.0], entry.1);
        let program = self.programs.of(measure)?;
        let before = self.probe.as_mut().map(Probe::await_steady_ns);
        let output = self.site.run(contender, measure.kind, program, &measure.arguments())?;
        let after = self.probe.as_mut().map(Probe::read_ns);

        let points = parse::points(measure, &output.stdout).map_err(|e| Failure::new(e, &output));
        // Leaving such a peer out would flatter the plug-in.
        let ended_badly = contender.is_peer() && points.is_ok() && !output.success();
        let least_traffic = measure.iterations.into();
        let outcome =
            if ended_badly { points } else { check_job(&output, least_traffic).and(points) };
        let result = match &outcome {
            Ok(points) => {
                let (bytes, value) = points[0];
                let unit = measure.kind.unit().symbol();
                format!("{} {unit} at {}", value_text(value), size_text(bytes))
            }
            Err(failure) => format!("FAILED: {}", failure.reason),
        };
        eprintln!(
            "{} round {round}/{} {step:>6}  {:<19} {:<18} {:4.1} s  {result}",
            self.site.name(),
            self.rounds,
            measure.kind.name(),
            contender.name(),
            output.elapsed.as_secs_f64(),
        );

        if let Some(version) = parse::osu_version(&output.stdout) {
            self.osu_version = Some(version.into());
        }
        if let Ok(summary) = output.summary() {
            self.port = summary.ranks[0].ports.first().cloned();
        }
        let probes_ns = before.zip(after).map(Into::into);
        self.runs.push(Run {
            entry,
            round,
            is_repeat,
            probes_ns,
            is_steady: true,
            ended_badly,
            outcome,
        });
        self.judge_runs();
        Ok(())
    }

    /// The reference moves as readings come in, so earlier runs are judged again.
    fn judge_runs(&mut self) {
        let Some(probe) = &self.probe else { return };
        for run in &mut self.runs {
            run.is_steady = run.probes_ns.iter().flatten().all(|&ns| probe.is_steady(ns));
        }
    }
}

/// A job counts only if it ended well, kept the rules of verbs and used the device.
pub fn check_job(output: &Output, least_traffic: u64) -> Result<(), Failure> {
    let traffic = parse::device_traffic(&output.stderr);
    let violation = output.stderr.lines().find(|line| line.contains("adapter: violation:"));
    let reason = if output.timed_out {
        format!("it had not ended after {} s", output.elapsed.as_secs())
    } else if !output.success() {
        format!("it ended with status {}: {}", output.status, parse::complaint(&output.stderr))
    } else if let Some(violation) = violation {
        violation.into()
    } else if traffic < least_traffic {
        format!("it bypassed the device, which counted {traffic} for {least_traffic} iterations")
    } else {
        return Ok(());
    };
    Err(Failure::new(reason, output))
}
