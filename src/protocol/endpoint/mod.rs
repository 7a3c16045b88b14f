//! One peer: its queue pairs, the stream of its messages, and its puts, gets and atomics.
//!
//! An endpoint that cannot post says what it waits for, and is run again when that comes. `stream`
//! takes its messages from above, and `completions` their outcomes from below.

mod btl;
mod closing;
mod completions;
mod connecting;
mod eviction;
mod pieces;
mod qps;
mod recovery;
mod rma;
mod routes;
mod stream;

use std::sync::{Arc, OnceLock};
use std::{array, collections::VecDeque, mem, ops::Range, time::Duration};

use derive_where::derive_where;
use slab::Slab;

pub use self::{btl::*, connecting::Needs, connecting::Want, rma::*, routes::*};
use self::{pieces::Pieces, qps::Qps, recovery::*, stream::Stream};
use super::{pairing::Pair, qp::eager_rdma::RingReader, qp::*, rail::Rail, wire::*, *};
use crate::lock::Lock;

/// What the layer above holds of an endpoint. It is all that a peer costs until it is used.
pub struct EndpointHandle<F: Fabric> {
    pub(super) fast_path: OnceLock<Arc<Lock<FastPath<F>>>>,
    pub id: EndpointId,
    pub name: Name,
}

pub type Handle<F> = Arc<EndpointHandle<F>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Health {
    #[default]
    Alive,
    /// It has finalized. It may come back with a new token, as MPI Sessions allows.
    Departed,
    Failed,
}

#[derive_where(Default)]
pub struct Endpoint<F: Fabric, C: Client> {
    /// While puts and gets can take the short path. It goes before the queue pair does.
    target: Option<Target<F>>,
    qps: Qps<F>,
    stream: Stream<F, C>,
    rma: Rma<F, C>,
    predecessors: Vec<Predecessor>,
    id: EndpointId,
    name: Name,
    /// Once its modex entry has been read, and while it is alive.
    routes: Option<Routes>,
    /// Whether work can be queued, with no need to read the modex entry first.
    is_resolved: bool,
    /// The roles in which it waits for a connection.
    wanted: Vec<Role>,
    scheduled: Scheduled,
    /// Whether the layer above has yet to answer a report of its recovery.
    is_reported: bool,
    failbacks: u8,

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
    has_said_disconnect: bool,
}

impl<F: Fabric, C: Client> Endpoint<F, C> {
    #[cold]
    pub fn new(handle: &EndpointHandle<F>) -> Box<Self> {
        let endpoint = Box::new(Self { id: handle.id, name: handle.name, ..Self::default() });
        handle.fast_path.get_or_init(|| endpoint.stream.share_fast_path());
        endpoint
    }

    /// In any state.
    pub fn qp(&mut self, id: QpId) -> Option<&mut Qp<F>> {
        self.qps.get(id)
    }

    pub fn target(&mut self) -> Option<&mut Target<F>> {
        self.target.as_mut()
    }

    pub fn unfinished_rma(&self, btl: &mut Btl<F, C>) -> usize {
        self.rma.unfinished()
            + btl.slots().in_flight().filter(|id| id.endpoint() == self.id).count()
    }

    /// Whether work that was accepted has yet to be posted or to finish.
    fn has_work(&self, btl: &mut Btl<F, C>) -> bool {
        self.stream.has_unposted() || self.unfinished_rma(btl) > 0
    }

    /// One line for the endpoint and one for each queue pair, if it is in use.
    pub fn describe(&self, btl: &mut Btl<F, C>) -> Vec<String> {
        let (rank, wanted, bytes) =
            (self.name.rank, self.wanted.len(), self.stream.backlog_bytes());
        let stream = format!("{} messages queued ({bytes} bytes)", self.stream.queued_messages());
        let rma = format!("{} puts, gets and atomics unfinished", self.unfinished_rma(btl));
        let line = format!("rank {rank}: {stream}, {rma}, {wanted} connections wanted");
        let qps = self.qps.iter().map(Qp::describe);
        self.is_in_use().then_some(line).into_iter().chain(qps).collect()
    }

    /// Starts an operation on an endpoint that is resolved. Its cookie comes back in a report.
    pub fn rma(&mut self, btl: &mut Btl<F, C>, operation: RmaOperation<F>, cookie: C::Cookie) {
        let is_atomic = matches!(operation.action, Action::Atomic(_));
        if is_atomic && self.routes.as_ref().is_some_and(|routes| routes.atomic.is_none()) {
            self.fail(btl, Fault::NoAtomicRoute, 0);
        }
        let Some(Routes { all, atomic, software_atomics, .. }) = &self.routes else {
            return btl.report(Report::Rma(cookie, Outcome::Unreachable));
        };
        let is_loopback = self.name == btl.name();
        let counters = btl.counters();
        *match operation.action {
            Action::Put { .. } => &mut counters.puts,
            Action::Get { .. } => &mut counters.gets,
            Action::Atomic(_) if *software_atomics => &mut counters.software_atomics,
            Action::Atomic(_) => &mut counters.device_atomics,
        } += 1;
        counters.loopback_operations += u64::from(is_loopback);
        if operation.action.bytes() == 0 {
            return btl.report(Report::Rma(cookie, Outcome::Done));
        }
        let homes = atomic.filter(|_| is_atomic).map_or(0..all.len(), |index| index..index + 1);
        self.rma.queue(homes.clone(), operation, cookie);
        self.post_rma(btl, homes);
        if self.target.is_none() && !is_loopback {
            self.target = self.find_target();
        }
    }

    /// Only with one route, and on a link whose completions prove that a write was placed.
    fn find_target(&mut self) -> Option<Target<F>> {
        let routes = self.routes.as_ref()?;
        let [Route { remote, .. }] = routes.all[..] else { return None };
        let qp = self.qps.open(Role::Rma { route: 0 }).ok()?;
        let (handle, id, params) = (qp.handle().clone(), qp.id(), *qp.params());
        let (rail, first_slot) = (id.rail(), WorkId::Slot { qp: id, slot: 0 }.encode());
        let target = Target { handle, id, rail, first_slot, remote, params, uses: 0 };
        (!params.link.completes_locally() && qp.eviction().is_none()).then_some(target)
    }

    /// Has the endpoint run at the next chance.
    pub fn schedule(&mut self, btl: &mut Btl<F, C>) {
        btl.schedule(self.id, &mut self.scheduled);
    }

    /// Something that it may have been waiting for has come.
    pub fn unblock(&mut self, btl: &mut Btl<F, C>) {
        if self.scheduled.is_stalled() || btl.is_closing() {
            self.schedule(btl);
        }
    }

    /// Posts all that can be posted, and makes sure that what the rest waits for will come.
    pub fn run(&mut self, btl: &mut Btl<F, C>) {
        btl.start_run(&mut self.scheduled);
        let pending = self.qps.live().map(|qp| qp.post_pending(btl.rail(qp.id())));
        let pending = pending.fold(Ok(()), Result::and);
        self.stall_on(btl, pending);
        let messages = self.post_messages(btl);
        self.stall_on(btl, messages);
        self.post_rma(btl, 0..self.routes.as_ref().map_or(0, |routes| routes.all.len()));
        let evictions = self.continue_evicting(btl);
        self.stall_on(btl, evictions);
        if !self.scheduled.is_stalled() && self.qps.live().any(|qp| qp.pending() > 0) {
            self.schedule(btl);
        }
        if btl.is_closing() {
            self.continue_closing(btl);
            // A slot's completion does not run its endpoint.
            if self.unfinished_rma(btl) > 0 {
                self.stall_on(btl, Err(Wait::Tick));
            }
        }
    }

    fn post_rma(&mut self, btl: &mut Btl<F, C>, homes: Range<usize>) {
        for home in homes {
            let routes = self.routes.as_ref().expect("only a failure takes them");
            let stripes = self.rma.post(btl, &mut self.qps, (routes, home));
            self.stall_on(btl, stripes);
        }
    }

    fn stall_on(&mut self, btl: &mut Btl<F, C>, outcome: Posted) {
        let Err(wait) = outcome else { return };
        btl.stall(self.id, &mut self.scheduled, wait);
        if let Wait::Connection(role) = wait {
            self.want(btl, role);
        }
    }

    pub fn tick(&mut self, btl: &mut Btl<F, C>) {
        self.scheduled.note_tick();
        self.qps.live().for_each(Qp::note_tick);
        self.schedule(btl);
    }
}
