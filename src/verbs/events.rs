//! Turns readable descriptors into the transport's events. Each is acknowledged as soon as it is read.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;

use rdma_sys::ibv_event_type::*;
use rdma_sys::{ibv_ack_async_event, ibv_cq, ibv_event_type_str, ibv_get_async_event, ibv_srq};

use super::device::Device;
use super::fabric::{Origin, ReplyTo, Verbs};
use super::queue_pair::OwnedQp;
use super::removals::Removals;
use super::sys::{RawAsyncEvent, literal};
use super::waiter::Ready;
use crate::protocol::fabric::{AsyncEvent, CqKind};
use crate::protocol::fault::{DeviceError, Fault};

/// How often one call looks for events before it gives up on those that mean nothing. Whatever is
/// left keeps the waiter awake.
const MAX_ROUNDS: usize = 256;

/// A descriptor that the waiter watches. All but the first two come with a rail.
#[derive(Clone, Copy)]
pub enum Source {
    Rdmacm,
    Removals,
    /// The rail's device, which its other rails share.
    Device(usize),
    Datagrams(usize),
    Service(usize),
}

impl Source {
    pub fn token(self) -> u64 {
        let (kind, rail) = match self {
            Self::Rdmacm => (0, 0),
            Self::Device(rail) => (1, rail),
            Self::Datagrams(rail) => (2, rail),
            Self::Service(rail) => (3, rail),
            Self::Removals => (4, 0),
        };
        (rail as u64) << 3 | kind
    }

    fn from_token(token: u64) -> Self {
        let rail = (token >> 3) as usize;
        [
            Self::Rdmacm,
            Self::Device(rail),
            Self::Datagrams(rail),
            Self::Service(rail),
            Self::Removals,
        ][token as usize & 7]
    }
}

/// What a device's event means here.
enum Notice {
    Event(AsyncEvent<Verbs>),
    DeviceLost(&'static str),
    /// Its state or its addresses have changed. With the device's number for it.
    Port(u8),
}

impl Verbs {
    pub(super) fn take_event(&mut self) -> Option<AsyncEvent<Self>> {
        for _ in 0..MAX_ROUNDS {
            if !self.events.is_empty() {
                break;
            }
            if self.waiter.ready().map(|ready| self.serve(ready)).count() == 0 {
                break;
            }
        }
        self.events.pop_front()
    }

    fn serve(&mut self, ready: Ready) {
        let source = Source::from_token(ready.token);
        let (rail, outcome) = match source {
            Source::Rdmacm => {
                let event = self.rdmacm.as_mut().and_then(|manager| manager.serve());
                return match event {
                    Some(AsyncEvent::RailLost { rail, fault: Fault::DeviceLost(cause) }) => {
                        self.lose_device(rail, cause)
                    }
                    event => event.into_iter().for_each(|event| self.raise(event)),
                };
            }
            Source::Removals => {
                let Some(name) = self.removals.as_ref().and_then(Removals::next) else { return };
                let rail = self
                    .rails
                    .iter()
                    .position(|it| it.device.file_name == name && !it.device.is_lost());
                return rail
                    .into_iter()
                    .for_each(|rail| self.lose_device(rail, "it is being removed"));
            }
            Source::Device(rail) | Source::Datagrams(rail) | Source::Service(rail)
                if ready.closed =>
            {
                self.unwatch(source);
                return self.lose_device(rail, "the kernel closed it");
            }
            Source::Device(rail) => {
                return match next_notice(&self.rails[rail].device) {
                    Some(Notice::Event(event)) => self.raise(event),
                    Some(Notice::DeviceLost(cause)) => self.lose_device(rail, cause),
                    Some(Notice::Port(number)) => self.note_port_change(rail, number),
                    None => {}
                };
            }
            Source::Datagrams(rail) => (rail, self.serve_datagrams(rail)),
            Source::Service(rail) => (rail, self.serve_service(rail)),
        };
        if let Err(error) = outcome {
            self.unwatch(source);
            self.raise(AsyncEvent::RailLost { rail, fault: error.into() });
        }
    }

    fn serve_datagrams(&mut self, rail: usize) -> Result<(), DeviceError> {
        let Some(manager) = &mut self.udcm[rail] else { return Ok(()) };
        manager.serve(|datagram| {
            let reply_to = Some(ReplyTo(Origin::Udcm { rail, address: datagram.sender }));
            self.events.push_back(AsyncEvent::Handshake { rail, reply_to, data: datagram.step });
        })
    }

    fn serve_service(&mut self, rail: usize) -> Result<(), DeviceError> {
        let cq = self.cq(rail, CqKind::Service);
        cq.take_event();
        if !self.is_service_muted {
            cq.arm()?;
        }
        self.raise(AsyncEvent::Service { rail });
        Ok(())
    }

    pub(super) fn set_service_muted(&mut self, is_muted: bool) {
        self.is_service_muted = is_muted;
        for rail in (0..self.rails.len()).filter(|_| !is_muted) {
            if let Some(Err(error)) =
                self.cqs[rail][CqKind::Service as usize].as_ref().map(|cq| cq.arm())
            {
                self.raise(AsyncEvent::RailLost { rail, fault: error.into() });
            }
        }
    }

    /// Queues an event. A rail is lost once, however many sources say so.
    fn raise(&mut self, event: AsyncEvent<Self>) {
        if let AsyncEvent::RailLost { rail, .. } = event
            && std::mem::replace(&mut self.lost[rail], true)
        {
            return;
        }
        self.events.push_back(event);
    }

    fn note_port_change(&mut self, on_rail: usize, number: u8) {
        let place = (self.rails[on_rail].port.device, number);
        for rail in self.rails.iter().filter(|it| (it.port.device, it.port.number) == place) {
            rail.find_gid_again();
            if !rail.is_active() {
                self.fallbacks[rail.index].note_port_down();
            }
            self.events.push_back(AsyncEvent::PortChanged { rail: rail.index });
        }
    }

    /// The kernel removes a device only once no process has it open.
    pub(super) fn release(&mut self, rail: usize) {
        // A queue that cannot be destroyed any more keeps its descriptor.
        self.unwatch(Source::Service(rail));
        self.unwatch(Source::Datagrams(rail));
        (self.cqs[rail], self.udcm[rail], self.released[rail]) = (Default::default(), None, true);
        self.rdmacm.iter_mut().for_each(|manager| manager.forget(rail));
        self.events.retain(
            |it| !matches!(it, AsyncEvent::Handshake { rail: other, .. } if *other == rail),
        );
        while self.parked.len() > 0 {
            self.parked.release_oldest();
        }
        self.close_if_gone(rail);
    }

    fn close_if_gone(&self, rail: usize) {
        let device = &self.rails[rail].device;
        let mut rails = self.rails.iter().filter(|it| Arc::ptr_eq(&it.device, device));
        if device.is_lost() && rails.all(|it| self.released[it.index]) {
            self.unwatch(Source::Device(rail));
            device.close();
        }
    }

    fn lose_device(&mut self, on_rail: usize, cause: &'static str) {
        self.rails[on_rail].device.note_loss();
        self.close_if_gone(on_rail);
        for rail in 0..self.rails.len() {
            if self.rails[rail].port.device == self.rails[on_rail].port.device {
                self.raise(AsyncEvent::RailLost { rail, fault: Fault::DeviceLost(cause) });
            }
        }
    }

    fn unwatch(&self, source: Source) {
        let fd: Option<RawFd> = match source {
            Source::Rdmacm | Source::Removals => None,
            Source::Device(rail) => Some(self.rails[rail].device.event_fd()),
            Source::Datagrams(rail) => self.udcm[rail].as_ref().map(|own| own.event_fd()),
            Source::Service(rail) => {
                self.cqs[rail][CqKind::Service as usize].as_ref().and_then(|cq| cq.channel_fd())
            }
        };
        fd.into_iter().for_each(|fd| self.waiter.unwatch(fd));
    }
}

fn next_notice(device: &Device) -> Option<Notice> {
    let mut event = RawAsyncEvent { element: ptr::null_mut(), event_type: 0 };
    // SAFETY: the context is open and does not block, and the two event structures are alike.
    unsafe {
        if ibv_get_async_event(device.context(), (&raw mut event).cast()) != 0 {
            return None;
        }
        let notice = interpret(device, &event);
        ibv_ack_async_event((&raw mut event).cast());
        notice
    }
}

/// Events about the queues of another library that uses librdmacm's context mean nothing here.
///
/// # Safety
///
/// The event is not yet acknowledged, which keeps the object that it names alive.
unsafe fn interpret(device: &Device, event: &RawAsyncEvent) -> Option<Notice> {
    let known = [
        IBV_EVENT_DEVICE_FATAL,
        IBV_EVENT_PORT_ERR,
        IBV_EVENT_PORT_ACTIVE,
        IBV_EVENT_GID_CHANGE,
        IBV_EVENT_CQ_ERR,
        IBV_EVENT_SRQ_ERR,
        IBV_EVENT_QP_LAST_WQE_REACHED,
        IBV_EVENT_QP_FATAL,
        IBV_EVENT_QP_REQ_ERR,
        IBV_EVENT_QP_ACCESS_ERR,
    ];
    let kind = known.into_iter().find(|&kind| kind as u32 == event.event_type)?;
    // SAFETY: the name is a literal, and the event's type says what its element is.
    unsafe {
        let name = literal(ibv_event_type_str(kind));
        let lost = |queue_context| {
            Some(AsyncEvent::RailLost {
                rail: device.rail_of(queue_context)?,
                fault: Fault::DeviceLost(name),
            })
        };
        let context = || OwnedQp::context(device, event.element.cast());
        Some(Notice::Event(match kind {
            IBV_EVENT_DEVICE_FATAL => return Some(Notice::DeviceLost(name)),
            IBV_EVENT_PORT_ERR | IBV_EVENT_PORT_ACTIVE | IBV_EVENT_GID_CHANGE => {
                return Some(Notice::Port((&raw const event.element).cast::<c_int>().read() as u8));
            }
            IBV_EVENT_CQ_ERR => lost((*event.element.cast::<ibv_cq>()).cq_context)?,
            IBV_EVENT_SRQ_ERR => lost((*event.element.cast::<ibv_srq>()).srq_context)?,
            IBV_EVENT_QP_LAST_WQE_REACHED => AsyncEvent::LastWqeReached { context: context()? },
            _ => AsyncEvent::Broken {
                context: context()?,
                fault: Fault::Event { event: name, status: 0 },
            },
        }))
    }
}
