//! All that the transport's lock guards. It hands work and completions to their endpoints.
//!
//! Whatever a call stirs up is only noted, and `run_pending` acts on it before the lock is let go.

mod completions;
mod endpoints;
mod events;
mod in_use;

use std::sync::atomic::{AtomicBool, Ordering::*};
use std::{hint::cold_path, mem, sync::Arc, sync::OnceLock, time::Duration};

use derive_where::derive_where;
use rustc_hash::FxHashMap;

use self::endpoints::Endpoints;
pub use self::{events::*, in_use::*};
use super::{endpoint::*, qp::eager_rdma::RingReader, qp::*, rail::*, wire::*, *};

pub struct DataPath<F: Fabric, C: Client> {
    /// Their queue pairs are destroyed before the rails' queues and buffers.
    endpoints: Endpoints<F, C>,
    /// Each with its rail. Progress polls the first `polled_cqs`.
    cqs: Vec<(usize, F::Cq)>,
    polled_cqs: usize,
    btl: Btl<F, C>,
    in_use: FramesInUse,
}

impl<F: Fabric, C: Client> DataPath<F, C> {
    pub fn new(btl: Btl<F, C>, readers: Arc<Readers>) -> Self {
        Self {
            endpoints: Endpoints::default(),
            cqs: Vec::new(),
            polled_cqs: 0,
            btl,
            in_use: FramesInUse::new(readers),
        }
    }

    /// Whatever is done to its rails must be followed by a call that runs what is pending.
    pub fn btl(&mut self) -> &mut Btl<F, C> {
        &mut self.btl
    }

    #[inline(always)]
    pub fn with_endpoint<T>(
        &mut self,
        id: impl Into<EndpointId>,
        action: impl FnOnce(&mut Endpoint<F, C>, &mut Btl<F, C>) -> T,
    ) -> T {
        let result = action(self.endpoints.get(id.into()), &mut self.btl);
        self.run_pending();
        result
    }

    pub fn with_rail<T>(&mut self, rail: usize, action: impl FnOnce(&mut Rail<F>) -> T) -> T {
        let result = action(&mut self.btl.rails()[rail]);
        self.run_pending();
        result
    }

    #[cold]
    pub fn fail_qp(&mut self, id: QpId, fault: Fault) {
        self.with_endpoint(id, |endpoint, btl| endpoint.fail_qp(btl, id, fault));
    }

    /// The first message that would have to wait is tried again after a poll, since what it lacks has
    /// often come back already.
    #[inline(always)]
    pub fn try_send(&mut self, to: EndpointId, tag: u8, parts: Parts<'_>, burst: u64) -> bool {
        for may_poll in [true, false] {
            if self.with_endpoint(to, |endpoint, btl| endpoint.try_send(btl, tag, parts, burst)) {
                return true;
            }
            cold_path();
            if !may_poll || !self.endpoints.get(to).is_open_with_no_backlog() {
                break;
            }
            self.poll_cqs();
        }
        false
    }

    /// Starts a put or a get if it can take the short path, and says whether it could.
    #[inline(always)]
    pub fn try_rma(
        &mut self,
        to: EndpointId,
        operation: &RmaOperation<F>,
        cookie: impl FnOnce() -> C::Cookie,
    ) -> bool {
        let Some(target) = self.endpoints.if_used(to).and_then(|it| it.target()) else {
            return false;
        };
        let Some(posted) = self.btl.start_in_slot(target, operation, cookie) else { return false };
        if let (Err(error), id) = (posted, target.id) {
            self.fail_qp(id, error.into());
        }
        true
    }

    /// Whatever is done to it must be followed by a call that runs what is pending.
    pub fn endpoint(&mut self, id: EndpointId) -> &mut Endpoint<F, C> {
        self.endpoints.get(id)
    }

    pub fn handle_of(&mut self, name: Name) -> Handle<F> {
        let id = self.endpoints.find_or_add(name);
        Arc::clone(self.endpoints.handle(id))
    }

    pub fn add_endpoint(&mut self, name: Name, entry: &ModexEntry) -> Result<Handle<F>> {
        pairing::pair((self.btl.name(), self.btl.modex_entry()), (name, entry))?;
        let handle = self.handle_of(name);
        if self.endpoints.if_used(handle.id).is_some() {
            self.with_endpoint(handle.id, |endpoint, btl| endpoint.break_outdated(btl, entry));
            self.with_endpoint(handle.id, |endpoint, btl| endpoint.add_again(btl, entry))?;
        }
        Ok(handle)
    }

    #[inline(always)]
    fn run_pending(&mut self) {
        if self.btl.has_pending() {
            while self.take_step().is_some() {}
        }
    }

    /// Serves a waiter, runs an endpoint or acts on a notice, if there is one. Waiters go first,
    /// since they have waited longest.
    #[inline(never)]
    fn take_step(&mut self) -> Option<()> {
        let Self { btl, endpoints, .. } = self;
        if let Some((id, resource)) = btl.rails().iter_mut().find_map(Rail::next_waiter) {
            endpoints.qp(id).into_iter().for_each(|qp| qp.stop_waiting(resource));
            endpoints.of(id).run(btl);
        } else if let Some(id) = btl.next_runnable() {
            endpoints.get(id).run(btl);
        } else {
            let mut rails = btl.rails().iter_mut().enumerate();
            let (rail, notice) = rails.find_map(|(rail, it)| Some((rail, it.next_notice()?)))?;
            self.act_on(rail, notice);
        }
        Some(())
    }

    fn act_on(&mut self, rail: usize, notice: Notice) {
        match notice {
            Notice::Broken(id) if self.endpoints.qp(id).is_some_and(|qp| qp.is_live()) => {
                self.drain(Some(rail));
                self.endpoints.of(id).on_broken(&mut self.btl, id);
            }
            Notice::Broken(_) => {}
            Notice::Lost(fault) => {
                for id in self.btl.rails()[rail].qps() {
                    self.endpoints.of(id).fail_qp(&mut self.btl, id, fault.clone());
                }
                self.btl.add_task(Task::RailLost(rail, fault));
            }
            Notice::Short => {
                while let Some(id) = self.btl.rails()[rail].unsignaled().pop() {
                    self.endpoints.qp(id).into_iter().for_each(|qp| qp.unlist(self.btl.rail(id)));
                }
            }
            Notice::Busy(id) => self.btl.add_task(Task::GrowReceives(id)),
            Notice::Empty(class) => self.btl.add_task(Task::Grow(rail, class)),
        }
    }

    #[inline(never)]
    fn release_held(&mut self) {
        while let Some(id) = self.btl.coalescer().next_holder() {
            self.endpoints.get(id).end_burst(&mut self.btl);
        }
        self.run_pending();
    }

    /// Asks for a completion for every request in flight, after which every pool is whole again.
    pub fn flush(&mut self) {
        self.resume_poll();
        self.btl.rails().iter_mut().for_each(|rail| rail.notify(Notice::Short));
        self.run_pending();
    }

    pub fn close(&mut self) {
        self.release_held();
        self.btl.close();
        self.endpoints.iter().for_each(|endpoint| endpoint.schedule(&mut self.btl));
        self.run_pending();
    }
}

/// For the helper thread.
impl<F: Fabric, C: Client> DataPath<F, C> {
    /// Handles all the completions that a rail has now, or that every rail has.
    pub fn serve(&mut self, rail: Option<usize>) {
        self.drain(rail);
        self.run_pending();
    }

    /// Moves on what is held or stalled, and says whether there is to be another tick. What arrives
    /// meanwhile waits for the application's next poll.
    pub fn tick(&mut self) -> bool {
        self.btl.coalescer().set_in_tick(true);
        self.resume_poll();
        self.btl.coalescer().set_in_tick(false);
        if self.btl.stalled() > 0 {
            while let Some(id) = self.btl.next_ticked() {
                self.endpoints.get(id).tick(&mut self.btl);
            }
            self.serve(None);
            // Records may bring credits.
            for id in self.btl.rings().open_ids() {
                self.with_endpoint(id, |endpoint, btl| endpoint.take_records(btl, id));
            }
        }
        self.btl.end_tick()
    }

    /// Tests the queue pairs that have been silent for `interval`.
    pub fn keep_alive(&mut self, interval: Duration) {
        self.drain(None);
        self.endpoints.iter().for_each(|it| it.keep_alive(&mut self.btl, interval, None));
        self.run_pending();
    }

    pub fn may_offer_ring(&mut self, id: QpId) -> bool {
        let (open, max_rings) = (self.btl.rings().open_ids(), self.btl.config().max_eager_rdma);
        let is_live = self.endpoints.qp(id).is_some_and(|qp| qp.is_live());
        is_live && open.len() < max_rings && !open.contains(&id) && !self.btl.is_closing()
    }

    /// Takes the buffer, unless the queue pair has closed meanwhile.
    pub fn offer_ring(&mut self, id: QpId, buffer: &mut Vec<F::Buffer>, has_checksum: bool) {
        let Some(qp) = self.endpoints.qp(id).filter(|qp| qp.is_live()) else { return };
        let count = qp.count().take().expect("a queue pair has one ring");
        let reader =
            RingReader::new(buffer.remove(0), self.btl.config().ring_bytes, has_checksum, count);
        qp.queue(Pending::Control(Control::RingOffer(reader.offer()), Purpose::None));
        let endpoint = Arc::clone(self.endpoints.handle(id.endpoint()));
        self.btl.rings().add(reader, id, endpoint);
        self.with_endpoint(id, |endpoint, btl| endpoint.schedule(btl));
    }

    /// Takes the buffers, unless the queue pair has closed meanwhile.
    pub fn grow_receives(&mut self, id: QpId, buffers: &mut Vec<F::Buffer>) {
        let whole = *self.btl.config().queue_of(id.role()).expect("it carries messages");
        let grow =
            |qp: &mut Qp<F>, rail: &mut Rail<F>| qp.grow_receives(rail, &whole, mem::take(buffers));
        self.with_endpoint(id, |endpoint, btl| endpoint.with_qp(btl, id, grow));
    }

    /// Gives up all that a lost rail has, for the caller to drop without the lock.
    pub fn take_rail(&mut self, rail: usize) -> (Vec<(usize, F::Cq)>, Rail<F>) {
        self.polled_cqs -= self.cqs[..self.polled_cqs].iter().filter(|it| it.0 == rail).count();
        (
            self.cqs.extract_if(.., |it| it.0 == rail).collect(),
            self.btl.rails()[rail].take_resources(),
        )
    }

    /// Gives up a queue pair that has stopped, unless a frame of its has yet to be read.
    pub fn remove_qp(&mut self, id: QpId) -> Option<(Qp<F>, Option<Ring<F>>)> {
        self.release_buffers();
        // Some drivers drop a destroyed queue pair's completions, and with them shared buffers.
        self.serve(Some(id.rail()));
        let qp = (!self.has_frame_of(id)).then(|| self.endpoint(id.endpoint()).remove_qp(id))??;
        self.btl.rail(id).remove_qp(qp.handle().number(), id);
        Some((qp, self.btl.rings().remove(id)))
    }
}

/// For the summary and the stall report.
impl<F: Fabric, C: Client> DataPath<F, C> {
    pub fn counters(&mut self) -> Counters {
        let mut counters = self.btl.counters().clone();
        for rail in self.btl.rails() {
            for id in rail.unsignaled().clone() {
                self.endpoints.qp(id).into_iter().for_each(|qp| qp.take_back_budget(rail));
            }
            counters += rail.counters();
        }
        self.run_pending();
        counters
    }

    pub fn has_unfinished_rma(&mut self) -> bool {
        self.btl.has_report()
            || self.endpoints.iter().any(|it| it.unfinished_rma(&mut self.btl) > 0)
    }

    /// One line for each endpoint in use and each of its queue pairs, for each rail, and for the rest.
    pub fn describe(&mut self) -> Vec<String> {
        let btl = &mut self.btl;
        let mut lines: Vec<_> = self.endpoints.iter().flat_map(|it| it.describe(btl)).collect();
        lines.extend(btl.describe_rails());
        let frames = btl.coalescer().holders() + usize::from(!self.in_use.is_empty());
        let (stalled, slots) = (btl.stalled(), btl.slots().taken());
        lines.push(format!("in all: {stalled} stalled, {frames} frames, {slots} slots"));
        lines
    }
}
