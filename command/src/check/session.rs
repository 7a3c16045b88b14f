//! The plug-in's transport, driven by one thread that does the work of progress and of the helper.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use mca_btl_verbs::protocol::config::Config;
use mca_btl_verbs::protocol::fault::Fault;
use mca_btl_verbs::protocol::wire::modex::{ModexEntry, Name, Port};
use mca_btl_verbs::protocol::{
    Action, Client, EndpointHandle, Event, Outcome, Report, RmaOperation, Transport, pairing,
};
use mca_btl_verbs::verbs::{self, Verbs, Waiter};

use super::meeting::{Introduction, Meeting};
use super::window::{self, Window};

/// Long enough to be striped over every pair of ports.
const TRANSFER_BYTES: usize = 1 << 20;
/// Twice the largest MTU.
const MIN_TRANSFER_BYTES: usize = 8192;
const TAG: u8 = 1;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

struct Plain;

impl Client for Plain {
    type Message = Vec<u8>;
    type Cookie = ();
}

pub struct Session {
    // Dropped first, so that no request outlives the window.
    transport: Transport<Verbs, Plain>,
    window: Window,
    waiter: Waiter,
    name: Name,
    started: Instant,
    /// Messages that have arrived and not been checked. The peer may be a step ahead.
    inbox: Vec<Vec<u8>>,
    finished_transfer: Option<Outcome>,
}

pub struct Peer {
    endpoint: Arc<EndpointHandle<Verbs>>,
    modex_entry: ModexEntry,
    theirs: Introduction,
    /// The ports that were paired. Messages take the first pair.
    pub paths: Vec<(Port, Port)>,
    /// The longest message, and the longest transfer, that both sides can take.
    pub message_bytes: usize,
    pub transfer_bytes: usize,
}

fn explain(fault: impl Into<Fault>) -> Error {
    let fault = fault.into();
    anyhow!("{fault}. {}", fault.remedy())
}

/// Bytes that depend on their place and on their sender, so that a stray or stale one shows.
fn pattern(token: u64, bytes: usize) -> Vec<u8> {
    let byte = |index: u64| ((token ^ index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..bytes as u64).map(byte).collect()
}

fn verify(received: &[u8], token: u64, bytes: usize) -> Result<()> {
    ensure!(received.len() == bytes, "{} bytes arrived instead of {bytes}", received.len());
    let wrong = received.iter().zip(pattern(token, bytes)).position(|(got, sent)| *got != sent);
    wrong.map_or(Ok(()), |index| Err(anyhow!("byte {index} arrived corrupted")))
}

impl Session {
    pub fn new(fabric: Verbs, mut config: Config, is_listener: bool) -> Result<Self> {
        config.memlock_bytes = verbs::memlock_limit_bytes();
        config.posts_by_system_call = fabric.speed().posts_by_system_call;
        let (registrar, waiter) = (fabric.registrar(), fabric.waiter());
        let name = Name { job: 0, rank: is_listener.into() };
        let token = RandomState::new().hash_one(name);
        let transport = Transport::new(fabric, &config, name, token).map_err(explain)?;
        let room_bytes = transport.plan().cache_limit_bytes.unwrap_or(usize::MAX);
        let part_bytes = room_bytes / registrar.devices() / (window::PARTS + 1);
        let source =
            pattern(token, 1 << part_bytes.clamp(MIN_TRANSFER_BYTES, TRANSFER_BYTES).ilog2());
        let window = Window::new(&registrar, &source).map_err(explain)?;
        let started = Instant::now();
        Ok(Self {
            transport,
            window,
            waiter,
            name,
            started,
            inbox: Vec::new(),
            finished_transfer: None,
        })
    }

    pub fn introduction(&self) -> Introduction {
        let (window_address, window_keys) = self.window.offer();
        let window_bytes = self.window.part_bytes;
        Introduction {
            modex_entry: self.transport.modex_entry().encode(),
            window_address,
            window_bytes,
            window_keys,
        }
    }

    pub fn introduce(&mut self, theirs: Introduction) -> Result<Peer> {
        let (ours, modex_entry) = (
            self.transport.modex_entry(),
            ModexEntry::decode(&theirs.modex_entry).map_err(explain)?,
        );
        let name = Name { rank: 1 - self.name.rank, ..self.name };
        let list = |modex_entry: &ModexEntry| {
            modex_entry.ports.iter().map(Port::to_string).collect::<Vec<_>>().join(", ")
        };
        let pairs =
            pairing::pair((self.name, ours), (name, &modex_entry)).map_err(explain).with_context(
                || format!("this host has {}, and the other {}", list(ours), list(&modex_entry)),
            )?;
        let paths =
            pairs.iter().map(|it| (ours.ports[it.local], modex_entry.ports[it.remote])).collect();
        let message_bytes = ours.queue_bytes.last().min(modex_entry.queue_bytes.last());
        let peer = Peer {
            message_bytes: message_bytes.map_or(0, |bytes| *bytes as usize),
            transfer_bytes: theirs.window_bytes.min(self.window.part_bytes),
            endpoint: self.transport.add_endpoint(name, &modex_entry).map_err(explain)?,
            modex_entry,
            theirs,
            paths,
        };
        ensure!(peer.transfer_bytes >= MIN_TRANSFER_BYTES, "the other host offers no memory");
        Ok(peer)
    }

    /// Sends a message, and checks the one that the peer sends.
    pub fn trade_messages(
        &mut self,
        peer: &Peer,
        bytes: usize,
        meeting: &mut Meeting,
    ) -> Result<()> {
        let message = pattern(self.transport.modex_entry().token, bytes);
        self.transport.send(&peer.endpoint, TAG, message, |_| Ok(peer.modex_entry.clone()));
        // Messages of different sizes may take different queues, and overtake each other.
        let message = self.run_until(meeting, |this, _| {
            let index = this.inbox.iter().position(|message| message.len() == bytes)?;
            Some(this.inbox.swap_remove(index))
        })?;
        verify(&message, peer.modex_entry.token, bytes)
    }

    pub fn put_and_get_back(&mut self, peer: &Peer, meeting: &mut Meeting) -> Result<()> {
        let bytes = peer.transfer_bytes;
        let (remote_address, remote_keys) = (peer.theirs.window_address, peer.theirs.window_keys);
        for (action, memory) in [
            (Action::Put { bytes }, self.window.put_source()),
            (Action::Get { bytes }, self.window.get_target()),
        ] {
            let operation =
                RmaOperation { action, memory: Some(memory), remote_address, remote_keys };
            self.transport.rma(&peer.endpoint, operation, (), |_| Ok(peer.modex_entry.clone()));
            let outcome = self.run_until(meeting, |this, _| this.finished_transfer.take())?;
            ensure!(outcome == Outcome::Done, "the other host became unreachable");
        }
        verify(&self.window.fetched()[..bytes], self.transport.modex_entry().token, bytes)
    }

    /// Serves the peer until it too has passed, then closes.
    pub fn finish(&mut self, meeting: &mut Meeting) -> Result<()> {
        self.run_until(meeting, |_, peer_has_passed| peer_has_passed.then_some(()))?;
        self.transport.close();
        self.run_until(meeting, |this, _| this.transport.is_closed().then_some(()))
    }

    /// `result` is also told whether the peer has passed every step.
    fn run_until<T>(
        &mut self,
        meeting: &mut Meeting,
        mut result: impl FnMut(&mut Self, bool) -> Option<T>,
    ) -> Result<T> {
        let (limit, started) = (meeting.step_limit, Instant::now());
        loop {
            let may_have_events = self.waiter.wait(Some(POLL_INTERVAL));
            self.transport.serve(self.started.elapsed(), may_have_events);
            self.progress()?;
            if let Some(value) = result(self, meeting.peer_has_passed()?) {
                return Ok(value);
            }
            ensure!(started.elapsed() < limit, "no answer over RDMA in {limit:?}");
        }
    }

    #[allow(unsafe_code)]
    fn progress(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        self.transport.poll(|event| match event {
            Event::Frame(frame) => {
                // SAFETY: a frame's view is good until it is released.
                let payload = unsafe { window::copy(frame.payload) };
                let keep = |message: &[u8]| self.inbox.push(message.to_vec());
                let read = self.transport.for_each_message(&frame, &payload, |_| Some(keep));
                read.unwrap_or_else(|error| outcome = Err(explain(error)));
                self.transport.release(frame);
            }
            Event::Report(Report::Rma((), finished)) => self.finished_transfer = Some(finished),
            Event::Report(Report::Failure(failure)) => outcome = Err(explain(failure.fault)),
            Event::Report(Report::Sent(..) | Report::Recovering(..) | Report::MemoryWanted) => {}
        });
        outcome
    }
}
