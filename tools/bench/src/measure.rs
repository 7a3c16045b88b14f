//! What is timed: each kind of measure, with its sizes and its iteration counts.

use std::ops::RangeInclusive;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Microseconds,
    MegabytesPerSecond,
    MessagesPerSecond,
}

impl Unit {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Microseconds => "µs",
            Self::MegabytesPerSecond => "MB/s",
            Self::MessagesPerSecond => "msg/s",
        }
    }

    /// How many times as fast `value` is as `other`.
    pub fn speedup(self, value: f64, other: f64) -> f64 {
        if self == Self::Microseconds { other / value } else { value / other }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Rate,
    SendRate,
    Latency,
    Bandwidth,
    Bibw,
    Allreduce,
    Alltoall,
    Put,
    Get,
    FetchAndOp,
    LatencyMt,
    OverlapIsend,
    OverlapWaited,
    OverlapSend,
    OverlapAlternating,
}

use Kind::*;

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Rate => "rate",
            SendRate => "send-rate",
            Latency => "latency",
            Bandwidth => "bandwidth",
            Bibw => "bibw",
            Allreduce => "allreduce",
            Alltoall => "alltoall",
            Put => "put",
            Get => "get",
            FetchAndOp => "fetch-and-op",
            LatencyMt => "latency-mt",
            OverlapIsend => "overlap-isend",
            OverlapWaited => "overlap-waited",
            OverlapSend => "overlap-send",
            OverlapAlternating => "overlap-alternating",
        }
    }

    /// The word of `ONLY` that chooses it.
    pub fn group(self) -> &'static str {
        if self.is_overlap() { "overlap" } else { self.name() }
    }

    pub fn groups() -> Vec<&'static str> {
        let mut groups = JOBS.map(|job| job.0.group()).to_vec();
        groups.dedup();
        groups
    }

    pub fn unit(self) -> Unit {
        match self {
            Rate | SendRate => Unit::MessagesPerSecond,
            Bandwidth | Bibw => Unit::MegabytesPerSecond,
            _ => Unit::Microseconds,
        }
    }

    pub fn is_one_sided(self) -> bool {
        matches!(self, Put | Get | FetchAndOp)
    }

    pub fn is_overlap(self) -> bool {
        matches!(self, OverlapIsend | OverlapWaited | OverlapSend | OverlapAlternating)
    }

    /// The sizes that get a row of the table. The plots and the CSV have all.
    pub fn tabulated_bytes(self) -> &'static [u64] {
        match self {
            Latency => &[8, KIB, 8 * KIB, 64 * KIB, MIB],
            Bandwidth => &[1, 8, 64, 256, KIB, 64 * KIB, MIB],
            Bibw => &[8, KIB, 64 * KIB, MIB],
            Allreduce | Alltoall => &[8, KIB],
            _ => &[8],
        }
    }

    fn osu_program(self) -> Option<&'static str> {
        Some(match self {
            Rate => "osu_mbw_mr",
            Latency => "osu_latency",
            Bandwidth => "osu_bw",
            Bibw => "osu_bibw",
            Allreduce => "osu_allreduce",
            Alltoall => "osu_alltoall",
            Put => "osu_put_latency",
            Get => "osu_get_latency",
            LatencyMt => "osu_latency_mt",
            // osu_fop_latency has no 8-byte type, and devices have no other.
            FetchAndOp => return None,
            SendRate | OverlapIsend | OverlapWaited | OverlapSend | OverlapAlternating => {
                return None;
            }
        })
    }
}

/// An emulated machine is about a thousand times slower, and gets fewer iterations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Native,
    Emulated,
}

/// The smallest and the largest size of a job, then its iterations at each pace, or 0 for no job.
/// Each size must be timed for much longer than the scheduler's slice. The first one's warm-up must last
/// a few slices too, since a transport's helper thread may need one to set up a ring.
const JOBS: [(Kind, u64, u64, u32, u32); 21] = [
    (Rate, 8, 8, 8000, 400),
    (SendRate, 8, 8, 8000, 100),
    (Latency, 8, 8 * KIB, 60_000, 400),
    (Latency, 16 * KIB, 128 * KIB, 30_000, 100),
    (Latency, 256 * KIB, MIB, 5000, 16),
    (Bandwidth, 1, 8 * KIB, 600, 25),
    (Bandwidth, 16 * KIB, 128 * KIB, 120, 80),
    (Bandwidth, 256 * KIB, MIB, 40, 10),
    // osu_bibw would round an emulated machine's few kB/s to nothing.
    (Bibw, 1, 8 * KIB, 400, 0),
    (Bibw, 16 * KIB, 128 * KIB, 80, 50),
    (Bibw, 256 * KIB, MIB, 24, 8),
    (Allreduce, 8, KIB, 10_000, 750),
    (Alltoall, 8, KIB, 10_000, 750),
    (Put, 8, 8, 100_000, 2000),
    (Get, 8, 8, 100_000, 2000),
    (FetchAndOp, 8, 8, 50_000, 800),
    (LatencyMt, 8, 8, 100_000, 2000),
    // On an emulated machine, a burst alone takes longer than the computing.
    (OverlapIsend, 8, 8, 300, 0),
    (OverlapWaited, 8, 8, 300, 0),
    (OverlapSend, 8, 8, 300, 0),
    (OverlapAlternating, 8, 8, 300, 0),
];

/// One MPI job, which times every power of two in a range of sizes.
#[derive(Clone, Debug)]
pub struct Measure {
    pub kind: Kind,
    /// `None` is one of the project's own programs.
    pub osu_program: Option<&'static str>,
    pub bytes: RangeInclusive<u64>,
    pub iterations: u32,
    /// Messages in flight, where the measure has a window.
    pub window: Option<u32>,
}

impl Measure {
    /// All that can be timed, with OSU or without.
    pub fn all(pace: Pace, has_osu: bool) -> Vec<Self> {
        let is_emulated = pace == Pace::Emulated;
        let measure = |(kind, least, most, native, emulated): (Kind, u64, u64, u32, u32)| {
            let is_large = least > 8 * KIB;
            let osu_program = match kind {
                // The same traffic as osu_bw, which would round a few kB/s to 0.01 MB/s.
                Bandwidth if is_emulated && !is_large => Rate.osu_program(),
                _ => kind.osu_program(),
            };
            Self {
                kind,
                osu_program: osu_program.filter(|_| has_osu),
                bytes: least..=most,
                iterations: if is_emulated { emulated } else { native },
                window: matches!(kind, Rate | SendRate | Bandwidth | Bibw)
                    .then_some(if is_emulated && is_large { 4 } else { 64 }),
            }
        };
        let is_own =
            |kind: Kind| matches!(kind, Rate | Latency | Bandwidth) || kind.osu_program().is_none();
        let jobs = JOBS.into_iter().filter(|job| has_osu || is_own(job.0));
        jobs.map(measure).filter(|measure| measure.iterations > 0).collect()
    }

    pub fn sizes(&self) -> impl Iterator<Item = u64> + use<> {
        let bytes = self.bytes.clone();
        (0..u64::BITS).map(|shift| 1 << shift).filter(move |size| bytes.contains(size))
    }

    /// Whether it sends bursts of messages small enough to be coalesced.
    pub fn has_small_bursts(&self) -> bool {
        self.window.is_some() && *self.bytes.start() <= KIB
    }

    pub fn program_name(&self) -> &'static str {
        self.osu_program.unwrap_or(if self.kind.is_overlap() { "overlap.c" } else { "pingpong.c" })
    }

    pub fn arguments(&self) -> Vec<String> {
        let Self { kind, bytes, iterations, .. } = self;
        let window = self.window.map(|window| format!("-W {window}")).unwrap_or_default();
        let line = if self.osu_program.is_some() {
            let particular = match kind {
                Allreduce => "-T mpi_int",
                // Within one host, Open MPI reaches an allocated window through shared memory.
                Put | Get => "-w create",
                // More threads than cores would time the scheduler.
                LatencyMt => "-t 1:1",
                _ => "",
            };
            // Transports set up eager RDMA after 16 messages each way, and their pools grow for about
            // twice as long. Neither must be timed. A rendezvous takes two messages, and little from a pool.
            let warm_up = (iterations / 5).max(if *bytes.start() > 16 * KIB { 12 } else { 40 });
            let (least, most) = (bytes.start(), bytes.end());
            format!("-m {least}:{most} -i {iterations} -x {warm_up} {window} {particular}")
        } else {
            let tests = self.sizes().map(|size| format!(" {} {size} {iterations}", kind.name()));
            window + &tests.collect::<String>()
        };
        line.split_whitespace().map(Into::into).collect()
    }
}

/// Such as "64 KiB".
pub fn size_text(bytes: u64) -> String {
    match bytes {
        MIB.. => format!("{} MiB", bytes / MIB),
        KIB.. => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} B"),
    }
}

/// Such as "8 B to 1 KiB".
pub fn sizes_text(bytes: &RangeInclusive<u64>) -> String {
    let mut ends = vec![size_text(*bytes.start()), size_text(*bytes.end())];
    ends.dedup();
    ends.join(" to ")
}

/// Three significant digits, with a suffix from ten thousand up.
pub fn value_text(value: f64) -> String {
    let (scaled, suffix) = match value {
        999_500.0.. => (value / 1e6, " M"),
        10_000.0.. => (value / 1e3, " k"),
        _ => (value, ""),
    };
    let decimals = (2.0 - scaled.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{scaled:.decimals$}{suffix}")
}
