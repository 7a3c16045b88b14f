//! What all the queue pairs on one port share.
//!
//! Every request in flight has a CQE set aside, since an error completes even unsignaled ones. CQEs
//! and send buffers are the rail's resources. A queue pair may take more only while it holds less
//! than remains free, so a peer that is computing never holds them all.

mod free_lists;
mod pinned;
mod receive_queue;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

pub use self::free_lists::{CLASSES, FreeLists, SendBuffer, class_bytes, class_limit};
pub use self::pinned::{Charge, Pinned, Slab};
pub use self::receive_queue::ReceiveBuffers;
use super::config::Config;
use super::counters::Counters;
use super::fabric::{Capabilities, Fabric};
use super::fault::Fault;
use super::ids::{QpId, WorkId};
use super::wire::frame;
use super::wire::modex::Link;

/// The resource that comes after each class of send buffers.
pub const CQES: usize = CLASSES;

/// What has happened on a rail, and must be acted on once the present call has returned.
pub enum Notice {
    Broken(QpId),
    Lost(Fault),
    /// A resource is running out, so every unsignaled request should get a completion.
    Short,
    /// This class of send buffers is empty, and may grow.
    Empty(usize),
}

struct Srq<F: Fabric> {
    /// First, so that it is destroyed before its buffers.
    handle: F::Srq,
    buffers: ReceiveBuffers<F::Buffer>,
    refill_batch: usize,
}

pub struct Rail<F: Fabric> {
    link: Link,
    inline_bytes: usize,
    lost: Option<Fault>,
    free_cqes: usize,
    send_cqes: usize,
    /// By index in `receive_queues`.
    srqs: Vec<Option<Srq<F>>>,
    by_number: FxHashMap<u32, QpId>,
    free_lists: FreeLists<F::Buffer>,
    /// Waiters belong to the resource, so that any peer's completion can serve them.
    waiters: [VecDeque<QpId>; CQES + 1],
    waiting: usize,
    /// The queue pairs that may have unsignaled requests or a budget.
    unsignaled: Vec<QpId>,
    /// A cache line for requests that need memory and carry no data.
    scratch: Option<Slab<F::Buffer>>,
    /// Where an inline frame is put together.
    inline_frame: Box<[u8]>,
    notices: Vec<Notice>,
    counters: Counters,
    rma_bytes: u64,
}

impl<F: Fabric> Rail<F> {
    pub fn new(index: usize, capabilities: &Capabilities, config: &Config) -> Self {
        let inline_bytes = config.max_inline_bytes.min(capabilities.max_inline_bytes);
        let (max_bytes, pool_bytes) = (config.max_message_bytes(), config.send_pool_bytes);
        Self {
            link: capabilities.port.link,
            inline_bytes,
            lost: None,
            free_cqes: config.send_cqes,
            send_cqes: config.send_cqes,
            srqs: config.queues.iter().map(|_| None).collect(),
            by_number: FxHashMap::default(),
            free_lists: FreeLists::new(index, max_bytes, pool_bytes, config.send_cqes),
            waiters: Default::default(),
            waiting: 0,
            unsignaled: Vec::new(),
            scratch: None,
            inline_frame: vec![0; frame::buffer_bytes(inline_bytes)].into(),
            notices: Vec::new(),
            counters: Counters::default(),
            rma_bytes: 0,
        }
    }

    pub fn link(&self) -> Link {
        self.link
    }

    pub fn inline_bytes(&self) -> usize {
        self.inline_bytes
    }

    pub fn inline_frame(&mut self) -> &mut [u8] {
        &mut self.inline_frame
    }

    pub fn set_scratch(&mut self, scratch: Slab<F::Buffer>) {
        self.scratch = Some(scratch);
    }

    pub fn scratch(&self) -> &F::Buffer {
        &self.scratch.as_ref().expect("a rail with queue pairs is set up").buffers[0]
    }

    pub fn free_lists(&mut self) -> &mut FreeLists<F::Buffer> {
        &mut self.free_lists
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.counters
    }

    /// The bytes that puts and gets have moved.
    pub fn rma_bytes(&mut self) -> &mut u64 {
        &mut self.rma_bytes
    }

    #[cold]
    pub fn notify(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop()
    }

    /// Whether there may be a notice, or a waiter to serve.
    pub fn needs_attention(&self) -> bool {
        self.notices.len() | self.waiting != 0
    }

    /// The rail will never work again.
    #[cold]
    pub fn lose(&mut self, fault: Fault) {
        if self.lost.is_none() {
            self.lost = Some(fault.clone());
            self.notify(Notice::Lost(fault));
        }
    }

    pub fn check_not_lost(&self) -> Result<(), Fault> {
        self.lost.clone().map_or(Ok(()), Err)
    }

    pub fn add_qp(&mut self, number: u32, id: QpId) {
        self.by_number.insert(number, id);
    }

    pub fn remove_qp(&mut self, number: u32, id: QpId) {
        self.by_number.remove(&number);
        if self.unsignaled.len() > 2 * self.by_number.len() {
            self.unsignaled.retain(|&other| other != id);
        }
    }

    pub fn qps(&self) -> Vec<QpId> {
        self.by_number.values().copied().collect()
    }

    pub fn describe(&self) -> String {
        let posted: Vec<_> = self.srqs.iter().flatten().map(|srq| srq.buffers.posted()).collect();
        let (free, all, buffers) = (self.free_cqes, self.send_cqes, self.free_lists.in_use());
        format!(
            "{free} of {all} CQEs for sends free, {buffers} send buffers in use, \
             shared receives posted {posted:?}"
        )
    }

    /// The counts of what is taken and has not come back.
    pub fn leftovers(&self) -> [(usize, &'static str); 3] {
        let receives = self.srqs.iter().flatten().map(|srq| srq.buffers.in_use()).sum();
        [
            (self.send_cqes.abs_diff(self.free_cqes), "CQEs"),
            (self.free_lists.in_use(), "send buffers"),
            (receives, "shared receives"),
        ]
    }
}

/// Resources, and those who wait for them.
impl<F: Fabric> Rail<F> {
    pub fn free_cqes(&self) -> usize {
        self.free_cqes
    }

    /// How many can be taken before the rail is short of them. An unsignaled request can take two.
    pub fn spare_cqes(&self) -> usize {
        self.free_cqes.saturating_sub(self.send_cqes / 4 + 2)
    }

    pub fn take_cqes(&mut self, count: usize) {
        self.free_cqes -= count;
    }

    pub fn give_cqes(&mut self, count: usize) {
        self.free_cqes += count;
    }

    pub fn add_waiter(&mut self, resource: usize, id: QpId) {
        self.waiters[resource].push_back(id);
        self.waiting += 1;
    }

    /// The queue pair that has waited longest for a resource that is free, and that resource.
    pub fn next_waiter(&mut self) -> Option<(QpId, usize)> {
        let is_free = |&resource: &usize| match resource {
            CQES => self.free_cqes > 0,
            class => !self.free_lists.is_empty(class),
        };
        let resource = (0..=CQES).filter(is_free).find(|&it| !self.waiters[it].is_empty())?;
        self.waiting -= 1;
        Some((self.waiters[resource].pop_front()?, resource))
    }

    pub fn list_unsignaled(&mut self, id: QpId) {
        self.unsignaled.push(id);
    }

    pub fn unsignaled(&self) -> &[QpId] {
        &self.unsignaled
    }

    pub fn next_unsignaled(&mut self) -> Option<QpId> {
        self.unsignaled.pop()
    }
}

/// Shared receive queues.
impl<F: Fabric> Rail<F> {
    /// With the number of its buffers.
    pub fn srq(&self, queue: usize) -> Option<(F::Srq, usize)> {
        self.srqs[queue].as_ref().map(|srq| (srq.handle.clone(), srq.buffers.total()))
    }

    /// Posts more buffers to a shared queue, which may be new.
    pub fn grow_srq(&mut self, queue: usize, handle: F::Srq, slab: Slab<F::Buffer>, batch: usize) {
        match &mut self.srqs[queue] {
            Some(srq) => srq.buffers.extend(slab),
            none => {
                let buffers = ReceiveBuffers::new(slab);
                *none = Some(Srq { handle, buffers, refill_batch: batch });
            }
        }
        self.refill_srq(queue as u32);
    }

    fn srq_mut(&mut self, queue: u32) -> &mut Srq<F> {
        self.srqs[queue as usize].as_mut().expect("a buffer has its queue")
    }

    /// Notes that a receive has completed, and finds the queue pair that used it.
    pub fn complete_srq_receive(&mut self, queue: u32, qp_number: u32) -> Option<QpId> {
        let buffers = &mut self.srq_mut(queue).buffers;
        buffers.complete();
        self.counters.shared_queue_lows += u64::from(buffers.posted() == 0);
        self.by_number.get(&qp_number).copied()
    }

    pub fn srq_buffer(&mut self, queue: u32, index: u32) -> &F::Buffer {
        self.srq_mut(queue).buffers.buffer(index)
    }

    /// The queue is refilled in batches, and sooner when it runs low.
    pub fn repost(&mut self, queue: u32, index: u32) {
        let Srq { buffers, refill_batch, .. } = self.srq_mut(queue);
        buffers.release(index);
        if buffers.idle() >= *refill_batch || buffers.posted() < *refill_batch {
            self.refill_srq(queue);
        }
    }

    fn refill_srq(&mut self, queue: u32) {
        let Srq { handle, buffers, .. } = self.srq_mut(queue);
        let work_id = |index| WorkId::SrqReceive { queue, index };
        if let Err(error) = buffers.post(handle, buffers.idle(), work_id) {
            self.lose(error.into());
        }
    }
}
