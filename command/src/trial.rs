//! `btl-verbs test`: a first run between two hosts, with a report that is fit to attach to a bug.
//!
//! The programs are the project's own tests and benchmark. They are compiled here, so that one command
//! serves any Open MPI.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use include_dir::{Dir, include_dir};

use crate::installation::{self, Installation};

static CASES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../tests/programs");
const BENCHMARK: &str = include_str!("../../tools/bench/programs/pingpong.c");

type Parameters = &'static [(&'static str, &'static str)];

const VERBS: Parameters = &[("pml", "ob1"), ("btl", "self,verbs"), ("btl_verbs_require", "1")];
/// Each with the component that it needs.
const PEERS: [(&str, [&str; 2], Parameters); 3] = [
    (
        "UCX",
        ["pml", "ucx"],
        &[("pml", "ucx"), ("btl", "self"), ("pml_ucx_tls", "any"), ("pml_ucx_devices", "any")],
    ),
    ("libfabric", ["mtl", "ofi"], &[("pml", "cm"), ("btl", "self"), ("mtl", "ofi")]),
    ("TCP", ["btl", "tcp"], &[("pml", "ob1"), ("btl", "self,tcp")]),
];
/// Each with its cases, which check every byte, and a counter that must show them to have used RDMA.
const JOBS: [(&str, &str, &str); 5] = [
    (
        "messages",
        "alltoall sizes non_contiguous synchronous_sends persistent_requests wildcards unexpected \
         cancel truncation ping_pong stream bursts all_flood_all",
        "messages_sent",
    ),
    ("collectives", "broadcast allgather scatter_and_gather reductions", "messages_sent"),
    ("windows", "created_window allocated_window dynamic_window strided_window_access", "puts"),
    (
        "atomics",
        "fetch_and_add fetch_and_add_under_lock compare_and_swap accumulate",
        "software_atomics",
    ),
    ("threads and memory", "threads threads_exchange threads_churn_memory remap_by_munmap", "gets"),
];
/// A test of `pingpong.c`, its bytes and its iterations.
const MEASURES: [(&str, usize, usize); 4] = [
    ("latency", 8, 20_000),
    ("latency", 4096, 10_000),
    ("rate", 8, 5000),
    ("bandwidth", 1 << 20, 100),
];

static IS_INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

#[derive(clap::Args)]
pub struct Arguments {
    /// The two hosts, as mpirun knows them
    #[arg(required = true, num_args = 1..=2, value_delimiter = ',', value_name = "HOST")]
    hosts: Vec<String>,
    /// Where the report goes
    #[arg(long, value_name = "FILE", default_value = "btl-verbs-report.md")]
    output: PathBuf,
    /// Do a hundredth of the work, as suits a software device
    #[arg(long)]
    quick: bool,
    /// How long each job may take
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    #[command(flatten)]
    sources: installation::Arguments,
}

struct Trial<'a> {
    arguments: &'a Arguments,
    installation: Installation,
    /// The report's parts: a line for each step, a table, and all that the steps printed.
    verdicts: String,
    speeds: String,
    details: String,
    has_failed: bool,
}

/// Returns whether every job over the plug-in passed.
pub fn run(arguments: &Arguments) -> Result<bool> {
    let Arguments { hosts, output, .. } = arguments;
    ensure!(hosts.len() == 2 && hosts[0] != hosts[1], "name two different hosts");
    let installation = Installation::examine(&arguments.sources)?;
    installation.open_mpi.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    let directory = tempfile::Builder::new().prefix("btl-verbs-").tempdir_in(env::current_dir()?);
    let directory = directory.context("cannot make a directory in the current one")?;
    let (verdicts, speeds, details, has_failed) = Default::default();
    let mut trial = Trial { arguments, installation, verdicts, speeds, details, has_failed };
    trial.save()?;
    // Ctrl-C ends the job in progress, and so this run, with the directory removed.
    signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&IS_INTERRUPTED))?;

    trial.examine_hosts()?;
    match compile(directory.path()) {
        Ok([cases, benchmark]) => {
            trial.run_cases(&cases)?;
            trial.run_benchmark(&benchmark)?;
        }
        Err(error) => trial.judge("compiling the programs", &format!("{error:#}"), false)?,
    }
    trial.save()?;
    crate::print(format!("{}\nThe report is {}\n", trial.speeds, output.display()))?;
    Ok(!trial.has_failed)
}

/// The program of cases, and the benchmark.
fn compile(directory: &Path) -> Result<[String; 2]> {
    CASES.extract(directory)?;
    fs::write(directory.join("pingpong.c"), BENCHMARK)?;
    let cases =
        CASES.files().map(|file| file.path()).filter(|path| path.extension() == Some("c".as_ref()));
    let compile = |name: &str, sources: Vec<&Path>| {
        let mut mpicc = Command::new("mpicc");
        mpicc.current_dir(directory).args(["-O2", "-pthread", "-o", name]).args(sources).arg("-lm");
        let output = mpicc.output().context("cannot run mpicc")?;
        ensure!(
            output.status.success(),
            "mpicc failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(directory.join(name).to_string_lossy().into_owned())
    };
    Ok([compile("cases", cases.collect())?, compile("pingpong", vec!["pingpong.c".as_ref()])?])
}

impl Trial<'_> {
    /// Runs a job with `ranks` on each of the hosts. Returns whether it succeeded, and its transcript.
    fn run_job(
        &self,
        hosts: &[String],
        ranks: usize,
        parameters: &[(&str, &str)],
        program: &[&str],
    ) -> (bool, String) {
        let slots: Vec<_> = hosts.iter().map(|host| format!("{host}:{ranks}")).collect();
        let (slots, count, timeout) = (
            slots.join(","),
            (ranks * hosts.len()).to_string(),
            self.arguments.timeout.to_string(),
        );
        let options = ["--host", &slots, "-n", &count, "--timeout", &timeout];
        let mut words = self.installation.mpirun(&options, parameters);
        words.extend(program.iter().map(|&word| word.into()));
        let (line, start) = (shell_words::join(&words), Instant::now());
        match Command::new(&words[0]).args(&words[1..]).stdin(Stdio::null()).output() {
            Ok(output) => {
                let printed = [output.stdout, output.stderr].concat();
                let (printed, seconds) =
                    (String::from_utf8_lossy(&printed), start.elapsed().as_secs());
                (
                    output.status.success(),
                    format!("$ {line}\n{printed}{} after {seconds} s", output.status),
                )
            }
            Err(error) => (false, format!("$ {line}\ncannot run mpirun: {error}")),
        }
    }

    fn save(&self) -> Result<()> {
        let Self { arguments: Arguments { hosts, output, .. }, verdicts, speeds, details, .. } =
            self;
        let title =
            format!("btl-verbs {} between {}", env!("CARGO_PKG_VERSION"), hosts.join(" and "));
        let report = format!("# {title}\n\n```text\n{verdicts}```\n{speeds}{details}");
        fs::write(output, report).with_context(|| format!("cannot write {}", output.display()))
    }

    /// Saves at once, since the next job may hang its host.
    fn record(&mut self, step: &str, transcript: &str) -> Result<()> {
        writeln!(self.details, "\n## {step}\n\n````text\n{transcript}\n````")?;
        self.save()?;
        let report = self.arguments.output.display();
        ensure!(
            !IS_INTERRUPTED.load(Ordering::Relaxed),
            "interrupted. The report so far is {report}"
        );
        Ok(())
    }

    fn judge(&mut self, step: &str, transcript: &str, has_passed: bool) -> Result<()> {
        let verdict = format!("{}  {step}\n", if has_passed { "passed" } else { "FAILED" });
        _ = crate::print(&verdict);
        self.verdicts += &verdict;
        self.has_failed |= !has_passed;
        self.record(step, transcript)
    }

    fn examine_hosts(&mut self) -> Result<()> {
        let command = env::current_exe()?.to_string_lossy().into_owned();
        for host in self.arguments.hosts.chunks(1) {
            let (is_ready, transcript) = self.run_job(host, 1, &[], &[&command, "doctor"]);
            self.judge(&format!("doctor on {}", host[0]), &transcript, is_ready)?;
        }
        Ok(())
    }

    fn run_cases(&mut self, program: &str) -> Result<()> {
        let scale = if self.arguments.quick {
            "count=5 largest=70000"
        } else {
            "count=500 largest=2000000"
        };
        let parameters = [VERBS, &[("btl_verbs_summary", "1"), ("osc", "rdma")]].concat();
        for (step, cases, counter) in JOBS {
            let words: Vec<_> =
                [program].into_iter().chain(scale.split(' ')).chain(cases.split(' ')).collect();
            let ranks = if self.arguments.quick { 1 } else { 2 };
            let (has_passed, transcript) =
                self.run_job(&self.arguments.hosts, ranks, &parameters, &words);
            let mut counts = transcript
                .split_whitespace()
                .filter_map(|it| it.strip_prefix(counter)?.strip_prefix('='));
            let has_used_rdma = counts.any(|count| count != "0");
            self.judge(step, &transcript, has_passed && has_used_rdma)?;
        }
        Ok(())
    }

    /// Makes a table of medians. The transports take turns, so that they share any noise.
    fn run_benchmark(&mut self, program: &str) -> Result<()> {
        let (rounds, divisor) = if self.arguments.quick { (1, 100) } else { (5, 1) };
        let tests = MEASURES
            .map(|(test, bytes, iterations)| format!("{test} {bytes} {}", iterations / divisor))
            .join(" ");
        let words: Vec<_> = [program].into_iter().chain(tests.split(' ')).collect();
        let has = |[framework, name]: [&str; 2]| {
            self.installation.open_mpi.as_ref().is_ok_and(|it| it.has_component(framework, name))
        };
        let peers = PEERS
            .into_iter()
            .filter(|peer| has(peer.1))
            .map(|(name, _, parameters)| (name, parameters));
        let mut running: Vec<_> = [("btl-verbs", VERBS)].into_iter().chain(peers).collect();
        let names: Vec<_> = running.iter().map(|it| it.0).collect();
        let mut figures = BTreeMap::<_, (Vec<f64>, String)>::new();
        for round in 1..=rounds {
            for (name, parameters) in std::mem::take(&mut running) {
                let (has_run, transcript) =
                    self.run_job(&self.arguments.hosts, 1, parameters, &words);
                for (test, bytes, value, unit) in
                    transcript.lines().filter_map(parse_figure).filter(|_| has_run)
                {
                    figures
                        .entry((test.to_owned(), bytes, name))
                        .or_insert((Vec::new(), unit.into()))
                        .0
                        .push(value);
                }
                match (name == names[0], has_run && round < rounds) {
                    (true, false) => self.judge("benchmark", &transcript, has_run)?,
                    (false, false) => self.record(&format!("benchmark of {name}"), &transcript)?,
                    (_, true) => {}
                }
                running.extend(has_run.then_some((name, parameters)));
            }
        }
        let mut table = format!(
            "\n| Median of {rounds} | {} |\n|---{}|\n",
            names.join(" | "),
            "|---".repeat(names.len())
        );
        for (test, bytes, _) in MEASURES {
            let cells =
                names.iter().map(|&name| match figures.get_mut(&(test.into(), bytes, name)) {
                    Some((values, unit)) => {
                        values.sort_by(f64::total_cmp);
                        format!("{} {unit}", values[values.len() / 2])
                    }
                    None => "did not run".into(),
                });
            _ = writeln!(
                table,
                "| {test}, {bytes} B | {} |",
                cells.collect::<Vec<_>>().join(" | ")
            );
        }
        self.speeds = table;
        Ok(())
    }
}

/// A line of `pingpong.c`'s.
fn parse_figure(line: &str) -> Option<(&str, usize, f64, &str)> {
    let [test, bytes, value, unit] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    Some((test, bytes.parse().ok()?, value.parse().ok()?, unit))
}
