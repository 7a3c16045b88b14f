//! Watches how long a cache line takes to cross between the ranks' CPUs.
//!
//! The software adapter's wire is shared memory, and so is Soft-RoCE's within a guest. So that time is in
//! all of their figures. In a virtual machine it can change severalfold within seconds, as the hypervisor
//! moves CPUs about.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::results::median;

const PROBE_TIME: Duration = Duration::from_millis(3);
const ROUND_TRIPS_PER_SAMPLE: u32 = 100;
const PAUSE: Duration = Duration::from_millis(30);
const FIRST_PROBES: usize = 50;
const PROBES_BEFORE_GIVING_UP: usize = 30;

/// The factor by which a steady probe may differ from the reference.
pub const TOLERANCE: f64 = 1.7;

const STOP: u64 = u64::MAX;

pub struct Probe {
    cpus: [usize; 2],
    /// The first readings and those around runs, in ascending order.
    readings_ns: Vec<f64>,
}

impl Probe {
    pub fn new(cpus: [usize; 2]) -> Self {
        let mut probe = Self { cpus, readings_ns: Vec::new() };
        for _ in 0..FIRST_PROBES {
            probe.read_ns();
            thread::sleep(PAUSE);
        }
        probe
    }

    /// The median, so that the state in which most runs fall is the one that is reported.
    pub fn reference_ns(&self) -> f64 {
        self.readings_ns[self.readings_ns.len() / 2]
    }

    pub fn is_steady(&self, reading_ns: f64) -> bool {
        (1.0 / TOLERANCE..=TOLERANCE).contains(&(reading_ns / self.reference_ns()))
    }

    pub fn read_ns(&mut self) -> f64 {
        let reading = crossing_ns(self.cpus);
        self.readings_ns.insert(self.readings_ns.partition_point(|&r| r < reading), reading);
        reading
    }

    /// Waits up to a second for a steady state, and then reads. Were the wait's own readings kept, they
    /// would move the reference to whichever state has fewer runs.
    pub fn await_steady_ns(&mut self) -> f64 {
        for _ in 0..PROBES_BEFORE_GIVING_UP {
            if self.is_steady(crossing_ns(self.cpus)) {
                break;
            }
            thread::sleep(PAUSE);
        }
        self.read_ns()
    }
}

fn crossing_ns([first, second]: [usize; 2]) -> f64 {
    #[repr(align(128))]
    struct Line(AtomicU64);
    // Odd values are pings and even ones replies. Nothing else is published through it.
    let Line(turn) = &Line(AtomicU64::new(0));
    let reply = || {
        pin_to(&[second]);
        loop {
            match turn.load(Relaxed) {
                STOP => return,
                ping if ping % 2 == 1 => turn.store(ping + 1, Relaxed),
                _ => {}
            }
        }
    };
    let ping = || {
        pin_to(&[first]);
        let (began, mut samples, mut ping) = (Instant::now(), Vec::new(), 1);
        while began.elapsed() < PROBE_TIME || samples.len() < 9 {
            let start = Instant::now();
            for _ in 0..ROUND_TRIPS_PER_SAMPLE {
                turn.store(ping, Relaxed);
                while turn.load(Relaxed) == ping {}
                ping += 2;
            }
            samples.push(start.elapsed().as_nanos() as f64 / f64::from(2 * ROUND_TRIPS_PER_SAMPLE));
        }
        turn.store(STOP, Relaxed);
        median(samples).expect("there are samples")
    };
    thread::scope(|scope| {
        scope.spawn(reply);
        scope.spawn(ping).join().expect("the CPU was one of ours")
    })
}

fn pin_to(cpus: &[usize]) {
    let mut set = CpuSet::new();
    let filled = cpus.iter().try_for_each(|&cpu| set.set(cpu));
    let pinned = filled.and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
    pinned.unwrap_or_else(|error| panic!("cannot run on CPUs {cpus:?}: {error}"));
}

/// The processes that `start` starts stay on these CPUs.
pub fn confine<T>(cpus: [usize; 2], start: impl FnOnce() -> Result<T>) -> Result<T> {
    let before = sched_getaffinity(Pid::from_raw(0))?;
    pin_to(&cpus);
    let started = start();
    sched_setaffinity(Pid::from_raw(0), &before)?;
    started
}

/// Two CPUs that this process may use, on different cores if it has such.
pub fn choose_cpus() -> Result<[usize; 2]> {
    let set = sched_getaffinity(Pid::from_raw(0))?;
    let allowed: Vec<_> = (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect();
    let core = |cpu: usize| {
        fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()
    };
    let apart = allowed.iter().find(|&&cpu| core(cpu) != core(allowed[0]));
    let second = apart.or(allowed.get(1)).context("timing two ranks takes two CPUs")?;
    Ok([allowed[0], *second])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_started_inside_is_confined() {
        let cpus_of_a_child = || {
            let nproc = std::process::Command::new("nproc").env_clear().output()?;
            Ok(String::from_utf8(nproc.stdout)?)
        };
        let ([cpu, _], before) = (choose_cpus().unwrap(), cpus_of_a_child().unwrap());
        assert_eq!(confine([cpu, cpu], cpus_of_a_child).unwrap(), "1\n");
        assert_eq!(cpus_of_a_child().unwrap(), before);
    }

    #[test]
    fn waiting_does_not_move_the_reference() {
        let mut probe = Probe { cpus: choose_cpus().unwrap(), readings_ns: vec![0.001; 3] };
        probe.await_steady_ns();
        assert_eq!((probe.readings_ns.len(), probe.reference_ns()), (4, 0.001));
    }

    #[test]
    fn the_commonest_state_is_the_reference() {
        let readings_ns = [&[10.0; 4][..], &[55.0; 12], &[250.0; 4]].concat();
        let probe = Probe { cpus: [0, 1], readings_ns };
        assert_eq!([10.0, 60.0, 250.0].map(|ns| probe.is_steady(ns)), [false, true, false]);
    }
}
