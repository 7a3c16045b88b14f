//! What endpoints share: the rails below them, and the queues by which they ask for attention.

use super::*;

/// The types that the layer above lends to the transport.
pub trait Client {
    type Message: Message;
    /// Names a put, a get or an atomic.
    type Cookie;
}

/// A message that can wait in ordinary memory.
pub trait Message {
    fn parts(&self) -> Parts<'_>;

    /// Whether it must come back from a poll, even if it goes at once.
    fn always_calls_back(&self) -> bool {
        false
    }
}

impl Message for Vec<u8> {
    fn parts(&self) -> Parts<'_> {
        [self, &[]]
    }
}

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
    /// A peer's connection is being made again. It must be answered with `Transport::recover`.
    Recovering(EndpointId, Name),
    /// A registration of the transport's own has failed: idle cached ones should make way.
    MemoryWanted,
}

/// Work for the helper thread.
pub enum Task {
    /// An endpoint wants other connections than it has.
    Review(EndpointId),
    /// A rail and a class of its send buffers.
    Grow(usize, usize),
    OfferRing(QpId),
    GrowReceives(QpId),
    /// Software atomics are in use, so progress should not leave them to this thread.
    PollServiceCqs,
    RailLost(usize, Fault),
    /// Something is held or stalled, and must move on even if the application makes no call.
    Tick,
    Close,
}

#[derive_where(Default)]
pub struct Btl<F: Fabric, C: Client> {
    /// Each comes before its buffers are given back.
    pub frames: VecDeque<Arrival<F::Buffer>>,
    pub rings: Rings<F>,
    pub rails: Vec<Rail<F>>,
    pub config: Config,
    pub name: Name,
    pub modex_entry: ModexEntry,
    pub capabilities: Vec<Capabilities>,
    pub counters: Counters,
    /// The bytes that puts and gets have moved over each rail.
    pub rma_bytes: [u64; MAX_RAILS],
    pub coalescer: Coalescer,
    /// Of the last message that went in pieces. It starts at random, so that a process which starts
    /// again never completes a message that it had left unfinished.
    pub piece_number: u32,
    pub slots: Slots<F, C::Cookie>,

    pub reports: VecDeque<Report<C>>,
    pub losses: Vec<Loss>,
    pub news: News,
    /// Endpoints that may be able to post something.
    pub runnable: VecDeque<EndpointId>,
    /// Endpoints that are run at the next tick.
    pub ticked: Vec<EndpointId>,
    /// Endpoints that wait for a completion, a credit or a connection.
    pub stalled: usize,
    /// Queue pairs that are wanted or have not been stopped.
    pub connections: usize,
    pub is_closing: bool,
    pub uses_software_atomics: bool,

    host: Option<F::Host>,
    tasks: VecDeque<Task>,
    is_helper_awake: bool,
    is_ticking: bool,
    /// Whether another tick has been asked for since the last.
    wants_tick: bool,
}

impl<F: Fabric, C: Client> Btl<F, C> {
    pub fn new(fabric: &F, config: &Config, slots: usize, name: Name, token: u64) -> Self {
        let (capabilities, config) = (fabric.rails().to_vec(), config.clone());
        let ports: Vec<Port> = capabilities.iter().map(|rail| rail.port).collect();
        // Two devices' atomics are not atomic with each other, and not every peer may reach any one.
        let has_atomics = |it: &Capabilities| it.atomics && it.port.device == ports[0].device;
        let prefers_cpu = config.software_atomics.unwrap_or(config.recovery_timeout.is_some());
        let modex_entry = ModexEntry {
            token,
            software_atomics: prefers_cpu || !capabilities.iter().all(has_atomics),
            queue_bytes: config.queues.iter().map(|queue| queue.message_bytes as u32).collect(),
            ports,
        };
        let rails = capabilities.iter().map(|_| Rail::new(&config)).collect();
        let (host, slots) = (Some(fabric.host()), Slots::new(slots));
        let empty = Self { piece_number: token as u32, ..Self::default() };
        Self { rails, config, name, modex_entry, capabilities, slots, host, ..empty }
    }

    pub fn host(&self) -> &F::Host {
        self.host.as_ref().expect("it is set from the start")
    }

    pub fn rail(&mut self, of: QpId) -> &mut Rail<F> {
        &mut self.rails[of.rail()]
    }

    /// Without those of budgets that have not been taken back.
    pub fn messages_sent(&self) -> u64 {
        self.rails.iter().map(Rail::messages_sent).sum()
    }

    /// Whether a queue pair that was accepted, and never confirmed, may be closed. The peer may be using
    /// it all the same, and must be able to recover.
    pub fn may_drop_reply(&self, id: QpId) -> bool {
        self.config.recovery_timeout.is_some()
            && (!id.is_rma() || self.modex_entry.software_atomics)
    }

    pub fn note_software_atomic(&mut self) {
        if !mem::replace(&mut self.uses_software_atomics, true) {
            self.add_task(Task::PollServiceCqs);
        }
    }

    pub fn add_task(&mut self, task: Task) {
        self.tasks.push_back(task);
        self.wake_helper();
    }

    /// Only the first call after its sleep costs a system call.
    pub fn wake_helper(&mut self) {
        if !mem::replace(&mut self.is_helper_awake, true) {
            self.host().wake_helper();
        }
    }

    pub fn next_task(&mut self) -> Option<Task> {
        self.is_helper_awake = true;
        self.tasks.pop_front()
    }

    /// Says whether the helper thread may sleep. If it `has_more` to do, the sleep ends at once.
    pub fn try_sleep(&mut self, has_more: bool) -> bool {
        self.is_helper_awake = false;
        if has_more {
            self.wake_helper();
        }
        self.tasks.is_empty()
    }

    pub fn ask_for_tick(&mut self) {
        self.wants_tick = mem::replace(&mut self.is_ticking, true);
        if !self.wants_tick {
            self.add_task(Task::Tick);
        }
    }

    /// Says whether there is to be another.
    pub fn end_tick(&mut self) -> bool {
        self.is_ticking = mem::take(&mut self.wants_tick) || self.stalled > 0;
        if !self.is_ticking {
            self.coalescer.judge_wake(self.messages_sent());
        }
        self.is_ticking
    }
}
