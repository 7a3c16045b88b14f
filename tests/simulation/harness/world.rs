//! A job's ranks and their network, with a bounded drive and the checks that end every run.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::fmt::Write;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use device_model::{QpId, QpState};
use mca_btl_verbs::protocol::counters::Counters;
use mca_btl_verbs::protocol::fabric::AsyncEvent;
use mca_btl_verbs::protocol::fault::{Failure, Fault, Loss, RailNews};
use mca_btl_verbs::protocol::wire::modex::{ModexEntry, Name};
use mca_btl_verbs::protocol::{EndpointHandle, Transport};
use rustc_hash::{FxHashMap, FxHashSet};

use super::application::{Lent, Program};
use super::fabric::Simulated;
use super::heap::Scope;
use super::host::Host;
use super::ledger::Ledger;
use super::memory::Area;
use super::network::{Actor, Event, Flow, Network, lid_of, place_of};
use super::{Random, RankSetup, Setup, Step};

/// A drive that takes longer than this has hung. Every timeout fits in it twice.
const PATIENCE: Duration = Duration::from_secs(300);
/// The helper's period while anything waits.
const TICK: Duration = Duration::from_millis(2);
const MAX_VERB_TIME: Duration = Duration::from_micros(200);
/// More events than this in one drive are a livelock.
const MAX_EVENTS: u64 = 50_000_000;

pub fn name_of(rank: usize) -> Name {
    Name { job: 1, rank: rank as u32 }
}

/// What the initiators have seen of the atomics on one rank.
#[derive(Default)]
pub struct Tally {
    pub fetched: FxHashSet<u64>,
    pub swaps: u64,
    /// Transfers that failed, and so may or may not have happened.
    pub unknown: u64,
}

pub struct Rank {
    // Frames are dropped before the transport that they point into.
    pub(super) kept: Vec<Lent>,
    pub(super) transport: Option<Rc<Transport<Simulated, Program>>>,
    window: Option<Rc<Area>>,
    pub host: Rc<Host>,
    pub setup: RankSetup,
    pub modex_entry: Rc<ModexEntry>,
    pub failures: Vec<Failure>,
    pub losses: Vec<Loss>,
    pub news: Vec<RailNews>,
    pub(super) has_lost_a_device: bool,
    pub wanted_memory: bool,
    pub(super) peers: FxHashMap<usize, Arc<EndpointHandle<Simulated>>>,
    pub(super) plan: VecDeque<Step>,
    pub(super) computes_until_ns: u64,
    /// Messages and transfers that the transport has yet to hand back.
    pub queued: usize,
    pub transfers: usize,
    pub(super) is_closing: bool,
    pub(super) tally: Tally,
}

impl Rank {
    /// Two counters, for atomics.
    pub fn window(&self) -> &Rc<Area> {
        self.window.as_ref().expect("the world has not finished")
    }

    pub fn has_lost(&self, peer: usize) -> bool {
        self.failures.iter().any(|failure| failure.peer == name_of(peer))
    }

    pub fn is_running(&self) -> bool {
        self.transport.is_some()
    }

    fn is_done(&self) -> bool {
        !self.is_running()
            || (self.plan.is_empty() && self.kept.is_empty() && self.queued + self.transfers == 0)
    }
}

pub struct World {
    pub ranks: Vec<Rank>,
    pub network: Rc<RefCell<Network>>,
    pub ledger: Ledger,
    pub(super) random: Random,
    /// Ranks that a fault has been planned for. A failure between any other two fails the test.
    pub victims: BTreeSet<usize>,
    pub(super) has_breaks: bool,
    /// Whether a job with no fault may tell of a recovery, as when handshakes are lost.
    pub allows_news: bool,
    /// Reports, each with its rank and its peer, that only a break can explain.
    pub(super) suspects: Vec<(usize, usize, String)>,
    /// The ranks whose transports run and have not finished their work, or a superset.
    busy: Vec<usize>,
}

impl World {
    pub fn new(setup: &Setup) -> Self {
        Self::try_new(setup).expect("every transport starts")
    }

    pub fn try_new(setup: &Setup) -> Result<Self, Fault> {
        let mut random = Random::new(setup.seed);
        let mut world = Self {
            ranks: Vec::new(),
            network: Rc::new(RefCell::new(Network::new(random.word(), setup.weather))),
            ledger: Ledger::default(),
            random,
            victims: BTreeSet::new(),
            has_breaks: false,
            allows_news: setup.weather.datagram_loss_percent > 0,
            suspects: Vec::new(),
            busy: Vec::new(),
        };
        for (rank, setup) in setup.ranks.iter().enumerate() {
            let host = Host::new(rank, &setup.rails, &world.network);
            host.failing_call.set(setup.failing_call);
            world.victims.extend(setup.failing_call.map(|_| rank));
            let transport = world.start(&host, setup).inspect_err(|_| host.assert_bare())?;
            world.ranks.push(Rank {
                kept: Vec::new(),
                modex_entry: Rc::new(transport.modex_entry().clone()),
                transport: Some(Rc::new(transport)),
                window: None,
                host,
                setup: setup.clone(),
                failures: Vec::new(),
                losses: Vec::new(),
                news: Vec::new(),
                has_lost_a_device: false,
                wanted_memory: false,
                peers: FxHashMap::default(),
                plan: VecDeque::new(),
                computes_until_ns: 0,
                queued: 0,
                transfers: 0,
                is_closing: false,
                tally: Tally::default(),
            });
            let window = world.area(rank, &[0; 16]);
            let keys: Vec<u32> = window.keys.into_iter().flatten().collect();
            let words = [0, 8].map(|offset| (window.address + offset, keys.clone()));
            world.ranks[rank].host.atomic_words.replace(words.into());
            world.ranks[rank].window = Some(window);
        }
        Ok(world)
    }

    fn start(
        &mut self,
        host: &Rc<Host>,
        setup: &RankSetup,
    ) -> Result<Transport<Simulated, Program>, Fault> {
        host.wake(Actor::Helper);
        let (fabric, token) = (Simulated::new(host), self.random.word());
        let _scope = Scope::core();
        Transport::new(fabric, &setup.config, name_of(host.rank), token)
    }

    pub fn now_ns(&self) -> u64 {
        self.network.borrow().now_ns
    }

    pub fn transport(&self, rank: usize) -> &Transport<Simulated, Program> {
        self.ranks[rank].transport.as_ref().expect("the rank is running")
    }

    pub fn counters(&self, rank: usize) -> Counters {
        self.transport(rank).counters()
    }

    /// Does something with a rank's transport.
    pub fn call<T>(
        &mut self,
        rank: usize,
        call: impl FnOnce(&Transport<Simulated, Program>) -> T,
    ) -> T {
        let rank = &mut self.ranks[rank];
        let scope = Scope::core();
        let result = call(rank.transport.as_ref().expect("the rank is running"));
        drop(scope);
        rank.host.attend();
        result
    }

    /// Adds to what a rank's program will do.
    pub fn plan(&mut self, rank: usize, steps: impl IntoIterator<Item = Step>) {
        self.ranks[rank].plan.extend(steps);
        self.ranks[rank].host.wake(Actor::Application);
    }

    pub(super) fn note_failure(&mut self, rank: usize, failure: &Failure) {
        let peer = failure.peer.rank as usize;
        let is_expected = self.victims.contains(&rank) || self.victims.contains(&peer);
        self.explain((rank, peer), is_expected, format!("{failure:?}"));
        // A forger can claim to have started again.
        let may_return = self.ranks[peer].host.forger.borrow().is_some();
        assert!(
            !self.ranks[rank].has_lost(peer) || may_return,
            "rank {rank} again reported {failure:?}"
        );
        self.ranks[rank].failures.push(failure.clone());
        // A sender that has left cannot hear that its messages got no further than the device.
        if self.ranks[peer].is_closing {
            self.ledger.excuse((peer, rank));
        }
        self.ledger.excuse((rank, peer));
    }

    fn evicts(&self) -> bool {
        self.ranks.iter().any(|rank| rank.setup.config.max_connections.is_some())
    }

    fn explain(&mut self, (rank, peer): (usize, usize), is_expected: bool, report: String) {
        assert!(
            is_expected || self.has_breaks,
            "rank {rank} reported {report}\n{}",
            self.describe()
        );
        if !is_expected && !self.ranks[peer].is_closing {
            self.suspects.push((rank, peer, format!("{report}\n{}", self.describe())));
        }
    }

    fn note_losses(&mut self, rank: usize) {
        let news = self.call(rank, |transport| transport.take_news());
        assert!(
            news.is_empty() || self.has_breaks || !self.victims.is_empty() || self.allows_news,
            "{news:?}"
        );
        self.ranks[rank].news.extend(news);
        for loss in self.call(rank, |transport| transport.take_losses()) {
            let peer = loss.peer.rank as usize;
            let is_expected = self.victims.contains(&rank)
                || self.victims.contains(&peer)
                || (self.ranks[peer].is_closing
                    && (self.ledger.has_undelivered((rank, peer)) || self.evicts()));
            self.explain((rank, peer), is_expected, format!("{loss:?}"));
            self.ranks[rank].losses.push(loss);
            self.ledger.excuse((rank, peer));
        }
    }
}

/// Driving.
impl World {
    fn handle(&mut self, event: Event) {
        let now_ns = self.now_ns();
        let rank = match event {
            Event::Packet(packet, is_retry) => {
                let (sender, rail) = place_of(packet.header.source);
                let state =
                    self.ranks[sender].host.rail(rail).device.qp_state(packet.header.source_qp);
                if is_retry && packet.header.is_request() && state != Some(QpState::ReadyToSend) {
                    return;
                }
                let (rank, rail) = place_of(packet.header.destination);
                let host = &self.ranks[rank].host;
                host.rail(rail).device.receive(&packet.header, &packet.payload);
                host.wake(Actor::RetryTimers);
                rank
            }
            Event::Notice { from, to, notice } => {
                self.ranks[place_of(to).0].host.hear(from, to, notice);
                place_of(to).0
            }
            Event::PortChanged(lid) => {
                let (rank, rail) = place_of(lid);
                return self.ranks[rank].host.raise(AsyncEvent::PortChanged { rail });
            }
            Event::DeviceLost(lid) => return self.lose_device(lid),
            Event::Alarm(rank, actor) => {
                let is_running = self.ranks[rank].is_running();
                let resumes_ns = self.ranks[rank].host.stopped_until_ns.get();
                match actor {
                    _ if !self.ranks[rank].host.alarms.ring(actor, now_ns) => return,
                    Actor::Helper | Actor::Application if is_running && now_ns < resumes_ns => {
                        return self.ranks[rank].host.wake_at(actor, resumes_ns);
                    }
                    Actor::Helper if self.ranks[rank].host.serving.get().is_some() => {
                        return self.ranks[rank].host.wake(actor);
                    }
                    Actor::Devices => self.ranks[rank].host.step_devices(),
                    Actor::RetryTimers => self.ranks[rank].host.check_retry_timers(now_ns),
                    Actor::Helper if is_running => {
                        // Most ticks change nothing, and need not rouse the program.
                        if !self.serve(rank, now_ns) && self.random.percent(95) {
                            return;
                        }
                    }
                    Actor::Application if is_running => {
                        self.take_turn(rank);
                        return self.exit_if_closed(rank);
                    }
                    Actor::Helper | Actor::Application => return,
                }
                rank
            }
        };
        // A program that is in MPI polls all the time, which matters only once something changes.
        let Rank { host, computes_until_ns, .. } = &self.ranks[rank];
        host.attend();
        if now_ns < *computes_until_ns {
            host.wake_at(Actor::Application, *computes_until_ns);
        } else {
            host.wake(Actor::Application);
        }
    }

    /// Runs the helper thread, and says whether that was plainly more than an idle tick.
    fn serve(&mut self, rank: usize, now_ns: u64) -> bool {
        let before = self.counters(rank);
        let host = Rc::clone(&self.ranks[rank].host);
        let has_events = host.has_news.take();
        let now = Duration::from_nanos(now_ns);
        let transport = self.ranks[rank].transport.clone().expect("the rank is running");
        host.count(|work| work.serves += 1);
        host.serving.set(Some(self));
        let next = (Scope::core(), transport.serve(now, has_events)).1;
        host.serving.set(None);
        self.note_losses(rank);
        if let Some(next) = next {
            host.wake_at(Actor::Helper, next.as_nanos() as u64);
        }
        if host.has_news.get() {
            host.wake(Actor::Helper);
        }
        has_events || next != Some(now + TICK) || self.counters(rank) != before
    }

    /// Lets a few events happen, as they do while a helper thread is in a verb.
    pub(super) fn run_during_verb(&mut self) {
        let percent = self.network.borrow().weather.verb_pause_percent;
        if percent > 0 && self.random.percent(percent) {
            self.ranks.iter().for_each(|rank| rank.host.attend());
            let mut left = 0..=self.random.scaled(20);
            self.run_within(MAX_VERB_TIME, |_| left.next().is_none());
        }
    }

    /// Lets this many events happen, or as many as a second has.
    pub fn run_events(&mut self, count: usize) {
        let mut left = 0..count;
        self.run_within(Duration::from_secs(1), |_| left.next().is_none());
    }

    /// Opens the first message queue pair between two ranks.
    pub fn connect(&mut self, rank: usize, to: usize) {
        self.plan(rank, [Step::send(to, 8)]);
        self.assert_whole();
    }

    /// Has a rank's next fallible fabric call fail.
    pub fn fail_next_call(&mut self, rank: usize) {
        let host = &self.ranks[rank].host;
        host.failing_call.set(Some(host.work.get().fallible_calls + 1));
    }

    pub fn queue_pairs(&self, rank: usize) -> BTreeSet<QpId> {
        self.ranks[rank].host.rail(0).queue_pairs.keys().copied().collect()
    }

    /// Delays all that a queue pair sends from now on.
    pub fn hold_back(&mut self, rank: usize, queue_pair: QpId, time: Duration) {
        let until_ns = self.now_ns() + time.as_nanos() as u64;
        self.network.borrow_mut().in_turn(Flow::Packets(lid_of(rank, 0), queue_pair), until_ns);
    }

    /// Runs until `is_done`, and says whether that came within the time.
    pub fn run_within(
        &mut self,
        time: Duration,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let limit_ns = self.now_ns() + time.as_nanos() as u64;
        for _ in 0..MAX_EVENTS {
            if is_done(self) {
                return true;
            }
            let Some(event) = self.network.borrow_mut().advance(limit_ns) else { return false };
            self.handle(event);
        }
        panic!("livelock\n{}", self.describe());
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_within(time, |_| false);
    }

    pub fn run_until(&mut self, is_done: impl FnMut(&mut Self) -> bool) {
        assert!(self.run_within(PATIENCE, is_done), "hang\n{}", self.describe());
    }

    /// Runs until every plan is carried out and every message has arrived.
    pub fn run(&mut self) {
        self.busy.clear();
        self.run_until(|world| {
            while world.busy.pop_if(|&mut rank| world.ranks[rank].is_done()).is_some() {}
            if world.ledger.missing > 0 || !world.busy.is_empty() {
                return false;
            }
            world.busy.extend((0..world.ranks.len()).filter(|&rank| !world.ranks[rank].is_done()));
            world.busy.is_empty()
        });
    }

    /// Runs on until nothing is left to happen but timers.
    pub fn settle(&mut self) {
        self.run();
        self.run_until(|world| world.network.borrow().activity == 0);
    }

    fn running(&self) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| self.ranks[rank].is_running()).collect()
    }

    fn describe(&self) -> String {
        let mut text = format!("at {} ns; missing: {:?}\n", self.now_ns(), self.ledger.describe());
        for rank in self.running().into_iter().take(16) {
            let Rank { plan, queued, transfers, failures, is_closing, .. } = &self.ranks[rank];
            let (steps, transport) = (plan.len(), self.transport(rank));
            let lines = transport.describe().join("\n    ");
            _ = writeln!(
                text,
                "RANK {rank}: {steps} steps, {queued} messages, {transfers} transfers, closing \
                 {is_closing}, {failures:?}\n    {lines}"
            );
        }
        text
    }
}

/// Ending, in good order or not.
impl World {
    pub(super) fn close(&mut self, rank: usize) {
        self.ranks[rank].is_closing = true;
        self.ranks[rank].plan.clear();
        let has_missing = self.ledger.missing > 0 || self.ranks[rank].queued > 0;
        for other in (0..self.ranks.len()).take_while(|_| has_missing) {
            self.ledger.excuse((other, rank));
            if self.ranks[other].has_lost(rank) {
                self.ledger.excuse((rank, other));
            }
        }
        self.call(rank, |transport| transport.close());
        self.ranks[rank].host.wake(Actor::Application);
    }

    fn exit_if_closed(&mut self, rank: usize) {
        let state = &self.ranks[rank];
        if state.is_closing && state.is_done() && self.transport(rank).is_closed() {
            // Finalize waits for the helper thread.
            if state.host.serving.get().is_some() {
                return state.host.wake(Actor::Application);
            }
            self.note_losses(rank);
            // A killed peer's device may have taken what its process never read.
            for peer in self.victims.iter().filter(|&&peer| !self.ranks[peer].is_running()) {
                self.ledger.excuse((rank, *peer));
            }
            self.exit(rank);
        }
    }

    fn exit(&mut self, rank: usize) {
        let rank = &mut self.ranks[rank];
        rank.host.is_listening.set(false);
        rank.kept.clear();
        rank.peers.clear();
        rank.transport = None;
        rank.host.attend();
    }

    /// Expects failures of a rank.
    pub fn blame(&mut self, rank: usize) {
        self.victims.insert(rank);
    }

    /// Ends a process with no word. Its kernel still closes its rdma_cm connections.
    pub fn kill(&mut self, rank: usize) {
        self.victims.insert(rank);
        (0..self.ranks.len()).for_each(|to| self.ledger.excuse((rank, to)));
        // A peer that has been evicted is not watched, and one that has exited cannot report.
        for from in 0..self.ranks.len() {
            if self.evicts() || !self.ranks[from].is_running() {
                self.ledger.excuse((from, rank));
            }
        }
        let lost = self.ranks[rank].transfers as u64;
        self.ranks.iter_mut().for_each(|target| target.tally.unknown += lost);
        self.exit(rank);
    }

    /// Stops a process for a while, as a debugger or a scheduler does.
    pub fn stop(&mut self, rank: usize, time: Duration) {
        self.ranks[rank].host.stopped_until_ns.set(self.now_ns() + time.as_nanos() as u64);
    }

    /// Cuts a rank's cables for good.
    pub fn cut_off(&mut self, rank: usize) {
        self.victims.insert(rank);
        let lids = (0..self.ranks[rank].host.rails.len()).map(|rail| lid_of(rank, rail));
        self.network.borrow_mut().cut_off.extend(lids);
        self.ranks.iter().for_each(|rank| rank.host.wake(Actor::RetryTimers));
    }

    /// Gives a rank that has exited a new transport, with a new token.
    pub fn restart(&mut self, rank: usize) {
        assert!(!self.ranks[rank].is_running());
        let (host, setup) = (Rc::clone(&self.ranks[rank].host), self.ranks[rank].setup.clone());
        let transport = self.start(&host, &setup).expect("the transport starts again");
        self.ledger.forget(rank);
        let state = &mut self.ranks[rank];
        state.modex_entry = Rc::new(transport.modex_entry().clone());
        state.transport = Some(Rc::new(transport));
        state.is_closing = false;
    }

    /// What the stall report shows to be taken and not back, and the queue pairs that have closed.
    pub fn leftovers(&self, rank: usize) -> Vec<String> {
        let is_stock = |it: &str| ["credits", "posted", "ring"].iter().any(|end| it.ends_with(end));
        let is_left = |it: &&str| match it.split(' ').next().unwrap().parse::<usize>() {
            Ok(count) => count > 0 && !is_stock(it),
            Err(_) => it.starts_with("Closing") || *it == "Stopped",
        };
        let lines = self.transport(rank).describe();
        let items = lines.iter().flat_map(|line| line.split_once(": ").unwrap().1.split(", "));
        items.filter(is_left).map(String::from).collect()
    }

    /// Finishes the work, and checks that a flush makes every pool whole.
    pub fn assert_whole(&mut self) {
        // A late handshake or a queue pair's end may still be waiting for its timer.
        for _ in 0..PATIENCE.as_secs() {
            self.settle();
            for rank in self.running() {
                self.call(rank, |transport| transport.flush());
            }
            self.settle();
            if self.running().iter().all(|&rank| self.leftovers(rank).is_empty()) {
                return;
            }
            self.run_for(Duration::from_secs(1));
        }
        panic!("a flush left something behind\n{}", self.describe());
    }

    /// Finishes the work, closes every rank, and checks all that can be checked at the end.
    pub fn finish(mut self) {
        self.assert_whole();
        for rank in self.running() {
            let pause = Duration::from_nanos(self.random.scaled(1_000_000) as u64);
            self.plan(rank, [Step::Compute(pause), Step::Close]);
        }
        let mut running = self.running();
        self.run_until(|world| {
            while running.pop_if(|&mut rank| !world.ranks[rank].is_running()).is_some() {}
            running.is_empty()
        });
        self.check_suspects();
        for rank in &mut self.ranks {
            let (window, tally) = (rank.window.take().unwrap(), &rank.tally);
            for (word, known) in [(0, tally.fetched.len() as u64), (8, tally.swaps)] {
                let total = window.word(word);
                let is_exact = (known..=known + tally.unknown).contains(&total);
                assert!(is_exact, "rank {}: {total} after {known} atomics", rank.host.rank);
            }
        }
        self.ranks.iter().for_each(|rank| rank.host.assert_bare());
    }
}
