//! What all the queue pairs on one port share.
//!
//! Every request in flight has a CQE set aside, since an error completes even unsignaled ones. CQEs
//! and send buffers are the rail's resources. A queue pair may take more only while it holds less
//! than remains free, so a peer that is computing never holds them all.

mod free_list;
mod receive_queue;

use std::{collections::VecDeque, mem};

use derive_where::derive_where;
use rustc_hash::FxHashMap;

pub use self::{free_list::*, receive_queue::*};
use super::{wire::*, *};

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
    /// A per-peer queue is in steady use, and may grow.
    Busy(QpId),
}

struct Srq<F: Fabric> {
    /// First, so that it is destroyed before its buffers.
    handle: F::Srq,
    buffers: ReceiveBuffers<F::Buffer>,
    refill_batch: usize,
    /// How many are kept posted. They take turns, so only a few can stay in the CPU's cache.
    level: usize,
}

#[derive_where(Default)]
pub struct Rail<F: Fabric> {
    lost: Option<Fault>,
    free_cqes: usize,
    send_cqes: usize,
    /// By index in `receive_queues`.
    srqs: [Option<Srq<F>>; MAX_QUEUES],
    by_number: FxHashMap<u32, QpId>,
    /// How many of those carry messages.
    message_qps: usize,
    /// The last one that was looked up.
    last: Option<(u32, QpId)>,
    free_lists: [FreeList<F::Buffer>; CLASSES],
    /// Waiters belong to the resource, so that any peer's completion can serve them.
    waiters: [VecDeque<QpId>; CQES + 1],
    waiting: usize,
    /// The queue pairs that may have unsignaled requests, send buffers or a budget.
    unsignaled: Vec<QpId>,
    /// What the replay logs may hold. They have the rule of a resource, but no queue of waiters.
    max_log_bytes: usize,
    log_bytes: usize,
    notices: Vec<Notice>,
    counters: Counters,
}

impl<F: Fabric> Rail<F> {
    pub fn new(config: &Config) -> Self {
        let free_lists = classes(config).map(|class| FreeList::new(config, class));
        let (send_cqes, max_log_bytes) = (config.send_cqes, config.replay_bytes);
        Self { free_cqes: send_cqes, send_cqes, free_lists, max_log_bytes, ..Self::default() }
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.counters
    }

    pub fn messages_sent(&self) -> u64 {
        self.counters.messages_sent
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
    pub fn lose(&mut self, fault: Fault) {
        if self.lost.is_none() {
            self.lost = Some(fault.clone());
            self.notify(Notice::Lost(fault));
        }
    }

    pub fn check_not_lost(&self) -> Result<()> {
        self.lost.clone().map_or(Ok(()), Err)
    }

    /// Gives up the queues and buffers of a rail that is lost, and has no queue pair left.
    pub fn take_resources(&mut self) -> Self {
        let (lost, counters) = (self.lost.clone(), self.counters.clone());
        mem::replace(self, Self { lost, counters, log_bytes: self.log_bytes, ..Self::default() })
    }

    pub fn add_qp(&mut self, number: u32, id: QpId) {
        self.by_number.insert(number, id);
        self.message_qps += usize::from(!id.is_rma());
    }

    pub fn remove_qp(&mut self, number: u32, id: QpId) {
        (_, self.last) = (self.by_number.remove(&number), None);
        self.message_qps -= usize::from(!id.is_rma());
        if self.unsignaled.len() > 2 * self.by_number.len() {
            self.unsignaled.retain(|&other| other != id);
        }
    }

    pub fn qps(&self) -> Vec<QpId> {
        self.by_number.values().copied().collect()
    }

    pub fn describe(&self) -> String {
        let sends: usize = self.free_lists.iter().map(|it| it.allocated - it.free.len()).sum();
        let srqs = self.srqs.iter().flatten().map(|srq| &srq.buffers);
        let receives: usize = srqs.clone().map(ReceiveBuffers::in_use).sum();
        let posted: usize = srqs.map(|buffers| buffers.posted).sum();
        let cqes = self.send_cqes.abs_diff(self.free_cqes);
        format!("{cqes} CQEs, {sends} send buffers, {receives} receives in use, {posted} posted")
    }
}

/// Resources, and those who wait for them.
impl<F: Fabric> Rail<F> {
    pub fn free_cqes(&self) -> usize {
        self.free_cqes
    }

    pub fn take_cqes(&mut self, count: usize) {
        self.free_cqes -= count;
    }

    pub fn give_cqes(&mut self, count: usize) {
        self.free_cqes += count;
    }

    /// How many can be taken before the rail is short of them. An unsignaled request can take two.
    pub fn spare_cqes(&self) -> usize {
        self.free_cqes.saturating_sub(self.send_cqes / 4 + 2)
    }

    pub fn free_log_bytes(&self) -> usize {
        self.max_log_bytes.saturating_sub(self.log_bytes)
    }

    pub fn resize_log(&mut self, old_bytes: usize, new_bytes: usize) {
        self.log_bytes = self.log_bytes + new_bytes - old_bytes;
        self.counters.replay_bytes = self.log_bytes as u64;
    }

    pub fn free_list(&mut self, class: usize) -> &mut FreeList<F::Buffer> {
        &mut self.free_lists[class]
    }

    /// The smallest class that holds the payload, which is no longer than the largest message.
    pub fn class_for(&self, payload_bytes: usize) -> usize {
        let bytes = PAYLOAD_OFFSET + payload_bytes + HEADER_BYTES;
        self.free_lists[..CLASSES - 1].iter().filter(|list| list.buffer_bytes < bytes).count()
    }

    pub fn take_buffer(&mut self, class: usize) -> Option<SendBuffer<F::Buffer>> {
        self.free_lists[class].take(class)
    }

    pub fn give_buffer(&mut self, buffer: SendBuffer<F::Buffer>) {
        self.free_lists[buffer.class()].free.push(buffer.memory);
    }

    /// Makes sure that more of a resource comes, and lists a queue pair that is new to waiting.
    pub fn wait_for(&mut self, resource: usize, waiter: Option<QpId>) {
        self.waiters[resource].extend(waiter);
        self.waiting += usize::from(waiter.is_some());
        self.notify(Notice::Short);
    }

    /// Earlier waiters can use up a new slab, so this is repeated whenever none can be served.
    fn grow_for_waiters(&mut self) {
        for (class, list) in self.free_lists.iter_mut().enumerate() {
            if !self.waiters[class].is_empty() && list.start_growing(self.message_qps) {
                self.notices.push(Notice::Empty(class));
            }
        }
    }

    /// The queue pair that has waited longest for a resource that is free, and that resource.
    pub fn next_waiter(&mut self) -> Option<(QpId, usize)> {
        if self.waiting == 0 {
            return None;
        }
        let is_free = |&resource: &usize| match resource {
            CQES => self.free_cqes > 0,
            class => !self.free_lists[class].free.is_empty(),
        };
        let Some(resource) = (0..=CQES).filter(is_free).find(|&it| !self.waiters[it].is_empty())
        else {
            self.grow_for_waiters();
            return None;
        };
        self.waiting -= 1;
        Some((self.waiters[resource].pop_front()?, resource))
    }

    pub fn unsignaled(&mut self) -> &mut Vec<QpId> {
        &mut self.unsignaled
    }
}

/// Shared receive queues.
impl<F: Fabric> Rail<F> {
    /// With its buffers.
    pub fn srq(&self, queue: u8) -> Option<(&F::Srq, &[F::Buffer])> {
        self.srqs[usize::from(queue)].as_ref().map(|srq| (&srq.handle, srq.buffers.all()))
    }

    /// Posts more buffers to a shared queue, which may be new.
    pub fn grow_srq(&mut self, queue: u8, handle: F::Srq, buffers: Vec<F::Buffer>, batch: usize) {
        let new = Srq { handle, buffers: <_>::default(), refill_batch: batch, level: batch };
        let srq = self.srqs[usize::from(queue)].get_or_insert(new);
        srq.level += buffers.len().div_ceil(8);
        srq.buffers.extend(buffers);
        self.refill_srq(queue);
    }

    fn srq_mut(&mut self, queue: u8) -> &mut Srq<F> {
        self.srqs[usize::from(queue)].as_mut().expect("a buffer has its queue")
    }

    /// Finds the queue pair that has used a receive. A queue that runs low doubles its level.
    pub fn complete_srq_receive(&mut self, queue: u8, qp_number: u32) -> Option<QpId> {
        let Srq { buffers, level, .. } = self.srq_mut(queue);
        buffers.complete();
        if buffers.posted <= *level / 4 {
            *level = buffers.all().len().min(*level * 2);
            self.counters.shared_queue_lows += u64::from(buffers.posted == 0);
        }
        let find = || Some((qp_number, *self.by_number.get(&qp_number)?));
        self.last = self.last.filter(|last| last.0 == qp_number).or_else(find);
        Some(self.last?.1)
    }

    /// The queue is refilled in batches, and sooner when it runs low.
    pub fn repost(&mut self, queue: u8, index: u32) {
        let Srq { buffers, refill_batch: batch, level, .. } = self.srq_mut(queue);
        buffers.release(index);
        if buffers.posted + *batch <= *level || buffers.posted < *batch {
            self.refill_srq(queue);
        }
    }

    fn refill_srq(&mut self, queue: u8) {
        let Srq { handle, buffers, level, .. } = self.srq_mut(queue);
        let id = WorkId::SrqReceive { queue, index: 0 };
        let posted = buffers.post(handle, level.saturating_sub(buffers.posted), id);
        posted.unwrap_or_else(|error| self.lose(error.into()));
    }
}
