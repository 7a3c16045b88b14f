//! Polling the completion queues, and handing each completion to its endpoint.

use super::*;

/// The most polls that it takes to empty a completion queue that others keep filling.
const MAX_DRAINING_POLLS: usize = 1 << 20;
/// A progress call takes at most this many more batches, which cover the default shared queue.
const MAX_FURTHER_POLLS: usize = 31;

impl<F: Fabric, C: Client> DataPath<F, C> {
    pub fn add_cq(&mut self, rail: usize, kind: CqKind, cq: F::Cq) {
        let is_polled = kind == CqKind::Main || self.btl.uses_software_atomics();
        self.cqs.insert(self.polled_cqs, (rail, cq));
        self.polled_cqs += usize::from(is_polled);
    }

    /// Until then the helper thread serves them alone.
    pub fn poll_service_cqs(&mut self) {
        self.polled_cqs = self.cqs.len();
    }

    /// Polls each completion queue, and again while it gives full batches. The first is polled last, so
    /// that with one rail its completion goes up at once.
    #[inline(always)]
    pub fn poll_cqs(&mut self) {
        if self.polled_cqs > 1 {
            self.poll_further_cqs();
        }
        self.poll_cq(0);
    }

    #[inline(never)]
    fn poll_further_cqs(&mut self) {
        (1..self.polled_cqs).for_each(|index| self.poll_cq(index));
    }

    #[inline(always)]
    fn poll_cq(&mut self, index: usize) {
        let Some((_, cq)) = self.cqs.get_mut(index) else { return };
        match cq.poll() {
            Some(0) => {}
            // A lone put's completion touches nothing else.
            Some(1)
                if let Completion { id, result: Ok(_), .. } = cq.completion(0)
                    && let WorkId::Slot { slot, .. } = WorkId::decode(id) =>
            {
                self.btl.complete_slot(slot);
            }
            Some(count) => self.complete_and_run_pending(index, count),
            None => self.lose_cq(index),
        }
    }

    #[inline(never)]
    fn complete_and_run_pending(&mut self, cq: usize, count: usize) {
        self.complete_all(cq, count);
        if count == POLL_BATCH {
            self.complete_rest(cq);
        }
        self.run_pending();
    }

    /// A shared queue is seen to have run low only if its receives complete before any is posted again.
    #[inline(never)]
    fn complete_rest(&mut self, cq: usize) {
        for _ in 0..MAX_FURTHER_POLLS {
            let Some(count) = self.cqs[cq].1.poll() else { return self.lose_cq(cq) };
            self.complete_all(cq, count);
            if count < POLL_BATCH {
                return;
            }
        }
    }

    #[cold]
    fn lose_cq(&mut self, cq: usize) {
        self.with_rail(self.cqs[cq].0, |rail| rail.lose(POLL_FAILED.into()));
    }

    /// Handles all the completions that a rail has now, or that every rail has.
    pub(super) fn drain(&mut self, rail: Option<usize>) {
        for cq in 0..self.cqs.len() {
            let (own_rail, mut polls) = (self.cqs[cq].0, 0..MAX_DRAINING_POLLS);
            while rail.is_none_or(|rail| rail == own_rail) && polls.next().is_some() {
                match self.cqs[cq].1.poll() {
                    Some(0) => break,
                    Some(count) => self.complete_all(cq, count),
                    None => return self.btl.rails()[own_rail].lose(POLL_FAILED.into()),
                }
            }
        }
    }

    #[inline(always)]
    fn complete_all(&mut self, cq: usize, count: usize) {
        let (btl, endpoints, &(rail, ref cq)) = (&mut self.btl, &mut self.endpoints, &self.cqs[cq]);
        for Completion { id, queue_pair, result } in (0..count).map(|index| cq.completion(index)) {
            match WorkId::decode(id) {
                WorkId::Send { qp, .. } | WorkId::Slot { qp, .. } if let Err(status) = result => {
                    endpoints.of(qp).fail_qp(btl, qp, status);
                }
                WorkId::Send { qp, unsignaled, is_read } => {
                    endpoints.of(qp).complete_send(btl, qp, unsignaled, is_read);
                }
                WorkId::Slot { qp, slot } => {
                    btl.complete_slot(slot);
                    endpoints.of(qp).unblock(btl);
                }
                WorkId::Receive { qp, index } => {
                    endpoints.of(qp).complete_receive(btl, (qp, Place::Own { index }), result);
                }
                WorkId::SrqReceive { queue, index } => {
                    let place = Place::Srq { queue, index };
                    match btl.rails()[rail].complete_srq_receive(queue, queue_pair) {
                        Some(qp) if endpoints.of(qp).complete_receive(btl, (qp, place), result) => {
                        }
                        _ => btl.rails()[rail].repost(queue, index),
                    }
                }
            }
        }
    }
}
