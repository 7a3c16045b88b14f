//! The start and the end of a hold, during which a burst's messages join one frame.

use super::*;

/// A burst of shorter messages does not fill the largest send buffer with each frame.
const MIN_BUFFERED_BYTES: usize = 512;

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
        let hold = btl.coalescer().hold(self.id, tag, earlier, now_ns);
        frame.limit(hold.max_messages);
        self.stream.hold = Some(hold);
        // A short burst would waste the buffer, and with several queues a frame's length chooses one.
        let is_long = earlier.is_some() && bytes_in(parts) >= MIN_BUFFERED_BYTES;
        let (mut held, max_bytes) = (Held::new(frame), btl.config().max_message_bytes());
        if is_long
            && btl.config().queues.len() == 1
            && let Ok(first) = self.qps.open(Role::FIRST)
        {
            first.hold_in_buffer(btl.rail(first.id()), &mut held, max_bytes);
        }
        assert!(held.push(tag, parts), "the frame has room");
        *self.stream.fast_path.lock().held() = Some(held);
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
        let mut held = self.stream.fast_path.lock().held().take().expect("a hold has its frame");
        let end_ns = btl.host().now_ns();
        let is_posted = held.is_in_buffer() && self.post_from_buffer(btl, &mut held);
        let frame = held.into_frame();
        let messages = frame.messages();
        let posted = if is_posted {
            count_coalesced(btl, &frame);
            btl.coalescer().give_frame(frame);
            Ok(())
        } else {
            self.stream.released = Some(frame);
            self.post_released(btl)
        };
        match posted {
            Ok(()) => btl.note_post(end_ns),
            Err(_) => self.schedule(btl),
        }
        btl.end_hold(hold, messages, end_ns);
    }

    /// Says whether it could. If not, the frame is now in ordinary memory.
    #[inline(never)]
    fn post_from_buffer(&mut self, btl: &mut Btl<F, C>, held: &mut Held<F::Buffer>) -> bool {
        let is_next = !self.stream.is_interrupted() && !self.stream.has_unposted();
        let first = self.qps.open(Role::FIRST).expect("it would have taken its buffer back");
        let is_posted = is_next && first.send_held(btl.rail(first.id()), held);
        held.give_back_buffer(btl.rail(first.id()));
        is_posted
    }
}
