//! Counts the instructions of common operations under callgrind, for the benchmark and for a test.
//!
//! Unlike times, the counts hardly depend on the machine or its load.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::cache::workspace;
use crate::command::text;
use crate::open_mpi::OpenMpi;

/// Enough that what happens only now and then, such as a return of credits, gets its true share.
const OPERATIONS: u64 = 2048;

/// The libraries that make up a transport. UCX's PML is one, as it does a BTL's work and ob1's.
const TRANSPORT_OBJECTS: [&str; 7] = [
    "mca_btl_verbs",
    "mca_btl_openib",
    "mca_pml_ucx",
    "libucp.",
    "libucs.",
    "libuct.",
    "libuct_ib.",
];

/// `tools/bench/programs/instructions.c` describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Case {
    Lone,
    Burst,
    Idle,
    /// These two need two daemons, or they go through shared memory.
    Put,
    Get,
    Long,
}

impl Case {
    pub const ALL: [Self; 6] =
        [Self::Lone, Self::Burst, Self::Idle, Self::Put, Self::Get, Self::Long];

    pub fn name(self) -> &'static str {
        match self {
            Self::Lone => "lone",
            Self::Burst => "burst",
            Self::Idle => "idle",
            Self::Put => "put",
            Self::Get => "get",
            Self::Long => "long",
        }
    }
}

/// Instructions for one operation, summed over the ranks.
#[derive(Clone, Copy, Debug)]
pub struct Count {
    pub case: Case,
    /// In the transport's own libraries: not Open MPI's, libc's or the device's.
    pub transport: u64,
    /// Everything inside the MPI calls.
    pub all: u64,
}

/// Has `launch` run a program with its arguments as two ranks on the software adapter.
/// `directory` is emptied, and is left with a profile called `CASE.RANK` for each case and rank.
pub fn count(
    mpi: &OpenMpi,
    cases: &[Case],
    directory: &Path,
    launch: impl FnOnce(&Path, &[String]) -> Result<()>,
) -> Result<Vec<Count>> {
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    fs::create_dir_all(directory)?;
    let scratch = tempfile::tempdir_in(directory)?;
    let program = mpi.compile(&[workspace().join("tools/bench/programs/instructions.c")])?;

    // Without fair scheduling a spinning rank would starve its own helper threads.
    let options = "--quiet --tool=callgrind --fair-sched=yes --instr-atstart=no \
        --collect-atstart=no --compress-strings=no --compress-pos=no";
    let mut arguments: Vec<String> = options.split_whitespace().map(Into::into).collect();
    let dumps = text(scratch.path()).replace('%', "%%");
    arguments.push(format!("--callgrind-out-file={dumps}/%q{{OMPI_COMM_WORLD_RANK}}"));
    arguments.extend([text(program), text(scratch.path().join("arrivals"))]);
    arguments.extend(cases.iter().flat_map(|case| [case.name().into(), OPERATIONS.to_string()]));
    launch(Path::new("valgrind"), &arguments)?;

    let read = |(index, &case): (usize, &Case)| {
        let mut profiles = String::new();
        for rank in 0..2 {
            let kept = directory.join(format!("{}.{rank}", case.name()));
            fs::rename(scratch.path().join(format!("{rank}.{}", index + 1)), &kept)
                .with_context(|| format!("callgrind left no profile of {}", case.name()))?;
            profiles += &fs::read_to_string(kept)?;
        }
        let [transport, all] = totals(&profiles).map(|sum| (sum + OPERATIONS / 2) / OPERATIONS);
        ensure!(transport > 0, "{} bypassed the transport", case.name());
        Ok(Count { case, transport, all })
    };
    cases.iter().enumerate().map(read).collect()
}

/// The instructions of a profile that are the transport's, and all of them.
fn totals(profile: &str) -> [u64; 2] {
    let (mut transport, mut all, mut in_transport) = (0, 0, false);
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        if let Some(path) = line.strip_prefix("ob=") {
            let file = path.rsplit('/').next().unwrap_or(path);
            in_transport = TRANSPORT_OBJECTS.iter().any(|name| file.starts_with(name));
        } else if line.starts_with("calls=") {
            // The next line repeats the callee's cost.
            lines.next();
        } else if line.starts_with(|first: char| first.is_ascii_digit()) {
            let cost: u64 = line.split(' ').nth(1).and_then(|n| n.parse().ok()).unwrap_or(0);
            all += cost;
            transport += if in_transport { cost } else { 0 };
        }
    }
    [transport, all]
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_callee_is_counted_once_and_in_its_own_library() {
        let profile = "summary: 37\nob=/a/mca_btl_verbs.so\nfn=send\n10 5\n\
            cob=/a/libc.so.6\ncfn=memcpy\ncalls=1 0\n11 30\n12 2\nob=/a/libc.so.6\nfn=memcpy\n0 30\n";
        assert_eq!(super::totals(profile), [7, 37]);
    }
}
