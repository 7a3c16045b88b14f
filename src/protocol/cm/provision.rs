//! Getting queues and registered memory from the device, as they are first needed. The lock is
//! taken only to hand them over.

use std::sync::Arc;

use crate::lock::Lock;
use crate::protocol::config::Sharing;
use crate::protocol::data_path::DataPath;
use crate::protocol::endpoint::{Client, Report};
use crate::protocol::fabric::{Access, Buffer, CqKind, Fabric, QpSpec, QueuePair, Receives};
use crate::protocol::fault::Fault;
use crate::protocol::ids::QpId;
use crate::protocol::plan::{self, Plan};
use crate::protocol::qp::{self, Role, SERVICE_DEPTH, Unconnected, eager_rdma, update_reserve};
use crate::protocol::rail::{CLASSES, Pinned, Slab};
use crate::protocol::wire::frame::{self, CACHE_LINE_BYTES, CONTROL_BYTES};
use crate::protocol::wire::handshake::QpInfo;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    /// Nothing works without it.
    Essential,
    /// It only adds speed, and so stays within the plan.
    Optional,
}

/// What a queue pair's receives take of its rail.
#[derive(Clone, Copy)]
pub enum Claim {
    Srq { queue: usize },
    Own { buffers: usize, cq: CqKind },
}

/// What is left of a rail for queue pairs to claim.
struct Vacancies {
    /// The entries of each completion queue that exists, and those that no receive has claimed. So
    /// none can overrun.
    cqes: Vec<(usize, usize)>,
    srq_users: Vec<usize>,
}

/// A queue pair that has just been made.
pub struct Made<F: Fabric> {
    pub connection: F::Connection,
    pub qp: Unconnected<F>,
    pub info: QpInfo,
    pub claim: Claim,
}

pub struct Provisioner<F: Fabric, C: Client> {
    /// Its queues and buffers go before the fabric does.
    data: Arc<Lock<DataPath<F, C>>>,
    fabric: F,
    plan: Plan,
    pinned: Arc<Pinned>,
    rails: Vec<Vacancies>,
}

impl<F: Fabric, C: Client> Provisioner<F, C> {
    /// Sets up the first rail.
    pub fn new(
        fabric: F,
        plan: &Plan,
        data: &Arc<Lock<DataPath<F, C>>>,
        pinned: &Arc<Pinned>,
    ) -> Result<Self, Fault> {
        let queues = &plan.config.queues;
        let vacancies = |_| Vacancies { cqes: Vec::new(), srq_users: vec![0; queues.len()] };
        let rails = fabric.rails().iter().map(vacancies).collect();
        let (data, pinned) = (Arc::clone(data), Arc::clone(pinned));
        let mut provisioner = Self { data, fabric, plan: plan.clone(), pinned, rails };
        provisioner.set_up_rail(0)?;
        for queue in (0..queues.len()).filter(|&queue| queues[queue].shared_depth() > 0) {
            provisioner.stock_srq(0, queue)?;
        }
        Ok(provisioner)
    }

    pub fn fabric(&mut self) -> &mut F {
        &mut self.fabric
    }

    fn allocate(
        &mut self,
        rail: usize,
        (count, bytes): (usize, usize),
        access: Access,
        need: Need,
    ) -> Result<Slab<F::Buffer>, Fault> {
        let slab_bytes = (count * bytes).next_multiple_of(self.plan.page_bytes);
        let need_bytes = self.pinned.bytes() + slab_bytes;
        if let Some(limit_bytes) = self.plan.pool_limit_bytes
            && need == Need::Optional
            && need_bytes > limit_bytes
        {
            return Err(Fault::Memlock { need_bytes, limit_bytes });
        }
        let buffers = self.fabric.allocate(rail, count, bytes, access).map_err(|error| {
            self.ask_for_memory();
            let need_bytes = need_bytes + self.plan.overhead_bytes;
            match self.plan.config.memlock_bytes {
                Some(limit_bytes) if need_bytes > limit_bytes => {
                    Fault::Memlock { need_bytes, limit_bytes }
                }
                _ => error.into(),
            }
        })?;
        Ok(Slab { buffers, charge: self.pinned.charge(slab_bytes) })
    }

    fn ask_for_memory(&self) {
        let mut data = self.data.lock();
        let reports = &mut data.context().reports;
        if !matches!(reports.back(), Some(Report::MemoryWanted)) {
            reports.push_back(Report::MemoryWanted);
        }
    }

    /// Every class gets a slab now, so that whoever later waits for one is owed a completion.
    fn set_up_rail(&mut self, rail: usize) -> Result<(), Fault> {
        self.data.lock().with_rail(rail, |rail| rail.check_not_lost())?;
        if !self.rails[rail].cqes.is_empty() {
            return Ok(());
        }
        for class in 0..CLASSES {
            if !self.data.lock().with_rail(rail, |rail| rail.free_lists().has_slab(class)) {
                self.add_send_buffers(rail, class, Need::Essential)?;
            }
        }
        let scratch =
            self.allocate(rail, (1, CACHE_LINE_BYTES), Access::Remote, Need::Essential)?;
        let config = &self.plan.config;
        let srq_entries: usize = config.queues.iter().map(|queue| queue.shared_depth()).sum();
        self.create_cq(
            rail,
            CqKind::Main,
            self.plan.completions,
            config.send_cqes + self.plan.slots + srq_entries,
        )?;
        self.data.lock().with_rail(rail, |rail| rail.set_scratch(scratch));
        Ok(())
    }

    fn create_cq(
        &mut self,
        rail: usize,
        kind: CqKind,
        entries: usize,
        taken_entries: usize,
    ) -> Result<(), Fault> {
        let cq = self.fabric.create_cq(rail, kind, entries)?;
        self.rails[rail].cqes.push((entries, entries.saturating_sub(taken_entries)));
        self.data.lock().add_cq(rail, cq);
        Ok(())
    }

    fn add_send_buffers(&mut self, rail: usize, class: usize, need: Need) -> Result<(), Fault> {
        let shape = self.data.lock().with_rail(rail, |rail| rail.free_lists().next_slab(class));
        let slab = self.allocate(rail, shape, Access::Local, need)?;
        self.data.lock().with_rail(rail, |rail| rail.free_lists().add_slab(class, slab));
        Ok(())
    }

    pub fn grow_free_list(&mut self, rail: usize, class: usize) -> Result<(), Fault> {
        self.add_send_buffers(rail, class, Need::Optional)
    }

    pub fn allocate_ring(&mut self, rail: usize) -> Result<Slab<F::Buffer>, Fault> {
        let bytes = eager_rdma::buffer_bytes(self.plan.config.ring_bytes);
        self.allocate(rail, (1, bytes), Access::Remote, Need::Optional)
    }

    /// Creates a shared queue if need be, and gives it the buffers for one more user.
    fn stock_srq(&mut self, rail: usize, queue: usize) -> Result<F::Srq, Fault> {
        let spec = self.plan.config.queues[queue];
        let known = self.data.lock().with_rail(rail, |rail| rail.srq(queue));
        let (srq, stock) = match known {
            Some(known) => known,
            None => (self.fabric.create_srq(rail, spec.depth)?, 0),
        };
        let users = self.rails[rail].srq_users[queue] + 1;
        let count = plan::shared_buffers(&spec, users).saturating_sub(stock);
        let need = if stock == 0 { Need::Essential } else { Need::Optional };
        let shape = (count, frame::buffer_bytes(spec.message_bytes));
        match (count > 0).then(|| self.allocate(rail, shape, Access::Local, need)) {
            Some(Ok(slab)) => self.data.lock().with_rail(rail, |rail| {
                rail.grow_srq(queue, srq.clone(), slab, spec.refill_batch);
                rail.check_not_lost()
            })?,
            Some(Err(fault)) if need == Need::Essential => return Err(fault),
            _ => {}
        }
        Ok(srq)
    }

    /// An RMA queue pair gets receives only if it `has_receives`.
    pub fn create_qp(
        &mut self,
        id: QpId,
        (rail, role): (usize, Role),
        has_receives: bool,
    ) -> Result<Made<F>, Fault> {
        let made = self.try_create_qp(id, rail, role, has_receives);
        match made {
            // Drivers pin their queues too, so cached registrations may be in the way of any step.
            Err(Fault::Device(_)) => self.ask_for_memory(),
            Err(_) => {}
            Ok(Made { claim, .. }) => {
                match claim {
                    Claim::Srq { queue } => self.rails[rail].srq_users[queue] += 1,
                    Claim::Own { buffers, cq } => self.rails[rail].cqes[cq as usize].1 -= buffers,
                }
                self.data.lock().context().counters.open_queue_pairs += 1;
            }
        }
        made
    }

    /// A queue pair has been destroyed.
    pub fn give_back(&mut self, rail: usize, claim: Claim) {
        match claim {
            Claim::Srq { queue } => self.rails[rail].srq_users[queue] -= 1,
            Claim::Own { buffers, cq } => self.rails[rail].cqes[cq as usize].1 += buffers,
        }
        self.data.lock().context().counters.open_queue_pairs -= 1;
    }

    fn try_create_qp(
        &mut self,
        id: QpId,
        rail: usize,
        role: Role,
        has_receives: bool,
    ) -> Result<Made<F>, Fault> {
        self.set_up_rail(rail)?;
        let (claim, payload_bytes) = self.claim_of(role, has_receives);
        let srq;
        let receives = match claim {
            Claim::Srq { queue } => {
                srq = self.stock_srq(rail, queue)?;
                Receives::Shared(&srq)
            }
            Claim::Own { buffers, cq } => {
                if self.rails[rail].cqes.len() == cq as usize {
                    self.create_cq(rail, cq, self.plan.service_completions, 0)?;
                }
                match self.rails[rail].cqes[cq as usize] {
                    (entries, free) if free < buffers => Err(Fault::CompletionsFull { entries })?,
                    _ => Receives::Own { depth: buffers, cq },
                }
            }
        };
        let max_depth = self.fabric.rails()[rail].max_queue_depth - 1;
        let depth = qp::depth_for(self.plan.config.signal_batch).min(max_depth);
        let send_depth = depth - if role.is_messages() { 0 } else { self.plan.slots };
        let inline_bytes = self.data.lock().with_rail(rail, |rail| rail.inline_bytes());
        let spec = QpSpec { rail, context: id.0, send_depth: depth + 1, inline_bytes, receives };
        let (handle, connection) = self.fabric.create_qp(spec)?;
        let receives = match claim {
            Claim::Own { buffers: count @ 1.., .. } => {
                let shape = (count, frame::buffer_bytes(payload_bytes));
                Some(self.allocate(rail, shape, Access::Local, Need::Essential)?)
            }
            _ => None,
        };
        let qp = Unconnected { handle, id, rail, role, send_depth, receives };
        Ok(Made { connection, info: self.describe(&qp), qp, claim })
    }

    /// With the longest payload that a receive takes.
    fn claim_of(&self, role: Role, has_receives: bool) -> (Claim, usize) {
        let Role::Messages { queue } = role else {
            let claim = match has_receives {
                true => Claim::Own { buffers: SERVICE_DEPTH, cq: CqKind::Service },
                false => Claim::Own { buffers: 0, cq: CqKind::Main },
            };
            return (claim, CONTROL_BYTES);
        };
        let spec = &self.plan.config.queues[usize::from(queue)];
        let claim = match spec.sharing {
            Sharing::Shared { .. } => Claim::Srq { queue: queue.into() },
            Sharing::PerPeer { .. } => {
                Claim::Own { buffers: plan::own_buffers(spec), cq: CqKind::Main }
            }
        };
        (claim, spec.message_bytes)
    }

    /// What the handshake tells the peer of a queue pair.
    fn describe(&self, qp: &Unconnected<F>) -> QpInfo {
        let (config, capabilities) = (&self.plan.config, &self.fabric.rails()[qp.rail]);
        let scratch = self.data.lock().with_rail(qp.rail, |rail| rail.scratch().remote());
        let (mut credits, mut reserve) = (0, 0);
        if let Role::Messages { queue } = qp.role
            && let spec = config.queues[usize::from(queue)]
            && let Sharing::PerPeer { window, reserve: asked } = spec.sharing
        {
            (credits, reserve) = (spec.depth, update_reserve(spec.depth, window, asked));
        }
        let max_request_bytes = capabilities.max_request_bytes.min(config.max_request_bytes);
        QpInfo {
            number: qp.handle.number().into(),
            scratch_address: scratch.address.into(),
            scratch_key: scratch.key.into(),
            credits: (credits as u16).into(),
            reserve: (reserve as u16).into(),
            mtu_log2: capabilities.port.mtu_bytes.get().ilog2() as u8,
            max_request_log2: max_request_bytes.ilog2().min(31) as u8,
            read_depth: capabilities.read_depth,
            has_receives: !qp.role.is_messages() && qp.receives.is_some(),
            unused: 0,
        }
    }
}
