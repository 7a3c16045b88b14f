//! One peer: its queue pairs, the stream of its messages, and its puts, gets and atomics.
//!
//! An endpoint that cannot post says what it waits for, and is run again when that comes. This file
//! moves its data; `life` has its connections, its failure and its end.

mod coalescer;
mod context;
mod life;
mod qps;
mod rings;
mod rma;
mod routes;
mod slots;
mod stream;

use std::sync::{Arc, OnceLock};

pub use self::context::{Client, Context, Message, Outcome, Report, Task};
use self::life::Health;
use self::qps::{Qps, Wait};
pub use self::rings::Ring;
use self::rma::Rma;
pub use self::rma::{Action, RmaOperation};
use self::routes::{Route, Routes};
pub use self::slots::{MAX_SLOTS, Slots, Target};
use self::stream::Stream;
use super::config::EagerRdma;
use super::fabric::{Fabric, Host};
use super::fault::{Fault, Status};
use super::ids::{EndpointId, QpId};
use super::qp::{Blocked, FastPath, Payload, Place, Purpose, Qp, Role, SERVICE_DEPTH};
use super::rail::SendBuffer;
use super::wire::WireError;
use super::wire::frame::Control;
use super::wire::modex::Name;
use crate::lock::Lock;

/// What the layer above holds of an endpoint. It is all that a peer costs until it is used.
pub struct EndpointHandle<F: Fabric> {
    fast_path: OnceLock<Arc<Lock<FastPath<F>>>>,
    id: EndpointId,
    name: Name,
}

impl<F: Fabric> EndpointHandle<F> {
    pub(super) fn new(id: EndpointId, name: Name) -> Self {
        Self { fast_path: OnceLock::new(), id, name }
    }

    pub fn id(&self) -> EndpointId {
        self.id
    }

    pub fn name(&self) -> Name {
        self.name
    }

    #[inline(always)]
    pub(super) fn fast_path(&self) -> Option<&Arc<Lock<FastPath<F>>>> {
        self.fast_path.get()
    }
}

pub struct Endpoint<F: Fabric, C: Client> {
    /// While puts and gets can take the short path. It goes before the queue pair does.
    target: Option<Target<F>>,
    qps: Qps<F>,
    stream: Stream<F, C>,
    rma: Rma<F, C>,
    handle: Arc<EndpointHandle<F>>,
    /// Once its modex entry has been read, and while it is alive.
    routes: Option<Routes>,
    /// Whether work can be queued, with no need to read the modex entry first.
    is_resolved: bool,
    /// The roles in which it waits for a connection.
    wanted: Vec<Role>,
    is_runnable: bool,
    is_stalled: bool,

    health: Health,
    /// The lower half of its token, once known.
    incarnation: Option<u32>,
    /// How often it has started afresh.
    revivals: u32,
    /// Open MPI is done with it, so that losing it is no error.
    is_released: bool,
    was_ever_connected: bool,
    /// Whether closing has put ordering reads behind the last messages.
    has_last_reads: bool,
}

impl<F: Fabric, C: Client> Endpoint<F, C> {
    pub fn new(handle: Arc<EndpointHandle<F>>) -> Self {
        let fast_path = handle.fast_path.get_or_init(|| Arc::new(Lock::new(FastPath::new())));
        Self {
            target: None,
            qps: Qps::new(),
            stream: Stream::new(handle.id, Arc::clone(fast_path)),
            rma: Rma::new(),
            handle,
            routes: None,
            is_resolved: false,
            wanted: Vec::new(),
            is_runnable: false,
            is_stalled: false,
            health: Health::Alive,
            incarnation: None,
            revivals: 0,
            is_released: false,
            was_ever_connected: false,
            has_last_reads: false,
        }
    }

    pub fn handle(&self) -> &Arc<EndpointHandle<F>> {
        &self.handle
    }

    /// In any state.
    #[inline(always)]
    pub fn qp(&mut self, id: QpId) -> Option<&mut Qp<F>> {
        self.qps.get(id)
    }

    pub fn qps(&self) -> impl Iterator<Item = &Qp<F>> {
        self.qps.iter()
    }

    pub fn is_congested(&self) -> bool {
        self.stream.is_congested()
    }

    pub fn target(&self) -> Option<&Target<F>> {
        self.target.as_ref()
    }

    pub fn unfinished_rma(&self, context: &Context<F, C>) -> usize {
        self.rma.unfinished()
            + context.slots.qps().filter(|id| id.endpoint() == self.handle.id).count()
    }

    /// Whether work that was accepted has yet to be posted or to finish.
    pub fn has_work(&self, context: &Context<F, C>) -> bool {
        !self.stream.is_empty() || self.unfinished_rma(context) > 0
    }

    /// One line for the endpoint and one for each queue pair, if it is in use.
    pub fn describe(&self, context: &Context<F, C>) -> Vec<String> {
        let (messages, bytes) = self.stream.backlog();
        let line = format!(
            "rank {}: {messages} messages queued ({bytes} bytes), {} puts, gets and atomics \
             unfinished, {} connections wanted",
            self.handle.name.rank,
            self.unfinished_rma(context),
            self.wanted.len(),
        );
        let qps = self.qps.live().map(Qp::describe);
        self.is_in_use().then_some(line).into_iter().chain(qps).collect()
    }
}

/// Work from above.
impl<F: Fabric, C: Client> Endpoint<F, C> {
    /// Takes a message that need not wait. It is this one of its `burst`.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        context: &mut Context<F, C>,
        tag: u8,
        payload: Payload<'_, F::Buffer>,
        burst: u64,
    ) -> bool {
        // A frame that grows may need another queue's connection, and so the modex entry.
        let burst =
            if self.routes.is_some() || context.config.queues.len() == 1 { burst } else { 0 };
        let is_taken = self.health == Health::Alive
            && self.stream.try_send(&mut self.qps, context, tag, payload, burst);
        if !is_taken && !self.is_stalled {
            // A frame that was held may be blocked.
            self.schedule(context);
        }
        is_taken
    }

    pub fn take_buffer(
        &mut self,
        context: &mut Context<F, C>,
        bytes: usize,
    ) -> Option<SendBuffer<F::Buffer>> {
        self.stream.take_buffer(&mut self.qps, context, bytes)
    }

    /// Takes any message for an endpoint that is resolved. It comes back in a report.
    pub fn queue(&mut self, context: &mut Context<F, C>, tag: u8, message: C::Message) {
        if self.health != Health::Alive {
            return context.reports.push_back(Report::Sent(message, Outcome::Unreachable));
        }
        let is_first = self.stream.backlog().0 == 0;
        self.stream.push(&mut self.qps, context, tag, message);
        if is_first {
            self.run(context);
        }
        context.counters.queued_messages += u64::from(self.stream.backlog().0 > 0);
    }

    /// Sends the frame that is held, if there is one.
    pub fn release_held(&mut self, context: &mut Context<F, C>) {
        self.stream.release(&mut self.qps, context);
        if !self.stream.is_empty() {
            self.schedule(context);
        }
    }

    /// Starts an operation on an endpoint that is resolved. Its cookie comes back in a report.
    pub fn start_rma(
        &mut self,
        context: &mut Context<F, C>,
        operation: RmaOperation<F::Memory>,
        cookie: C::Cookie,
    ) {
        let action = operation.action;
        let is_atomic = matches!(action, Action::Atomic(_));
        if is_atomic && self.routes.as_ref().is_some_and(|routes| routes.for_atomics().is_none()) {
            self.fail(context, Fault::NoAtomicRoute, 0);
        }
        let Some(routes) = &self.routes else {
            return context.reports.push_back(Report::Rma(cookie, Outcome::Unreachable));
        };
        self.count_rma(context, action);
        if action.bytes() == 0 {
            return context.reports.push_back(Report::Rma(cookie, Outcome::Done));
        }
        let for_atomics = routes.for_atomics().filter(|_| is_atomic);
        self.rma.queue(for_atomics.map_or(routes.all(), std::slice::from_ref), operation, cookie);
        self.run(context);
        if self.target.is_none() && self.handle.name != context.name {
            self.target = self.find_target(context);
        }
    }

    /// Only with one route, and on a link whose completions prove that a write was placed.
    fn find_target(&mut self, context: &Context<F, C>) -> Option<Target<F>> {
        let &[Route { rail, remote, .. }] = self.routes.as_ref()?.all() else { return None };
        let qp = self.qps.open(Role::Rma { rail: rail as u8 }).ok()?;
        (!context.rails[rail].link().completes_locally()).then(|| Target {
            handle: qp.sender().handle().clone(),
            id: qp.id(),
            rail: rail as u8,
            remote: remote as u8,
            max_bytes: qp.max_request_bytes() as u32,
            inline_bytes: context.rails[rail].inline_bytes(),
        })
    }

    fn count_rma(&self, context: &mut Context<F, C>, action: Action) {
        let counters = &mut context.counters;
        *match action {
            Action::Put { .. } => &mut counters.puts,
            Action::Get { .. } => &mut counters.gets,
            _ if self.routes.as_ref().is_some_and(Routes::has_software_atomics) => {
                &mut counters.software_atomics
            }
            Action::Atomic(_) => &mut counters.device_atomics,
        } += 1;
        counters.loopback_operations += u64::from(self.handle.name == context.name);
    }
}

/// Completions from below.
impl<F: Fabric, C: Client> Endpoint<F, C> {
    /// Takes the completion of a request that had `unsignaled` ones before it.
    #[inline(always)]
    pub fn complete_send(
        &mut self,
        context: &mut Context<F, C>,
        (id, unsignaled): (QpId, u32),
        result: Result<u32, Status>,
    ) {
        let Some(qp) = self.qps.get_live(id) else { return };
        let rail = &mut context.rails[qp.rail()];
        if let Err(status) = result {
            return qp.fail(rail, status.into());
        }
        match qp.complete_send(rail, unsignaled) {
            Purpose::Stripe(key) => self.rma.finish_stripe(context, key, Outcome::Done),
            Purpose::Disconnect => self.close_qp(context, id),
            _ => {}
        }
        self.unblock(context);
    }

    pub fn complete_slot(
        &mut self,
        context: &mut Context<F, C>,
        (id, slot): (QpId, u32),
        result: Result<u32, Status>,
    ) {
        match result {
            Ok(_) => context.slots.complete(slot),
            Err(status) => self.fail_qp(context, id, status.into()),
        }
        self.unblock(context);
    }

    pub fn fail_qp(&mut self, context: &mut Context<F, C>, id: QpId, fault: Fault) {
        self.qps
            .get(id)
            .into_iter()
            .for_each(|qp| qp.fail(&mut context.rails[qp.rail()], fault.clone()));
    }

    /// Takes the completion of a receive, and says whether the queue pair was there to take it.
    #[inline(always)]
    pub fn complete_receive(
        &mut self,
        context: &mut Context<F, C>,
        (id, place): (QpId, Place),
        result: Result<u32, Status>,
    ) -> bool {
        let Some(qp) = self.qps.get_live(id) else { return false };
        let Context { rails, frames, config, rings, .. } = context;
        match qp.receive(&mut rails[qp.rail()], (place, result), rings.of(id), frames) {
            Ok(()) if qp.sends_received() > config.eager_rdma_threshold.max(1) => {}
            Ok(()) => self.note_early_frame(context, id),
            Err(control) => self.note_no_frame(context, (id, place), control),
        }
        self.unblock(context);
        true
    }

    #[cold]
    fn note_early_frame(&mut self, context: &mut Context<F, C>, id: QpId) {
        let (qp, config) = (self.qps.get(id).expect("it has just received"), &context.config);
        if (qp.role(), qp.sends_received()) == (Role::FIRST, config.eager_rdma_threshold.max(1))
            && (config.eager_rdma != EagerRdma::Off && self.handle.name != context.name)
        {
            context.tasks.push(Task::OfferRing(id));
        }
        self.open_qp(context, id);
    }

    #[inline(never)]
    fn note_no_frame(
        &mut self,
        context: &mut Context<F, C>,
        (id, place): (QpId, Place),
        control: Option<Control>,
    ) {
        // A closing connection may refuse the buffer, which must not undo the control message. What
        // that asks for is only queued, so the buffer is still back before any answer leaves: the
        // bound on the reserve counts on that.
        if let Some(control) = control {
            self.open_qp(context, id);
            self.take_control(context, id, control)
                .unwrap_or_else(|it| self.fail_qp(context, id, it));
        }
        let qp = self.qps.get(id).expect("it is not destroyed");
        qp.release(&mut context.rails[qp.rail()], place, false);
    }

    fn take_control(
        &mut self,
        context: &mut Context<F, C>,
        id: QpId,
        control: Control,
    ) -> Result<(), Fault> {
        let qp = self.qps.get(id).expect("it has just received");
        let rail = &mut context.rails[qp.rail()];
        match (control, qp.role()) {
            (Control::ReadyToReceive, _) => {}
            (Control::Credits { receives, ring_units }, Role::Messages { .. }) => {
                qp.sender_mut().add_credits(rail, (receives.into(), ring_units as usize))?;
            }
            (Control::RingOffer(offer), Role::FIRST) => {
                qp.accept_ring(rail, offer, context.config.eager_rdma)?;
            }
            (Control::Disconnect, Role::Messages { .. }) => {
                self.close_qp(context, id);
                self.on_departure(context);
            }
            (Control::Atomic(at, atomic), Role::Rma { .. }) => {
                if !context.modex_entry.software_atomics || qp.pending() > SERVICE_DEPTH {
                    return Err(WireError::Bad("atomic request").into());
                }
                context.counters.atomics_served += 1;
                let old = context.host.apply_atomic(qp.rail(), at, atomic);
                qp.queue_control(Control::AtomicReply(old));
                self.schedule(context);
            }
            (Control::AtomicReply(old), Role::Rma { .. }) => {
                self.rma.finish_atomic(context, qp, old)?;
            }
            _ => return Err(WireError::Bad("control frame").into()),
        }
        Ok(())
    }

    /// Does something to a live queue pair that may give it a control message to send.
    pub fn with_qp<T>(
        &mut self,
        context: &mut Context<F, C>,
        id: QpId,
        action: impl FnOnce(&mut Qp<F>, &mut Context<F, C>) -> T,
    ) -> Option<T> {
        let qp = self.qps.get_live(id)?;
        let result = action(qp, context);
        if qp.pending() > 0 {
            self.schedule(context);
        }
        Some(result)
    }

    /// Queues the records of a ring for the next poll.
    pub fn take_records(&mut self, context: &mut Context<F, C>, id: QpId) {
        let Some((qp, ring)) = self.qps.get_live(id).zip(context.rings.of(id)) else { return };
        while let Some(arrival) = qp.take_record(&mut context.rails[qp.rail()], ring) {
            context.frames.push_back(arrival);
        }
        self.unblock(context);
    }
}

/// Scheduling.
impl<F: Fabric, C: Client> Endpoint<F, C> {
    /// Has the endpoint run at the next chance.
    pub fn schedule(&mut self, context: &mut Context<F, C>) {
        if !std::mem::replace(&mut self.is_runnable, true) {
            context.runnable.push_back(self.handle.id);
        }
    }

    /// Something that it may have been waiting for has come.
    pub fn unblock(&mut self, context: &mut Context<F, C>) {
        if self.is_stalled || context.is_closing {
            self.schedule(context);
        }
    }

    /// Posts all that can be posted, and makes sure that what the rest waits for will come.
    pub fn run(&mut self, context: &mut Context<F, C>) {
        self.is_runnable = false;
        context.stalled -= usize::from(std::mem::take(&mut self.is_stalled));
        let mut pending = Ok(());
        for qp in self.qps.iter_mut().filter(|qp| qp.is_live()) {
            pending = pending.and(qp.post_pending(&mut context.rails[qp.rail()]));
        }
        self.stall_on(context, pending.map_err(Wait::from));
        let messages = self.stream.post_all(&mut self.qps, context);
        self.stall_on(context, messages);
        let mut index = 0;
        while let Some(routes) = self.routes.as_ref().filter(|_| self.rma.has_queued())
            && let Some(route) = routes.all().get(index)
        {
            let stripes = self.rma.post_queued((&mut self.qps, routes), context, route);
            self.stall_on(context, stripes);
            index += 1;
        }
        if !self.is_stalled && self.qps.live().any(|qp| qp.pending() > 0) {
            self.schedule(context);
        }
        if context.is_closing {
            self.continue_closing(context);
        }
    }

    fn stall_on(&mut self, context: &mut Context<F, C>, outcome: Result<(), Wait>) {
        let Err(wait) = outcome else { return };
        context.tasks.ask_for_tick();
        context.stalled += usize::from(!std::mem::replace(&mut self.is_stalled, true));
        match wait {
            Wait::Qp(Blocked::Completion) => {}
            Wait::Qp(Blocked::Credit) => context.counters.credit_stalls += 1,
            Wait::Connection(role) => self.want(context, role),
        }
    }
}
