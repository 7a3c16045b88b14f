//! A rank's program. It uses the transport as ob1 and osc/rdma do, and checks its transfers.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use device_model::Access;
use mca_btl_verbs::protocol::fabric::Atomic;
use mca_btl_verbs::protocol::{
    Action, Client, EndpointHandle, Event, Frame, Message, Outcome, Report, RmaOperation,
};

use super::World;
use super::fabric::Simulated;
use super::heap::Scope;
use super::ledger::pattern;
use super::memory::{Area, Piece, Registered};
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

const MATCH_HEADER_BYTES: usize = 14;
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
    /// The chance that it calls progress from a callback, or while it has a send buffer.
    pub nest_percent: usize,
    /// The chance that it keeps a frame for later, as another thread would.
    pub keep_percent: usize,
}

/// A put, a get or an atomic, with what is needed to check it.
pub struct Job {
    to: usize,
    action: Action,
    key: u64,
    local: Rc<Area>,
    remote: Rc<Area>,
    /// Fails the test if the device still has it when the job is reported.
    _memory: Registered,
}

pub struct Program;

/// A header and data, as from `prepare_src`.
pub struct Descriptor(Vec<u8>);

impl Message for Descriptor {
    fn parts(&self) -> [&[u8]; 2] {
        self.0.split_at(self.0.len().min(MATCH_HEADER_BYTES)).into()
    }
}

impl Client for Program {
    type Message = Descriptor;
    type Cookie = Job;
}

/// A frame, with the bytes that it had when it was handed out.
pub struct Lent {
    frame: Frame<Simulated>,
    from: usize,
    contents: Vec<u8>,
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
        let may_be_cold = self.transport(rank).epoch() > CALLS_UNTIL_COLD;
        let rings = self.ranks[rank].setup.config.max_eager_rdma.min(self.ranks.len());
        let was_busy = (0..3 + if may_be_cold { rings } else { 0 }).any(|_| self.progress(rank, 0));
        let kept = self.ranks[rank].kept.len();
        if kept > 0 && self.random.percent(50) {
            let lent = self.ranks[rank].kept.swap_remove(self.random.below(kept));
            self.release(rank, lent);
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

    pub fn peer(&mut self, rank: usize, to: usize) -> Arc<EndpointHandle<Simulated>> {
        if let Some(peer) = self.ranks[rank].peers.get(&to) {
            return Arc::clone(peer);
        }
        let modex_entry = Rc::clone(&self.ranks[to].modex_entry);
        let peer =
            self.call(rank, |transport| transport.add_endpoint(name_of(to), &modex_entry)).unwrap();
        self.ranks[rank].peers.insert(to, Arc::clone(&peer));
        peer
    }

    /// Adds a peer with the modex entry that it has now, as `add_procs` does.
    pub fn add_again(&mut self, rank: usize, to: usize) {
        self.ranks[rank].peers.remove(&to);
        self.peer(rank, to);
    }

    /// A message of an even length is offered to `sendi` first.
    fn send(&mut self, rank: usize, to: usize, bytes: usize, tag: u8, depth: usize) {
        let (peer, is_eager) = (self.peer(rank, to), bytes.is_multiple_of(2));
        if !is_eager {
            self.maybe_nest(rank, depth);
        }
        if self.ranks[to].is_closing || self.is_forged(rank, to) {
            self.ledger.excuse((rank, to));
        }
        let message = Descriptor(self.ledger.send((rank, to), tag, bytes));
        if is_eager && self.call(rank, |transport| transport.sendi(&peer, tag, message.parts())) {
            return;
        }
        let entry = Rc::clone(&self.ranks[to].modex_entry);
        let fetch = |_| Ok((*entry).clone());
        let gone = self.call(rank, |transport| transport.send(&peer, tag, message, fetch));
        self.ranks[rank].queued += usize::from(gone.is_none());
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
        let memory = Registered(Rc::new(Piece::new(&local, 0..length)));
        let operation = RmaOperation {
            action,
            memory: Some(memory.clone()),
            remote_address: remote.address + if is_swap { 8 } else { 0 },
            remote_keys: remote.keys.map(|key| key.unwrap_or(0)),
        };
        let peer = self.peer(rank, to);
        let entry = Rc::clone(&self.ranks[to].modex_entry);
        self.ranks[rank].transfers += 1;
        let job = Job { to, action, key, local, remote, _memory: memory };
        self.call(rank, |transport| transport.rma(&peer, operation, job, |_| Ok((*entry).clone())));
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
                // With one route, a completion is taken at its word, and that route has gone.
                let is_lost =
                    self.victims.contains(&job.to) && self.ranks[job.to].has_lost_a_device;
                assert!(
                    is_placed || is_lost,
                    "rank {rank}: a put was reported before it was placed"
                );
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
        let transport = self.ranks[rank].transport.clone().expect("the rank is running");
        let scope = Scope::core();
        let events = transport.poll(|event| {
            let _scope = Scope::simulator();
            match event {
                Event::Frame(frame) => self.receive(rank, frame, depth),
                Event::Report(Report::Sent(_message, _)) => self.ranks[rank].queued -= 1,
                Event::Report(Report::Rma(job, outcome)) => {
                    self.check_transfer(rank, &job, outcome)
                }
                Event::Report(Report::Failure(failure)) => self.note_failure(rank, &failure),
                Event::Report(Report::Recovering(id, peer)) => {
                    let entry = Rc::clone(&self.ranks[peer.rank as usize].modex_entry);
                    self.call(rank, |it| it.recover(id, false, || Ok((*entry).clone())));
                }
                Event::Report(Report::MemoryWanted) => self.ranks[rank].wanted_memory = true,
            }
        });
        drop(scope);
        self.ranks[rank].host.attend();
        events > 0
    }

    fn receive(&mut self, rank: usize, frame: Frame<Simulated>, depth: usize) {
        // SAFETY: the transport keeps its endpoints.
        let endpoint = unsafe { &*frame.endpoint };
        let (from, contents) = (endpoint.name.rank as usize, frame.payload.contents());
        let is_ordered = self.ranks[rank].setup.config.queues.len() == 1;
        let transport = self.ranks[rank].transport.clone().expect("the rank is running");
        let mut callbacks = Vec::new();
        let (is_forged, ledger, found) =
            (self.is_forged(from, rank), &mut self.ledger, &mut callbacks);
        let outcome = transport.for_each_message(&frame, &contents, |tag| {
            Some(move |bytes: &[u8]| {
                if !is_forged {
                    ledger.receive((from, rank), tag, bytes, is_ordered);
                    found.push((tag, bytes.len()));
                }
            })
        });
        outcome.unwrap_or_else(|error| self.call(rank, |it| it.reject(endpoint.id, error)));
        for (tag, bytes) in callbacks {
            let next = (rank + 1) % self.ranks.len();
            match tag {
                _ if self.ranks[rank].is_closing => {}
                tag::ECHO => self.send(rank, from, bytes, tag::PLAIN, depth),
                tag::FORWARD => self.send(rank, next, bytes, tag::PLAIN, depth),
                _ => {}
            }
            self.maybe_nest(rank, depth);
        }
        let lent = Lent { frame, from, contents };
        if self.random.percent(self.ranks[rank].setup.habits.keep_percent) {
            self.ranks[rank].kept.push(lent);
            self.ranks[rank].host.wake(Actor::Application);
        } else {
            self.release(rank, lent);
        }
    }

    fn release(&mut self, rank: usize, Lent { frame, from, contents }: Lent) {
        let is_unchanged = frame.payload.contents() == contents || self.is_forged(from, rank);
        assert!(is_unchanged, "rank {rank}: a message changed as it was read");
        self.call(rank, |transport| transport.release(frame));
    }
}
