//! One poll. The commonest ones, which find nothing, one record or one finished put, take the lock
//! once and call no other function.

use super::*;

/// A poll that has found one event elsewhere looks at the rings once in this many.
const POLLS_PER_RING_VISIT: u64 = 64;

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Sends what was held, polls each source, and calls `upcall` for each event, without the
    /// lock. Says how many there were. While another thread has the lock it does nothing.
    #[inline(always)]
    pub fn poll(&self, mut upcall: impl FnMut(Event<F, C>)) -> usize {
        let Some(mut data) = self.lock_for_poll() else { return 0 };
        data.poll_cqs();
        if data.btl().queued_events() > 0 {
            return self.poll_queued(data, upcall);
        }
        if let Some(cookie) = data.btl().slots().take_finished() {
            if data.btl().slots().has_finished()
                || self.epoch().is_multiple_of(POLLS_PER_RING_VISIT)
            {
                cold_path();
                self.has_more.store(true, Relaxed);
            }
            drop(data);
            upcall(Event::Report(Report::Rma(cookie, Outcome::Done)));
            return 1 + self.poll_again(None, upcall);
        }
        let mut cursor = data.visit_rings();
        let Some(frame) = data.next_record(&mut cursor) else { return 0 };
        drop(data);
        upcall(Event::Frame(frame));
        if cursor.rings > 0 {
            self.has_more.store(true, Relaxed);
        }
        1 + self.poll_again(Some(cursor), upcall)
    }

    /// A frame that has come alone by SEND goes up with no more ado.
    #[inline(never)]
    fn poll_queued(&self, mut data: Locked<F, C>, mut upcall: impl FnMut(Event<F, C>)) -> usize {
        let is_alone = data.btl().queued_events() == 1 && !data.btl().slots().has_finished();
        let skips_rings = is_alone && !self.epoch().is_multiple_of(POLLS_PER_RING_VISIT);
        let Some(frame) = skips_rings.then(|| data.next_frame()).flatten() else {
            return self.poll_on(data, None, upcall);
        };
        drop(data);
        upcall(Event::Frame(frame));
        1 + self.poll_again(None, upcall)
    }

    #[inline(always)]
    fn poll_again(&self, cursor: Option<Cursor>, upcall: impl FnMut(Event<F, C>)) -> usize {
        if !self.has_more.load(Relaxed) {
            return 0;
        }
        cold_path();
        self.lock_for_poll().map_or(0, |data| self.poll_on(data, cursor, upcall))
    }

    /// The general form: what is queued now, and then the rings from `cursor` on.
    #[inline(never)]
    fn poll_on<'a>(
        &'a self,
        mut data: Locked<'a, F, C>,
        cursor: Option<Cursor>,
        mut upcall: impl FnMut(Event<F, C>),
    ) -> usize {
        let mut cursor = cursor.unwrap_or_else(|| data.visit_rings());
        // Callbacks can queue events without end.
        let (mut events, most_queued) = (0, data.btl().queued_events() + MAX_SLOTS);
        loop {
            // Each kind has its own call, since an event of either kind would be copied through memory.
            if events < most_queued
                && let Some(report) = data.btl().next_report()
            {
                drop(data);
                upcall(Event::Report(report));
            } else {
                let frame = match data.btl().has_frames() {
                    true if events < most_queued => data.next_frame(),
                    true => None,
                    false => data.next_record(&mut cursor),
                };
                let Some(frame) = frame else { return events };
                drop(data);
                upcall(Event::Frame(frame));
            }
            events += 1;
            let Some(again) = self.lock_for_poll() else { return events };
            data = again;
        }
    }

    #[inline(always)]
    fn lock_for_poll(&self) -> Option<Locked<'_, F, C>> {
        let mut data = self.data.try_lock()?;
        self.epoch.store(self.epoch() + 1, Relaxed);
        self.has_more.store(false, Relaxed);
        data.resume_poll();
        Some(data)
    }

    /// Gives each message that a frame brings to the `receiver` of their tag.
    #[inline(always)]
    pub fn for_each_message<R: FnMut(&[u8])>(
        &self,
        frame: &Frame<F>,
        payload: &[u8],
        receiver: impl FnOnce(u8) -> Option<R>,
    ) -> Result<(), WireError> {
        if frame.tag == OWN_TAG {
            cold_path();
            return self.for_each_in_own_frame(frame.endpoint.addr(), payload, receiver);
        }
        coalesced::for_each_message(frame.tag, payload, receiver)
    }

    #[inline(never)]
    fn for_each_in_own_frame<R: FnMut(&[u8])>(
        &self,
        sender: usize,
        payload: &[u8],
        receiver: impl FnOnce(u8) -> Option<R>,
    ) -> Result<(), WireError> {
        if payload.first() != Some(&kind::PIECE) {
            return coalesced::for_each_message(OWN_TAG, payload, receiver);
        }
        let Some(message) = self.reassembly.lock().add(sender, payload)? else { return Ok(()) };
        let outcome = coalesced::for_each_message(message.tag, message.payload(), receiver);
        self.reassembly.lock().give_buffer(message);
        outcome
    }

    /// Gives a frame back, in any order.
    pub fn release(&self, frame: Frame<F>) {
        self.readers.end(frame.index);
    }

    /// Grows with every poll.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }
}
