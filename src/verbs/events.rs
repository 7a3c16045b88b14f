//! Turns readable descriptors into the transport's events. Each is acknowledged as soon as it is read.

use std::os::fd::RawFd;
use std::ptr;

use rdma_sys::ibv_event_type::*;
use rdma_sys::{ibv_ack_async_event, ibv_cq, ibv_event_type_str, ibv_get_async_event, ibv_srq};

use super::device::Device;
use super::fabric::{Origin, ReplyTo, Verbs};
use super::queue_pair::OwnedQp;
use super::sys::{RawAsyncEvent, literal};
use super::waiter::Ready;
use crate::protocol::fabric::{AsyncEvent, CqKind};
use crate::protocol::fault::{DeviceError, Fault};

/// How often one call looks for events before it gives up on those that mean nothing. Whatever is
/// left keeps the waiter awake.
const MAX_ROUNDS: usize = 256;

/// A descriptor that the waiter watches. Each but rdma_cm's comes with a rail.
#[derive(Clone, Copy)]
pub enum Source {
    Rdmacm,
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
        };
        (rail as u64) << 2 | kind
    }

    fn from_token(token: u64) -> Self {
        let rail = (token >> 2) as usize;
        [Self::Rdmacm, Self::Device(rail), Self::Datagrams(rail), Self::Service(rail)]
            [token as usize & 3]
    }
}

/// What a device's event means here.
enum Notice {
    Event(AsyncEvent<Verbs>),
    DeviceLost(&'static str),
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
                return event.into_iter().for_each(|event| self.raise(event));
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
        self.cq(rail, CqKind::Service).rearm()?;
        self.raise(AsyncEvent::Service { rail });
        Ok(())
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

    fn lose_device(&mut self, on_rail: usize, cause: &'static str) {
        for rail in 0..self.rails.len() {
            if self.rails[rail].port.device == self.rails[on_rail].port.device {
                self.raise(AsyncEvent::RailLost { rail, fault: Fault::DeviceLost(cause) });
            }
        }
    }

    fn unwatch(&self, source: Source) {
        let fd: Option<RawFd> = match source {
            Source::Rdmacm => self.rdmacm.as_ref().map(|manager| manager.event_fd()),
            Source::Device(rail) => Some(self.rails[rail].device.event_fd()),
            Source::Datagrams(rail) => self.udcm[rail].as_ref().map(|own| own.event_fd()),
            Source::Service(rail) => self.cq(rail, CqKind::Service).channel_fd(),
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

/// Events about ports mean nothing here: a link that stays down exhausts the retry timers. Nor
/// do those about the queues of another library that uses librdmacm's context.
///
/// # Safety
///
/// The event is not yet acknowledged, which keeps the object that it names alive.
unsafe fn interpret(device: &Device, event: &RawAsyncEvent) -> Option<Notice> {
    let known = [
        IBV_EVENT_DEVICE_FATAL,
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
