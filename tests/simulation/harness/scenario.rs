//! A whole run drawn from one seed: devices, settings, weather, programs and faults.

use std::time::Duration;

use device_model::Profile;
use mca_btl_verbs::protocol::config::{Config, EagerRdma, QueueSpec, Sharing};
use mca_btl_verbs::protocol::fabric::AsyncEvent;
use mca_btl_verbs::protocol::fault::Fault;
use mca_btl_verbs::protocol::wire::piece;

use super::{
    Break, Cut, Habits, Kind, RailSetup, Random, RankSetup, Setup, Step, Weather, World, tag,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Faults {
    None,
    /// They may cost a rank its peers.
    Fatal,
    /// They may cost nothing but time.
    Recoverable,
}

/// Runs a seed to its end, or panics.
pub fn run(seed: u64) {
    let faults =
        [Faults::None, Faults::Fatal, Faults::Recoverable, Faults::Recoverable][seed as usize % 4];
    let (random, has_faults) = (&mut Random::new(!seed), faults == Faults::Fatal);
    let mut setup = draw_setup(random).seed(seed);
    if has_faults {
        // Short timeouts save simulating many ticks, and need fairer weather.
        let interval = Duration::from_millis(random.pick(&[100, 500, 2000]));
        setup.weather.datagram_loss_percent = setup.weather.datagram_loss_percent.min(5);
        let recovery_timeout = random.percent(70).then_some(Duration::from_secs(4));
        setup = setup.config(|config| {
            (config.probe_interval, config.recovery_timeout) = (Some(interval), recovery_timeout);
            config.connect_timeout = Duration::from_secs(8);
        });
    } else {
        // When a rank leaves and its disconnection is lost, only a probe can tell those who wait for it.
        setup = setup.config(|config| {
            config.probe_interval = Some(Duration::from_secs(10));
            // The worst weather can keep a live peer silent for longer than the default.
            config.close_timeout = config.connect_timeout;
        });
    }
    setup = setup.config(|config| config.posts_by_system_call = seed.is_multiple_of(5));
    let has_long_runs = seed / 4 % 4 == 3;
    if has_long_runs {
        setup = setup.config(allow_budgets_of_buffers);
    }
    let mut world = World::new(&setup);
    let ranks = setup.ranks.len();
    let largest = setup.ranks[0].config.max_message_bytes();
    let in_pieces = (4 * largest).min(piece::MAX_MESSAGE_BYTES).max(largest);
    let longest = if seed % 3 == 1 { in_pieces } else { largest };
    let (leaves_early, bursts) = (random.percent(30), random.within(1..=1 + 24 / ranks));
    let stayers = if leaves_early { random.within(1..=ranks - 1) } else { ranks };
    // Sending to a rank that has left is the program's error, and may be reported.
    let targets = if random.percent(70) { stayers } else { ranks };
    world.victims.extend(stayers..targets);
    for rank in 0..ranks {
        for _ in 0..bursts {
            if has_long_runs && random.percent(30) {
                world.plan(rank, draw_long_run(random, targets, largest));
            }
            world.plan(rank, draw_burst(random, targets, longest, leaves_early));
        }
        world.plan(rank, (rank >= stayers).then_some(Step::Close));
    }
    let spare_rail = setup.ranks.iter().all(|rank| rank.rails.len() > 1).then(|| random.below(2));
    for _ in 0..if faults == Faults::None { 0 } else { random.within(1..=3) } {
        world.run_events(random.scaled(4000));
        match faults == Faults::Fatal && random.percent(80) {
            true => strike(random, &mut world),
            false => interrupt(random, &mut world, spare_rail, has_faults),
        }
    }
    if random.percent(20) {
        world.run_events(random.scaled(400));
        stop(random, &mut world, has_faults);
    }
    world.finish();
}

/// Stopping the whole job is no fault. One rank that is stopped before its first connection may be
/// taken for dead.
fn stop(random: &mut Random, world: &mut World, has_faults: bool) {
    let ranks = world.ranks.len();
    if has_faults && random.percent(50) {
        let rank = random.below(ranks);
        world.stop(rank, Duration::from_secs(random.pick(&[1, 12])));
        world.blame(rank);
    } else {
        (0..ranks).for_each(|rank| world.stop(rank, Duration::from_secs(75)));
    }
}

/// No device is lost on the `spare_rail`, and none at all without one.
fn interrupt(random: &mut Random, world: &mut World, spare_rail: Option<usize>, is_blamed: bool) {
    let rank = random.below(world.ranks.len());
    let rail =
        if random.percent(50) { 0 } else { random.below(world.ranks[rank].host.rails.len()) };
    let time = Duration::from_millis(random.pick(&[50, 700, 700, 3000]));
    let how = match random.below(8) {
        ..4 => Break::Cut(
            random.pick(&[Cut::Inbound, Cut::Outbound, Cut::Both, Cut::PortDown, Cut::Delay]),
            time,
        ),
        4 | 5 if spare_rail.is_some_and(|spare| spare != rail) => {
            Break::Device { bytes: random.scaled(20_000) }
        }
        _ => Break::QueuePair(random.below(64)),
    };
    world.break_rail(rank, rail, how);
    // The timeouts are then short.
    world.victims.extend(is_blamed.then_some(rank));
}

fn strike(random: &mut Random, world: &mut World) {
    let rank = random.below(world.ranks.len());
    let host = world.ranks[rank].host.clone();
    let rail = random.below(host.rails.len());
    if !world.ranks[rank].is_running() {
        return;
    }
    match random.below(8) {
        0 => world.kill(rank),
        1 => world.cut_off(rank),
        2 => {
            world.cut_off(rank);
            world.kill(rank);
        }
        3 => {
            let until_ns = world.now_ns() + random.scaled(400_000_000) as u64;
            return world.network.borrow_mut().outage_until_ns = until_ns;
        }
        4 => host.raise(AsyncEvent::RailLost { rail, fault: Fault::DeviceLost("CQ error") }),
        5 => world.break_rail(rank, rail, Break::Device { bytes: random.scaled(20_000) }),
        _ => {
            let call = host.work.get().fallible_calls + 1 + random.scaled(100) as u64;
            host.failing_call.set(Some(call));
        }
    }
    world.blame(rank);
}

pub fn draw_setup(random: &mut Random) -> Setup {
    let ranks = if random.percent(85) { random.within(2..=4) } else { random.within(5..=16) };
    let (kind, rails) = (random.pick(&Kind::ALL), random.pick(&[1, 1, 1, 2, 4]));
    let sizes: &[usize] = random.pick(&[
        &[32][..],
        &[256],
        &[1024],
        &[4096],
        &[4096],
        &[16_496],
        &[128, 4096],
        &[64, 512, 3000, 9000],
    ]);
    let mut setup = Setup::new(kind, ranks).weather(draw_weather(random));
    // The rank that is named for atomics must be reachable by a device that has them.
    let atomics = kind != Kind::Iwarp && random.percent(70);
    for rank in &mut setup.ranks {
        let rails = if random.percent(80) { rails } else { random.within(1..=rails) };
        *rank = RankSetup {
            config: Config { expected_peers: ranks, ..draw_config(random, sizes) },
            rails: (0..rails).map(|rail| draw_rail(random, kind, rail, atomics)).collect(),
            habits: Habits {
                pause_percent: random.pick(&[0, 5, 50]),
                nest_percent: random.pick(&[0, 0, 30]),
                keep_percent: random.pick(&[0, 0, 40]),
            },
            failing_call: None,
        };
    }
    setup
}

pub fn draw_weather(random: &mut Random) -> Weather {
    let (packet_delay_ns, post_ns) = random.pick(&[(0, 0), (2_000, 0), (100_000, 30_000)]);
    Weather {
        packet_delay_ns,
        post_ns,
        packet_gap_ns: 0,
        handshake_delay_ns: random.pick(&[1_000, 100_000, 5_000_000, 400_000_000]),
        helper_delay_ns: random.pick(&[1_000, 50_000, 4_000_000]),
        datagram_loss_percent: random.pick(&[0, 0, 10, 25]),
        datagram_repeat_percent: random.pick(&[0, 30]),
        backlog: random.pick(&[4, 1024]),
        is_routed: false,
        verb_pause_percent: random.pick(&[0, 20, 80]),
    }
}

fn draw_rail(random: &mut Random, kind: Kind, rail: usize, atomics: bool) -> RailSetup {
    let profile = Profile {
        srq: random.percent(80),
        atomics,
        max_inline_bytes: random.pick(&[0, 16, 64, 512]),
        max_message_bytes: random.pick(&[1 << 15, 1 << 30]),
        max_queue_depth: random.pick(&[24, 64, 32_768, 32_768]),
        max_reads: random.pick(&[1, 16]),
        writes_in_order: random.percent(60),
        defers_sends: random.percent(70),
        purges_completions: random.percent(50),
        overtakes_reads: kind == Kind::Iwarp && random.percent(50),
        packets_per_step: random.pick(&[1, 4, 64]),
        ..RailSetup::new(kind).profile
    };
    RailSetup { kind, profile, subnet: rail as u8, mtu_bytes: random.pick(&[1024, 4096, 4096]) }
}

fn draw_config(random: &mut Random, sizes: &[usize]) -> Config {
    Config {
        queues: sizes.iter().map(|&bytes| draw_queue(random, bytes)).collect(),
        signal_batch: random.pick(&[1, 3, 64, 64, 1024]),
        max_inline_bytes: random.pick(&[0, 256, 256]),
        eager_rdma: random.pick(&[EagerRdma::Automatic, EagerRdma::Off, EagerRdma::On]),
        eager_rdma_threshold: random.pick(&[0, 1, 4, 16]),
        max_eager_rdma: random.pick(&[0, 1, 16, 16]),
        ring_bytes: random.pick(&[4096, 4096, 16_384, 65_536]),
        coalescing: random.percent(60),
        coalescing_threshold: random.pick(&[1, 0, 1, 3]),
        software_atomics: random.pick(&[None, Some(false)]),
        max_request_bytes: random.pick(&[4096, 1 << 30]),
        send_cqes: random.pick(&[4, 8, 30, 4096]),
        send_pool_bytes: random.pick(&[0, 4096, 65_536, 8 << 20]),
        replay_bytes: random.pick(&[0, 4096, 64 << 20, 64 << 20]),
        max_connections: random.pick(&[None, None, None, None, Some(4), Some(8)]),
        probe_interval: random
            .percent(15)
            .then(|| Duration::from_millis(random.pick(&[20, 10_000]))),
        ..Config::default()
    }
}

fn draw_queue(random: &mut Random, message_bytes: usize) -> QueueSpec {
    let depth = random.pick(&[1, 2, 4, 8, 32]);
    let sharing = if random.percent(50) {
        Sharing::Shared { max_sends: 1 + random.scaled(128), initial: random.within(1..=depth) }
    } else {
        Sharing::PerPeer { window: random.within(1..=2 * depth), reserve: random.below(3) }
    };
    QueueSpec { message_bytes, depth, refill_batch: random.within(1..=depth), sharing }
}

/// Few drawn settings have all that these need.
fn allow_budgets_of_buffers(config: &mut Config) {
    let queues = config.queues.split_off(config.queues.len().saturating_sub(2));
    let sizes = [9000, 16_496][2 - queues.len()..].iter();
    config.queues =
        sizes.zip(queues).map(|(&message_bytes, it)| QueueSpec { message_bytes, ..it }).collect();
    config.send_cqes = config.send_cqes.max(256);
    config.signal_batch = config.signal_batch.max(8);
    config.send_pool_bytes = config.send_pool_bytes.max(256 << 10);
}

/// Messages of about one length that do not go inline, to one rank. Some runs have inline ones between.
fn draw_long_run(random: &mut Random, ranks: usize, largest: usize) -> Vec<Step> {
    let (to, most_bytes) = (random.below(ranks), 400 + random.scaled(largest - 400));
    let (length, pause_percent) = (random.within(20..=150), random.pick(&[20, 100]));
    let inline_percent = random.pick(&[0, 50]);
    // A message that waits in the backlog earns no budget.
    let pause = |micros| [Step::Compute(Duration::from_micros(micros)), Step::Progress];
    let mut steps = [&[Step::send(to, most_bytes)][..], &pause(20_000), &pause(20_000)].concat();
    for _ in 0..length {
        let bytes = most_bytes - usize::from(random.percent(10)) * random.below(100);
        steps
            .push(Step::send(to, if random.percent(inline_percent) { bytes % 100 } else { bytes }));
        steps.extend(random.percent(pause_percent).then(|| pause(500)).into_iter().flatten());
    }
    steps
}

/// A run of like steps, mostly to one rank.
fn draw_burst(random: &mut Random, ranks: usize, largest: usize, is_one_way: bool) -> Vec<Step> {
    let (target, scatter_percent) = (random.below(ranks), random.pick(&[0, 0, 100]));
    let most_bytes = random.pick(&[32, 300, largest]).min(largest);
    let answered = if is_one_way { tag::OTHER } else { random.pick(&[tag::ECHO, tag::FORWARD]) };
    let (sort, tags) = (random.below(10), [tag::PLAIN, random.pick(&[tag::PLAIN, answered])]);
    let length = 1 + random.scaled(if sort < 6 { 100 } else { 20 });
    let mut draw = || {
        let to = if random.percent(scatter_percent) { random.below(ranks) } else { target };
        let bytes = if random.percent(10) { most_bytes } else { random.scaled(most_bytes) };
        match (sort, random.below(20)) {
            (_, 0) => Step::Progress,
            (0, 1) => Step::Compute(Duration::from_nanos(random.scaled(20_000_000) as u64)),
            (_, 1) => Step::send(to, largest),
            (6, ..10) => Step::Put { to, bytes: random.scaled(140_000) },
            (6, _) => Step::Get { to, bytes: random.scaled(140_000) },
            (7, ..15) => Step::Add { to },
            (7, _) => Step::Swap { to },
            (8, ..8) => Step::Put { to, bytes },
            _ => Step::Send { to, bytes, tag: random.pick(&tags) },
        }
    };
    (0..length).map(|_| draw()).collect()
}
