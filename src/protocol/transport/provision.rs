//! Getting queues and registered memory from the device, as they are first needed.

use std::time::Duration;

use super::Transport;
use super::serve::Timer;
use crate::protocol::batch::Client;
use crate::protocol::budget::{self, SERVICE_DEPTH};
use crate::protocol::config::Sharing;
use crate::protocol::fabric::{Access, Channel, Fabric, QueuePairSpec, Receiver, Receives};
use crate::protocol::fault::{DeviceError, Fault};
use crate::protocol::frame::{self, CACHE_LINE_BYTES, CONTROL_BYTES};
use crate::protocol::lane::{Lane, LaneId, Role};
use crate::protocol::peer::PeerId;
use crate::protocol::pool::CLASSES;
use crate::protocol::rail::{Room, Shared};
use crate::protocol::receive_queue::ReceiveQueue;
use crate::protocol::work_id::Home;

/// How long a pool makes do after it has failed to grow.
const REGROW_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// Nothing works without it.
    Essential,
    /// It only adds speed, and so stays within the plan.
    Optional,
}

/// A lane's own receives.
struct OwnReceives {
    count: usize,
    payload_bytes: usize,
    channel: Channel,
}

impl<F: Fabric, C: Client> Transport<F, C> {
    pub(super) fn allocate(
        &mut self,
        rail: usize,
        count: usize,
        bytes: usize,
        access: Access,
        need: Need,
    ) -> Result<Vec<F::Buffer>, Fault> {
        let need_bytes = self.counters.pinned_bytes as usize
            + (count * bytes).next_multiple_of(self.plan.page_bytes);
        if let Some(limit_bytes) = self.plan.pool_limit_bytes
            && need == Need::Optional
            && need_bytes > limit_bytes
        {
            return Err(Fault::Memlock { need_bytes, limit_bytes });
        }
        let buffers = self.fabric.allocate(rail, count, bytes, access).map_err(|error| {
            self.ready.wants_memory = true;
            let need_bytes = need_bytes + self.plan.overhead_bytes;
            match self.plan.config.memlock_bytes {
                Some(limit_bytes) if need_bytes > limit_bytes => {
                    Fault::Memlock { need_bytes, limit_bytes }
                }
                _ => error.into(),
            }
        })?;
        self.counters.pinned_bytes = need_bytes as u64;
        self.counters.peak_pinned_bytes = self.counters.peak_pinned_bytes.max(need_bytes as u64);
        Ok(buffers)
    }

    pub(super) fn open_first_rail(&mut self) -> Result<(), Fault> {
        self.open_rail(0)?;
        for queue in 0..self.plan.config.queues.len() {
            if self.plan.config.queues[queue].shared_depth() > 0 {
                self.stock_shared(0, queue, 1)?;
            }
        }
        Ok(())
    }

    /// Every class gets a slab now, so that whoever later waits for one is owed a completion.
    fn open_rail(&mut self, rail: usize) -> Result<(), Fault> {
        if let Some(fault) = &self.rails[rail].lost {
            return Err(fault.clone());
        }
        for class in 0..CLASSES {
            if !self.rails[rail].pool.is_stocked(class) {
                self.add_slab(rail, class, Need::Essential)?;
            }
        }
        if self.rails[rail].beacon.is_none() {
            let pinned_before = self.counters.pinned_bytes;
            let mut beacon =
                self.allocate(rail, 1, CACHE_LINE_BYTES, Access::Remote, Need::Essential)?;
            self.fabric
                .open_channel(rail, Channel::Main, self.plan.completions)
                .inspect_err(|_| self.counters.pinned_bytes = pinned_before)?;
            self.rails[rail].beacon = beacon.pop();
        }
        Ok(())
    }

    fn add_slab(&mut self, rail: usize, class: usize, need: Need) -> Result<(), Fault> {
        if let Some((count, bytes)) = self.rails[rail].pool.next_slab(class) {
            let buffers = self.allocate(rail, count, bytes, Access::Local, need)?;
            self.rails[rail].pool.add_slab(class, buffers);
        }
        Ok(())
    }

    #[cold]
    pub(super) fn grow_pool(&mut self, rail: usize, class: usize) {
        if self.add_slab(rail, class, Need::Optional).is_err() {
            self.rails[rail].pool.stop_growing(class);
            self.after(REGROW_PAUSE, Timer::Regrow { rail, class });
        }
    }

    /// Opens a shared queue if need be, and gives it the buffers that this many lanes deserve.
    fn stock_shared(&mut self, rail: usize, index: usize, lanes: usize) -> Result<(), Fault> {
        let spec = self.plan.config.queues[index];
        if self.rails[rail].shared[index].is_none() {
            let handle = self.fabric.create_shared_queue(rail, spec.depth)?;
            self.rails[rail].shared[index] =
                Some(Shared { handle, queue: ReceiveQueue::new(), lanes: 0 });
        }
        let stock = self.rails[rail].shared(index).queue.buffers().len();
        let count = budget::shared_buffers(&spec, lanes).saturating_sub(stock);
        if count == 0 {
            return Ok(());
        }
        let need = if stock == 0 { Need::Essential } else { Need::Optional };
        let bytes = frame::buffer_bytes(spec.message_bytes);
        match self.allocate(rail, count, bytes, Access::Local, need) {
            Ok(buffers) => self.rails[rail].shared(index).queue.extend(buffers),
            Err(_) if need == Need::Optional => return Ok(()),
            Err(fault) => return Err(fault),
        }
        Ok(self
            .refill_shared(rail, index)
            .inspect_err(|&error| self.lose_rail(rail, error.into()))?)
    }

    pub(super) fn refill_shared(&mut self, rail: usize, index: usize) -> Result<(), DeviceError> {
        let Shared { handle, queue, .. } = self.rails[rail].shared(index);
        let home = Home::Shared(index as u32);
        queue.refill(&mut self.fabric, Receiver::Shared(handle), home, queue.idle())
    }

    /// What a lane receives into, unless it is a shared queue. A transfer lane has receives only if
    /// it is `served`.
    fn own_receives(&self, role: Role, served: bool) -> Option<OwnReceives> {
        match role {
            Role::Messages { queue } => {
                let spec = &self.plan.config.queues[queue];
                matches!(spec.sharing, Sharing::PerPeer { .. }).then(|| OwnReceives {
                    count: budget::own_buffers(spec),
                    payload_bytes: spec.message_bytes,
                    channel: Channel::Main,
                })
            }
            Role::Transfers { .. } => Some(OwnReceives {
                count: if served { SERVICE_DEPTH } else { 0 },
                payload_bytes: CONTROL_BYTES,
                channel: if served { Channel::Service } else { Channel::Main },
            }),
        }
    }

    /// The room in the completion queue that a lane's own receives complete on.
    pub(super) fn room(&mut self, rail: usize, role: Role) -> Option<&mut Room> {
        let rail = &mut self.rails[rail];
        if role.is_messages() { Some(&mut rail.main) } else { rail.service.as_mut() }
    }

    /// Makes a lane with its receives posted, and adds it to the peer's.
    pub(super) fn create_lane(
        &mut self,
        peer: PeerId,
        rail: usize,
        role: Role,
        served: bool,
    ) -> Result<LaneId, Fault> {
        let lane = self.build_lane(peer, rail, role, served);
        // Drivers pin their queues too, so cached registrations may be in the way of any step.
        self.ready.wants_memory |= matches!(lane, Err(Fault::Device(_)));
        lane
    }

    fn build_lane(
        &mut self,
        peer: PeerId,
        rail: usize,
        role: Role,
        served: bool,
    ) -> Result<LaneId, Fault> {
        self.open_rail(rail)?;
        let (id, serial) = self.lanes.reserve()?;
        let own = self.own_receives(role, served);
        if own.is_none() {
            let lanes = self.rails[rail].shared[role.index()].as_ref().map_or(0, |s| s.lanes);
            self.stock_shared(rail, role.index(), lanes + 1)?;
        }
        let count = own.as_ref().map_or(0, |own| own.count);
        if count > 0 {
            self.check_room(rail, role, count)?;
        }
        let on_rail = &self.rails[rail];
        let receives = match &own {
            Some(own) => Receives::Own { depth: own.count, channel: own.channel },
            None => Receives::Shared(&on_rail.shared[role.index()].as_ref().expect("open").handle),
        };
        let (send_depth, inline_bytes) = (on_rail.send_depth + 1, on_rail.inline_bytes);
        let spec = QueuePairSpec { rail, tag: id.0, send_depth, inline_bytes, receives };
        let queue_pair = self.fabric.create_queue_pair(spec)?;
        let mut lane = Lane::new(queue_pair, (id, serial), peer, rail, role);

        match own {
            None => self.rails[rail].shared(role.index()).lanes += 1,
            Some(OwnReceives { count: 0, .. }) => {}
            Some(own) => {
                let (bytes, pinned_before) =
                    (frame::buffer_bytes(own.payload_bytes), self.counters.pinned_bytes);
                let buffers = self.allocate(rail, count, bytes, Access::Local, Need::Essential)?;
                lane.pinned_bytes = (self.counters.pinned_bytes - pinned_before) as usize;
                lane.own.insert(ReceiveQueue::new()).extend(buffers);
                self.room(rail, role).expect("the channel is open").free -= count;
            }
        }
        self.rails[rail].by_number.insert(self.fabric.number(&lane.queue_pair), id);
        self.lanes.insert(lane);
        self.peers.activate(peer).lanes.push(id);
        self.live_lanes += 1;
        self.counters.open_queue_pairs += 1;
        self.refill_own(id, count);
        Ok(id)
    }

    /// No completion queue can overrun, because a lane whose receives would not fit is refused.
    fn check_room(&mut self, rail: usize, role: Role, count: usize) -> Result<(), Fault> {
        if self.room(rail, role).is_none() {
            let entries = self.plan.service_completions;
            self.fabric.open_channel(rail, Channel::Service, entries)?;
            self.rails[rail].service = Some(Room { entries, free: entries });
        }
        match self.room(rail, role) {
            Some(&mut Room { entries, free }) if free < count => {
                Err(Fault::CompletionsFull { entries })
            }
            _ => Ok(()),
        }
    }
}
