//! The part of a report that says how its figures were got.

use std::fmt::{self, Display, Formatter};
use std::fs;

use crate::campaign::{Campaign, MAX_REPEATS};
use crate::contender::Contender;
use crate::measure::sizes_text;
use crate::probe::TOLERANCE;
use crate::report::{Notes, Report};
use crate::site::Place;

impl Report<'_> {
    pub fn method(&self) -> impl Display {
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
                let (sizes, iterations) = (sizes_text(&measure.bytes), measure.iterations);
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
            let version = site.mpi.package_version(package).unwrap_or("of unknown version".into());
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
             latency-mt is MPI_THREAD_MULTIPLE with one thread in each rank. rate is by MPI_Isend, \
             and send-rate by MPI_Send.",
            if site.ranks_yield() { "yielding" } else { "spinning" },
            if *site.place == Place::Adapter { ", between two daemons" } else { "" },
        )?;
        if self.rows.iter().any(|row| row.kind.is_overlap()) {
            writeln!(
                f,
                "- An overlap is the delay, at the 90th percentile, of a burst's last message while \
                 its sender computes. overlap.c describes the four shapes."
            )?;
        }
        let Some(probe) = probe else { return Ok(()) };
        writeln!(
            f,
            "- A cache line's crossing between the ranks' CPUs was timed before and after each run. \
             The median was {:.0} ns. A run with either probe beyond a factor of {TOLERANCE} from \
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
}
