//! The device as its owner sees it: the verbs, and the calls that drive it.

use std::collections::VecDeque;

use crate::engine::{Engine, next_random};
use crate::queue_pair::{QueuePair, ignore};
use crate::queues::{CompletionQueue, ReceiveQueue, SharedQueue};
use crate::table::Table;
use crate::{
    Access, Completion, Counters, CqId, Error, Event, Header, Lid, Memory, Profile, QpAttributes,
    QpId, QpSpec, QpState, Region, SendRequest, Service, Sge, SrqId, Violation, Wire,
};

/// A verbs device. It allocates only as its queues fill, so an idle one is small.
pub struct Device<M, W> {
    engine: Engine<M, W>,
    qps: Table<Box<QueuePair>>,
}

/// Finds an object, or returns from the verb with a violation.
macro_rules! find {
    ($device:ident, $object:expr) => {
        match $object {
            Some(object) => object,
            None => return Err($device.engine.violate(Violation::UnknownHandle)),
        }
    };
}

/// Driving the device.
impl<M: Memory, W: Wire> Device<M, W> {
    /// A device whose first port is at `lid`. The seed picks its keys, its queue pair numbers
    /// and the order in which bytes land.
    pub fn new(profile: Profile, lid: Lid, seed: u64, memory: M, wire: W) -> Self {
        let mut random_state = seed ^ u64::from(lid) << 32;
        let salts = next_random(&mut random_state).to_le_bytes();
        let engine = Engine {
            profile,
            lid,
            memory,
            wire,
            regions: Table::new(salts[0]),
            cqs: Table::new(salts[1]),
            srqs: Table::new(salts[2]),
            busy: VecDeque::new(),
            notices: VecDeque::new(),
            events: VecDeque::new(),
            violations: Vec::new(),
            counters: Counters::default(),
            random_state,
        };
        Self { engine, qps: Table::new(salts[3]) }
    }

    /// Takes a packet from the wire. It never refuses one.
    pub fn receive(&mut self, header: &Header, payload: &[u8]) {
        match self.qps.get_mut(header.destination_qp.0) {
            Some(qp) => qp.receive(&mut self.engine, header, payload),
            None if header.is_request() && !header.is_datagram() => {
                ignore(&mut self.engine, header)
            }
            None => {}
        }
    }

    /// Whether a step has anything to try. Waiting for a peer or for a receive is not work.
    pub fn has_work(&self) -> bool {
        !self.engine.busy.is_empty() || !self.engine.notices.is_empty()
    }

    /// Gives each busy queue pair one turn.
    pub fn step(&mut self) {
        if !self.engine.notices.is_empty() {
            for notice in std::mem::take(&mut self.engine.notices) {
                self.engine.notify(notice);
            }
        }
        for _ in 0..self.engine.busy.len() {
            if let Some(qp) = self.engine.busy.pop_front().and_then(|id| self.qps.get_mut(id.0)) {
                qp.step(&mut self.engine);
            }
        }
    }

    /// Sends delayed acknowledgements and fails requests whose retries have run out. Retries are
    /// counted from the first tick that finds a peer unreachable or unwilling. Returns the time
    /// of the next such failure, if one is coming. Visits every queue pair.
    pub fn tick(&mut self, now_ns: u64) -> Option<u64> {
        let deadlines = self.qps.values_mut().filter_map(|qp| {
            qp.acknowledge(&mut self.engine);
            qp.watch_peer(&mut self.engine, now_ns)
        });
        deadlines.min()
    }

    /// The oldest event not yet taken.
    pub fn next_event(&mut self) -> Option<Event> {
        self.engine.events.pop_front()
    }

    /// Whether there is an event or a violation to take.
    pub fn has_news(&self) -> bool {
        !self.engine.events.is_empty() || !self.engine.violations.is_empty()
    }

    /// The rules broken since the last call. A test should fail on any.
    pub fn take_violations(&mut self) -> Vec<Violation> {
        std::mem::take(&mut self.engine.violations)
    }

    /// The work done so far.
    pub fn counters(&self) -> &Counters {
        &self.engine.counters
    }

    /// What it can do.
    pub fn profile(&self) -> &Profile {
        &self.engine.profile
    }

    /// Its first port's address.
    pub fn lid(&self) -> Lid {
        self.engine.lid
    }

    /// Its memory.
    pub fn memory(&self) -> &M {
        &self.engine.memory
    }

    /// Its memory, to change.
    pub fn memory_mut(&mut self) -> &mut M {
        &mut self.engine.memory
    }

    /// Its wire.
    pub fn wire_mut(&mut self) -> &mut W {
        &mut self.engine.wire
    }
}

/// Regions, completion queues and shared receive queues.
impl<M: Memory, W: Wire> Device<M, W> {
    /// Registers a region and returns its key, which serves as both local and remote key.
    pub fn register(&mut self, region: Region) -> Result<u32, Error> {
        let engine = &mut self.engine;
        let writable = |right| region.access.allows(right);
        if (writable(Access::REMOTE_WRITE) || writable(Access::REMOTE_ATOMIC))
            && !writable(Access::LOCAL_WRITE)
        {
            return Err(engine.violate(Violation::RemoteWriteWithoutLocalWrite));
        }
        let pinned_bytes = region.length.next_multiple_of(engine.profile.page_bytes);
        let counters = &mut engine.counters;
        if pinned_bytes > engine.profile.max_registered_bytes - counters.registered_bytes
            || engine.regions.len() >= engine.profile.max_regions
        {
            return Err(Error::Exhausted);
        }
        counters.registrations += 1;
        counters.registered_bytes += pinned_bytes;
        counters.peak_registered_bytes =
            counters.peak_registered_bytes.max(counters.registered_bytes);
        Ok(engine.regions.insert(|_| region))
    }

    /// Ends a registration. Requests that still need it fail.
    pub fn deregister(&mut self, key: u32) -> Result<(), Error> {
        let length = find!(self, self.engine.regions.remove(key)).length;
        self.engine.counters.registered_bytes -=
            length.next_multiple_of(self.engine.profile.page_bytes);
        Ok(())
    }

    /// Creates a completion queue that holds exactly `depth` completions.
    pub fn create_cq(&mut self, depth: u32) -> Result<CqId, Error> {
        if depth > self.engine.profile.max_cq_depth {
            return Err(Error::TooLarge);
        }
        Ok(CqId(self.engine.cqs.insert(|_| CompletionQueue { depth, ..Default::default() })))
    }

    /// Changes a completion queue's depth, to no less than it now holds.
    pub fn resize_cq(&mut self, id: CqId, depth: u32) -> Result<(), Error> {
        let cq = find!(self, self.engine.cqs.get_mut(id.0));
        if depth > self.engine.profile.max_cq_depth || cq.entries.len() > depth as usize {
            return Err(Error::TooLarge);
        }
        cq.depth = depth;
        Ok(())
    }

    /// Destroys a completion queue that no queue pair uses.
    pub fn destroy_cq(&mut self, id: CqId) -> Result<(), Error> {
        if find!(self, self.engine.cqs.get(id.0)).users > 0 {
            return Err(self.engine.violate(Violation::StillInUse));
        }
        self.engine.cqs.remove(id.0);
        Ok(())
    }

    /// Asks for one [`Event::Completion`] at the next completion. Those already queued make none.
    pub fn arm_cq(&mut self, id: CqId, solicited_only: bool) -> Result<(), Error> {
        let cq = find!(self, self.engine.cqs.get_mut(id.0));
        cq.armed_for_solicited = true;
        cq.armed_for_any |= !solicited_only;
        Ok(())
    }

    /// Takes the oldest completion. A send's frees its slot and those of all before it.
    #[inline(always)]
    pub fn poll_cq(&mut self, id: CqId) -> Option<Completion> {
        let Some(cq) = self.engine.cqs.get_mut(id.0) else {
            self.engine.violate(Violation::UnknownHandle);
            return None;
        };
        let entry = cq.entries.pop_front()?;
        if let Some(freed) = entry.frees_up_to
            && let Some(qp) = self.qps.get_mut(entry.completion.qp.0)
        {
            qp.requester.freed = qp.requester.freed.max(freed);
        }
        Some(entry.completion)
    }

    /// How many completions wait to be polled.
    pub fn cq_len(&self, id: CqId) -> usize {
        self.engine.cqs.get(id.0).map_or(0, |cq| cq.entries.len())
    }

    /// Creates a shared receive queue that holds exactly `depth` receives.
    pub fn create_srq(&mut self, domain: u32, depth: u32, max_sges: u32) -> Result<SrqId, Error> {
        let profile = &self.engine.profile;
        if !profile.srq {
            return Err(Error::Unsupported);
        }
        if depth > profile.max_queue_depth || max_sges > profile.max_sges {
            return Err(Error::TooLarge);
        }
        let queue = ReceiveQueue::new(depth, max_sges);
        let srq = SharedQueue { queue, domain, limit: 0, starved: Vec::new(), users: 0 };
        Ok(SrqId(self.engine.srqs.insert(|_| srq)))
    }

    /// Asks for one [`Event::SrqLimitReached`] when a message leaves fewer than `limit` receives.
    pub fn arm_srq(&mut self, id: SrqId, limit: u32) -> Result<(), Error> {
        find!(self, self.engine.srqs.get_mut(id.0)).limit = limit;
        Ok(())
    }

    /// Destroys a shared receive queue that no queue pair uses.
    pub fn destroy_srq(&mut self, id: SrqId) -> Result<(), Error> {
        if find!(self, self.engine.srqs.get(id.0)).users > 0 {
            return Err(self.engine.violate(Violation::StillInUse));
        }
        self.engine.srqs.remove(id.0);
        Ok(())
    }

    /// Posts a receive to a shared queue.
    pub fn post_srq_receive(&mut self, srq: SrqId, id: u64, sges: &[Sge]) -> Result<(), Error> {
        let srq = find!(self, self.engine.srqs.get_mut(srq.0));
        if let Err(rule) = srq.queue.post(id, sges) {
            return Err(self.engine.violate(rule));
        }
        if !srq.starved.is_empty() {
            for starved in std::mem::take(&mut srq.starved) {
                if let Some(qp) = self.qps.get_mut(starved.0) {
                    qp.schedule(&mut self.engine);
                }
            }
        }
        Ok(())
    }
}

/// Queue pairs.
impl<M: Memory, W: Wire> Device<M, W> {
    /// Creates a queue pair in the reset state.
    pub fn create_qp(&mut self, spec: QpSpec) -> Result<QpId, Error> {
        let profile = &self.engine.profile;
        if spec.service == Service::Datagram && !profile.datagrams {
            return Err(Error::Unsupported);
        }
        if spec.send_depth.max(spec.receive_depth) > profile.max_queue_depth
            || spec.send_sges.max(spec.receive_sges) > profile.max_sges
            || spec.inline_bytes > profile.max_inline_bytes
        {
            return Err(Error::TooLarge);
        }
        if self.qps.len() >= profile.max_qps {
            return Err(Error::Exhausted);
        }
        find!(self, self.engine.cqs.get(spec.send_cq.0));
        find!(self, self.engine.cqs.get(spec.receive_cq.0));
        if let Some(srq) = spec.srq {
            find!(self, self.engine.srqs.get(srq.0));
        }
        self.count_users(&spec, |users| *users += 1);
        self.engine.counters.qps_created += 1;
        Ok(QpId(self.qps.insert(|number| Box::new(QueuePair::new(QpId(number), spec)))))
    }

    fn count_users(&mut self, spec: &QpSpec, change: impl Fn(&mut u32)) {
        for id in [spec.send_cq, spec.receive_cq] {
            if let Some(cq) = self.engine.cqs.get_mut(id.0) {
                change(&mut cq.users);
            }
        }
        if let Some(srq) = spec.srq.and_then(|id| self.engine.srqs.get_mut(id.0)) {
            change(&mut srq.users);
        }
    }

    /// Moves a queue pair to `state`. The reset and error states ignore the attributes.
    pub fn modify_qp(
        &mut self,
        id: QpId,
        state: QpState,
        attributes: &QpAttributes,
    ) -> Result<(), Error> {
        find!(self, self.qps.get_mut(id.0)).modify(&mut self.engine, state, attributes)
    }

    /// Takes a queue pair from the reset or init state to ready-to-send.
    pub fn connect_qp(&mut self, id: QpId, attributes: &QpAttributes) -> Result<(), Error> {
        [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend]
            .into_iter()
            .try_for_each(|state| self.modify_qp(id, state, attributes))
    }

    /// Fails a queue pair at once, as if its retries had run out. What has left may still arrive.
    pub fn break_qp(&mut self, id: QpId) -> Result<(), Error> {
        find!(self, self.qps.get_mut(id.0)).lose_path(&mut self.engine);
        Ok(())
    }

    /// A queue pair's state, if it exists.
    pub fn qp_state(&self, id: QpId) -> Option<QpState> {
        self.qps.get(id.0).map(|qp| qp.state)
    }

    /// Destroys a queue pair. Its outstanding requests never complete.
    pub fn destroy_qp(&mut self, id: QpId) -> Result<(), Error> {
        let mut qp = find!(self, self.qps.remove(id.0));
        qp.hang_up(&mut self.engine);
        qp.lose_completions(&mut self.engine);
        if self.engine.profile.purges_completions {
            qp.purge_completions(&mut self.engine);
        }
        self.count_users(&qp.spec, |users| *users -= 1);
        Ok(())
    }

    /// Posts a request to a send queue.
    pub fn post_send(&mut self, qp: QpId, request: &SendRequest) -> Result<(), Error> {
        find!(self, self.qps.get_mut(qp.0)).post_send(&mut self.engine, request)
    }

    /// Posts a receive to a queue pair's own queue.
    pub fn post_receive(&mut self, qp: QpId, id: u64, sges: &[Sge]) -> Result<(), Error> {
        find!(self, self.qps.get_mut(qp.0)).post_receive(&mut self.engine, id, sges)
    }
}
