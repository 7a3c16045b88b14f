//! What endpoints share: the rails below them, and the queues by which they ask for attention.

use std::collections::VecDeque;

use super::coalescer::Coalescer;
use super::rings::Rings;
use super::slots::Slots;
use crate::protocol::config::Config;
use crate::protocol::counters::Counters;
use crate::protocol::fabric::{Fabric, Host};
use crate::protocol::fault::{Failure, Fault, Loss};
use crate::protocol::ids::{EndpointId, QpId};
use crate::protocol::qp::{Arrival, View};
use crate::protocol::rail::Rail;
use crate::protocol::wire::modex::{ModexEntry, Name};

/// The types that the layer above lends to the transport.
pub trait Client {
    type Message: Message;
    /// Names a put, a get or an atomic.
    type Cookie;
}

/// A message that can wait in ordinary memory.
pub trait Message: AsRef<[u8]> + AsMut<[u8]> {
    /// Whether it must come back from a poll, even if it goes at once.
    fn always_calls_back(&self) -> bool {
        false
    }
}

impl Message for Vec<u8> {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A message has been copied; a put is placed; a get or an atomic has its result.
    Done,
    Unreachable,
}

/// News for the layer above, other than a frame.
pub enum Report<C: Client> {
    Sent(C::Message, Outcome),
    Rma(C::Cookie, Outcome),
    /// It comes before the outcomes that it causes.
    Failure(Box<Failure>),
    /// A registration of the transport's own has failed: idle cached ones should make way.
    MemoryWanted,
}

/// Work for the helper thread.
pub enum Task {
    /// An endpoint wants other connections than it has.
    Review(EndpointId),
    Grow {
        rail: usize,
        class: usize,
    },
    OfferRing(QpId),
    RailLost(usize, Fault),
    /// Something is held or stalled, and must move on even if the application makes no call.
    Tick,
    Close,
}

/// The helper thread's tasks. Only the first after its sleep costs a system call.
pub struct Tasks<H> {
    host: H,
    queue: VecDeque<Task>,
    is_helper_awake: bool,
    is_ticking: bool,
    /// Whether another tick has been asked for since the last.
    wants_tick: bool,
}

impl<H: Host> Tasks<H> {
    pub fn push(&mut self, task: Task) {
        self.queue.push_back(task);
        self.wake_helper();
    }

    pub fn wake_helper(&mut self) {
        if !std::mem::replace(&mut self.is_helper_awake, true) {
            self.host.wake_helper();
        }
    }

    pub fn ask_for_tick(&mut self) {
        self.wants_tick = self.is_ticking;
        if !std::mem::replace(&mut self.is_ticking, true) {
            self.push(Task::Tick);
        }
    }

    /// Says whether there is to be another.
    pub fn end_tick(&mut self, is_stalled: bool) -> bool {
        self.is_ticking = std::mem::take(&mut self.wants_tick) || is_stalled;
        self.is_ticking
    }

    pub fn pop(&mut self) -> Option<Task> {
        self.is_helper_awake = true;
        self.queue.pop_front()
    }

    /// Says whether the helper thread may sleep.
    pub fn try_sleep(&mut self) -> bool {
        self.is_helper_awake = !self.queue.is_empty();
        !self.is_helper_awake
    }
}

pub struct Context<F: Fabric, C: Client> {
    /// Each comes before its buffers are given back.
    pub frames: VecDeque<Arrival<View<F>>>,
    pub rings: Rings<F>,
    pub rails: Vec<Rail<F>>,
    pub host: F::Host,
    pub config: Config,
    pub name: Name,
    pub modex_entry: ModexEntry,
    /// Whether each rail's device can request atomics.
    pub has_atomics: Vec<bool>,
    pub counters: Counters,
    pub coalescer: Coalescer,
    pub slots: Slots<C::Cookie>,

    pub reports: VecDeque<Report<C>>,
    pub losses: Vec<Loss>,
    pub tasks: Tasks<F::Host>,
    /// Endpoints that may be able to post something.
    pub runnable: VecDeque<EndpointId>,
    /// Endpoints that wait for a completion, a credit or a connection.
    pub stalled: usize,
    /// Queue pairs that are wanted or have not been stopped.
    pub connections: usize,
    pub is_closing: bool,
}

impl<F: Fabric, C: Client> Context<F, C> {
    pub fn new(
        fabric: &F,
        (config, slots): (&Config, usize),
        name: Name,
        modex_entry: ModexEntry,
    ) -> Self {
        let (host, rails) = (fabric.host(), fabric.rails().iter().enumerate());
        Self {
            frames: VecDeque::new(),
            rings: Rings::new(),
            rails: rails.map(|(index, rail)| Rail::new(index, rail, config)).collect(),
            config: config.clone(),
            name,
            modex_entry,
            has_atomics: fabric.rails().iter().map(|rail| rail.atomics).collect(),
            counters: Counters::default(),
            coalescer: Coalescer::new(config),
            slots: Slots::new(slots),
            reports: VecDeque::new(),
            losses: Vec::new(),
            tasks: Tasks {
                host: host.clone(),
                queue: VecDeque::new(),
                is_helper_awake: false,
                is_ticking: false,
                wants_tick: false,
            },
            host,
            runnable: VecDeque::new(),
            stalled: 0,
            connections: 0,
            is_closing: false,
        }
    }

    /// Without those of budgets that have not been taken back.
    pub fn messages_sent(&mut self) -> u64 {
        self.rails.iter_mut().map(|rail| rail.counters().messages_sent).sum()
    }
}
