//! A machine with one process: its devices, and the kernel's side of events and connections.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;

use device_model::{CqId, Device, Event, Lid, QpId};
use mca_btl_verbs::protocol::fabric::{AsyncEvent, Operation};
use mca_btl_verbs::protocol::fault::{DeviceError, Fault};
use rustc_hash::FxHashMap;

use super::connect::Connection;
use super::fabric::Simulated;
use super::heap::Scope;
use super::memory::{AddressSpace, Bus, Lease};
use super::network::{Actor, Alarms, Cable, Network, lid_of};
use super::{RailSetup, World};

/// How often a device that has been active looks at its retry timers.
const RETRY_CHECK_NS: u64 = 100_000_000;

pub fn refusal(call: &'static str) -> impl Fn(device_model::Error) -> DeviceError {
    move |_| DeviceError { call, errno: libc::ENOMEM }
}

/// What the transport has asked of its fabric.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub calls: u64,
    pub fallible_calls: u64,
    pub buffer_reads: u64,
    pub posts: u64,
    /// Calls of the helper thread.
    pub serves: u64,
}

/// The buffers that a queue pair has been given, oldest first.
#[derive(Default)]
pub struct Loans {
    pub context: u64,
    /// Each with whether it is signaled.
    pub sends: VecDeque<(bool, Option<Lease>)>,
    pub receives: VecDeque<(u64, Lease)>,
    pub is_stopped: bool,
}

/// A device that is not good gives no completion.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Good,
    /// It places this many more bytes, and acknowledges later ones all the same.
    Failing {
        bytes: usize,
    },
    Dead,
}

pub struct Rail {
    pub device: Device<Bus, Cable>,
    pub health: Rc<Cell<Health>>,
    /// Whether the process has let go of it.
    pub is_released: bool,
    pub is_service_muted: bool,
    pub setup: RailSetup,
    pub lid: Lid,
    pub queue_pairs: FxHashMap<QpId, Loans>,
    pub shared_receives: FxHashMap<u64, (device_model::SrqId, Lease)>,
    /// Completion queues and shared receive queues.
    pub queues: usize,
}

/// Changes an inline request's bytes on their way out.
pub type Forger = Box<dyn FnMut(Operation, &mut Vec<u8>)>;

pub struct Host {
    pub rank: usize,
    pub network: Rc<RefCell<Network>>,
    pub alarms: Alarms,
    pub space: AddressSpace,
    pub rails: Vec<RefCell<Rail>>,
    pub is_listening: Cell<bool>,
    /// Until then the process's threads do not run. Its kernel and its devices do.
    pub stopped_until_ns: Cell<u64>,
    pub events: RefCell<VecDeque<AsyncEvent<Simulated>>>,
    /// Events are announced once, however many the helper then leaves unread.
    pub has_news: Cell<bool>,
    /// Whether registrations fail, as when the application has used up the limit.
    pub refuses_memory: Cell<bool>,
    pub connections: RefCell<FxHashMap<(u64, bool), Connection>>,
    /// Requests that have come by rdma_cm, and that nobody has answered.
    pub requests: Cell<usize>,
    /// The application's memory that allows atomics: each word's address and keys.
    pub atomic_words: RefCell<Vec<(u64, Vec<u32>)>>,
    pub work: Cell<Work>,
    /// The time that its posts have taken.
    pub posting_ns: Cell<u64>,
    /// Whether requests have been chained, and not yet posted.
    pub is_chaining: Cell<bool>,
    /// Whether every post of a receive fails.
    pub refuses_receives: Cell<bool>,
    /// Whether the next completion is lost.
    pub loses_a_completion: Cell<bool>,
    /// iWARP connections that were closed in order, which waits for the peer's TCP.
    pub orderly_closes: Cell<usize>,
    /// Set while the helper thread runs, for its verbs to pause in.
    pub serving: Cell<Option<*mut World>>,
    /// The test fails if the process has more at once.
    pub max_queue_pairs: Cell<usize>,
    pub failing_call: Cell<Option<u64>>,
    pub forger: RefCell<Option<Forger>>,
    complaint: Cell<Option<&'static str>>,
}

impl Host {
    pub fn new(rank: usize, setups: &[RailSetup], network: &Rc<RefCell<Network>>) -> Rc<Self> {
        let space = AddressSpace::default();
        let rails = setups.iter().enumerate().map(|(rail, &setup)| {
            let lid = lid_of(rank, rail);
            network.borrow_mut().subnets.insert(lid, setup.subnet);
            let seed = network.borrow_mut().random.word();
            let health = Rc::new(Cell::new(Health::Good));
            let cable = Cable { lid, network: Rc::clone(network), health: Rc::clone(&health) };
            let bus = Bus { space: space.clone(), health: Rc::clone(&health) };
            RefCell::new(Rail {
                device: Device::new(setup.profile, lid, seed, bus, cable),
                health,
                is_released: false,
                is_service_muted: false,
                setup,
                lid,
                queue_pairs: FxHashMap::default(),
                shared_receives: FxHashMap::default(),
                queues: 0,
            })
        });
        Rc::new(Self {
            rank,
            network: Rc::clone(network),
            alarms: Alarms::default(),
            rails: rails.collect(),
            space,
            is_listening: Cell::new(false),
            stopped_until_ns: Cell::new(0),
            events: RefCell::default(),
            has_news: Cell::default(),
            refuses_memory: Cell::default(),
            connections: RefCell::default(),
            requests: Cell::new(0),
            atomic_words: RefCell::default(),
            posting_ns: Cell::default(),
            is_chaining: Cell::default(),
            work: Cell::default(),
            refuses_receives: Cell::default(),
            loses_a_completion: Cell::default(),
            orderly_closes: Cell::default(),
            serving: Cell::default(),
            max_queue_pairs: Cell::new(usize::MAX),
            failing_call: Cell::new(None),
            forger: RefCell::new(None),
            complaint: Cell::new(None),
        })
    }

    pub fn rail(&self, rail: usize) -> RefMut<'_, Rail> {
        self.rails[rail].borrow_mut()
    }

    pub fn count(&self, change: impl FnOnce(&mut Work)) {
        let mut work = self.work.get();
        change(&mut work);
        self.work.set(work);
    }

    /// Counts a call of the fabric, whose own allocations are not the transport's.
    pub fn enter(&self) -> Scope {
        self.count(|work| work.calls += 1);
        Scope::simulator()
    }

    pub fn may_fail(&self, call: &'static str) -> Result<(), DeviceError> {
        self.count(|work| work.fallible_calls += 1);
        let fails = self.failing_call.get() == Some(self.work.get().fallible_calls);
        if fails { Err(DeviceError { call, errno: libc::EINVAL }) } else { Ok(()) }
    }

    /// Fails the test from a destructor, which must not panic.
    pub fn complain(&self, complaint: &'static str) {
        self.complaint.set(Some(complaint));
    }

    pub fn wake_at(&self, actor: Actor, at_ns: u64) {
        self.network.borrow_mut().set_alarm(&self.alarms, self.rank, actor, at_ns);
    }

    pub fn wake(&self, actor: Actor) {
        let network = &mut *self.network.borrow_mut();
        let at_ns = match actor {
            Actor::RetryTimers => network.now_ns + RETRY_CHECK_NS,
            Actor::Helper => network.soon(network.weather.helper_delay_ns),
            Actor::Devices | Actor::Application => network.soon(network.weather.packet_delay_ns),
        };
        network.set_alarm(&self.alarms, self.rank, actor, at_ns);
    }

    pub fn raise(&self, event: AsyncEvent<Simulated>) {
        if self.is_listening.get() {
            self.events.borrow_mut().push_back(event);
            self.has_news.set(true);
            self.wake(Actor::Helper);
        }
    }

    pub fn step_devices(&self) {
        self.rails.iter().for_each(|rail| rail.borrow_mut().device.step());
        self.wake(Actor::RetryTimers);
    }

    pub fn check_retry_timers(&self, now_ns: u64) {
        let deadlines = self.rails.iter().filter_map(|rail| rail.borrow_mut().device.tick(now_ns));
        if let Some(deadline_ns) = deadlines.min() {
            self.wake_at(Actor::RetryTimers, deadline_ns);
        }
    }

    /// After anything has run here: fails on a broken rule, and passes on the devices' events.
    pub fn attend(&self) {
        assert_eq!(self.complaint.get(), None, "rank {}", self.rank);
        assert!(!self.is_chaining.get(), "rank {} has left a chain unposted", self.rank);
        for (index, rail) in self.rails.iter().enumerate() {
            let rail = &mut *rail.borrow_mut();
            if rail.device.has_work() {
                self.wake(Actor::Devices);
            }
            if rail.device.has_news() {
                assert_eq!(rail.device.take_violations(), [], "rank {}", self.rank);
                while let Some(event) = rail.device.next_event() {
                    rail.interpret(index, event).into_iter().for_each(|event| self.raise(event));
                }
            }
        }
    }

    /// Fails if the process has left anything on a device.
    pub fn assert_bare(&self) {
        self.attend();
        for rail in &self.rails {
            let rail = rail.borrow();
            let left =
                (rail.queue_pairs.len(), rail.queues, rail.device.counters().registered_bytes);
            assert_eq!(left, (0, 0, 0), "rank {}: queue pairs, queues, bytes", self.rank);
        }
    }
}

impl Rail {
    fn interpret(&mut self, rail: usize, event: Event) -> Option<AsyncEvent<Simulated>> {
        let context = |id| self.queue_pairs.get(&id).map(|loans| loans.context);
        match event {
            Event::Completion(queue) => {
                if !self.is_service_muted {
                    self.arm(queue);
                }
                Some(AsyncEvent::Service { rail })
            }
            Event::LastWqeReached(id) => Some(AsyncEvent::LastWqeReached { context: context(id)? }),
            Event::QpFatal(id) | Event::QpAccessError(id) => {
                let fault = Fault::Event { event: "queue pair error", status: 0 };
                Some(AsyncEvent::Broken { context: context(id)?, fault })
            }
            Event::CqError(_) | Event::SrqLimitReached(_) => panic!("unexpected {event:?}"),
        }
    }

    /// The queue may be gone by the time that its event is read.
    pub fn arm(&mut self, queue: CqId) {
        if self.device.arm_cq(queue, false).is_err() {
            self.device.take_violations();
        }
    }
}
