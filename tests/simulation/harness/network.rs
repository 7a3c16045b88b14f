//! The virtual clock, the events that are due on it, and the wire between the devices.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

use device_model::{Header, Lid, Packet, QpId, Wire};
use mca_btl_verbs::protocol::fabric::MAX_RAILS;
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use super::Random;
use super::connect::Notice;
use super::host::Health;

pub fn lid_of(rank: usize, rail: usize) -> Lid {
    (rank * MAX_RAILS + rail) as Lid
}

/// The rank and the rail.
pub fn place_of(lid: Lid) -> (usize, usize) {
    (usize::from(lid) / MAX_RAILS, usize::from(lid) % MAX_RAILS)
}

/// What the network and the schedulers do to a job. None of it is a failure.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    /// The longest that a packet takes, if none is ahead of it.
    pub packet_delay_ns: usize,
    /// The least time between two packets of a queue pair, as on a slow link.
    pub packet_gap_ns: u64,
    pub handshake_delay_ns: usize,
    /// The longest that a woken helper thread waits for a core.
    pub helper_delay_ns: usize,
    pub datagram_loss_percent: usize,
    pub datagram_repeat_percent: usize,
    /// Requests that rdma_cm keeps for a listener. It rejects any more.
    pub backlog: usize,
    pub is_routed: bool,
    /// The chance that everything else runs on while the helper thread is in a verb.
    pub verb_pause_percent: usize,
    /// What a post adds to its own process's clock, as where it takes a system call.
    pub post_ns: u64,
}

impl Default for Weather {
    fn default() -> Self {
        Self {
            packet_delay_ns: 2_000,
            packet_gap_ns: 0,
            handshake_delay_ns: 100_000,
            helper_delay_ns: 50_000,
            datagram_loss_percent: 0,
            datagram_repeat_percent: 0,
            backlog: 1024,
            is_routed: false,
            verb_pause_percent: 0,
            post_ns: 0,
        }
    }
}

/// Something on a host that runs only when its alarm rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Actor {
    Devices,
    RetryTimers,
    Helper,
    Application,
}

/// When each of a host's actors runs next.
#[derive(Default)]
pub struct Alarms([Cell<Option<u64>>; 4]);

impl Alarms {
    /// Turns the alarm off if this is its time. Otherwise the event was overtaken by an earlier.
    pub fn ring(&self, actor: Actor, now_ns: u64) -> bool {
        let alarm = &self.0[actor as usize];
        alarm.get() == Some(now_ns) && alarm.take().is_some()
    }
}

pub enum Event {
    /// With whether it stands for a retry, which a queue pair that has stopped does not make.
    Packet(Packet, bool),
    Notice {
        from: Lid,
        to: Lid,
        notice: Notice,
    },
    Alarm(usize, Actor),
    PortChanged(Lid),
    DeviceLost(Lid),
}

impl Event {
    fn is_timer(&self) -> bool {
        matches!(self, Self::Alarm(_, Actor::RetryTimers | Actor::Helper))
    }
}

/// What is wrong with a port's link for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    Inbound,
    Outbound,
    Both,
    /// Both, and the port knows it.
    PortDown,
    /// Both, and the network keeps the packets, however late they then are.
    Delay,
}

/// What arrives in the order in which it left.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Flow {
    Packets(Lid, QpId),
    Notices(Lid, u64),
}

pub struct Network {
    pub now_ns: u64,
    pub random: Random,
    pub weather: Weather,
    pub subnets: FxHashMap<Lid, u8>,
    /// Ports that nothing reaches or leaves.
    pub cut_off: FxHashSet<Lid>,
    /// Each with its end. Packets then arrive after all, and handshakes do not.
    pub cuts: Vec<(Lid, Cut, u64)>,
    /// A port that no packet of over 1 KiB reaches.
    pub narrow_port: Option<Lid>,
    /// Nothing arrives before this. Retransmission brings it all afterwards.
    pub outage_until_ns: u64,
    /// Queue pairs that receive from a shared queue, and so may make a sender wait.
    pub sharers: FxHashSet<(Lid, QpId)>,
    /// The rdma_cm connections on RoCE whose passive end waits for the third step.
    pub unconfirmed: FxHashSet<u64>,
    /// The events that are queued, other than timers.
    pub activity: usize,
    due: BinaryHeap<Reverse<(u64, u64, usize)>>,
    events: Slab<Event>,
    serial: u64,
    last_arrivals_ns: FxHashMap<Flow, u64>,
}

impl Network {
    pub fn new(seed: u64, weather: Weather) -> Self {
        Self {
            now_ns: 0,
            random: Random::new(seed),
            weather,
            subnets: FxHashMap::default(),
            cut_off: FxHashSet::default(),
            cuts: Vec::new(),
            narrow_port: None,
            outage_until_ns: 0,
            sharers: FxHashSet::default(),
            unconfirmed: FxHashSet::default(),
            activity: 0,
            due: BinaryHeap::new(),
            events: Slab::new(),
            serial: 0,
            last_arrivals_ns: FxHashMap::default(),
        }
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// A random time, soon or up to `most_ns` from now.
    pub fn soon(&mut self, most_ns: usize) -> u64 {
        self.now_ns + 100 + self.random.scaled(most_ns) as u64
    }

    pub fn schedule(&mut self, at_ns: u64, event: Event) {
        self.activity += usize::from(!event.is_timer());
        let entry = (at_ns, self.next_serial(), self.events.insert(event));
        self.due.push(Reverse(entry));
    }

    /// Has an actor run at `at_ns`, unless it will run before.
    pub fn set_alarm(&mut self, alarms: &Alarms, rank: usize, actor: Actor, at_ns: u64) {
        let (alarm, at_ns) = (&alarms.0[actor as usize], at_ns.max(self.now_ns));
        if alarm.get().is_none_or(|due_ns| at_ns < due_ns) {
            alarm.set(Some(at_ns));
            self.schedule(at_ns, Event::Alarm(rank, actor));
        }
    }

    /// Moves the clock to the next event, or to `limit_ns` if that comes first.
    pub fn advance(&mut self, limit_ns: u64) -> Option<Event> {
        let Some(&Reverse((at_ns, _, key))) = self.due.peek().filter(|e| e.0.0 <= limit_ns) else {
            self.now_ns = limit_ns.max(self.now_ns);
            return None;
        };
        self.due.pop();
        self.now_ns = at_ns;
        let event = self.events.remove(key);
        self.activity -= usize::from(!event.is_timer());
        Some(event)
    }

    /// When something that would arrive at `at_ns` does, behind the rest of its flow.
    pub fn in_turn(&mut self, flow: Flow, at_ns: u64) -> u64 {
        let last_ns = self.last_arrivals_ns.entry(flow).or_default();
        *last_ns = at_ns.max(*last_ns).max(self.outage_until_ns);
        *last_ns
    }

    pub fn is_intact(&self, a: Lid, b: Lid) -> bool {
        !self.cut_off.contains(&a) && !self.cut_off.contains(&b)
    }

    /// When the path in one direction is whole again, unless it is now.
    pub fn cut_until_ns(&self, from: Lid, to: Lid) -> Option<u64> {
        let is_across = |&&(lid, cut, until_ns): &&(Lid, Cut, u64)| {
            let is_hit =
                (lid == from && cut != Cut::Inbound) || (lid == to && cut != Cut::Outbound);
            is_hit && self.now_ns < until_ns
        };
        self.cuts.iter().filter(is_across).map(|cut| cut.2).max()
    }

    pub fn is_port_down(&self, lid: Lid) -> bool {
        self.cuts.iter().any(|it| (it.0, it.1) == (lid, Cut::PortDown) && self.now_ns < it.2)
    }

    pub fn has_route(&self, a: Lid, b: Lid) -> bool {
        self.is_intact(a, b)
            && self.cut_until_ns(a, b).is_none()
            && (self.weather.is_routed || self.subnets[&a] == self.subnets[&b])
    }
}

/// One port's connection to the network.
pub struct Cable {
    pub lid: Lid,
    pub network: Rc<RefCell<Network>>,
    pub health: Rc<Cell<Health>>,
}

impl Wire for Cable {
    fn transmit(&mut self, header: &Header, fill: impl FnOnce(&mut [u8])) -> bool {
        let mut payload = vec![0; header.length.into()];
        fill(&mut payload);
        let network = &mut *self.network.borrow_mut();
        // No read passes a write, so a device that has dropped one answers none.
        if self.health.get() != Health::Good && (header.length > 0 || header.is_request()) {
            self.health.set(Health::Dead);
        }
        let fits = header.length <= 1024 || network.narrow_port != Some(header.destination);
        if network.is_intact(self.lid, header.destination)
            && fits
            && self.health.get() != Health::Dead
        {
            let mended_ns = network.cut_until_ns(self.lid, header.destination).unwrap_or(0);
            let at_ns = network.soon(network.weather.packet_delay_ns).max(mended_ns);
            let flow = Flow::Packets(self.lid, header.source_qp);
            let free_ns = network.in_turn(flow, 0) + network.weather.packet_gap_ns;
            let at_ns = network.in_turn(flow, at_ns.max(free_ns));
            let is_kept = network.cuts.iter().any(|it| (it.1, it.2) == (Cut::Delay, mended_ns));
            let packet = Packet { header: *header, payload };
            network.schedule(at_ns, Event::Packet(packet, mended_ns > 0 && !is_kept));
        }
        true
    }

    fn is_reachable(&mut self, lid: Lid) -> bool {
        let network = self.network.borrow();
        let is_cut = network.cut_until_ns(self.lid, lid).or(network.cut_until_ns(lid, self.lid));
        network.is_intact(self.lid, lid) && is_cut.is_none()
    }
}
