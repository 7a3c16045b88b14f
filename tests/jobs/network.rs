//! Two guests whose network a test may rewire or break, and jobs that hold still meanwhile.

use std::fs;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;

use bed::{Bed, Driver, Guests, Host, Output, Running, Summary};

use crate::stage::{Cases, take_turn};

pub const BOTH: [Host; 2] = [Host::First, Host::Second];

/// One test at a time has the pair, and finds it as it booted.
pub struct Network {
    pub bed: &'static Bed,
    _sole_use: MutexGuard<'static, ()>,
}

impl Network {
    /// Has two links, `net0` and `net1`, with a device on the first `devices` of them.
    pub fn new(driver: Driver, devices: usize) -> Self {
        static IN_USE: Mutex<()> = Mutex::new(());
        static ROCE: LazyLock<Bed> = LazyLock::new(|| Network::boot(Driver::Rxe));
        static IWARP: LazyLock<Bed> = LazyLock::new(|| Network::boot(Driver::Siw));
        let _sole_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        let network = Self { bed: if driver == Driver::Rxe { &ROCE } else { &IWARP }, _sole_use };
        let script = bed::workspace().join("tests/jobs/reset-network.sh");
        let script = shell_words::quote(script.to_str().unwrap());
        network.on_both(&format!("{script} $guest {} {devices}", driver.name()));
        network
    }

    pub fn roce() -> Self {
        Self::new(Driver::Rxe, 1)
    }

    pub fn iwarp() -> Self {
        Self::new(Driver::Siw, 1)
    }

    fn boot(driver: Driver) -> Bed {
        boot(&Guests { driver, devices: 2, ..Guests::two() })
    }

    pub fn on(&self, host: Host, script: &str) -> String {
        self.bed.shell(host, script).unwrap()
    }

    /// Runs a script in both guests at once, with `$guest` as 1 or 2.
    pub fn on_both(&self, script: &str) -> [String; 2] {
        let bed = self.bed;
        let run = |host: Host| bed.shell(host, &format!("guest={}\n{script}", host as usize + 1));
        thread::scope(|scope| {
            BOTH.map(|host| scope.spawn(move || run(host))).map(|it| it.join().unwrap().unwrap())
        })
    }

    /// Has both ends of `net0` treat what they send as `netem` is told to.
    pub fn impair(&self, netem: &str) {
        self.on_both(&format!("tc qdisc replace dev net0 root handle 1: netem {netem}"));
    }

    /// Drops frames over 1600 bytes and tells nobody, as a switch without jumbo frames does.
    pub fn drop_large_frames(&self) {
        self.on_both("tc qdisc add dev net0 parent 1:1 bfifo limit 1600");
    }

    /// Ends any impairment, and says how many packets it had dropped.
    pub fn mend(&self) -> u64 {
        let reports = self.on_both("tc -s -j qdisc show dev net0 root");
        self.impair("loss 0%");
        let parse = |report: &String| serde_json::from_str::<serde_json::Value>(report).unwrap();
        reports.iter().map(|report| parse(report)[0]["drops"].as_u64().unwrap()).sum()
    }

    /// Runs a job that may fail.
    pub fn run(&self, cases: &Cases) -> Output {
        let _turn = take_turn();
        cases.job.run(self.bed).unwrap()
    }

    /// Every case must pass, with nothing but the summary on stderr.
    #[track_caller]
    pub fn summary(&self, cases: &Cases) -> Summary {
        healthy_summary(cases, self.run(&cases.clone().set("summary=1")))
    }
}

/// A bed for one test alone, which may destroy it.
pub fn boot(guests: &Guests) -> Bed {
    let _turn = take_turn();
    Bed::guests(guests).unwrap()
}

#[track_caller]
fn healthy_summary(cases: &Cases, output: Output) -> Summary {
    let output = cases.verify(output);
    let only_summary = output.stderr.lines().all(|line| line.starts_with("btl_verbs: rank="));
    assert!(only_summary, "a healthy job is silent: {output}");
    output.summary().unwrap()
}

/// Every case must have passed, with nothing on stderr but the summary and the notes, which it returns.
#[track_caller]
pub fn recovered(cases: &Cases, output: Output) -> (Summary, Vec<String>) {
    let (notes, rest): (Vec<_>, Vec<_>) =
        output.stderr.split_inclusive('\n').partition(|line| line.starts_with("btl_verbs: note:"));
    let (notes, stderr) = (notes.iter().map(|it| it.trim_end().into()).collect(), rest.concat());
    println!("after {:.1?}: {notes:#?}", output.elapsed);
    (healthy_summary(cases, Output { stderr, ..output }), notes)
}

/// A job that is holding in a case of `tests/programs/faults.c`. Its caller has the turn.
pub struct Held<'bed> {
    pub running: Running<'bed>,
    cases: Cases,
    release_file: PathBuf,
}

impl<'bed> Held<'bed> {
    pub fn start(cases: &Cases, bed: &'bed Bed) -> Self {
        let release_file = bed.fresh_directory().unwrap().join("release");
        let job = cases.job.clone().summary().env("RELEASE_FILE", &release_file);
        let running = job.start(bed).unwrap();
        running.wait_for("holding").unwrap();
        Self { running, cases: cases.clone(), release_file }
    }

    pub fn release(&self) {
        fs::write(&self.release_file, "").unwrap();
    }

    pub fn output(self) -> Output {
        self.running.wait().unwrap()
    }

    /// Lets the job go on. It must pass, with nothing but the summary on stderr.
    #[track_caller]
    pub fn finish(self) -> Summary {
        self.release();
        healthy_summary(&self.cases.clone(), self.output())
    }
}

/// The plug-in's errors and warnings.
pub fn complaints(output: &Output) -> Vec<&str> {
    let is_complaint = |line: &&str| {
        line.starts_with("btl_verbs: error:") || line.starts_with("btl_verbs: warning:")
    };
    output.stderr.lines().filter(is_complaint).collect()
}

/// The job must have stopped by itself, with at most one error from each rank, and all of `words`
/// in each. The first rank to fail ends the job, so the others may only point to it, or not speak.
#[track_caller]
pub fn assert_stopped_saying(output: &Output, words: &[&str]) {
    assert!(!output.success() && !output.timed_out, "{output}");
    assert!(!output.stderr.contains("Signal: "), "a rank crashed: {output}");
    let errors = complaints(output);
    let says_all = |line: &&str| words.iter().all(|word| line.contains(word));
    let points_back = |line: &&str| line.ends_with("Look for an earlier error from the peer.");
    let are_right = errors.iter().all(|line| says_all(line) || points_back(line));
    assert!(errors.iter().any(says_all) && are_right, "expected {words:?}: {output}");
    let mut speakers: Vec<_> = errors.iter().map(|line| line.split(" on ").next()).collect();
    speakers.sort();
    speakers.dedup();
    assert_eq!(speakers.len(), errors.len(), "a rank spoke twice: {output}");
    println!("after {:.1?}: {}", output.elapsed, errors.join("\n"));
}
