//! Progress: the transport's events, as calls up into Open MPI.

use std::{ffi::c_int, slice};

use super::state::{OpenMpi, State};
use super::{
    descriptor::Descriptor, explain, fault_tolerance::is_cancelled, fault_tolerance::is_dead,
    guard, modex, report, sys,
};
use crate::protocol::{EndpointId, Event, Failure, Fault, Frame, Message, Name, Outcome, Report};
use crate::verbs::Verbs;

/// Open MPI 5 puts this header before a new communicator's messages. The callback of a rendezvous
/// counts it as data that was delivered, and the message's end is then never sent.
const CID_TAG: u8 = sys::MCA_BTL_TAG_PML as u8 + 10;
const CID_BYTES: usize = 32;
const RENDEZVOUS_TAG: u8 = sys::MCA_BTL_TAG_PML as u8 + 2;

pub extern "C" fn progress() -> c_int {
    // SAFETY: no thread is in progress while another finalizes.
    let Some(state) = (unsafe { State::if_started() }) else { return 0 };
    guard(|| match state.poll() {
        0 if state.yielding.has_delays() => state.poll_before_yield(),
        events => events,
    }) as c_int
}

fn status_of(outcome: Outcome) -> c_int {
    if outcome == Outcome::Done { sys::OPAL_SUCCESS } else { sys::OPAL_ERR_UNREACH }
}

impl State {
    #[inline(always)]
    fn poll(&self) -> usize {
        self.transport.poll(
            #[inline(always)]
            |event| match event {
                Event::Frame(frame) => self.deliver(frame),
                Event::Report(Report::Rma(callback, outcome)) => callback.call(status_of(outcome)),
                Event::Report(other) => self.report(other),
            },
        )
    }

    #[cold]
    #[inline(never)]
    fn poll_before_yield(&self) -> usize {
        // SAFETY: it only reads a variable, and makes do without it.
        self.yielding.delay(unsafe { sys::glue_yields_when_idle() }, || self.poll())
    }

    #[inline(always)]
    fn deliver(&self, frame: Frame<Verbs>) {
        let endpoint = frame.endpoint.cast_mut().cast();
        // SAFETY: no device writes a frame until it is released, and Open MPI only reads it.
        let payload = unsafe { slice::from_raw_parts(frame.payload.address, frame.payload.bytes) };
        // SAFETY: no message has the transport's own tag, and the transport keeps its endpoints.
        let receiver = |tag| unsafe { sys::receiver(endpoint, tag) };
        let delivered = self.transport.for_each_message(&frame, payload, receiver);
        self.transport.release(frame);
        if let Err(error) = delivered {
            // SAFETY: the transport keeps its endpoints.
            self.transport.reject(unsafe { sys::endpoint(endpoint) }.id, error);
        }
    }

    #[inline(never)]
    fn report(&self, report: Report<OpenMpi>) {
        match report {
            Report::Sent(descriptor, outcome) => self.report_sent(descriptor, outcome),
            Report::Rma(callback, outcome) => callback.call(status_of(outcome)),
            Report::Failure(failure) => self.report_failure(&failure),
            Report::Recovering(id, peer) => self.help_recovery(id, peer),
            Report::MemoryWanted => self.registrations.cache.evict_idle(),
        }
    }

    fn report_sent(&self, mut descriptor: Descriptor, outcome: Outcome) {
        let ((endpoint, tag), is_ours) = (descriptor.destination, descriptor.is_ours());
        // SAFETY: the transport keeps its endpoints.
        let peer = unsafe { sys::endpoint(endpoint) }.name;
        let mut callback = descriptor.base.des_cbfunc;
        callback.take_if(|_| self.is_fault_tolerant && is_cancelled(peer, tag, outcome));
        if tag == CID_TAG && descriptor.parts()[0].get(CID_BYTES) == Some(&RENDEZVOUS_TAG) {
            descriptor.segments[0].seg_len -= CID_BYTES as u64;
        }
        // The caller may free or resend its own descriptor inside the callback, so we let go first.
        let raw = descriptor.into_raw();
        // SAFETY: the function came with the descriptor, which is ours again if it was before.
        unsafe {
            callback.inspect(|callback| callback(sys::module(), endpoint, raw, status_of(outcome)));
            if is_ours {
                self.descriptors.give(Descriptor::from_raw(raw));
            }
        }
    }

    fn help_recovery(&self, id: EndpointId, peer: Name) {
        // The runtime may wait for the modex entry of a process that has gone.
        let fetch =
            || if self.may_leave(id, peer) { Err(Fault::Departed) } else { modex::fetch(peer) };
        self.transport.recover(id, self.is_fault_tolerant && is_dead(peer), fetch);
    }

    /// Whether a peer owes this process nothing, and so may leave without a word.
    fn may_leave(&self, id: EndpointId, peer: Name) -> bool {
        sys::runtime().is_finalizing || self.is_disconnected(id, peer)
    }

    /// Whether a process is of another job, and no group or communicator here has it any more.
    /// `MPI_Comm_disconnect` tells a BTL nothing, but leaves only the references of the process list
    /// and, if it has added the process, r2.
    fn is_disconnected(&self, id: EndpointId, peer: Name) -> bool {
        let (proc, references) =
            (modex::proc_of(peer), 1 + c_int::from(self.added.lock().contains(&id)));
        peer.job != report::own_process().name.job
            // SAFETY: Open MPI keeps the record.
            && (proc.is_null() || unsafe { sys::glue_proc_references(proc) } <= references)
    }

    /// Open MPI aborts the job here, unless it is fault tolerant, when the peer's work then fails.
    fn report_failure(&self, failure: &Failure) {
        if !failure.had_work && self.may_leave(failure.id, failure.peer) {
            return self.transport.release_endpoint(failure.id);
        }
        let text = explain::failure(failure, self.transport.modex_entry());
        let Some(on_error) = *self.on_error.lock() else { report::die(&text) };
        report::error(&text);
        let (flags, proc) = (sys::MCA_BTL_ERROR_FLAGS_FATAL as i32, modex::proc_of(failure.peer));
        // SAFETY: Open MPI's own callback, which only reads the text.
        unsafe {
            on_error(sys::module(), flags, proc, c"btl/verbs lost a peer".as_ptr().cast_mut())
        };
    }
}
