//! What the tests share: beds that start once, one job at a time, and the program of cases.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use bed::{Adapter, Bed, Driver, Guests, Job, OpenMpi, Output, Summary};

pub const MIB: u64 = 1 << 20;

pub static HOST_MPI: LazyLock<OpenMpi> = LazyLock::new(|| OpenMpi::host().unwrap());
pub static DEBIAN_13_MPI: LazyLock<OpenMpi> = LazyLock::new(|| OpenMpi::debian13().unwrap());
pub static DEBIAN_14_MPI: LazyLock<OpenMpi> = LazyLock::new(|| OpenMpi::debian14().unwrap());

/// Open MPI 4.1, 5.0 and 6.0.
pub const ALL_SERIES: [&LazyLock<OpenMpi>; 3] = [&HOST_MPI, &DEBIAN_13_MPI, &DEBIAN_14_MPI];

/// Those that most tests repeat themselves on. Only a run with the ignored tests has 6.0 among them.
pub fn every_series() -> Vec<&'static OpenMpi> {
    let is_full = std::env::args().any(|word| word.ends_with("-ignored"));
    ALL_SERIES[..if is_full { 3 } else { 2 }].iter().map(|mpi| &***mpi).collect()
}

pub fn later_series() -> Vec<&'static OpenMpi> {
    every_series().split_off(1)
}

/// The shared beds. A test that damages its bed starts one of its own, under [`take_turn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum On {
    Host,
    Adapter,
    /// The adapter, placing the bytes of a write in any order.
    UnorderedAdapter,
    /// The adapter, under what Open MPI takes for two nodes.
    TwoNodeAdapter,
    SoftRoce,
    TwoGuests,
    SoftIwarp,
}

impl On {
    pub fn bed(self) -> &'static Bed {
        const COUNT: usize = On::SoftIwarp as usize + 1;
        static BEDS: [OnceLock<bed::Result<Bed>>; COUNT] = [const { OnceLock::new() }; COUNT];
        let bed = BEDS[self as usize].get_or_init(|| self.start());
        bed.as_ref().unwrap_or_else(|error| panic!("{self:?}: {error:#}"))
    }

    fn start(self) -> bed::Result<Bed> {
        let adapter = Adapter::default();
        // Ranks on one CPU yield to each other. On two, a busy host makes each message wait for
        // both to be scheduled.
        let guest = Guests { cpus: 1, ..Guests::one() };
        match self {
            Self::Host => Bed::native(),
            Self::Adapter => Bed::adapter(adapter),
            Self::UnorderedAdapter => Bed::adapter(Adapter { in_order: false, ..adapter }),
            Self::TwoNodeAdapter => Bed::adapter(Adapter { two_daemons: true, ..adapter }),
            Self::SoftRoce => Bed::guests(&guest),
            Self::TwoGuests => Bed::guests(&Guests::two()),
            Self::SoftIwarp => Bed::guests(&Guests { driver: Driver::Siw, ..guest }),
        }
    }

    pub fn is_emulated(self) -> bool {
        matches!(self, Self::SoftRoce | Self::TwoGuests | Self::SoftIwarp)
    }

    /// Runs a job that may fail.
    pub fn run(self, job: &Job) -> Output {
        let _turn = take_turn();
        let output = job.run(self.bed()).unwrap();
        // The launcher says this when the shell that it starts a daemon with is quicker than it is.
        let lines = output.stderr.split_inclusive('\n');
        Output {
            stderr: lines.filter(|line| !line.contains(": Warning: setpgid(")).collect(),
            ..output
        }
    }
}

/// Ranks spin while they wait, so two jobs at once would starve each other.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// All of `tests/programs`, linked into one executable.
pub fn program(mpi: &OpenMpi) -> PathBuf {
    let entries = fs::read_dir(bed::workspace().join("tests/programs")).unwrap();
    let mut sources: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    sources.retain(|path| path.extension() == Some("c".as_ref()));
    sources.sort_by_key(|path| (!path.ends_with("main.c"), path.clone()));
    let _turn = take_turn();
    mpi.compile(&sources).unwrap()
}

/// One of `tests/jobs/files`, as a library.
pub fn library(mpi: &OpenMpi, name: &str) -> PathBuf {
    let source = bed::workspace().join("tests/jobs/files").join(name);
    let _turn = take_turn();
    mpi.compile_with(&[source], &["-shared", "-fPIC"]).unwrap()
}

/// A job that runs cases, given as the command line that `tests/programs/main.c` describes.
#[derive(Clone)]
#[must_use]
pub struct Cases {
    pub job: Job,
    names: Vec<String>,
}

impl Cases {
    pub fn new(line: &str) -> Self {
        Self::under(&HOST_MPI, line)
    }

    pub fn under(mpi: &OpenMpi, line: &str) -> Self {
        let is_case =
            |word: &&str| !word.contains('=') && !["threads", "counters", "tools"].contains(word);
        let job = Job::new(mpi, program(mpi)).args(line.split_whitespace());
        Self {
            // 6.0's osc/ucx prints an error for each window that it declines.
            job: if mpi.version().starts_with("6.") { job.mca("osc", "^ucx") } else { job },
            names: line.split_whitespace().filter(is_case).map(Into::into).collect(),
        }
    }

    pub fn with(self, change: impl FnOnce(Job) -> Job) -> Self {
        Self { job: change(self.job), ..self }
    }

    pub fn ranks(self, ranks: usize) -> Self {
        self.with(|job| job.ranks(ranks))
    }

    pub fn mca(self, name: &str, value: impl ToString) -> Self {
        self.with(|job| job.mca(name, value))
    }

    /// Sets parameters of the plug-in, as in `"mtu=1024 signal_batch=1"`.
    pub fn set(self, settings: &str) -> Self {
        let pairs = settings.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        self.with(|job| pairs.fold(job, |job, (name, value)| job.verbs(name, value)))
    }

    /// Every case must pass, with nothing at all on stderr.
    #[track_caller]
    pub fn pass(&self, on: On) -> Report {
        let output = self.verify(on.run(&self.job));
        assert!(output.stderr.is_empty(), "a healthy job is silent: {output}");
        Report(output)
    }

    /// Every case must pass, with nothing but the summary on stderr.
    #[track_caller]
    pub fn summary(&self, on: On) -> Summary {
        let output = self.verify(on.run(&self.job.clone().summary()));
        let only_summary = output.stderr.lines().all(|line| line.starts_with("btl_verbs: rank="));
        assert!(only_summary, "a healthy job is silent: {output}");
        output.summary().unwrap()
    }

    /// The job must have succeeded, having run every case.
    #[track_caller]
    pub fn verify(&self, output: Output) -> Output {
        let passed = output.stdout.lines().filter_map(|line| line.strip_prefix("passed "));
        assert!(output.success() && passed.eq(&self.names), "{output}");
        output
    }
}

/// What a job printed for `counters`: the MPI_T variables of each rank after each case.
pub struct Report(Output);

impl Report {
    /// For each case in order, its name and a counter's value on one rank when it ended.
    pub fn history(&self, rank: usize, counter: &str) -> Vec<(&str, u64)> {
        let mut history = Vec::new();
        let mut ranks = Vec::new();
        for line in self.0.stdout.lines() {
            if let Some(case) = line.strip_prefix("passed ") {
                let values: BTreeMap<&str, &str> = ranks.swap_remove(rank);
                history.push((case, values[counter].parse().unwrap()));
                ranks.clear();
            } else {
                ranks.push(line.split(' ').filter_map(|word| word.split_once('=')).collect());
            }
        }
        history
    }

    /// How much a counter grew on one rank in the last run of a case, with the barrier before it.
    pub fn during(&self, case: &str, rank: usize, counter: &str) -> u64 {
        let history = self.history(rank, counter);
        let index = history.iter().rposition(|&(name, _)| name == case).expect("the case ran");
        history[index].1 - index.checked_sub(1).map_or(0, |before| history[before].1)
    }
}

#[track_caller]
pub fn assert_used(summary: &Summary, counters: &str) {
    for counter in counters.split_whitespace() {
        assert!(summary.total(counter) > 0, "no {counter} in {summary:?}");
    }
}

#[track_caller]
pub fn assert_unused(summary: &Summary, counters: &str) {
    for counter in counters.split_whitespace() {
        assert_eq!(summary.total(counter), 0, "{counter} in {summary:?}");
    }
}

/// Makes a module with a test for each bed, from a function of the same name that takes an [`On`].
/// The beds after `full` are left to `make test-full`.
macro_rules! on_beds {
    ($check:ident: $($quick:ident)* $(; full $($slow:ident)+)?) => {
        mod $check {
            $(#[test]
            fn $quick() {
                super::$check($crate::stage::on_beds!($quick));
            })*
            $($(#[test]
            #[ignore = "slow on this bed"]
            fn $slow() {
                super::$check($crate::stage::on_beds!($slow));
            })+)?
        }
    };
    (adapter) => { $crate::stage::On::Adapter };
    (unordered_adapter) => { $crate::stage::On::UnorderedAdapter };
    (two_node_adapter) => { $crate::stage::On::TwoNodeAdapter };
    (soft_roce) => { $crate::stage::On::SoftRoce };
    (two_guests) => { $crate::stage::On::TwoGuests };
    (soft_iwarp) => { $crate::stage::On::SoftIwarp };
}
pub(crate) use on_beds;
