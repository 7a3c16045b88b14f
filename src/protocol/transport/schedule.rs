//! Who runs next. A peer that cannot post says what it waits for, and is run again when that comes.

use super::Transport;
use crate::protocol::batch::Client;
use crate::protocol::fabric::Fabric;
use crate::protocol::lane::{LaneId, Role};
use crate::protocol::peer::PeerId;
use crate::protocol::rail::RESOURCES;

/// Why a request cannot be posted now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    /// For a completion or a reply that the lane is already owed.
    Owed,
    /// For a credit: from the peer, or from a completion that the lane is already owed.
    Credit,
    /// For a lane in this role to open.
    Connection(Role),
    /// The lane has its share of a pool, and must get some of that back.
    Share(LaneId),
    /// For a resource that all the peers of a rail draw on.
    Resource { rail: usize, resource: usize },
}

fn wait_bit(rail: usize, resource: usize) -> u16 {
    1 << (rail * RESOURCES + resource)
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Runs every peer that can run and judges every fault. Waiters go first, since they have
    /// waited longest.
    pub(super) fn settle(&mut self) {
        loop {
            if let Some(peer) = self.next_waiter().or_else(|| self.runnable.pop_front()) {
                self.run(peer);
            } else if let Some(lane) = self.suspects.pop() {
                self.judge(lane);
            } else {
                return;
            }
        }
    }

    pub(super) fn next_waiter(&mut self) -> Option<PeerId> {
        if self.stalled_peers == 0 {
            return None;
        }
        for (index, rail) in self.rails.iter_mut().enumerate() {
            for resource in 0..RESOURCES {
                if rail.has(resource)
                    && let Some(peer) = rail.waiters[resource].pop_front()
                {
                    if let Some(link) = self.peers.link_mut(peer) {
                        link.waits &= !wait_bit(index, resource);
                    }
                    return Some(peer);
                }
            }
        }
        None
    }

    /// Has the peer run at the next chance.
    #[inline]
    pub(super) fn make_runnable(&mut self, peer: PeerId) {
        if let Some(link) = self.peers.link_mut(peer)
            && !link.is_runnable
        {
            link.is_runnable = true;
            self.runnable.push_back(peer);
        }
    }

    /// Something that the peer may have been waiting for has come.
    #[inline]
    pub(super) fn unblock(&mut self, peer: PeerId) {
        if self.is_closing || self.peers.link(peer).is_some_and(|link| link.is_stalled) {
            self.make_runnable(peer);
        }
    }

    /// Posts all that can be posted for a peer.
    pub(super) fn run(&mut self, peer: PeerId) {
        let Some(link) = self.peers.link_mut(peer) else { return };
        link.is_runnable = false;
        link.is_holding = false;
        self.stalled_peers -= usize::from(std::mem::take(&mut link.is_stalled));
        let (lanes, has_transfers) = (link.lanes.len(), link.unfinished_transfers > 0);
        for index in 0..lanes {
            let lane = self.peers.active(peer).lanes[index];
            if let Err(wait) = self.do_chores(lane) {
                self.stall(peer, wait);
            }
        }
        if let Err(wait) = self.send_backlog(peer) {
            self.stall(peer, wait);
        }
        if has_transfers {
            for route in 0..self.peers.active(peer).routes().len() {
                if let Err(wait) = self.post_parts(peer, route) {
                    self.stall(peer, wait);
                }
            }
        }
        self.submit();
        if self.is_closing {
            self.take_leave(peer);
        }
    }

    /// Makes sure that what the peer waits for will come.
    fn stall(&mut self, peer: PeerId, wait: Wait) {
        self.keep_helper_attentive();
        let link = self.peers.active(peer);
        self.stalled_peers += usize::from(!link.is_stalled);
        link.is_stalled = true;
        match wait {
            Wait::Owed => {}
            Wait::Credit => self.counters.credit_stalls += 1,
            Wait::Connection(role) => self.want_lane(peer, role),
            Wait::Share(lane) => self.flush_lane(lane),
            Wait::Resource { rail, resource } => {
                if link.waits & wait_bit(rail, resource) == 0 {
                    link.waits |= wait_bit(rail, resource);
                    self.rails[rail].waiters[resource].push_back(peer);
                }
                self.flush_rail(rail);
            }
        }
    }
}
