//! What a job needs once each rank has talked to every rank on another host, and whether it fits.

use std::{fmt, fs};

use mca_btl_verbs::protocol::fault::RAISE_MEMLOCK;
use mca_btl_verbs::protocol::plan::{self, Plan};
use mca_btl_verbs::verbs;
use serde_json::{Value, json};

use super::report::{Report, size};

#[derive(Clone, Copy)]
pub struct JobSize {
    pub ranks: usize,
    pub per_node: usize,
}

impl JobSize {
    pub fn estimate(self, plan: &Plan, rails: usize) -> Estimate {
        Estimate { job: self, rank: Cost::of(plan, rails, self.ranks - self.per_node) }
    }
}

/// What a process needs once it has exchanged messages and transfers with every peer.
#[derive(Clone, Copy)]
struct Cost {
    queue_pairs: usize,
    /// The most that pools, receive queues and rings can grow to.
    pinned_bytes: usize,
    /// A guess at what an adapter's driver pins on top, for its queues.
    driver_bytes: usize,
}

impl Cost {
    fn of(plan: &Plan, rails: usize, peers: usize) -> Self {
        let queue_pairs = plan.connections(rails, peers);
        // A peer's messages take one rail, and each rail that carries any has pools of its own.
        // Under a memlock limit they share what one may have.
        let further_rails = plan.pool_limit_bytes.map_or(rails.min(peers).max(1) - 1, |_| 0);
        let further_bytes = further_rails * plan::rail_pool_bytes(plan, peers);
        let cq_bytes = rails * plan.completions * plan::COMPLETION_BYTES;
        Self {
            queue_pairs,
            pinned_bytes: plan::pool_bytes(plan, peers) + further_bytes,
            driver_bytes: queue_pairs * plan::QUEUE_PAIR_BYTES + cq_bytes,
        }
    }
}

pub struct Estimate {
    job: JobSize,
    rank: Cost,
}

impl Estimate {
    fn host(&self) -> Cost {
        let times = |count: usize| count.saturating_mul(self.job.per_node);
        Cost {
            queue_pairs: times(self.rank.queue_pairs),
            pinned_bytes: times(self.rank.pinned_bytes),
            driver_bytes: times(self.rank.driver_bytes),
        }
    }

    /// These are warnings, since in few jobs does every rank talk to every other.
    pub fn examine(&self, report: &mut Report) {
        let bytes = |cost: Cost| cost.pinned_bytes.saturating_add(cost.driver_bytes);
        if verbs::memlock_limit_bytes().is_some_and(|limit_bytes| bytes(self.rank) > limit_bytes) {
            let need = size(bytes(self.rank));
            let text =
                format!("a rank that talks to every other may need {need}, and would then fail");
            report.warning("memlock", text, RAISE_MEMLOCK);
        }
        let remedy = "Use fewer, shared or shallower btl_verbs_receive_queues, or fewer ranks.";
        if let Some(memory_bytes) = memory_bytes().filter(|&memory| bytes(self.host()) > memory) {
            let [need, memory] = [bytes(self.host()), memory_bytes].map(size);
            report.warning("size", format!("this host may need {need}, and has {memory}"), remedy);
        }
    }

    pub fn json(&self) -> Value {
        let cost = |cost: Cost| {
            json!({
                "queue_pairs": cost.queue_pairs,
                "pinned_bytes": cost.pinned_bytes,
                "driver_bytes": cost.driver_bytes,
            })
        };
        json!({
            "ranks": self.job.ranks,
            "per_node": self.job.per_node,
            "each_rank": cost(self.rank),
            "each_node": cost(self.host()),
        })
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let JobSize { ranks, per_node } = self.job;
        writeln!(
            f,
            "At most, for {ranks} ranks that all talk to each other, {per_node} to a host:"
        )?;
        for (unit, cost) in [("rank", self.rank), ("host", self.host())] {
            let [pinned, driver] = [cost.pinned_bytes, cost.driver_bytes].map(size);
            write!(f, "  each {unit}: {} queue pairs, {pinned} pinned, ", cost.queue_pairs)?;
            writeln!(f, "and roughly {driver} more in an adapter's driver")?;
        }
        Ok(())
    }
}

fn memory_bytes() -> Option<usize> {
    let table = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = table.strip_prefix("MemTotal:")?.split_whitespace().next()?;
    Some(kibibytes.parse::<usize>().ok()? << 10)
}
