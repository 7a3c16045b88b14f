//! All that the transport's lock guards. It hands work and completions to their endpoints.
//!
//! Whatever a call stirs up is only noted, and `settle` acts on it before the lock is let go.

mod endpoints;
mod loans;
mod poll;

use std::sync::Arc;
use std::time::Duration;

use self::endpoints::Endpoints;
use self::loans::Loans;
pub use self::loans::Readers;
pub use self::poll::{Cursor, Event, Frame};
use super::counters::Counters;
use super::endpoint::{
    Client, Context, Endpoint, EndpointHandle, Report, Ring, Slots, Target, Task,
};
use super::fabric::{Fabric, QueuePair};
use super::fault::{Fault, Loss};
use super::ids::{EndpointId, QpId};
use super::pairing;
use super::qp::Qp;
use super::qp::eager_rdma::RingReader;
use super::rail::{Notice, Rail, Slab};
use super::wire::frame::Control;
use super::wire::modex::{ModexEntry, Name};

pub struct DataPath<F: Fabric, C: Client> {
    /// Their queue pairs are destroyed before the rails' queues and buffers.
    endpoints: Endpoints<F, C>,
    /// Each with its rail.
    cqs: Vec<(usize, F::Cq)>,
    context: Context<F, C>,
    loans: Loans,
}

impl<F: Fabric, C: Client> DataPath<F, C> {
    pub fn new(context: Context<F, C>) -> Self {
        Self { endpoints: Endpoints::new(), cqs: Vec::new(), context, loans: Loans::new() }
    }

    pub fn readers(&self) -> Arc<Readers> {
        self.loans.readers()
    }

    pub fn context(&mut self) -> &mut Context<F, C> {
        &mut self.context
    }

    #[inline(always)]
    pub fn with_endpoint<T>(
        &mut self,
        id: EndpointId,
        action: impl FnOnce(&mut Endpoint<F, C>, &mut Context<F, C>) -> T,
    ) -> T {
        let result = action(self.endpoints.get_or_create(id), &mut self.context);
        self.settle();
        result
    }

    pub fn with_rail<T>(&mut self, rail: usize, action: impl FnOnce(&mut Rail<F>) -> T) -> T {
        let result = action(&mut self.context.rails[rail]);
        self.settle();
        result
    }

    pub fn add_cq(&mut self, rail: usize, cq: F::Cq) {
        self.cqs.push((rail, cq));
    }

    /// Only if the queue pair is live.
    pub fn with_qp(&mut self, id: QpId, action: impl FnOnce(&mut Qp<F>, &mut Context<F, C>)) {
        self.with_endpoint(id.endpoint(), |endpoint, context| {
            endpoint.with_qp(context, id, action)
        });
    }

    /// If a peer's puts and gets can take the short path.
    #[inline(always)]
    pub fn slots_for(&mut self, to: EndpointId) -> Option<(&mut Slots<C::Cookie>, &Target<F>)> {
        Some((&mut self.context.slots, self.endpoints.get(to)?.target()?))
    }

    /// Only an endpoint that has been used.
    pub fn find(&mut self, name: Name) -> Option<&mut Endpoint<F, C>> {
        self.endpoints.get(self.endpoints.find(name)?)
    }

    #[inline(always)]
    pub fn is_resolved(&mut self, id: EndpointId) -> bool {
        self.endpoints.get(id).is_some_and(|endpoint| endpoint.is_resolved())
    }

    #[cold]
    pub fn resolve(&mut self, id: EndpointId, entry: Result<ModexEntry, Fault>) {
        // No settling: work must be queued before anything can undo this.
        self.endpoints.get_or_create(id).resolve(&mut self.context, entry);
    }

    pub fn handle_of(&mut self, name: Name) -> Arc<EndpointHandle<F>> {
        Arc::clone(self.endpoints.find_or_add(name))
    }

    pub fn add_endpoint(
        &mut self,
        name: Name,
        entry: &ModexEntry,
    ) -> Result<Arc<EndpointHandle<F>>, Fault> {
        pairing::pair((self.context.name, &self.context.modex_entry), (name, entry))?;
        let handle = self.handle_of(name);
        if self.endpoints.get(handle.id()).is_some() {
            self.with_endpoint(handle.id(), |it, context| it.break_outdated(context, entry));
            self.with_endpoint(handle.id(), |it, context| it.add_again(context, entry))?;
        }
        Ok(handle)
    }

    #[inline(always)]
    fn settle(&mut self) {
        let Context { runnable, rails, .. } = &self.context;
        if !runnable.is_empty() || rails.iter().any(Rail::needs_attention) {
            while self.take_step() {}
        }
    }

    /// Serves a waiter, runs an endpoint or acts on a notice, and says whether there was one.
    /// Waiters go first, since they have waited longest.
    #[inline(never)]
    fn take_step(&mut self) -> bool {
        let context = &mut self.context;
        if let Some((id, resource)) = context.rails.iter_mut().find_map(Rail::next_waiter) {
            let endpoint = &mut self.endpoints[id.endpoint()];
            endpoint.qp(id).into_iter().for_each(|qp| qp.sender_mut().stop_waiting(resource));
            endpoint.run(context);
        } else if let Some(id) = context.runnable.pop_front() {
            self.endpoints[id].run(context);
        } else {
            let mut rails = context.rails.iter_mut().enumerate();
            let notice = rails.find_map(|(index, rail)| Some((index, rail.next_notice()?)));
            let Some((rail, notice)) = notice else { return false };
            self.act_on(rail, notice);
        }
        true
    }

    fn act_on(&mut self, rail: usize, notice: Notice) {
        match notice {
            Notice::Broken(id) => {
                if self.qp(id).is_some_and(|qp| qp.is_live()) {
                    self.drain(rail);
                    self.endpoints[id.endpoint()].on_broken(&mut self.context, id);
                }
            }
            Notice::Lost(fault) => {
                for id in self.context.rails[rail].qps() {
                    let qp = self.endpoints[id.endpoint()].qp(id).expect("the rail has it");
                    qp.fail(&mut self.context.rails[rail], fault.clone());
                }
                self.context.tasks.push(Task::RailLost(rail, fault));
            }
            Notice::Short => self.signal_all(rail),
            Notice::Empty(class) => self.context.tasks.push(Task::Grow { rail, class }),
        }
    }

    #[inline(always)]
    fn qp(&mut self, id: QpId) -> Option<&mut Qp<F>> {
        self.endpoints.get(id.endpoint())?.qp(id)
    }

    /// Has every unsignaled request on a rail get a completion.
    fn signal_all(&mut self, rail: usize) {
        let rail = &mut self.context.rails[rail];
        while let Some(id) = rail.next_unsignaled() {
            self.endpoints[id.endpoint()].qp(id).into_iter().for_each(|qp| {
                qp.sender_mut().unlist(rail);
            });
        }
    }

    fn drain_all(&mut self) {
        (0..self.context.rails.len()).for_each(|rail| self.drain(rail));
    }

    #[inline(never)]
    fn release_held(&mut self) {
        while let Some(id) = self.context.coalescer.next_holder() {
            self.endpoints[id].release_held(&mut self.context);
        }
        self.settle();
    }

    /// Asks for a completion for every request in flight, after which every pool is whole again.
    pub fn flush(&mut self) {
        self.take_back_loans();
        self.release_held();
        (0..self.context.rails.len()).for_each(|rail| self.signal_all(rail));
        self.settle();
    }

    pub fn close(&mut self) {
        self.release_held();
        let context = &mut self.context;
        context.is_closing = true;
        context.losses.extend(context.reports.iter().filter_map(|report| match report {
            Report::Failure(it) if it.may_lack_messages => {
                Some(Loss { peer: it.peer, fault: it.fault.clone() })
            }
            _ => None,
        }));
        context.tasks.push(Task::Close);
        self.endpoints.iter_mut().for_each(|endpoint| endpoint.schedule(context));
        self.settle();
    }
}

/// For the helper thread.
impl<F: Fabric, C: Client> DataPath<F, C> {
    /// Handles all the completions that a rail has now.
    pub fn serve_rail(&mut self, rail: usize) {
        self.drain(rail);
        self.settle();
    }

    /// Moves on what is held or stalled, and says whether there is to be another tick. What arrives
    /// meanwhile waits for the application's next poll.
    pub fn tick(&mut self) -> bool {
        self.take_back_loans();
        self.context.coalescer.is_in_tick = true;
        self.release_held();
        self.context.coalescer.is_in_tick = false;
        if self.context.stalled > 0 {
            self.drain_all();
            self.take_all_records();
            self.settle();
        }
        let messages_sent = self.context.messages_sent();
        let Context { tasks, stalled, coalescer, .. } = &mut self.context;
        let goes_on = tasks.end_tick(*stalled > 0);
        if !goes_on {
            coalescer.judge_wake(messages_sent);
        }
        goes_on
    }

    /// Tests the queue pairs that have been silent for `interval`.
    pub fn keep_alive(&mut self, interval: Duration) {
        self.drain_all();
        self.endpoints.iter_mut().for_each(|it| it.keep_alive(&mut self.context, interval));
        self.settle();
    }

    /// Whether a queue pair may be offered a ring.
    pub fn has_room_for_ring(&mut self, id: QpId) -> bool {
        let Context { config, is_closing, rings, .. } = &self.context;
        let open = rings.open_ids();
        (open.len() < config.max_eager_rdma && !open.contains(&id) && !is_closing)
            && self.qp(id).is_some_and(|qp| qp.is_live())
    }

    pub fn offer_ring(&mut self, id: QpId, mut slab: Slab<F::Buffer>, has_checksum: bool) {
        let endpoint = Arc::clone(self.endpoints[id.endpoint()].handle());
        self.with_qp(id, |qp, Context { config, rings, .. }| {
            let (buffer, sequence) = (slab.buffers.remove(0), qp.sends_received() as u16);
            let reader = RingReader::new(buffer, config.ring_bytes, has_checksum, sequence);
            qp.queue_control(Control::RingOffer(reader.offer()));
            rings.hot.push(Box::new(Ring {
                reader,
                qp: id,
                endpoint,
                empty_polls: 0,
                _charge: slab.charge,
            }));
        });
    }

    /// Gives up a queue pair that has stopped, unless a frame of its has yet to be read.
    pub fn remove_qp(&mut self, id: QpId, rail: usize) -> Option<(Qp<F>, Option<Ring<F>>)> {
        self.take_back_loans();
        // Some drivers drop a destroyed queue pair's completions, and with them shared buffers.
        self.serve_rail(rail);
        if self.has_frame_of(id) {
            return None;
        }
        let qp = self.endpoints[id.endpoint()].remove_qp(id)?;
        self.context.rails[rail].remove_qp(qp.sender().handle().number(), id);
        Some((qp, self.context.rings.remove(id).map(|ring| *ring)))
    }
}

/// For the summary, the stall report and tests.
impl<F: Fabric, C: Client> DataPath<F, C> {
    pub fn counters(&mut self) -> Counters {
        let mut counters = self.context.counters.clone();
        self.context.slots.add_counts(&mut counters);
        for rail in &mut self.context.rails {
            counters += rail.counters();
            for &id in rail.unsignaled() {
                let qp = self.endpoints[id.endpoint()].qp(id);
                qp.inspect(|qp| qp.sender().add_counts(&mut counters));
            }
        }
        counters
    }

    pub fn has_unfinished_rma(&self) -> bool {
        let Context { slots, reports, .. } = &self.context;
        let is_unreported = slots.has_finished() || !reports.is_empty();
        is_unreported || self.endpoints.iter().any(|it| it.unfinished_rma(&self.context) > 0)
    }

    pub fn describe_endpoints(&self) -> Vec<String> {
        self.endpoints.iter().flat_map(|it| it.describe(&self.context)).collect()
    }

    /// What is not back where it started. Empty once all is flushed, completed and read.
    pub fn leftovers(&mut self) -> Vec<String> {
        let qps = || self.endpoints.iter().flat_map(Endpoint::qps);
        let own = [
            (
                self.endpoints.iter().filter(|it| it.is_busy(&self.context)).count(),
                "busy endpoints",
            ),
            (usize::from(!self.loans.is_empty()), "or more frames on loan"),
            (self.context.slots.taken(), "slots"),
            (self.context.stalled, "stalled endpoints"),
            (qps().filter(|qp| !qp.is_live()).count(), "closed queue pairs"),
        ];
        (own.into_iter())
            .chain(self.context.rails.iter().flat_map(Rail::leftovers))
            .chain(qps().filter(|qp| qp.is_live()).flat_map(Qp::leftovers))
            .filter(|&(count, _)| count > 0)
            .map(|(count, what)| format!("{count} {what}"))
            .collect()
    }
}
