//! Times the transport's progress call when nothing is happening.
//!
//!     idle-progress PEERS...
//!
//! For each number it makes a transport with the default settings on a verbs device, and connects
//! that many others to it, all in this process. It then times them in turn, and prints a line for
//! each: `peers=N rings=N ns=SAMPLE,SAMPLE,...`.

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use mca_btl_verbs::protocol::card::Name;
use mca_btl_verbs::protocol::config::{Config, DEFAULT_MESSAGE_BYTES, QueueSpec, Sharing};
use mca_btl_verbs::protocol::{Client, PeerId, Transport};
use mca_btl_verbs::verbs::{Options, Verbs};

const SAMPLES: usize = 41;
const CALLS_PER_SAMPLE: u32 = 200_000;
const MESSAGE_TIME_LIMIT: Duration = Duration::from_secs(10);

struct Bytes;

impl Client for Bytes {
    type Message = [u8; 8];
    type Cookie = ();
}

/// A transport whose caller is also its helper thread.
struct End {
    transport: Transport<Verbs, Bytes>,
    name: Name,
    born: Instant,
}

impl End {
    fn open(config: &Config, name: Name) -> Result<Self> {
        let verbs = Verbs::open(&Options::default()).0;
        let verbs = verbs.with_context(|| format!("no usable port for end {}", name.rank))?;
        let token = u64::from(name.job) << 32 | u64::from(name.rank + 1);
        let transport = Transport::new(verbs, config, name, token)?;
        Ok(Self { transport, name, born: Instant::now() })
    }

    fn meet(&mut self, other: &Self) -> Result<PeerId> {
        let card = other.transport.card();
        let peer = self.transport.add_peer(other.name, card)?;
        self.transport.introduce(peer, Ok(card.clone()));
        Ok(peer)
    }

    /// Says whether a message arrived.
    fn advance(&mut self) -> Result<bool> {
        self.transport.serve(self.born.elapsed(), true);
        let Some(batch) = self.transport.progress() else { return Ok(false) };
        if let Some(failure) = batch.failures.first() {
            bail!("end {} lost a connection: {failure:?}", self.name.rank);
        }
        let has_arrival = !batch.arrivals.is_empty();
        self.transport.recycle(batch);
        Ok(has_arrival)
    }

    fn deliver(&mut self, peer: PeerId, receiver: &mut Self) -> Result<()> {
        self.transport.enqueue(peer, 1, [0; 8]);
        let start = Instant::now();
        while !receiver.advance()? {
            self.advance()?;
            ensure!(start.elapsed() < MESSAGE_TIME_LIMIT, "a message never arrived");
        }
        Ok(())
    }
}

/// The transport that is timed, and its peers.
struct Star {
    hub: End,
    spokes: Vec<End>,
}

impl Star {
    /// Every peer talks for long enough to be considered for an eager ring.
    fn connect(job: u32, peers: u32) -> Result<Self> {
        let config = Config { expected_peers: peers as usize, ..Config::default() };
        let sharing = Sharing::Shared { max_sends: 4, initial: 4 };
        let queue =
            QueueSpec { message_bytes: DEFAULT_MESSAGE_BYTES, depth: 4, refill_batch: 1, sharing };
        let small =
            Config { queues: vec![queue], send_slots: 64, max_eager_rdma: 0, ..Config::default() };

        let mut hub = End::open(&config, Name { job, rank: 0 })?;
        let mut spokes = Vec::new();
        for rank in 1..=peers {
            let mut spoke = End::open(&small, Name { job, rank })?;
            let (inward, outward) = (spoke.meet(&hub)?, hub.meet(&spoke)?);
            for _ in 0..2 * config.eager_rdma_threshold {
                spoke.deliver(inward, &mut hub)?;
                hub.deliver(outward, &mut spoke)?;
            }
            spokes.push(spoke);
        }
        let connections = hub.transport.counters().connections;
        ensure!(connections == u64::from(peers), "{connections} connections for {peers} peers");
        Ok(Self { hub, spokes })
    }

    fn rings(&self) -> usize {
        self.spokes.iter().filter(|spoke| spoke.transport.counters().ring_writes > 0).count()
    }

    fn idle_call_ns(&mut self) -> Result<f64> {
        let start = Instant::now();
        for _ in 0..CALLS_PER_SAMPLE {
            let batch = black_box(&mut self.hub.transport).progress();
            ensure!(batch.is_none(), "the transport was not idle");
        }
        Ok(start.elapsed().as_nanos() as f64 / f64::from(CALLS_PER_SAMPLE))
    }
}

fn main() -> Result<()> {
    let mut stars = Vec::new();
    for (job, word) in (1..).zip(env::args().skip(1)) {
        let peers = word.parse().with_context(|| format!("{word:?} is not a number of peers"))?;
        stars.push((Star::connect(job, peers)?, Vec::new()));
    }
    ensure!(!stars.is_empty(), "usage: idle-progress PEERS...");

    // The last completions come in.
    thread::sleep(Duration::from_millis(50));
    for (star, _) in &mut stars {
        while let Some(batch) = star.hub.transport.progress() {
            star.hub.transport.recycle(batch);
        }
    }
    for _ in 0..SAMPLES {
        for (star, samples) in &mut stars {
            samples.push(format!("{:.2}", star.idle_call_ns()?));
        }
    }
    for (star, samples) in &stars {
        println!("peers={} rings={} ns={}", star.spokes.len(), star.rings(), samples.join(","));
    }
    Ok(())
}
