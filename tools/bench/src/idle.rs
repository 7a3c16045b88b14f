//! Runs `idle-progress` on a bed, and reads its figures.

use anyhow::{Context, Result};
use bed::Command;

use crate::results::median;
use crate::site::Site;

pub const PEERS: usize = 1000;

/// Nanoseconds for each call, as medians of interleaved samples.
pub struct Idle {
    pub one_peer_ns: f64,
    pub one_peer_again_ns: f64,
    pub many_peers_ns: f64,
    /// How many of the many write to an eager ring.
    pub rings: usize,
}

pub fn run(site: &Site) -> Result<Idle> {
    eprintln!("{} idle progress with 1 and {PEERS} peers", site.place.name());
    let program = bed::build_release("bench", "idle-progress")?;
    let command = Command::new("sh").args(["-ec", r#"ulimit -n "$(ulimit -Hn)"; exec "$@""#, "sh"]);
    let command = command.arg(program).args([1, 1, PEERS].map(|peers| peers.to_string()));
    let stdout = site.bed.run(&command)?.checked()?.stdout;

    let read = |line: &str| -> Option<(usize, f64)> {
        let (rings, samples) = line.split_once(" rings=")?.1.split_once(" ns=")?;
        let samples: Option<_> = samples.split(',').map(|ns| ns.parse().ok()).collect();
        Some((rings.parse().ok()?, median(samples?)?))
    };
    let lines = <[_; 3]>::try_from(stdout.lines().filter_map(read).collect::<Vec<_>>()).ok();
    let [(_, one_peer_ns), (_, one_peer_again_ns), (rings, many_peers_ns)] =
        lines.with_context(|| format!("idle-progress printed {stdout:?}"))?;
    Ok(Idle { one_peer_ns, one_peer_again_ns, many_peers_ns, rings })
}
