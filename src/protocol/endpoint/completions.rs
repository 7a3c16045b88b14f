//! What an endpoint hears from its queue pairs: completions, frames and control messages.

use super::*;

impl<F: Fabric, C: Client> Endpoint<F, C> {
    /// Takes the completion of a request that had `unsignaled` ones before it.
    pub fn complete_send(&mut self, btl: &mut Btl<F, C>, id: QpId, unsignaled: u16, is_read: bool) {
        let mut next = Some(unsignaled);
        while let Some((qp, unsignaled)) = self.qps.get_live(id).zip(next) {
            if !is_read && qp.keep_if_early() {
                break;
            }
            let purpose = qp.complete_send(btl.rail(id), unsignaled);
            next = qp.take_early();
            match purpose {
                Purpose::Stripe => self.rma.finish_stripe(btl, id.role()),
                Purpose::Disconnect if !id.is_rma() => {
                    self.interrupt(btl, id, Ending::Planned { has_arrived: true })
                }
                _ => {}
            }
        }
        self.unblock(btl);
    }

    pub fn fail_qp(&mut self, btl: &mut Btl<F, C>, id: QpId, fault: impl Into<Fault>) {
        if let Some(qp) = self.qps.get(id) {
            qp.fail(btl.rail(id), fault);
        }
    }

    /// Takes the completion of a receive, and says whether the queue pair was there to take it.
    #[inline(always)]
    pub fn complete_receive(
        &mut self,
        btl: &mut Btl<F, C>,
        (id, place): (QpId, Place),
        result: Result<u32, Status>,
    ) -> bool {
        let Some(qp) = self.qps.get_live(id) else { return false };
        match btl.receive(qp, place, result) {
            Ok(None) if qp.sends_received() > btl.config().eager_rdma_threshold.max(1) => {}
            received => self.note_rare(btl, (id, place), received),
        }
        self.unblock(btl);
        true
    }

    /// One of the first frames, a control message or a fault.
    #[inline(never)]
    fn note_rare(&mut self, btl: &mut Btl<F, C>, (id, place): (QpId, Place), received: Receipt) {
        if received.is_ok() {
            self.on_ready(btl, id);
        }
        let Some(control) = received.transpose() else {
            let threshold = btl.config().eager_rdma_threshold.max(1);
            let is_due = self.qps.get(id).is_some_and(|qp| qp.sends_received() == threshold);
            let may_offer = btl.config().eager_rdma != EagerRdma::Off && self.name != btl.name();
            if is_due && may_offer && id.role() == Role::FIRST {
                btl.add_task(Task::OfferRing(id));
            }
            return;
        };
        // A closing connection may refuse the buffer, which must not undo the control message. What
        // that asks for is only queued, so the buffer is still back before any answer leaves: the
        // bound on the reserve counts on that.
        let taken = control.and_then(|control| self.take_control(btl, id, control));
        taken.unwrap_or_else(|fault| self.fail_qp(btl, id, fault));
        let qp = self.qps.get(id).expect("it is not destroyed");
        qp.release(btl.rail(id), place, false);
        if qp.post_pending(btl.rail(id)).is_err() {
            self.schedule(btl);
        }
    }

    fn take_control(&mut self, btl: &mut Btl<F, C>, id: QpId, control: Control) -> Result<()> {
        // Opening it may have shown that the peer is lost.
        let Some(qp) = self.qps.get_live(id) else { return Ok(()) };
        if !matches!(control, Control::Credits(..)) {
            qp.take_back_budget(btl.rail(id));
        }
        match (control, id.role()) {
            (Control::ReadyToReceive, _) => {}
            (Control::Credits(receives, ring_units), Role::Messages { .. }) => {
                qp.add_credits(btl.rail(id), (receives.into(), ring_units as usize));
            }
            (Control::MoreReceives(count), Role::Messages { .. }) => qp.add_receives(count)?,
            (Control::Evict(count), _) => self.hear_eviction(btl, id, count),
            (Control::RingOffer(it), Role::FIRST) => qp.accept_ring(it, btl.config())?,
            (Control::Disconnect, Role::Messages { .. }) => {
                self.close_qp(btl, id);
                self.on_departure(btl);
            }
            (Control::Atomic(at, atomic, number), Role::Rma { .. }) => {
                if !btl.modex_entry().software_atomics || qp.pending() > SERVICE_DEPTH {
                    return Err(WireError::Bad("atomic request").into());
                }
                btl.note_software_atomic();
                let old = self.rma.serve(number, || {
                    btl.counters().atomics_served += 1;
                    btl.host().apply_atomic(id.rail(), at, atomic)
                });
                qp.queue(Pending::Control(Control::AtomicReply(old), Purpose::None));
            }
            (Control::AtomicReply(it), Role::Rma { .. }) => self.rma.take_reply(btl, qp, it)?,
            _ => return Err(WireError::Bad("control frame").into()),
        }
        Ok(())
    }

    /// Does something to a live queue pair that may give it a control message to send.
    pub fn with_qp(
        &mut self,
        btl: &mut Btl<F, C>,
        id: QpId,
        action: impl FnOnce(&mut Qp<F>, &mut Rail<F>),
    ) {
        let Some(qp) = self.qps.get_live(id) else { return };
        action(qp, btl.rail(id));
        if qp.pending() > 0 {
            self.schedule(btl);
        }
    }

    /// Queues the records of a ring for the next poll.
    pub fn take_records(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        if self.qps.get_live(id).is_some_and(|qp| btl.take_records(qp)) {
            self.unblock(btl);
        }
    }
}
