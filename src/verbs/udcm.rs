//! Carries handshakes in unreliable datagrams, which need neither IP addresses nor rdma_cm.
//!
//! Any datagram may be lost. Sending them again is the transport's job.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::*;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::memory::Buffer;
use super::queue_pair::{Change, OwnedQp, Parts};
use super::queues::{CompletionQueue, Cq};
use super::rail::Rail;
use super::registrar::Rights;
use super::sys::{check, created};
use crate::protocol::fabric::{Cq as _, POLL_FAILED, PrivateData, QpAttributes, ReceiveQueue};
use crate::protocol::fault::DeviceError;
use crate::protocol::wire::Bytes;
use crate::protocol::wire::modex::{Method, Port};

/// The buffers with the first identifiers send, and the rest receive.
const SENDS: usize = 16;
const RECEIVES: usize = 104;
const BUFFER_BYTES: usize = 128;

/// Every datagram lands after room for a global route header.
const HEADER_BYTES: usize = size_of::<ibv_grh>();
static_assertions::const_assert!(HEADER_BYTES + size_of::<Datagram>() <= BUFFER_BYTES);

/// Keeps out other programs' datagrams. The top bit would need privilege.
const QUEUE_KEY: u32 = 0x6274_6c76;

/// Datagrams that wait for a send buffer. Any more count as lost.
const MAX_BACKLOG: usize = 1 << 16;

/// How long closing waits for the last datagrams to leave.
const LINGER: Duration = Duration::from_millis(100);

/// Where a process takes its handshakes on one port.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    pub gid: [u8; 16],
    queue_pair: U32,
    lid: U16,
}

impl From<&Port> for Address {
    fn from(port: &Port) -> Self {
        let queue_pair = if port.method == Method::Udcm { port.service } else { port.fallback };
        Self { gid: port.gid, queue_pair, lid: port.lid }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Datagram {
    pub step: PrivateData,
    pub sender: Address,
}

/// Connects a reliable queue pair to one on the port at `peer`.
pub fn connect(
    rail: &Rail,
    queue_pair: &OwnedQp,
    peer: Address,
    attributes: &QpAttributes,
) -> Result<(), DeviceError> {
    queue_pair.apply(rail.ready_to_receive(rail.route(peer.gid, peer.lid.get()), attributes))?;
    queue_pair.apply(rail.ready_to_send(attributes))
}

/// An address handle, which must last until the send that uses it completes.
struct Handle(*mut ibv_ah);

// SAFETY: libibverbs is thread safe.
unsafe impl Send for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, no send uses it, and its manager keeps the device open.
        unsafe { ibv_destroy_ah(self.0) };
    }
}

/// One rail's datagram queue pair. The fields drop in order, so it stops before its memory goes.
pub struct Manager {
    queue_pair: OwnedQp,
    /// One for each send buffer that is in flight.
    handles: [Option<Handle>; SENDS],
    buffers: Vec<Buffer>,
    completions: Arc<CompletionQueue>,
    backlog: VecDeque<(Address, PrivateData)>,
    rail: Arc<Rail>,
}

impl Manager {
    pub fn open(rail: &Arc<Rail>) -> Result<Self, DeviceError> {
        let device = &rail.device;
        let completions = Arc::new(CompletionQueue::armed(rail, SENDS + RECEIVES)?);
        let parts = Parts {
            kind: ibv_qp_type::IBV_QPT_UD,
            context: None,
            sends: Arc::clone(&completions),
            receives: Arc::clone(&completions),
            shared: None,
            send_depth: SENDS,
            receive_depth: RECEIVES,
            inline_bytes: 0,
        };
        let rights = Rights { local_write: true, ..Rights::default() };
        let mut manager = Self {
            queue_pair: OwnedQp::new(device, parts)?,
            handles: [const { None }; SENDS],
            buffers: Buffer::allocate(device, SENDS + RECEIVES, BUFFER_BYTES, rights)?,
            completions,
            backlog: VecDeque::new(),
            rail: Arc::clone(rail),
        };
        manager.start().map(|()| manager)
    }

    pub fn number(&self) -> u32 {
        self.queue_pair.number()
    }

    pub fn event_fd(&self) -> RawFd {
        self.completions.channel_fd().expect("the queue is armed")
    }

    fn start(&mut self) -> Result<(), DeviceError> {
        let mut initialize = Change::to(IBV_QPS_INIT);
        initialize.attributes.pkey_index = self.rail.pkey_index;
        initialize.attributes.port_num = self.rail.port.number;
        initialize.attributes.qkey = QUEUE_KEY;
        initialize.mask |= Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
        self.queue_pair.apply(initialize)?;
        self.post_receives(SENDS..SENDS + RECEIVES)?;
        self.queue_pair.apply(Change::to(IBV_QPS_RTR))?;
        let mut ready = Change::to(IBV_QPS_RTS);
        ready.mask |= Mask::IBV_QP_SQ_PSN;
        self.queue_pair.apply(ready)
    }

    /// One failed datagram stops the queue pair, and must not cut off every other peer. A reset
    /// keeps the number that they know.
    fn restart(&mut self) -> Result<(), DeviceError> {
        self.queue_pair.apply(Change::to(IBV_QPS_RESET))?;
        let mut stale = Cq::new(Arc::clone(&self.completions));
        while stale.poll().ok_or(POLL_FAILED)? > 0 {}
        self.handles = [const { None }; SENDS];
        self.start()
    }

    fn post_receives(&mut self, ids: impl Iterator<Item = usize>) -> Result<(), DeviceError> {
        self.queue_pair.post_receives(0, ids.map(|id| (id as u64, &self.buffers[id])))
    }

    pub fn send(&mut self, to: Address, step: &PrivateData) -> Result<(), DeviceError> {
        let Some(id) = self.handles.iter().position(Option::is_none) else {
            if self.backlog.len() < MAX_BACKLOG {
                self.backlog.push_back((to, *step));
            }
            return Ok(());
        };
        let mut route = self.rail.route(to.gid, to.lid.get());
        // SAFETY: the domain is live.
        let handle = unsafe { ibv_create_ah(self.rail.device.domain(), &mut route) };
        let handle = match created("ibv_create_ah", handle) {
            // On Ethernet the neighbour did not answer, which may be one more lost packet.
            Err(DeviceError { errno: libc::ETIMEDOUT | libc::EHOSTUNREACH, .. }) => return Ok(()),
            other => Handle(other?),
        };
        let sender = Address { queue_pair: self.number().into(), ..(&self.rail.port).into() };
        let datagram = Datagram { step: *step, sender };
        self.buffers[id].write(0, datagram.as_bytes());
        let mut entry = self.buffers[id].entry(0..size_of::<Datagram>());
        let ud = ud_t { ah: handle.0, remote_qpn: to.queue_pair.get(), remote_qkey: QUEUE_KEY };
        let mut request = ibv_send_wr {
            wr_id: id as u64,
            sg_list: &mut entry,
            num_sge: 1,
            opcode: ibv_wr_opcode::IBV_WR_SEND,
            send_flags: ibv_send_flags::IBV_SEND_SIGNALED.0,
            wr: wr_t { ud },
            // SAFETY: a request holds only numbers and pointers.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the buffer and the handle are kept until the send completes.
        let status =
            unsafe { ibv_post_send(self.queue_pair.raw(), &mut request, &mut ptr::null_mut()) };
        check("ibv_post_send", status)?;
        self.handles[id] = Some(handle);
        Ok(())
    }

    /// Hands over what has arrived, and sends what was waiting.
    pub fn serve(&mut self, mut deliver: impl FnMut(Datagram)) -> Result<(), DeviceError> {
        self.completions.take_event();
        self.completions.arm()?;
        let mut cq = Cq::new(Arc::clone(&self.completions));
        let mut emptied = Vec::new();
        let mut failed = false;
        // Nothing is posted meanwhile, so a flood cannot keep this loop going.
        while let count @ 1.. = cq.poll().ok_or(POLL_FAILED)? {
            for completion in (0..count).map(|index| cq.completion(index)) {
                let id = completion.id as usize;
                match completion.result {
                    Err(_) => failed = true,
                    Ok(_) if id < SENDS => self.handles[id] = None,
                    Ok(bytes) => {
                        if bytes as usize == HEADER_BYTES + size_of::<Datagram>() {
                            let mut datagram = Datagram::new_zeroed();
                            self.buffers[id].read(HEADER_BYTES, datagram.as_mut_bytes());
                            deliver(datagram);
                        }
                        emptied.push(id);
                    }
                }
            }
        }
        if failed { self.restart() } else { self.post_receives(emptied.into_iter()) }?;
        while self.handles.iter().any(Option::is_none)
            && let Some((to, step)) = self.backlog.pop_front()
        {
            // Its sender has moved on, and will take this for a loss.
            let _ = self.send(to, &step);
        }
        Ok(())
    }
}

impl Drop for Manager {
    /// The last datagrams tell of disconnections, which destroying the queue pair would discard.
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        while self.handles.iter().any(Option::is_some)
            && Instant::now() < deadline
            && self.serve(|_| {}).is_ok()
        {
            thread::yield_now();
        }
    }
}
