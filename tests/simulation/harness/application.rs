//! A rank's program. It uses the transport as ob1 and osc/rdma do, and checks its transfers.

use std::rc::Rc;
use std::time::Duration;

use device_model::Access;
use mca_btl_verbs::protocol::fabric::Atomic;
use mca_btl_verbs::protocol::{Action, Batch, Client, Outcome, PeerId, Transfer};

use super::World;
use super::fabric::Simulated;
use super::ledger::pattern;
use super::memory::{Area, Piece};
use super::network::Actor;
use super::world::name_of;

/// What the receiver's callback does with a message.
pub mod tag {
    pub const PLAIN: u8 = 65;
    pub const OTHER: u8 = 66;
    /// It sends one back.
    pub const ECHO: u8 = 67;
    /// It sends one to the next rank, which it may first have to connect to.
    pub const FORWARD: u8 = 68;
}

const MAX_NESTING: usize = 4;
/// After this many progress calls a ring may be cold, and is then not polled by every call.
const CALLS_UNTIL_COLD: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Send {
        to: usize,
        bytes: usize,
        tag: u8,
    },
    /// Asks for a buffer, and frees it unsent.
    Abandon {
        to: usize,
        bytes: usize,
    },
    Put {
        to: usize,
        bytes: usize,
    },
    Get {
        to: usize,
        bytes: usize,
    },
    /// Adds one to the rank's counter.
    Add {
        to: usize,
    },
    /// Tries to raise the rank's other counter by compare-and-swap.
    Swap {
        to: usize,
    },
    Progress,
    /// Makes no call for a while.
    Compute(Duration),
    /// Finalizes, once its own transfers are complete.
    Close,
}

impl Step {
    pub fn send(to: usize, bytes: usize) -> Self {
        Self::Send { to, bytes, tag: tag::PLAIN }
    }

    /// Messages sent with no other call between them.
    pub fn burst(to: usize, bytes: usize, count: usize) -> Vec<Self> {
        vec![Self::send(to, bytes); count]
    }

    /// Messages that each have time to arrive before the next.
    pub fn paced(to: usize, bytes: usize, count: usize) -> Vec<Self> {
        [Self::send(to, bytes), Self::Compute(Duration::from_micros(20)), Self::Progress]
            .repeat(count)
    }
}

/// How awkwardly a program behaves. The default is not at all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Habits {
    /// The chance that it lets time pass between two steps.
    pub pause_percent: usize,
    /// The chance that it calls progress from a callback, or while it has a staged buffer.
    pub nest_percent: usize,
    /// The chance that it keeps a batch for later, as another thread would.
    pub keep_percent: usize,
}

/// A put, a get or an atomic, with what is needed to check it.
pub struct Job {
    to: usize,
    action: Action,
    key: u64,
    local: Rc<Area>,
    remote: Rc<Area>,
}

pub struct Program;

impl Client for Program {
    type Message = Vec<u8>;
    type Cookie = Job;
}

/// A batch, with the bytes that its arrivals had when it was handed out.
pub struct Lent {
    batch: Box<Batch<Simulated, Program>>,
    contents: Vec<Vec<u8>>,
}

impl World {
    /// Runs a rank's program until it pauses or has nothing to do.
    pub(super) fn take_turn(&mut self, rank: usize) {
        let habits = self.ranks[rank].setup.habits;
        while !self.is_computing(rank)
            && let Some(&step) = self.ranks[rank].plan.front()
            && !(matches!(step, Step::Close) && self.ranks[rank].transfers > 0)
        {
            self.ranks[rank].plan.pop_front();
            self.act(rank, step);
            if self.random.percent(habits.pause_percent) {
                self.ranks[rank].host.wake(Actor::Application);
                break;
            }
        }
        if self.is_computing(rank) {
            let rank = &self.ranks[rank];
            return rank.host.wake_at(Actor::Application, rank.computes_until_ns);
        }
        let may_be_cold = self.transport(rank).progress_calls() > CALLS_UNTIL_COLD;
        let rings = self.ranks[rank].setup.config.max_eager_rdma.min(self.ranks.len());
        let was_busy = (0..2 + if may_be_cold { rings } else { 0 }).any(|_| self.progress(rank, 0));
        let kept = self.ranks[rank].kept.len();
        if kept > 0 && self.random.percent(50) {
            let lent = self.ranks[rank].kept.swap_remove(self.random.below(kept));
            self.recycle(rank, lent);
        }
        if was_busy || kept > 0 {
            self.ranks[rank].host.wake(Actor::Application);
        }
    }

    fn is_computing(&self, rank: usize) -> bool {
        self.now_ns() < self.ranks[rank].computes_until_ns
    }

    /// Takes one step now.
    pub fn act(&mut self, rank: usize, step: Step) {
        match step {
            Step::Send { to, bytes, tag } => self.send(rank, to, bytes, tag, 0),
            Step::Abandon { to, bytes } => {
                let peer = self.peer(rank, to);
                if let Some(staged) = self.call(rank, |transport| transport.stage(peer, bytes)) {
                    self.maybe_nest(rank, 0);
                    self.call(rank, |transport| transport.unstage(staged));
                }
            }
            Step::Put { to, bytes } => self.transfer(rank, to, Action::Put { bytes }),
            Step::Get { to, bytes } => self.transfer(rank, to, Action::Get { bytes }),
            Step::Add { to } => self.transfer(rank, to, Action::Atomic(Atomic::FetchAdd(1))),
            Step::Swap { to } => {
                let compare = self.ranks[to].window().word(8);
                let atomic = Atomic::CompareSwap { compare, swap: compare + 1 };
                self.transfer(rank, to, Action::Atomic(atomic));
            }
            Step::Progress => _ = self.progress(rank, 0),
            Step::Compute(time) => {
                self.ranks[rank].computes_until_ns = self.now_ns() + time.as_nanos() as u64;
            }
            Step::Close => self.close(rank),
        }
    }

    pub fn peer(&mut self, rank: usize, to: usize) -> PeerId {
        if let Some(&peer) = self.ranks[rank].peers.get(&to) {
            return peer;
        }
        let card = Rc::clone(&self.ranks[to].card);
        let peer = self.call(rank, |transport| transport.add_peer(name_of(to), &card)).unwrap();
        self.ranks[rank].peers.insert(to, peer);
        peer
    }

    /// Adds a peer with the card that it has now, as `add_procs` does.
    pub fn add_again(&mut self, rank: usize, to: usize) {
        self.ranks[rank].peers.remove(&to);
        self.peer(rank, to);
    }

    fn introduce(&mut self, rank: usize, to: usize, peer: PeerId) {
        if self.transport(rank).needs_card(peer) {
            let card = Rc::clone(&self.ranks[to].card);
            self.call(rank, |transport| transport.introduce(peer, Ok((*card).clone())));
        }
    }

    fn send(&mut self, rank: usize, to: usize, bytes: usize, tag: u8, depth: usize) {
        let peer = self.peer(rank, to);
        let staged = self.call(rank, |transport| transport.stage(peer, bytes));
        if staged.is_some() {
            self.maybe_nest(rank, depth);
        }
        if self.ranks[to].is_closing || self.is_forged(rank, to) {
            self.ledger.excuse((rank, to));
        }
        let message = self.ledger.send((rank, to), tag, bytes);
        let has_gone = self.call(rank, |transport| match staged {
            Some(mut staged) => {
                staged.payload()[..bytes].copy_from_slice(&message);
                let outcome = transport.send_staged(peer, tag, staged, bytes);
                outcome.map_err(|staged| transport.unstage(staged)).is_ok()
            }
            None => transport.send_now(peer, tag, bytes, |room| room.copy_from_slice(&message)),
        });
        if !has_gone {
            self.introduce(rank, to, peer);
            self.ranks[rank].queued += 1;
            self.call(rank, |transport| transport.enqueue(peer, tag, message));
        }
    }

    /// Memory of the application's own, registered on every rail.
    pub(super) fn area(&self, rank: usize, contents: &[u8]) -> Rc<Area> {
        let host = &self.ranks[rank].host;
        let area = Area::new(host, 0..host.rails.len(), contents.len(), Access::ALL).unwrap();
        area.write(0, contents);
        Rc::new(area)
    }

    fn transfer(&mut self, rank: usize, to: usize, action: Action) {
        let key = self.random.word();
        let (local, remote) = match action {
            Action::Put { bytes } => (pattern(key, bytes), self.area(to, &vec![0; bytes])),
            Action::Get { bytes } => (vec![0; bytes], self.area(to, &pattern(key, bytes))),
            Action::Atomic(_) => (vec![0xff; 8], Rc::clone(self.ranks[to].window())),
        };
        let (length, local) = (local.len(), self.area(rank, &local));
        let is_swap = matches!(action, Action::Atomic(Atomic::CompareSwap { .. }));
        let transfer = Transfer {
            action,
            memory: Rc::new(Piece::new(&local, 0..length)),
            remote_address: remote.address + if is_swap { 8 } else { 0 },
            remote_keys: remote.keys.map(|key| key.unwrap_or(0)),
        };
        let peer = self.peer(rank, to);
        self.introduce(rank, to, peer);
        self.ranks[rank].transfers += 1;
        let job = Job { to, action, key, local, remote };
        self.call(rank, |transport| transport.transfer(peer, transfer, job));
    }

    fn check_transfer(&mut self, rank: usize, job: &Job, outcome: Outcome) {
        self.ranks[rank].transfers -= 1;
        let target = &mut self.ranks[job.to].tally;
        match (outcome, job.action) {
            (Outcome::Unreachable, _) => {
                target.unknown += 1;
                let is_explained = self.ranks[rank].has_lost(job.to) || self.ranks[rank].is_closing;
                assert!(is_explained, "rank {rank}: a transfer failed with no failure reported");
            }
            (_, Action::Put { bytes }) => {
                let is_placed = job.remote.contents() == pattern(job.key, bytes);
                assert!(is_placed, "rank {rank}: a put was reported before it was placed");
            }
            (_, Action::Get { bytes }) => {
                assert!(job.local.contents() == pattern(job.key, bytes), "rank {rank}: bad get");
            }
            (_, Action::Atomic(Atomic::FetchAdd(_))) => {
                let old = job.local.word(0);
                assert!(old < job.remote.word(0), "rank {rank} fetched {old}");
                assert!(target.fetched.insert(old), "rank {rank} fetched {old} again");
            }
            (_, Action::Atomic(Atomic::CompareSwap { compare, .. })) => {
                let old = job.local.word(0);
                assert!((compare..=job.remote.word(8)).contains(&old), "rank {rank} found {old}");
                target.swaps += u64::from(old == compare);
            }
        }
    }

    /// Whether what passes between two ranks may be anything.
    fn is_forged(&self, a: usize, b: usize) -> bool {
        [a, b].iter().any(|&rank| self.ranks[rank].host.forger.borrow().is_some())
    }

    fn maybe_nest(&mut self, rank: usize, depth: usize) {
        if depth < MAX_NESTING && self.random.percent(self.ranks[rank].setup.habits.nest_percent) {
            self.progress(rank, depth + 1);
        }
    }

    /// Makes one progress call and its callbacks, and says whether there were any.
    fn progress(&mut self, rank: usize, depth: usize) -> bool {
        let Some(mut batch) = self.call(rank, |transport| transport.progress()) else {
            return false;
        };
        for failure in &batch.failures {
            self.note_failure(rank, failure);
        }
        self.ranks[rank].wanted_memory |= batch.wants_memory;
        self.ranks[rank].queued -= batch.sent.len();
        batch.sent.clear();
        for (job, outcome) in batch.transfers.drain(..) {
            self.check_transfer(rank, &job, outcome);
        }
        let is_ordered = self.ranks[rank].setup.config.queues.len() == 1;
        let contents: Vec<_> =
            batch.arrivals.iter().map(|arrival| arrival.view.contents()).collect();
        let mut callbacks = Vec::new();
        for (arrival, bytes) in batch.arrivals.iter().zip(&contents) {
            let from = self.transport(rank).name_of(arrival.peer).rank as usize;
            if !self.is_forged(from, rank) {
                self.ledger.receive((from, rank), arrival.tag, bytes, is_ordered);
                callbacks.push((from, arrival.tag, bytes.len()));
            }
        }
        for (from, tag, bytes) in callbacks {
            let next = (rank + 1) % self.ranks.len();
            match tag {
                _ if self.ranks[rank].is_closing => {}
                tag::ECHO => self.send(rank, from, bytes, tag::PLAIN, depth),
                tag::FORWARD => self.send(rank, next, bytes, tag::PLAIN, depth),
                _ => {}
            }
            self.maybe_nest(rank, depth);
        }
        let lent = Lent { batch, contents };
        if self.random.percent(self.ranks[rank].setup.habits.keep_percent) {
            self.ranks[rank].kept.push(lent);
            self.ranks[rank].host.wake(Actor::Application);
        } else {
            self.recycle(rank, lent);
        }
        true
    }

    fn recycle(&mut self, rank: usize, Lent { batch, contents }: Lent) {
        for (arrival, bytes) in batch.arrivals.iter().zip(contents) {
            let from = self.transport(rank).name_of(arrival.peer).rank as usize;
            let is_unchanged = arrival.view.contents() == bytes;
            assert!(
                is_unchanged || self.is_forged(from, rank),
                "rank {rank}: a message changed as it was read"
            );
        }
        self.call(rank, |transport| transport.recycle(batch));
    }
}
