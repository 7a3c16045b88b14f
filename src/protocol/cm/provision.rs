//! Getting queues and registered memory from the device, as they are first needed. The lock is
//! taken only to hand them over.

use super::*;
use {Access::Local, Access::Remote, Need::*};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Nothing works without it.
    Essential,
    /// It only adds speed, and so stays within the plan.
    Optional,
}

/// Lines for counts double, up to this many at a time.
const MAX_NEW_LINES: usize = 1024;

/// The count and size of its buffers, their access, and how much it is needed.
type SlabSpec = ((usize, usize), Access, Need);

/// What a queue pair takes of its rail and of the process.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub srq: Option<u8>,
    /// Its own receives, and where they complete.
    receives: usize,
    cq: CqKind,
    pinned_bytes: usize,
    /// The part of that by which its per-peer queue has grown.
    grown_bytes: usize,
}

type Made<F> = (<F as Fabric>::Connection, Unconnected<F>, Claim);

/// What a rail has for queue pairs to claim.
#[derive_where(Default)]
pub(super) struct Stock<F: Fabric> {
    /// The entries of each completion queue that exists, and those that no receive has claimed. So
    /// none can overrun.
    cqes: Vec<(usize, usize)>,
    srq_users: [usize; MAX_QUEUES],
    /// How many classes of send buffers have their first slab.
    slabs: usize,
    /// The cache lines for counts that are free, and how many there are in all.
    lines: Vec<F::Buffer>,
    all_lines: usize,
    pinned_bytes: usize,
    pub is_down: bool,
    /// Whether it is lost, and has yet to be let go.
    pub is_lost: bool,
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    /// Registers `count` buffers of `bytes`, and says how much that has pinned.
    fn allocate(&mut self, rail: usize, slab: SlabSpec) -> Result<(Vec<F::Buffer>, usize)> {
        let ((count, bytes), access, need) = slab;
        let slab_bytes = (count * bytes).next_multiple_of(self.plan.page_bytes);
        let pinned_bytes = self.pinned_bytes() + slab_bytes;
        let check = |need_bytes, limit_bytes: Option<usize>| {
            let passed = limit_bytes.filter(|&limit_bytes| need_bytes > limit_bytes);
            passed.map_or(Ok(()), |limit_bytes| Err(Fault::Memlock { need_bytes, limit_bytes }))
        };
        check(pinned_bytes, self.plan.pool_limit_bytes.filter(|_| need == Optional))?;
        let buffers = self.fabric.allocate(rail, count, bytes, access).or_else(|error| {
            self.data.lock().btl().ask_for_memory();
            check(pinned_bytes + self.plan.overhead_bytes, self.plan.config.memlock_bytes)?;
            Err(Fault::from(error))
        })?;
        self.rails[rail].pinned_bytes += slab_bytes;
        self.count_pinned_bytes();
        Ok((buffers, slab_bytes))
    }

    fn pinned_bytes(&self) -> usize {
        self.rails.iter().map(|rail| rail.pinned_bytes).sum()
    }

    pub(super) fn count_pinned_bytes(&self) {
        let mut data = self.data.lock();
        let counters = data.btl().counters();
        counters.pinned_bytes = self.pinned_bytes() as u64;
        counters.peak_pinned_bytes = counters.peak_pinned_bytes.max(counters.pinned_bytes);
    }

    pub(super) fn set_up_first_rail(&mut self) -> Result<()> {
        self.set_up_rail(0)?;
        let queues = self.plan.config.queues.clone().into_iter().zip(0..);
        let mut shared = queues.filter(|(spec, _)| spec.shared_depth() > 0);
        shared.try_for_each(|(_, queue)| self.stock_srq(0, queue).map(drop))
    }

    /// Every class gets a slab now, so that whoever later waits for one is owed a completion.
    fn set_up_rail(&mut self, rail: usize) -> Result<()> {
        self.data.lock().btl().check_not_lost(rail)?;
        for class in self.rails[rail].slabs..CLASSES {
            self.grow_free_list(rail, class, Essential)?;
            self.rails[rail].slabs += 1;
        }
        self.stock_lines(rail)?;
        let Plan { config, slots, completions, .. } = &self.plan;
        let srq_entries: usize = config.queues.iter().map(QueueSpec::shared_depth).sum();
        self.create_cq(rail, CqKind::Main, *completions, config.send_cqes + slots + srq_entries)
    }

    /// Unless it exists.
    fn create_cq(&mut self, rail: usize, kind: CqKind, entries: usize, taken: usize) -> Result<()> {
        if self.rails[rail].cqes.len() == kind as usize {
            let cq = self.fabric.create_cq(rail, kind, entries)?;
            self.rails[rail].cqes.push((entries, entries.saturating_sub(taken)));
            self.data.lock().add_cq(rail, kind, cq);
        }
        Ok(())
    }

    pub fn grow_free_list(&mut self, rail: usize, class: usize, need: Need) -> Result<()> {
        self.data.lock().btl().check_not_lost(rail)?;
        let shape = self.data.lock().btl().rails()[rail].free_list(class).next_slab();
        let buffers =
            if shape.0 == 0 { Vec::new() } else { self.allocate(rail, (shape, Local, need))?.0 };
        self.data.lock().with_rail(rail, |rail| rail.free_list(class).add_slab(buffers));
        Ok(())
    }

    pub fn offer_ring(&mut self, id: QpId) {
        let slab = ((1, eager_rdma::buffer_bytes(self.plan.config.ring_bytes)), Remote, Optional);
        let may_offer = self.data.lock().may_offer_ring(id);
        if may_offer && let Ok((mut buffers, bytes)) = self.allocate(id.rail(), slab) {
            let (connection, fabric) = self.connection(id);
            connection.claim.pinned_bytes += bytes;
            let has_checksum = !fabric.places_in_order(&connection.handle);
            self.data.lock().offer_ring(id, &mut buffers, has_checksum);
        }
    }

    /// Gives a per-peer queue that started small its whole depth, if there is memory for that.
    pub fn grow_receives(&mut self, id: QpId) {
        let is_open = self.state_of(id) == Some(State::Open);
        let whole = self.plan.config.queue_of(id.role()).expect("it carries messages");
        let count = whole.depth - self.plan.first_queue(id.role()).map_or(0, |it| it.depth);
        let shape = (count, frame::buffer_bytes(whole.message_bytes));
        let has_room = self.grown_bytes + shape.0 * shape.1 <= self.plan.max_grown_bytes;
        if is_open
            && count > 0
            && has_room
            && self.connections[&id].claim.grown_bytes == 0
            && let Ok((mut buffers, bytes)) = self.allocate(id.rail(), (shape, Local, Optional))
        {
            let claim = &mut self.connection(id).0.claim;
            (claim.pinned_bytes, claim.grown_bytes) = (claim.pinned_bytes + bytes, bytes);
            self.grown_bytes += bytes;
            self.data.lock().grow_receives(id, &mut buffers);
        }
    }

    /// Makes sure that the next queue pair finds its two lines.
    fn stock_lines(&mut self, rail: usize) -> Result<()> {
        if self.rails[rail].lines.is_empty() {
            let count = self.rails[rail]
                .all_lines
                .min(MAX_NEW_LINES)
                .max(self.plan.page_bytes / CACHE_LINE_BYTES);
            (self.rails[rail].lines, _) =
                self.allocate(rail, ((count, CACHE_LINE_BYTES), Remote, Essential))?;
            self.rails[rail].all_lines += count;
        }
        Ok(())
    }

    /// Creates a shared queue if need be, and gives it the buffers for one more user.
    fn stock_srq(&mut self, rail: usize, queue: u8) -> Result<F::Srq> {
        let spec = self.plan.config.queues[usize::from(queue)];
        let known = self.data.lock().btl().rails()[rail]
            .srq(queue)
            .map(|(srq, all)| (srq.clone(), all.len()));
        let create = || self.fabric.create_srq(rail, spec.depth).map(|srq| (srq, 0));
        let (srq, stock) = known.map_or_else(create, Ok)?;
        let users = self.rails[rail].srq_users[usize::from(queue)] + 1;
        let count = plan::shared_buffers(&spec, users).saturating_sub(stock);
        let need = if stock == 0 { Essential } else { Optional };
        let shape = (count, frame::buffer_bytes(spec.message_bytes));
        match (count > 0).then(|| self.allocate(rail, (shape, Local, need))) {
            Some(Ok((buffers, _))) => self.data.lock().with_rail(rail, |rail| {
                rail.grow_srq(queue, srq.clone(), buffers, spec.refill_batch);
                rail.check_not_lost().map(|()| srq)
            }),
            Some(Err(fault)) if need == Essential => Err(fault),
            _ => Ok(srq),
        }
    }

    pub fn create_qp(
        &mut self,
        (endpoint, role): Wish,
        rail: usize,
        revivals: u32,
    ) -> Result<QpId> {
        let id = loop {
            self.own.serial += 1;
            let id = QpId::new(endpoint, self.own.serial.get(), rail, role);
            if !self.connections.contains_key(&id) {
                break id;
            }
        };
        let (handle, qp, claim) = self.get_qp(id).inspect_err(|fault| {
            // Drivers pin their queues too, so cached registrations may be in the way of any step.
            matches!(fault, Fault::Device(_)).then(|| self.data.lock().btl().ask_for_memory());
        })?;
        self.rails[rail].cqes[claim.cq as usize].1 -= claim.receives;
        claim.srq.inspect(|&queue| self.rails[rail].srq_users[usize::from(queue)] += 1);
        self.data.lock().btl().counters().open_queue_pairs += 1;
        let message = CmMessage { role: role.encode(), qp: self.describe(id, &qp), ..self.own };
        let (is_stopped, waited, is_own_passive_end, uses, evicted) = Default::default();
        let (qp, last_used) = (Some(qp), self.timers.now);
        let new = Connection {
            handle,
            qp,
            is_stopped,
            id,
            claim,
            message,
            revivals,
            waited,
            is_own_passive_end,
            uses,
            last_used,
            evicted,
        };
        self.connections.insert(id, new);
        Ok(id)
    }

    /// A queue pair has been destroyed.
    pub(super) fn give_back(&mut self, id: QpId, claim: Claim, lines: Vec<F::Buffer>) {
        let rail = &mut self.rails[id.rail()];
        rail.cqes[claim.cq as usize].1 += claim.receives;
        claim.srq.inspect(|&queue| rail.srq_users[usize::from(queue)] -= 1);
        rail.lines.extend(lines);
        rail.pinned_bytes -= claim.pinned_bytes;
        self.grown_bytes -= claim.grown_bytes;
        self.count_pinned_bytes();
        self.data.lock().btl().counters().open_queue_pairs -= 1;
        self.release_if_lost(id.rail());
    }

    fn get_qp(&mut self, id: QpId) -> Result<Made<F>> {
        let (rail, spec) = (id.rail(), self.plan.first_queue(id.role()));
        self.set_up_rail(rail)?;
        let most_buffers = self.plan.config.queue_of(id.role()).map_or(0, plan::own_buffers);
        let (srq, count, cq) = match (id.role(), most_buffers) {
            (Role::Messages { queue }, 0) => (Some(queue), 0, CqKind::Main),
            (Role::Rma { .. }, _) => (None, SERVICE_DEPTH, CqKind::Service),
            (_, own_buffers) => (None, own_buffers, CqKind::Main),
        };
        self.create_cq(rail, cq, self.plan.service_completions, 0)?;
        let (entries, free) = self.rails[rail].cqes[cq as usize];
        (count <= free).then_some(()).ok_or(Fault::CompletionsFull { entries })?;
        let shared = srq.map(|queue| self.stock_srq(rail, queue)).transpose()?;
        let (config, capabilities) = (&self.plan.config, &self.fabric.rails()[rail]);
        // Two Soft-iWARP ends deadlock if each has more reads in flight than the other serves at once.
        let signal_batch = if id.is_rma() { 1 } else { config.signal_batch };
        let depth = depth_for(signal_batch).min(capabilities.max_queue_depth - 1);
        let inline_bytes = config.max_inline_bytes.min(capabilities.max_inline_bytes);
        let overtakes_reads = capabilities.overtakes_reads;
        let (link, own) = (capabilities.port.link, Receives::Own { depth: count, cq });
        let receives = shared.as_ref().map_or(own, Receives::Shared);
        let asked = QpSpec { rail, context: id.0, send_depth: depth + 1, inline_bytes, receives };
        let (handle, connection) = self.fabric.create_qp(asked)?;
        let (first, bytes) =
            spec.map_or((count, CONTROL_BYTES), |it| (plan::own_buffers(&it), it.message_bytes));
        let shape = (first, frame::buffer_bytes(bytes));
        let own = (count > 0).then(|| self.allocate(rail, (shape, Local, Essential)));
        let (buffers, pinned_bytes) = own.transpose()?.unwrap_or_default();
        let send_depth = depth - if id.is_rma() { self.plan.slots } else { 0 };
        let lines = [(); 2].map(|()| self.rails[rail].lines.pop().expect("they come in pairs"));
        let qp = Unconnected {
            handle,
            link,
            overtakes_reads,
            send_depth,
            inline_bytes,
            receives: buffers,
            spec,
            lines,
        };
        Ok((connection, qp, Claim { srq, receives: count, cq, pinned_bytes, grown_bytes: 0 }))
    }

    /// What the handshake tells the peer of a queue pair.
    fn describe(&self, id: QpId, qp: &Unconnected<F>) -> QpInfo {
        let (config, capabilities) = (&self.plan.config, &self.fabric.rails()[id.rail()]);
        let (count, is_recovery) = self.data.lock().endpoint(id.endpoint()).history(id.role());
        let line = qp.lines[0].remote();
        let spec = qp.spec.as_ref().filter(|spec| spec.shared_depth() == 0);
        let (credits, reserve) = spec.map_or((0, 0), |spec| (spec.depth, update_reserve(spec)));
        let max_request_bytes = capabilities.max_request_bytes.min(config.max_request_bytes);
        QpInfo {
            number: qp.handle.number().into(),
            line_address: line.address.into(),
            line_key: line.key.into(),
            credits: (credits as u16).into(),
            reserve: (reserve as u16).into(),
            sizes: QpInfo::size_codes(capabilities.port.mtu_bytes.get(), max_request_bytes),
            is_recovery,
            read_depth: capabilities.read_depth,
            count: count.into(),
        }
    }
}
