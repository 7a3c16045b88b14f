//! Faults that a job must outlive, and the few failures that they can still explain.

use std::time::Duration;

use device_model::{Lid, QpId, QpState};
use mca_btl_verbs::protocol::fabric::AsyncEvent;
use mca_btl_verbs::protocol::fault::Fault;

use super::host::Health;
use super::network::{Actor, Cut, Event, lid_of, place_of};
use super::{World, name_of};

/// The longest that a failing device goes on before its driver says so.
const MAX_FAILING_NS: usize = 20_000;

#[derive(Clone, Copy, Debug)]
pub enum Break {
    Cut(Cut, Duration),
    /// The device gives up on one queue pair, chosen by this number.
    QueuePair(usize),
    /// The device places this many more bytes, and loses its unread completions.
    Device {
        bytes: usize,
    },
}

impl World {
    pub fn break_rail(&mut self, rank: usize, rail: usize, how: Break) {
        let (host, lid, now_ns) =
            (self.ranks[rank].host.clone(), lid_of(rank, rail), self.now_ns());
        self.has_breaks = true;
        match how {
            Break::Cut(cut, time) => {
                let (network, until_ns) =
                    (&mut *self.network.borrow_mut(), now_ns + time.as_nanos() as u64);
                network.cuts.push((lid, cut, until_ns));
                for at_ns in [now_ns, until_ns].into_iter().filter(|_| cut == Cut::PortDown) {
                    network.schedule(at_ns, Event::PortChanged(lid));
                }
            }
            Break::QueuePair(choice) => {
                let rail = &mut *host.rail(rail);
                let mut ids: Vec<QpId> = rail.queue_pairs.keys().copied().collect();
                ids.sort_unstable();
                if let Some(&id) = ids.get(choice % ids.len().max(1)) {
                    rail.device.modify_qp(id, QpState::Error, &Default::default()).unwrap();
                    let fault = Fault::Event { event: "fatal", status: 0 };
                    host.raise(AsyncEvent::Broken {
                        context: rail.queue_pairs[&id].context,
                        fault,
                    });
                }
            }
            Break::Device { bytes } if host.rail(rail).health.get() == Health::Good => {
                host.rail(rail).health.set(Health::Failing { bytes });
                self.ranks[rank].has_lost_a_device = true;
                let network = &mut *self.network.borrow_mut();
                let at_ns = network.soon(MAX_FAILING_NS);
                network.schedule(at_ns, Event::DeviceLost(lid));
            }
            Break::Device { .. } => {}
        }
        self.ranks.iter().for_each(|rank| rank.host.wake(Actor::RetryTimers));
    }

    pub(super) fn lose_device(&mut self, lid: Lid) {
        let (rank, rail) = place_of(lid);
        self.network.borrow_mut().cut_off.insert(lid);
        self.ranks[rank].host.rail(rail).health.set(Health::Dead);
        self.ranks[rank]
            .host
            .raise(AsyncEvent::RailLost { rail, fault: Fault::DeviceLost("removed") });
        self.ranks.iter().for_each(|rank| rank.host.wake(Actor::RetryTimers));
    }

    /// After a break, two things can still fail a pair: a device's atomic that is in doubt, and the loss
    /// of the word that one of the two has finalized.
    pub(super) fn check_suspects(&self) {
        for (rank, peer, report) in &self.suspects {
            let is_in_doubt = |(rank, peer): (usize, usize)| {
                let mut failures = self.ranks[rank].failures.iter();
                failures.any(|it| it.peer == name_of(peer) && it.fault == Fault::AtomicInDoubt)
            };
            let is_explained = is_in_doubt((*rank, *peer)) || is_in_doubt((*peer, *rank));
            assert!(is_explained, "rank {rank} reported {report}");
        }
    }
}
