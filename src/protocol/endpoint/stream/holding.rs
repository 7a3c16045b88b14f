//! The start and the end of a hold, during which a burst's messages join one frame.

use super::*;

/// A burst of shorter messages does not fill the largest send buffer with each frame.
const MIN_BUFFERED_BYTES: usize = 512;

impl<F: Fabric, C: Client> Stream<F, C> {
    pub(super) fn drop_held(&mut self, btl: &mut Btl<F, C>) {
        if let Some(Held::InBuffer(held)) = self.fast_path.lock().take_held() {
            let rail = btl.rail(held.id);
            held.into_ordinary(rail);
        }
    }
}

impl<F: Fabric, C: Client> Endpoint<F, C> {
    #[inline(never)]
    pub(super) fn try_hold(
        &mut self,
        btl: &mut Btl<F, C>,
        tag: u8,
        parts: Parts,
        earlier: Option<Hold>,
    ) -> bool {
        let mut frame = btl.take_frame(tag);
        if !frame.can_start_with(parts) {
            btl.coalescer().give_frame(frame);
            return false;
        }
        btl.ask_for_tick();
        let now_ns = btl.host().now_ns();
        let hold = btl.coalescer().hold(self.id, earlier, now_ns);
        frame.limit(hold.max_messages);
        self.stream.hold = Some(hold);
        // A short burst would waste the buffer, and with several queues a frame's length chooses one.
        let is_long = earlier.is_some() && bytes_in(parts) >= MIN_BUFFERED_BYTES;
        let max_bytes = btl.config().max_message_bytes();
        let held =
            match (is_long && btl.config().queues.len() == 1).then(|| self.qps.open(Role::FIRST)) {
                Some(Ok(first)) => first.hold_in_buffer(btl.rail(first.id()), frame, max_bytes),
                _ => Held::Ordinary(frame),
            };
        let mut fast_path = self.stream.fast_path.lock();
        fast_path.start_hold(held);
        assert!(fast_path.hold(tag, parts), "the frame has room");
        true
    }

    /// Releases the held frame, and leaves a budget for the first message of the next burst.
    pub fn end_burst(&mut self, btl: &mut Btl<F, C>) {
        let had_hold = self.stream.hold.is_some();
        self.release_held(btl);
        if had_hold && !self.stream.has_unposted() {
            let (max_burst, max_bytes) =
                (self.threshold(btl), btl.config().queues[0].message_bytes);
            let Ok(first) = self.qps.open(Role::FIRST) else { return };
            first.grant_budget(btl.rail(first.id()), max_bytes, max_burst);
        }
    }

    /// Ends the hold, if there is one, and posts its frame as soon as that can be done.
    #[inline(never)]
    pub(super) fn release_held(&mut self, btl: &mut Btl<F, C>) {
        let Some(hold) = self.stream.hold.take() else { return };
        let held = self.stream.fast_path.lock().take_held().expect("a hold has its frame");
        let end_ns = btl.host().now_ns();
        let sent = match held {
            Held::InBuffer(held) => self.post_from_buffer(btl, held),
            Held::Ordinary(frame) => Err(frame),
        };
        let (messages, posted) = match sent {
            Ok(messages) => (messages, Ok(())),
            Err(frame) => (self.stream.released.insert(frame).messages(), self.post_released(btl)),
        };
        match posted {
            Ok(()) => btl.note_post(end_ns),
            Err(_) => self.schedule(btl),
        }
        btl.end_hold(hold, messages, end_ns);
    }

    /// Returns the number of messages, or else the frame in ordinary memory.
    #[inline(never)]
    fn post_from_buffer(
        &mut self,
        btl: &mut Btl<F, C>,
        held: HeldInBuffer<F::Buffer>,
    ) -> Result<usize, Coalesced> {
        let (id, is_next) = (held.id, !self.stream.is_interrupted() && !self.stream.has_unposted());
        let frame = match self.qps.open(Role::FIRST) {
            Ok(first) if is_next && first.id() == id => first.send_held(btl.rail(id), held)?,
            _ => return Err(held.into_ordinary(btl.rail(id))),
        };
        count_coalesced(btl, &frame);
        let messages = frame.messages();
        btl.coalescer().give_frame(frame);
        Ok(messages)
    }
}
