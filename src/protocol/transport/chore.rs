//! The transport's own requests. They wait on their lane, and go ahead of messages and transfers.

use super::Transport;
use super::post::Source;
use super::schedule::Wait;
use crate::protocol::batch::Client;
use crate::protocol::fabric::{Buffer, Fabric, Operation};
use crate::protocol::frame::{
    CONTROL_BYTES, Control, Grant, HEADER_BYTES, Header, OWN_TAG, PAYLOAD_OFFSET,
};
use crate::protocol::lane::{Chore, Lane, LaneId};
use crate::protocol::send_queue::{Held, Purpose};

impl<F: Fabric, C: Client> Transport<F, C> {
    pub(super) fn add_chore(&mut self, id: LaneId, chore: Chore) {
        self.lanes[id].chores.push_back(chore);
        self.make_runnable(self.lanes[id].peer);
    }

    #[inline]
    pub(super) fn return_credits_if_due(&mut self, id: LaneId) {
        let lane = &self.lanes[id];
        if lane.owes_update() && !lane.chores.contains(&Chore::ReturnCredits) {
            self.add_chore(id, Chore::ReturnCredits);
        }
    }

    pub(super) fn do_chores(&mut self, id: LaneId) -> Result<(), Wait> {
        while let Some(&chore) = self.lanes[id].chores.front() {
            match chore {
                Chore::Send(control, purpose) => self.send_control(id, purpose, |_| control)?,
                // A message may have carried the credits meanwhile, and a small update would
                // break the bound on the peer's reserve.
                Chore::ReturnCredits if !self.lanes[id].owes_update() => {}
                Chore::ReturnCredits => {
                    self.send_control(id, Purpose::None, Lane::pay_all)?;
                    self.counters.credit_updates += 1;
                }
                Chore::Read(purpose) => self.read_beacon(id, purpose)?,
            }
            self.lanes[id].chores.pop_front();
        }
        Ok(())
    }

    /// Sends the control that `make` gives, calling it only if there is room. It takes a buffer
    /// from the peer's reserve, and so needs no receive credit.
    pub(super) fn send_control(
        &mut self,
        id: LaneId,
        purpose: Purpose,
        make: impl FnOnce(&mut Lane<F>) -> Control,
    ) -> Result<(), Wait> {
        self.admit(id, true)?;
        let is_inline =
            CONTROL_BYTES + HEADER_BYTES <= self.rails[self.lanes[id].rail].inline_bytes;
        let mut fragment =
            if is_inline { None } else { Some(self.take_fragment(id, CONTROL_BYTES)?) };
        let buffer = match &mut fragment {
            Some(fragment) => fragment.buffer.bytes_mut(),
            None => &mut self.scratch,
        };
        let lane = &mut self.lanes[id];
        buffer[PAYLOAD_OFFSET..][..CONTROL_BYTES].copy_from_slice(&make(lane).encode());
        let header = Header { sequence: 0, tag: OWN_TAG, grant: Grant::NONE };
        let source = Source::Frame(header.seal(buffer, CONTROL_BYTES));
        let held = Held { fragment, credit: lane.sends_to_shared, purpose };
        self.post(id, Operation::Send, source, held);
        Ok(())
    }

    /// A read is answered by the peer's device, and only after all earlier requests have arrived.
    pub(super) fn read_beacon(&mut self, id: LaneId, purpose: Purpose) -> Result<(), Wait> {
        self.admit(id, false)?;
        self.post(id, Operation::Read(self.lanes[id].beacon), Source::Sink, Held::bare(purpose));
        Ok(())
    }
}
