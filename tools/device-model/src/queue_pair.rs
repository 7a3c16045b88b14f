//! A queue pair's states, and what its requester and responder share.

use crate::engine::Engine;
use crate::requester::Requester;
use crate::responder::Responder;
use crate::wire::Kind;
use crate::{
    Error, Event, Header, Memory, QpAttributes, QpId, QpSpec, QpState, Service, Status, Violation,
    Wire,
};

pub(crate) const PSN_MASK: u32 = (1 << 24) - 1;

pub(crate) struct QueuePair {
    pub(crate) id: QpId,
    pub(crate) spec: QpSpec,
    pub(crate) state: QpState,
    pub(crate) attributes: QpAttributes,
    pub(crate) requester: Requester,
    pub(crate) responder: Responder,
    /// Whether it is on the engine's busy list.
    pub(crate) scheduled: bool,
}

impl QueuePair {
    pub(crate) fn new(id: QpId, spec: QpSpec) -> Self {
        Self {
            id,
            spec,
            state: QpState::Reset,
            attributes: QpAttributes::default(),
            requester: Requester::default(),
            responder: Responder::new(&spec),
            scheduled: false,
        }
    }

    pub(crate) fn modify(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        state: QpState,
        attributes: &QpAttributes,
    ) -> Result<(), Error> {
        use QpState::{Init, ReadyToReceive, ReadyToSend, Reset};
        let in_range = matches!(attributes.mtu_bytes, 256 | 512 | 1024 | 2048 | 4096)
            && attributes.timeout < 32
            && attributes.retry_count.max(attributes.rnr_retry) < 8
            && (self.spec.service == Service::Datagram
                || state == Init
                || attributes.max_remote_reads <= engine.profile.max_reads
                    && (state != ReadyToSend || attributes.max_reads <= engine.profile.max_reads));
        match (self.state, state) {
            (_, QpState::Error) => self.shut_down(engine),
            (_, Reset) => {
                self.hang_up(engine);
                self.purge_completions(engine);
                *self = Self { scheduled: self.scheduled, ..Self::new(self.id, self.spec) };
            }
            (Reset | Init, Init)
            | (Init, ReadyToReceive)
            | (ReadyToReceive | ReadyToSend, ReadyToSend)
                if in_range =>
            {
                if state == ReadyToReceive {
                    self.responder.start(attributes.receive_psn);
                    self.schedule(engine);
                } else if self.state == ReadyToReceive {
                    self.requester.psn = attributes.send_psn & PSN_MASK;
                }
                self.state = state;
                self.attributes = *attributes;
            }
            _ => return Err(engine.violate(Violation::BadTransition(self.id))),
        }
        Ok(())
    }

    pub(crate) fn purge_completions(&self, engine: &mut Engine<impl Memory, impl Wire>) {
        for id in [self.spec.send_cq, self.spec.receive_cq] {
            if let Some(cq) = engine.cqs.get_mut(id.0) {
                cq.entries.retain(|entry| entry.completion.qp != self.id);
            }
        }
    }

    /// What the first flush of a queue pair does on a faulty device. The completions that flushes
    /// make are kept apart from the device's own, and are safe.
    pub(crate) fn lose_completions(&self, engine: &mut Engine<impl Memory, impl Wire>) {
        if !engine.profile.flush_loses_completions || self.state == QpState::Error {
            return;
        }
        for id in [self.spec.send_cq, self.spec.receive_cq] {
            if let Some(cq) = engine.cqs.get_mut(id.0) {
                let mut is_first = true;
                cq.entries.retain(|entry| {
                    entry.completion.status == Status::Flushed || std::mem::take(&mut is_first)
                });
            }
        }
    }

    /// Stops answering and enters the error state.
    pub(crate) fn shut_down(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        if self.state != QpState::Error {
            self.hang_up(engine);
            self.enter_error(engine);
        }
    }

    pub(crate) fn enter_error(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        self.lose_completions(engine);
        self.state = QpState::Error;
        self.flush_sends(engine);
        self.flush_receives(engine);
        if self.spec.srq.is_some() {
            engine.events.push_back(Event::LastWqeReached(self.id));
        }
    }

    pub(crate) fn schedule(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        if !std::mem::replace(&mut self.scheduled, true) {
            engine.busy.push_back(self.id);
        }
    }

    /// Does a bounded amount of work, and schedules itself again if more is ready.
    pub(crate) fn step(&mut self, engine: &mut Engine<impl Memory, impl Wire>) {
        self.scheduled = false;
        self.run_parked(engine);
        self.transmit_replies(engine);
        self.transmit_requests(engine);
    }

    pub(crate) fn receive(
        &mut self,
        engine: &mut Engine<impl Memory, impl Wire>,
        header: &Header,
        payload: &[u8],
    ) {
        if header.is_datagram() {
            self.handle_datagram(engine, header, payload);
        } else if header.is_request() {
            self.handle_request(engine, header, payload);
        } else if self.state == QpState::ReadyToSend && self.is_from_peer(engine, header) {
            self.handle_reply(engine, header, payload);
        }
    }

    pub(crate) fn is_from_peer<M, W>(&self, engine: &Engine<M, W>, header: &Header) -> bool {
        self.spec.service == Service::Reliable
            && header.source == self.attributes.remote_lid
            && header.source_qp == self.attributes.remote_qp
            && header.destination == engine.lid + u16::from(self.attributes.port_index)
    }

    /// A header addressed to the peer.
    pub(crate) fn header<M, W>(&self, engine: &Engine<M, W>, kind: Kind) -> Header {
        Header {
            source: engine.lid + u16::from(self.attributes.port_index),
            destination: self.attributes.remote_lid,
            source_qp: self.id,
            destination_qp: self.attributes.remote_qp,
            mtu_bytes: self.attributes.mtu_bytes,
            pkey: self.attributes.pkey,
            kind,
            ..Header::default()
        }
    }
}

/// Tells a request's sender that nobody will answer it.
pub(crate) fn ignore(engine: &mut Engine<impl Memory, impl Wire>, request: &Header) {
    engine.notify(request.answer(Kind::Stalled, Some(Status::RetryExceeded)));
}
