//! A rank's threads around its one lock, in every order that a few preemptions allow.
//!
//! The transport is the real one. Two application threads and the helper thread take and release
//! the lock where `src/ompi` does. The network and the peer run while the helper sleeps.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use loom::sync::{Condvar, Mutex, MutexGuard};
use loom::thread::{self, JoinHandle};
use mca_btl_verbs::protocol::Outcome;

use crate::harness::{Kind, Setup, Step, World, tag};

const US: usize = 0;
const PEER: usize = 1;
const MESSAGE_BYTES: usize = 8;
const STACK_SIZE: usize = 1 << 16;

/// Many ticks, yet less than any other timer, whose firing would hide a lost wake-up.
const PATIENCE_NS: u64 = 50_000_000;

struct State {
    world: World,
    sent: usize,
    /// When everything that has been sent must have arrived.
    deadline_ns: u64,
    /// The peer's messages that no up-call has seen.
    awaited: usize,
    application_threads: usize,
}

// SAFETY: loom runs all of a model's threads on one of the system's, one at a time.
unsafe impl Send for State {}

struct Process {
    state: Mutex<State>,
    /// The helper waits here while nothing is on its way, when time would pass to no purpose.
    work: Condvar,
    /// An application thread waits here instead of spinning on progress.
    news: Condvar,
}

impl Process {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The helper thread.
    fn help(&self) {
        while self.sleep() {
            let world = &mut self.lock().world;
            world.serve(US, world.now_ns());
        }
    }

    /// Returns at a wake-up, a signal or the helper's deadline, or false once all is done.
    fn sleep(&self) -> bool {
        let (mut state, mut has_news) = (self.lock(), true);
        loop {
            let State { world, sent, deadline_ns, application_threads, .. } = &mut *state;
            let is_moving = |world: &World| {
                world.ledger.arrived((US, PEER)) < *sent || world.network.borrow().activity > 0
            };
            while is_moving(world) {
                assert!(world.now_ns() < *deadline_ns, "a message waits for a helper that sleeps");
                if world.run_around(US, *deadline_ns, is_moving) {
                    return true;
                }
                has_news = true;
            }
            if *application_threads == 0 {
                return false;
            }
            if mem::take(&mut has_news) {
                self.news.notify_all();
            }
            state = self.work.wait(state).unwrap();
        }
    }

    fn send(&self, tag: u8) {
        let mut state = self.lock();
        let peer = state.world.peer(US, PEER);
        // The ledger numbers a message when the transport takes it, since that fixes its order.
        let mut ledger = mem::take(&mut state.world.ledger);
        let fill =
            |room: &mut [u8]| room.copy_from_slice(&ledger.send((US, PEER), tag, room.len()));
        let has_gone = state.world.call(US, |us| us.send_now(peer, tag, MESSAGE_BYTES, fill));
        state.world.ledger = ledger;
        if !has_gone {
            if state.world.transport(US).needs_card(peer) {
                // The card is fetched without the lock.
                drop(state);
                state = self.lock();
                let card = (*state.world.ranks[PEER].card).clone();
                state.world.call(US, |us| us.introduce(peer, Ok(card)));
            }
            let message = state.world.ledger.send((US, PEER), tag, MESSAGE_BYTES);
            state.world.ranks[US].queued += 1;
            state.world.call(US, |us| us.enqueue(peer, tag, message));
        }
        state.sent += 1;
        state.deadline_ns = state.world.now_ns() + PATIENCE_NS;
        self.work.notify_one();
    }

    /// Each up-call sends a message and makes progress again. Gives the lock back if it found nothing.
    fn progress<'a>(&'a self, mut state: MutexGuard<'a, State>) -> Option<MutexGuard<'a, State>> {
        let Some(mut batch) = state.world.call(US, |us| us.progress()) else { return Some(state) };
        drop(state);
        let messages: Vec<_> = batch.arrivals.iter().map(|it| it.view.contents()).collect();
        for _ in &messages {
            self.send(tag::PLAIN);
            drop(self.progress(self.lock()));
        }

        let mut state = self.lock();
        assert_eq!(batch.failures.len(), 0);
        for (arrival, message) in batch.arrivals.iter().zip(messages) {
            assert_eq!(arrival.view.contents(), message, "a message changed during its up-call");
            state.world.ledger.receive((PEER, US), arrival.tag, &message, false);
            state.awaited -= 1;
        }
        for (_, outcome) in batch.sent.drain(..) {
            assert_eq!(outcome, Outcome::Done);
            state.world.ranks[US].queued -= 1;
        }
        state.world.call(US, |us| us.recycle(batch));
        None
    }

    /// Makes progress until some thread has taken each of the peer's messages.
    fn wait_for_all(&self) {
        let mut state = self.lock();
        while state.awaited > 0 {
            state = match self.progress(state) {
                Some(idle) => {
                    self.work.notify_one();
                    self.news.wait(idle).unwrap()
                }
                None => self.lock(),
            };
        }
    }

    fn run_application(&self, program: Program) {
        program(self);
        self.lock().application_threads -= 1;
        self.work.notify_one();
        self.news.notify_all();
    }
}

type Program = fn(&Process);

fn spawn(body: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    thread::Builder::new().stack_size(STACK_SIZE).spawn(body).unwrap()
}

fn run_once(world: World, awaited: usize, [first, second]: [Program; 2]) {
    let (sent, deadline_ns) = (world.ledger.arrived((US, PEER)), world.now_ns() + PATIENCE_NS);
    let state = State { world, sent, deadline_ns, awaited, application_threads: 2 };
    let (work, news) = (Condvar::new(), Condvar::new());
    let process = Arc::new(Process { state: Mutex::new(state), work, news });
    let threads = [first, second].map(|program| {
        let process = Arc::clone(&process);
        spawn(move || process.run_application(program))
    });
    process.help();
    threads.into_iter().for_each(|thread| thread.join().unwrap());

    let State { mut world, .. } = Arc::into_inner(process).unwrap().state.into_inner().unwrap();
    assert_eq!(world.ledger.missing, 0);
    world.act(US, Step::Progress);
    assert_eq!(world.ranks[US].queued, 0, "a queued message was not handed back");
    world.finish();
}

/// Runs two programs in every order, each time in a new world whose peer sends `awaited` messages.
/// `LOOM_MAX_PREEMPTIONS` overrides `preemptions`.
fn explore(preemptions: usize, new_world: fn() -> World, awaited: usize, programs: [Program; 2]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    // The model's own thread has too small a stack for a world.
    model.check(move || spawn(move || run_once(new_world(), awaited, programs)).join().unwrap());
}

/// Two sends in flight, so that a third waits for a completion.
fn small_world(kind: Kind) -> World {
    World::new(&Setup::new(kind, 2).queues("S,128,8,6,2,8"))
}

fn ask(process: &Process) {
    process.send(tag::ECHO);
    process.wait_for_all();
}

fn send_and_compute(process: &Process) {
    process.send(tag::PLAIN);
}

#[test]
fn two_threads_make_first_contact_and_reenter_from_their_up_calls() {
    explore(1, || small_world(Kind::Roce), 2, [ask, ask]);
}

#[test]
fn first_messages_leave_though_neither_thread_makes_progress() {
    explore(2, || small_world(Kind::Iwarp), 0, [send_and_compute, send_and_compute]);
}

#[test]
fn a_first_message_crosses_the_peers_while_another_thread_receives() {
    let dialed = || {
        let mut world = small_world(Kind::InfiniBand);
        world.plan(PEER, [Step::send(US, MESSAGE_BYTES)]);
        world
    };
    explore(2, dialed, 1, [send_and_compute, Process::wait_for_all]);
}

#[test]
fn a_held_burst_wakes_a_helper_that_has_stopped_ticking() {
    let quiet = || {
        let mut world = small_world(Kind::Roce);
        world.connect(US, PEER);
        world.run_for(Duration::from_secs(1));
        world
    };
    let burst: Program = |process| (0..4).for_each(|_| process.send(tag::PLAIN));
    explore(2, quiet, 1, [burst, ask]);
}
