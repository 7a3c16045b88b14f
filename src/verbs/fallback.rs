//! Chooses datagrams in place of rdma_cm, on a driver whose rdma_cm does not outlive a link that is set down.
//!
//! Such a port takes requests both ways. Nothing says whether a peer's rdma_cm still works, so requests
//! to it change their way whenever one goes unanswered.

use rustc_hash::FxHashSet;

pub type Gid = [u8; 16];

/// For one rail.
#[derive(Default)]
pub struct Fallback {
    has_been_down: bool,
    by_datagram: FxHashSet<Gid>,
}

impl Fallback {
    pub fn is_needed(&self, peer: &Gid) -> bool {
        self.has_been_down || self.by_datagram.contains(peer)
    }

    pub fn note_port_down(&mut self) {
        self.has_been_down = true;
    }

    pub fn set_needed(&mut self, peer: Gid, is_needed: bool) {
        if is_needed {
            self.by_datagram.insert(peer);
        } else {
            self.by_datagram.remove(&peer);
        }
    }
}
