//! One site's results, as Markdown for people and as CSV for programs.

use std::fmt::{self, Display, Formatter};

use crate::campaign::{Campaign, Failure};
use crate::contender::Contender;
use crate::counts::Counts;
use crate::measure::{KIB, Kind, MIB, Unit, size_text, value_text};
use crate::results::Row;
use crate::targets;
use crate::validation::Check;

const HEADLINE: [(Kind, u64); 9] = [
    (Kind::Rate, 8),
    (Kind::SendRate, 8),
    (Kind::Latency, 8),
    (Kind::Latency, 8 * KIB),
    (Kind::Latency, MIB),
    (Kind::Bandwidth, MIB),
    (Kind::Allreduce, 8),
    (Kind::Put, 8),
    (Kind::OverlapIsend, 8),
];

/// `Display` gives the Markdown.
pub struct Report<'a> {
    pub checks: Vec<Check>,
    pub campaign: Campaign<'a>,
    pub rows: Vec<Row>,
    pub counts: Option<Counts>,
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.results(), self.method())
    }
}

impl Report<'_> {
    /// Every failure, with whether it was the plug-in's.
    pub fn failures(&self) -> impl Iterator<Item = (&Failure, bool)> {
        let checks = self.checks.iter().filter_map(|check| Some((check.failure.as_ref()?, true)));
        let runs = self.campaign.runs.iter();
        checks.chain(runs.filter_map(|r| Some((r.outcome.as_ref().err()?, !r.entry.1.is_peer()))))
    }

    pub fn results(&self) -> impl Display {
        fmt::from_fn(|f| {
            let site = self.campaign.site;
            writeln!(f, "# Results on {}\n", site.label())?;
            let tabulated =
                self.rows.iter().filter(|r| r.kind.tabulated_bytes().contains(&r.bytes));
            let (headline, others): (Vec<_>, Vec<_>) =
                tabulated.partition(|row| HEADLINE.contains(&(row.kind, row.bytes)));
            if !headline.is_empty() {
                self.write_table(f, &headline)?;
            }
            if let Some(counts) = &self.counts {
                write!(f, "## Instructions\n\n{counts}")?;
            }
            targets::write(f, site.place, &self.rows, self.counts.as_ref())?;
            if !others.is_empty() {
                writeln!(f, "## Other measures\n")?;
                self.write_table(f, &others)?;
            }
            writeln!(f, "## Notes\n")?;
            if !self.rows.is_empty() {
                self.write_gaps(f)?;
            }
            self.write_checks(f)
        })
    }

    fn write_table(&self, f: &mut Formatter<'_>, rows: &[&Row]) -> fmt::Result {
        let columns = self.campaign.site.contenders().filter(|&c| c != Contender::VerbsAgain);
        let names: Vec<&str> = columns.clone().map(Contender::name).collect();
        writeln!(f, "| Measure | {} | verbs ÷ best peer | Noise |", names.join(" | "))?;
        writeln!(f, "|---|{}---|--:|", "--:|".repeat(names.len()))?;
        for row in rows {
            let (name, unit) = (row.kind.name(), row.kind.unit().symbol());
            let is_own = self.campaign.measures[row.measure].osu_program.is_none();
            let origin =
                if is_own && self.campaign.osu_version.is_some() { ", not OSU" } else { "" };
            write!(f, "| {name}, {}{origin} ({unit}) |", size_text(row.bytes))?;
            for contender in columns.clone() {
                write!(f, " {} |", self.cell(row, contender))?;
            }
            let noise = row.ratio_to(Contender::VerbsAgain);
            let noise = noise.map_or("–".into(), |ratio| format!("{ratio:.2}"));
            writeln!(f, " {} | {noise} |", verdict(row).unwrap_or("–".into()))?;
        }
        writeln!(f)
    }

    fn cell(&self, row: &Row, contender: Contender) -> String {
        match row.figure(contender) {
            Some(figure) => value_text(figure.median) + if figure.is_steady { "" } else { " †" },
            None if contender.enters(&self.campaign.measures[row.measure]) => "cannot run".into(),
            None => String::new(),
        }
    }

    /// Says how to read the tables, and why figures are missing or doubtful.
    fn write_gaps(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Campaign { measures, runs, .. } = &self.campaign;
        writeln!(
            f,
            "Each ratio divides the figures as they stand: under 1 is better for a time, and over 1 \
             for a rate or a bandwidth. Noise is verbs ÷ verbs, from a second set of runs. A ratio \
             about as near to 1 as the noise shows no difference.\n"
        )?;
        let mut notes = Notes::default();
        for (index, measure) in measures.iter().enumerate() {
            for contender in Contender::ALL {
                let (who, what) = (contender.name(), measure.kind.name());
                if let Some(obstacle) = self.campaign.obstacle((index, contender)) {
                    notes.add(format!("{who} cannot run: {obstacle}"), what);
                }
                let tries = runs.iter().filter(|run| run.entry == (index, contender));
                if tries.clone().any(|run| run.ended_badly) {
                    let note = "ended badly after its last figure. The figures count, though \
                                without the device's own count";
                    notes.add(format!("{who} {note}"), what);
                }
                let failed: Vec<_> =
                    tries.clone().filter_map(|r| r.outcome.as_ref().err()).collect();
                if let Some(Failure { reason, .. }) = failed.first() {
                    let (failures, tries) = (failed.len(), tries.count());
                    notes.add(format!("{who} failed {failures} of {tries} runs: {reason}"), what);
                }
            }
        }
        let figures = self.rows.iter().flat_map(|row| Contender::ALL.map(|c| row.figure(c)));
        if figures.flatten().any(|figure| !figure.is_steady) {
            writeln!(f, "† Every run was disturbed, so the figure is not comparable.\n")?;
        }
        notes.write(f)
    }

    fn write_checks(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.checks.is_empty() {
            return writeln!(f, "OSU's validation was not run.\n");
        }
        writeln!(f, "| Validation of verbs | Result |\n|---|---|")?;
        for Check { program, arguments, failure } in &self.checks {
            let result = failure.as_ref().map(|failure| format!("**failed**: {}", failure.reason));
            writeln!(f, "| `{program} {arguments}` | {} |", result.unwrap_or("passed".into()))?;
        }
        writeln!(f)
    }

    /// A line for each size of each run, disturbed and failed ones too.
    pub fn csv(&self) -> anyhow::Result<String> {
        const COLUMNS: &str = "bed measure program contender round repeat probe_before_ns \
                               probe_after_ns status bytes value unit";
        let Campaign { site, measures, runs, .. } = &self.campaign;
        let mut table = csv::Writer::from_writer(Vec::new());
        table.write_record(COLUMNS.split(' '))?;
        for run in runs {
            let (measure, contender) = (&measures[run.entry.0], run.entry.1.name());
            let [before_ns, after_ns] =
                [0, 1].map(|it| run.probes_ns.map(|ns| ns[it].round() as u64));
            let names = (site.name(), measure.kind.name(), measure.program_name(), contender);
            let start = (names, run.round, run.is_repeat, before_ns, after_ns);
            let status = if run.is_steady { "ok" } else { "disturbed" };
            let unit = measure.kind.unit().symbol().replace('µ', "u");
            match &run.outcome {
                Ok(points) => points
                    .iter()
                    .try_for_each(|point| table.serialize((&start, status, point, &unit)))?,
                Err(_) => table.serialize((start, "failed", "", "", ""))?,
            }
        }
        Ok(String::from_utf8(table.into_inner()?)?)
    }
}

/// Such as "0.77× UCX's time, ahead".
fn verdict(row: &Row) -> Option<String> {
    let (peer, speedup) = row.speedup_over_best_peer()?;
    let ratio = row.ratio_to(peer)?;
    let quantity = if row.kind.unit() == Unit::Microseconds { "time" } else { "speed" };
    let side = match speedup {
        ..0.995 => "behind",
        1.005.. => "ahead",
        _ => "level",
    };
    let side = if row.is_comparable_with(peer) { side } else { "not comparable †" };
    Some(format!("{ratio:.2}× {}'s {quantity}, {side}", peer.name()))
}

/// Statements in order of first mention, each with the measures to which it applies.
#[derive(Default)]
pub struct Notes(pub Vec<(String, Vec<&'static str>)>);

impl Notes {
    pub fn add(&mut self, statement: String, measure: &'static str) {
        match self.0.iter_mut().find(|note| note.0 == statement) {
            Some((_, measures)) if measures.contains(&measure) => {}
            Some((_, measures)) => measures.push(measure),
            None => self.0.push((statement, vec![measure])),
        }
    }

    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (statement, measures) in &self.0 {
            writeln!(f, "- {statement} ({}).", measures.join(", "))?;
        }
        if self.0.is_empty() { Ok(()) } else { writeln!(f) }
    }
}
