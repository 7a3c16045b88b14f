//! Sizes of queues and pools: the settings, cut to what the devices and the memlock limit allow.

use super::qp::{CONTROL_RESERVE, SERVICE_DEPTH, eager_rdma, update_reserve};
use super::{Sharing::*, endpoint::MAX_SLOTS, rail, wire::frame, *};

/// Room in completion queues for processes that join the job later.
const SPARE_PEERS: usize = 64;
/// What an adapter's driver pins, roughly. Software devices pin nothing for these.
pub const COMPLETION_BYTES: usize = 64;
pub const QUEUE_PAIR_BYTES: usize = 64 << 10;
/// The handshake's buffers, the lines for counts, and pages that slabs fill only in part.
const RAIL_OVERHEAD_BYTES: usize = 96 << 10;
/// The page size that the figures above allow for.
const SMALL_PAGE_BYTES: usize = 4096;
/// The depth that a shared queue starts with where it must run as a per-peer one.
const FIRST_DEPTH: usize = 4;
/// By default, what per-peer queues may pin before any grows, and in all.
const FIRST_RECEIVES_BYTES: usize = 32 << 20;
const ALL_RECEIVES_BYTES: usize = 48 << 20;
/// The least that a default limit allows.
const MIN_DEFAULT_CONNECTIONS: usize = 8;
/// At this divisor nothing can shrink further.
const MAX_DIVISOR: usize = 1 << 15;

/// The sizes that a process runs with.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The settings, with queues, pools and rings cut to fit.
    pub config: Config,
    /// A bit for each queue that was meant to be shared. Those start small.
    unshared: u8,
    /// What they may grow by together.
    pub max_grown_bytes: usize,
    /// The most queue pairs to peers.
    pub max_connections: usize,
    /// Entries in each rail's main completion queue.
    pub completions: usize,
    /// Entries in a rail's service completion queue.
    pub service_completions: usize,
    /// The puts and gets that can be on the short path at once.
    pub slots: usize,
    /// What the rails pin besides pools and rings, roughly.
    pub overhead_bytes: usize,
    /// Pools and rings stop growing here, if memory is limited.
    pub pool_limit_bytes: Option<usize>,
    /// What that leaves for registering the application's memory.
    pub cache_limit_bytes: Option<usize>,
    pub page_bytes: usize,
}

impl Plan {
    /// Under a memlock limit, pools aim for five eighths of it and leave the rest to transfers.
    pub fn fit(config: &Config, rails: &[Capabilities]) -> Result<Self, Fault> {
        let has_srq = least(rails, |rail| rail.max_shared_depth) > 0;
        let shared = config.queues.iter().zip(0..).filter(|(queue, _)| queue.shared_depth() > 0);
        let unshared = if has_srq { 0 } else { shared.map(|(_, index)| 1 << index).sum() };
        let max_connections =
            config.max_connections.unwrap_or_else(|| default_connections(config, rails, unshared));
        let peers = config.expected_peers.min(max_connections);
        let whole = fit_devices(&Config { expected_peers: peers, ..config.clone() }, rails);
        let of = |config| Self::of(config, rails, (unshared, max_connections));
        let Some(limit_bytes) = config.memlock_bytes else { return Ok(of(whole)) };
        let need_bytes = |plan: &Self, peers: usize| pool_bytes(plan, peers) + plan.overhead_bytes;
        let (mut plan, mut divisor) = (of(whole.clone()), 1);
        while need_bytes(&plan, peers) > limit_bytes / 8 * 5 && divisor < MAX_DIVISOR {
            divisor *= 2;
            plan = of(shrink(&whole, divisor));
        }
        // Few jobs talk to every peer, so only a limit too low for one is refused.
        if need_bytes(&plan, 1) > limit_bytes {
            return Err(Fault::Memlock { need_bytes: need_bytes(&plan, 1), limit_bytes });
        }
        plan.pool_limit_bytes =
            Some((pool_bytes(&plan, peers) + RAIL_OVERHEAD_BYTES / 2).min(limit_bytes));
        let driver_bytes = (plan.connections(rails.len(), peers) + 2) * QUEUE_PAIR_BYTES;
        let reserved_bytes = need_bytes(&plan, peers) + driver_bytes.min(limit_bytes / 4);
        plan.cache_limit_bytes = Some(limit_bytes.saturating_sub(reserved_bytes));
        Ok(plan)
    }

    /// The queue pairs that it has once it has exchanged messages and transfers with `peers`.
    pub fn connections(&self, rails: usize, peers: usize) -> usize {
        self.max_connections.min(peers * (self.config.queues.len() + rails))
    }

    /// A role's entry of `receive_queues`, at the depth that it starts with.
    pub fn first_queue(&self, role: Role) -> Option<QueueSpec> {
        let (queue, is_unshared) =
            (self.config.queue_of(role)?, self.unshared >> role.encode() & 1 == 1);
        let first = resize(queue, FIRST_DEPTH);
        // The peer is told once how many updates may be unread.
        let sharing = PerPeer { window: first.depth.div_ceil(2), reserve: update_reserve(queue) };
        Some(if is_unshared && queue.depth > FIRST_DEPTH {
            QueueSpec { sharing, ..first }
        } else {
            *queue
        })
    }

    fn of(
        config: Config,
        rails: &[Capabilities],
        (unshared, max_connections): (u8, usize),
    ) -> Self {
        let max = least(rails, |rail| rail.max_completions);
        let peers = config.expected_peers + SPARE_PEERS;
        let receives = |queue: &QueueSpec| queue.shared_depth() + own_buffers(queue) * peers;
        let slots = slots(&config, rails);
        let wanted = slots + config.send_cqes + config.queues.iter().map(receives).sum::<usize>();
        let completions = wanted.max(config.min_completions).min(max);
        let first_bytes = first_receives_bytes(&config, unshared) * config.expected_peers;
        Self {
            unshared,
            max_grown_bytes: ALL_RECEIVES_BYTES - first_bytes.min(FIRST_RECEIVES_BYTES),
            max_connections,
            completions,
            slots,
            overhead_bytes: rails.len() * (RAIL_OVERHEAD_BYTES + completions * COMPLETION_BYTES),
            service_completions: (SERVICE_DEPTH * max_connections.min(peers * rails.len()))
                .max(config.min_completions)
                .min(max),
            pool_limit_bytes: None,
            cache_limit_bytes: None,
            page_bytes: least(rails, |rail| rail.page_bytes),
            config,
        }
    }
}

/// What the queues that were meant to be shared pin for a new peer.
fn first_receives_bytes(config: &Config, unshared: u8) -> usize {
    let queues = config.queues.iter().zip(0..).filter(|(_, index)| unshared >> index & 1 == 1);
    queues
        .map(|(it, _)| (FIRST_DEPTH + 2 + CONTROL_RESERVE) * frame::buffer_bytes(it.message_bytes))
        .sum()
}

/// A rank takes at most its part of three quarters of a device's queue pairs, and they take at most
/// half of its locked memory.
fn default_connections(config: &Config, rails: &[Capabilities], unshared: u8) -> usize {
    let by_device = least(rails, |rail| rail.max_queue_pairs) / 4 * 3 / config.ranks_on_host.max(1);
    let receives_bytes = first_receives_bytes(config, unshared) / config.queues.len();
    let by_memlock =
        config.memlock_bytes.map(|bytes| bytes / 2 / (QUEUE_PAIR_BYTES + receives_bytes));
    let by_receives = FIRST_RECEIVES_BYTES.checked_div(receives_bytes);
    [by_memlock, by_receives]
        .into_iter()
        .flatten()
        .fold(by_device, usize::min)
        .max(MIN_DEFAULT_CONNECTIONS)
}

/// The buffers that a shared queue has once `peers` use it.
pub fn shared_buffers(queue: &QueueSpec, peers: usize) -> usize {
    let Shared { initial, .. } = queue.sharing else { return 0 };
    (initial + peers.saturating_sub(1) * initial.div_ceil(4)).min(queue.depth)
}

/// The buffers that each peer has in a per-peer queue, with its reserves.
pub fn own_buffers(queue: &QueueSpec) -> usize {
    if queue.shared_depth() > 0 { 0 } else { queue.depth + update_reserve(queue) + CONTROL_RESERVE }
}

/// All that a process pins for `peers` whose messages take one rail.
pub fn pool_bytes(plan: &Plan, peers: usize) -> usize {
    let (config, peers, slack) =
        (&plan.config, peers.clamp(1, plan.max_connections), slab_slack_bytes(plan));
    let own = |queue: QueueSpec| match own_buffers(&queue) {
        0 => 0,
        buffers => buffers * frame::buffer_bytes(queue.message_bytes) + slack,
    };
    let roles = (0..config.queues.len() as u8).map(|queue| Role::Messages { queue });
    let first_bytes: usize = roles.filter_map(|role| plan.first_queue(role)).map(own).sum();
    let whole_bytes: usize = config.queues.iter().copied().map(own).sum();
    let grown_bytes = plan.max_grown_bytes.min(peers * (whole_bytes - first_bytes));
    let rings = if config.eager_rdma == EagerRdma::Off { 0 } else { config.max_eager_rdma };
    let rings = rings.min(peers) * (eager_rdma::buffer_bytes(config.ring_bytes) + slack);
    // An RMA queue pair's receives are a slab too.
    let each_peer = first_bytes + SMALL_PAGE_BYTES + slack;
    rail_pool_bytes(plan, peers) + peers * each_peer + grown_bytes + rings
}

/// What a slab can pin beyond that, where pages are large.
fn slab_slack_bytes(plan: &Plan) -> usize {
    plan.page_bytes.saturating_sub(SMALL_PAGE_BYTES)
}

/// The part of that which belongs to the rail: its shared queues and its send buffers.
pub fn rail_pool_bytes(plan: &Plan, peers: usize) -> usize {
    let config = &plan.config;
    let receives = (config.queues.iter())
        .map(|queue| shared_buffers(queue, peers) * frame::buffer_bytes(queue.message_bytes));
    let sends = rail::classes(config).map(|(bytes, limit)| {
        limit.min(rail::Growth::new(config, bytes).buffers_for(peers * config.queues.len())) * bytes
    });
    // The slabs that it cannot do without, with the lines for counts and the handshake's.
    let slabs = config.queues.len() + rail::CLASSES + 2;
    receives.chain(sends).sum::<usize>() + slabs * slab_slack_bytes(plan)
}

/// They take at most half of a send queue, and little of a completion queue.
fn slots(config: &Config, rails: &[Capabilities]) -> usize {
    MAX_SLOTS.min(least(rails, |rail| rail.max_queue_depth / 2 - 1)).min(config.send_cqes / 16)
}

fn least(rails: &[Capabilities], limit: impl Fn(&Capabilities) -> usize) -> usize {
    rails.iter().map(limit).min().expect("a fabric has a rail")
}

/// One layout serves every rail, so the least able device decides.
fn fit_devices(config: &Config, rails: &[Capabilities]) -> Config {
    let mut config = config.clone();
    let completions = least(rails, |rail| rail.max_completions);
    let shared_depth = least(rails, |rail| rail.max_shared_depth);
    config.send_cqes = config.send_cqes.min(completions / 2);
    let share = (completions - config.send_cqes - slots(&config, rails)) / config.queues.len();
    // Reserves can double a per-peer queue's buffers.
    let own_depth = |buffers: usize| buffers.saturating_sub(CONTROL_RESERVE) / 2;
    let device_depth = own_depth(least(rails, |rail| rail.max_queue_depth).min(share)).max(1);
    let job_depth = own_depth(share / config.expected_peers.max(1)).max(4);
    for queue in &mut config.queues {
        *queue = match queue.sharing {
            Shared { .. } if shared_depth > 0 => resize(queue, shared_depth.min(share)),
            Shared { .. } => {
                let depth = ((1 << 20) / queue.message_bytes).clamp(4, 128).min(queue.depth);
                let sharing = PerPeer { window: depth.div_ceil(2), reserve: 0 };
                resize(&QueueSpec { depth, sharing, ..*queue }, device_depth.min(job_depth))
            }
            PerPeer { .. } => resize(queue, device_depth),
        };
    }
    config
}

/// The queue with no more than `max_depth` buffers, and its other numbers in proportion.
fn resize(queue: &QueueSpec, max_depth: usize) -> QueueSpec {
    let depth = queue.depth.min(max_depth).max(1);
    let scale = |count: usize| (count * depth).div_ceil(queue.depth).min(depth);
    let sharing = match queue.sharing {
        Shared { max_sends, initial } if initial > depth => {
            Shared { max_sends: max_sends.min(depth), initial: depth }
        }
        whole @ Shared { .. } => whole,
        PerPeer { window, reserve } => PerPeer { window: scale(window), reserve: scale(reserve) },
    };
    QueueSpec { depth, sharing, refill_batch: queue.refill_batch.min(depth.div_ceil(2)), ..*queue }
}

/// Cuts the caps on growth first, and only then what one peer needs for full speed. Buffers keep
/// their size, because peers with more memory rely on it.
fn shrink(whole: &Config, divisor: usize) -> Config {
    let mut config = whole.clone();
    for queue in &mut config.queues {
        *queue = resize(queue, (queue.depth / divisor).max(2));
    }
    config.send_pool_bytes /= divisor;
    config.max_eager_rdma = whole.max_eager_rdma.div_ceil(divisor);
    let late_divisor = divisor.div_ceil(16);
    config.send_cqes = (whole.send_cqes / late_divisor).max(whole.send_cqes.min(64));
    if whole.ring_bytes / late_divisor >= *RING_BYTES_RANGE.start() {
        config.ring_bytes /= late_divisor;
    } else {
        config.max_eager_rdma = 0;
    }
    config
}
