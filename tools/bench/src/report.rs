//! One site's results, as Markdown for people and as CSV for programs.

use std::fmt::{self, Display, Formatter};
use std::{fs, process};

use crate::campaign::{Campaign, Failure, MAX_REPEATS};
use crate::contender::Contender;
use crate::idle::{self, Idle};
use crate::measure::{Unit, size_text, value_text};
use crate::probe::TOLERANCE;
use crate::results::Row;
use crate::site::Place;
use crate::validation::Check;

/// `Display` gives the Markdown.
pub struct Report<'a> {
    pub checks: Vec<Check>,
    pub campaign: Campaign<'a>,
    pub rows: Vec<Row>,
    pub idle: Option<Idle>,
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
            writeln!(f, "# Results on {}\n", self.campaign.site.label())?;
            if !self.rows.is_empty() {
                self.write_table(f)?;
                self.write_gaps(f)?;
            }
            if let Some(idle) = &self.idle {
                write_idle(f, idle)?;
            }
            self.write_checks(f)
        })
    }

    fn write_table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let columns = Contender::ALL.into_iter().filter(|&c| c != Contender::VerbsAgain);
        let names: Vec<&str> = columns.clone().map(Contender::name).collect();
        writeln!(f, "| Measure | {} | verbs ÷ best peer | Noise |", names.join(" | "))?;
        writeln!(f, "|---|{}---|--:|", "--:|".repeat(names.len()))?;
        for row in self.rows.iter().filter(|row| row.kind.tabulated_bytes().contains(&row.bytes)) {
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
        writeln!(
            f,
            "\nEach ratio divides the figures as they stand: under 1 is better for a time, and over 1 \
             for a rate or a bandwidth. Noise is verbs ÷ verbs, from a second set of runs. A ratio \
             about as near to 1 as the noise shows no difference.\n"
        )
    }

    fn cell(&self, row: &Row, contender: Contender) -> String {
        match row.figure(contender) {
            Some(figure) => value_text(figure.median) + if figure.is_steady { "" } else { " †" },
            None if contender.enters(&self.campaign.measures[row.measure]) => "cannot run".into(),
            None => String::new(),
        }
    }

    /// Says why figures are missing or doubtful.
    fn write_gaps(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Campaign { measures, runs, .. } = &self.campaign;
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

    fn method(&self) -> impl Display {
        fmt::from_fn(|f| {
            writeln!(f, "## Method\n")?;
            self.write_versions(f)?;
            if self.rows.is_empty() {
                return Ok(());
            }
            self.write_procedure(f)?;
            writeln!(
                f,
                "\n| Measure | Program | Sizes | Iterations | Window |\n|---|---|---|--:|--:|"
            )?;
            for measure in &self.campaign.measures {
                let (name, program) = (measure.kind.name(), measure.program_name());
                let mut sizes =
                    vec![size_text(*measure.bytes.start()), size_text(*measure.bytes.end())];
                sizes.dedup();
                let (sizes, iterations) = (sizes.join(" to "), measure.iterations);
                let window = measure.window.map(|window| window.to_string()).unwrap_or_default();
                writeln!(f, "| {name} | {program} | {sizes} | {iterations} | {window} |")?;
            }
            writeln!(f, "\nSettings:\n")?;
            self.write_settings(f)
        })
    }

    fn write_versions(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Campaign { site, osu_version, port, .. } = &self.campaign;
        write!(f, "- btl-verbs {}", env!("CARGO_PKG_VERSION"))?;
        write!(f, ", Open MPI {}", site.mpi.version())?;
        if let Some(version) = osu_version {
            write!(f, ", OSU {version}")?;
        }
        for (name, package) in [("UCX", "libucx0"), ("libfabric", "libfabric1")] {
            let version = debian_version(package).unwrap_or("of unknown version".into());
            write!(f, ", {name} {version}")?;
        }
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpuinfo.lines().find_map(|l| l.strip_prefix("model name")?.split_once(": "));
        writeln!(
            f,
            ".\n- Launched from a machine with this CPU: {}.",
            model.map_or("unknown", |m| m.1)
        )?;
        if let Some(bed::Port { device, mtu_bytes, method, .. }) = port {
            writeln!(
                f,
                "- verbs used {device} with an MTU of {mtu_bytes}, connected by {method}."
            )?;
        }
        Ok(())
    }

    fn write_procedure(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Campaign { site, rounds, runs, probe, .. } = &self.campaign;
        writeln!(
            f,
            "- Two ranks, each bound to a core and {} when idle. Rounds: {rounds}. In each, the \
             contenders take turns at every measure; a figure is the median.\n\
             - No contender has shared memory or TCP. A run counts only if the device itself counted \
             at least one packet or request for each iteration.\n\
             - One-sided figures are of one operation and a flush, on a created window{}. \
             latency-mt is MPI_THREAD_MULTIPLE with one thread in each rank.",
            if site.ranks_yield() { "yielding" } else { "spinning" },
            if *site.place == Place::Adapter { ", between two daemons" } else { "" },
        )?;
        let Some(probe) = probe else { return Ok(()) };
        writeln!(
            f,
            "- A cache line's crossing between the ranks' CPUs was timed before and after each run. \
             The first decile was {:.0} ns. A run with either probe beyond a factor of {TOLERANCE} from \
             that is disturbed: it is left out, and repeated up to {MAX_REPEATS} times. Of {} runs, \
             {} were disturbed and {} were repeats.",
            probe.reference_ns(),
            runs.len(),
            runs.iter().filter(|run| !run.is_steady).count(),
            runs.iter().filter(|run| run.is_repeat).count(),
        )
    }

    /// Lists what a contender always has, then what it has for some measures only.
    fn write_settings(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Campaign { site, measures, runs, .. } = &self.campaign;
        for contender in Contender::ALL.into_iter().filter(|&c| c != Contender::VerbsAgain) {
            let entered = runs.iter().filter(|run| run.entry.1 == contender && run.round == 1);
            let mut settings = Notes::default();
            for kind in entered.map(|run| measures[run.entry.0].kind) {
                for (name, value) in site.lineup.settings(contender, site.place, kind) {
                    settings.add(format!("`{name}={value}`"), kind.name());
                }
            }
            let Some(all) = settings.0.iter().map(|(_, kinds)| kinds.len()).max() else { continue };
            let text = |(setting, kinds): &(String, Vec<&str>)| match kinds.len() == all {
                true => setting.clone(),
                false => format!("{setting} (for {})", kinds.join(", ")),
            };
            let settings: Vec<String> = settings.0.iter().map(text).collect();
            writeln!(f, "- {}: {}", contender.name(), settings.join(" "))?;
        }
        Ok(())
    }

    /// A line for each size of each run, disturbed and failed ones too.
    pub fn csv(&self) -> impl Display {
        fmt::from_fn(|f| {
            let Campaign { site, measures, runs, .. } = &self.campaign;
            writeln!(
                f,
                "bed,measure,program,contender,round,repeat,probe_before_ns,probe_after_ns,status,\
                 bytes,value,unit"
            )?;
            for run in runs {
                let (measure, contender) = (&measures[run.entry.0], run.entry.1.name());
                let (bed, kind, program) =
                    (site.place.name(), measure.kind, measure.program_name());
                let probes = run.probes_ns.map_or(",".into(), |[a, b]| format!("{a:.0},{b:.0}"));
                let (name, round, repeat) = (kind.name(), run.round, run.is_repeat);
                let start =
                    format!("{bed},{name},{program},\"{contender}\",{round},{repeat},{probes}");
                let status = if run.is_steady { "ok" } else { "disturbed" };
                let unit = kind.unit().symbol().replace('µ', "u");
                match &run.outcome {
                    Ok(points) => points.iter().try_for_each(|(bytes, value)| {
                        writeln!(f, "{start},{status},{bytes},{value},{unit}")
                    })?,
                    Err(_) => writeln!(f, "{start},failed,,,")?,
                }
            }
            Ok(())
        })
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
    let is_steady = row.figure(peer)?.is_steady && row.figure(Contender::Verbs)?.is_steady;
    let side = if is_steady { side } else { "not comparable †" };
    Some(format!("{ratio:.2}× {}'s {quantity}, {side}", peer.name()))
}

fn write_idle(f: &mut Formatter<'_>, idle: &Idle) -> fmt::Result {
    let Idle { one_peer_ns: one, one_peer_again_ns: again, many_peers_ns: many, rings } = idle;
    let (peers, ratio, noise) = (idle::PEERS, many / one, one / again);
    writeln!(
        f,
        "| Measure | 1 peer | {peers} connected peers | {peers} ÷ 1 | Noise |\n|---|--:|--:|--:|--:|\n\
         | idle progress call (ns) | {one:.1} | {many:.1} | {ratio:.2} | {noise:.2} |\n\n\
         That is the transport's own call with its poll of the device, without the lock or Open MPI. \
         All ends are in one process, and {rings} of the {peers} write to eager rings.\n"
    )
}

/// Statements in order of first mention, each with the measures to which it applies.
#[derive(Default)]
struct Notes(Vec<(String, Vec<&'static str>)>);

impl Notes {
    fn add(&mut self, statement: String, measure: &'static str) {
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

fn debian_version(package: &str) -> Option<String> {
    let mut query = process::Command::new("dpkg-query");
    let output =
        query.args(["--show", "--showformat=${source:Upstream-Version}", package]).output();
    String::from_utf8(output.ok()?.stdout).ok().filter(|version| !version.is_empty())
}
