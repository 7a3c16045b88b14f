//! The transport's state, for the summary, the stall report and tests.

use super::Transport;
use crate::protocol::batch::Client;
use crate::protocol::counters::Counters;
use crate::protocol::fabric::Fabric;
use crate::protocol::lane::{Lane, Role};

impl<F: Fabric, C: Client> Transport<F, C> {
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The bytes that puts and gets have moved over a rail.
    pub fn transferred_bytes(&self, rail: usize) -> u64 {
        self.rails[rail].transferred_bytes
    }

    pub fn has_unfinished_transfers(&self) -> bool {
        !self.transfers.is_empty()
    }

    /// Grows with every progress call.
    pub fn progress_calls(&self) -> u64 {
        self.epoch
    }

    /// One line for each peer in use and for each of its lanes, then one for each open rail.
    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for peer in self.peers.ids() {
            let Some(link) = self.peers.link(peer) else { continue };
            lines.push(format!(
                "rank {}: {} messages queued ({} bytes), {} transfers unfinished, {} connections wanted",
                self.peers[peer].name.rank,
                link.backlog.len(),
                link.backlog_bytes,
                link.unfinished_transfers,
                link.dials.len(),
            ));
            lines.extend(link.lanes.iter().map(|&id| describe_lane(&self.lanes[id])));
        }
        for (rail, capabilities) in self.rails.iter().zip(self.fabric.rails()) {
            let posted: Vec<usize> =
                rail.shared.iter().flatten().map(|s| s.queue.posted()).collect();
            lines.push(format!(
                "{}: {} of {} send slots free, {} send buffers in use, shared receives posted {posted:?}",
                capabilities.name,
                rail.free_slots,
                rail.slots,
                rail.pool.on_loan(),
            ));
        }
        lines
    }

    /// What is not back where it started. Empty once all is flushed, completed and recycled.
    pub fn leftovers(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut note = |count: usize, what: &str| {
            if count > 0 {
                found.push(format!("{count} {what}"));
            }
        };
        note(self.transfers.len(), "unfinished transfers");
        note(self.lent_batches, "batches on loan");
        note(self.stalled_peers, "stalled peers");
        note(self.dialer.wanted, "dials");
        note(self.lanes.len() - self.live_lanes, "unburied lanes");
        for rail in &self.rails {
            note(rail.slots.abs_diff(rail.free_slots), "send slots");
            note(rail.pool.on_loan(), "send buffers");
            rail.shared.iter().flatten().for_each(|s| note(s.queue.in_use(), "shared receives"));
        }
        for lane in self.lanes.iter().filter(|lane| !lane.is_retired()) {
            note(lane.sends.in_flight(), "requests in flight");
            note(lane.sends.spent_credits(), "send credits");
            note(lane.chores.len(), "chores");
            note(lane.is_on_loan().into(), "lanes on loan");
        }
        for link in self.peers.ids().filter_map(|peer| self.peers.link(peer)) {
            note(link.backlog.len(), "queued messages");
        }
        found
    }
}

fn describe_lane<F: Fabric>(lane: &Lane<F>) -> String {
    let mut line = match lane.role {
        Role::Messages { queue } => format!("  queue {queue}"),
        Role::Transfers { rail } => format!("  transfers on rail {rail}"),
    };
    line += &format!(": {:?}, {} requests in flight", lane.state, lane.sends.in_flight());
    if let Some(credits) = &lane.credits {
        line += &format!(", {} receive credits", credits.available());
    } else if lane.sends_to_shared {
        line += &format!(", {} send credits", lane.sends.credits());
    }
    if let Some(ring) = &lane.outbound {
        line += &format!(", {} bytes free in its ring", ring.free_bytes());
    }
    line
}
