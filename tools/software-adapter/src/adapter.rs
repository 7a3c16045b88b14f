//! The process's one device, its lock, and the thread that runs it when nobody polls.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};
use std::{process, ptr, thread};

use device_model::{Counters, CqId, Device, Error, QpId};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::events::Events;
use crate::families::Family;
use crate::memory::ProcessMemory;
use crate::settings::{SETTINGS, die};
use crate::wire::{NODE, SharedMemoryWire};
use crate::{Errno, say, zeroed};

const PACKETS_PER_POLL: usize = 64;
const IDLE_NAP: Duration = Duration::from_millis(1);
/// After doing work the thread expects more, and takes this many short naps.
const SHORT_NAPS: u32 = 8;
const SHORT_NAP: Duration = Duration::from_micros(50);
/// A program that polls this often during a nap is driving the device itself.
const DRIVING_POLLS: u32 = 8;
const TICK_INTERVAL: Duration = Duration::from_millis(20);
const START_PATIENCE: Duration = Duration::from_secs(2);
const EXIT_PATIENCE: Duration = Duration::from_millis(100);

pub type Model = Device<ProcessMemory, SharedMemoryWire>;

pub struct Adapter {
    pub device: Model,
    pub events: Events,
    pub family: &'static Family,
    /// Stopped queue pairs that would crash a poll of this completion queue.
    pub fatal_to_poll: Vec<(CqId, QpId)>,
    pub post_calls: u64,
    /// 0 if no connection is to break.
    pub requests_until_break: u64,
    started: Instant,
}

/// Releasing a sleeping lock would wait for a post's stores to reach the peer, as a doorbell does not.
type Lock = SpinMutex<Adapter, spin::Yield>;
pub type Locked = SpinMutexGuard<'static, Adapter>;

static ADAPTER: LazyLock<Lock> = LazyLock::new(start);
/// Counts polls, roughly.
static POLLS: AtomicU32 = AtomicU32::new(0);
/// The process that started the device; a child of `fork` must leave it alone.
static OWNER: AtomicU32 = AtomicU32::new(0);

#[inline(always)]
pub fn lock() -> Locked {
    ADAPTER.try_lock().unwrap_or_else(|| {
        // Makes the device's thread stand back.
        POLLS.fetch_add(DRIVING_POLLS, Relaxed);
        ADAPTER.lock()
    })
}

fn start() -> Lock {
    let wire = SharedMemoryWire::default();
    let device = Device::new(SETTINGS.profile, NODE.first_lid(), 0, ProcessMemory, wire);
    OWNER.store(process::id(), Relaxed);
    let (started, has_started) = mpsc::channel();
    let (mut all, mut before) = (zeroed(), zeroed());
    // SAFETY: the signal sets are valid, and `finish` is a plain function. The thread inherits a
    // full mask, so that it takes none of the program's signals.
    let spawned = unsafe {
        libc::atexit(finish);
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = thread::Builder::new().name("software-adapter".into()).spawn(move || {
            let _ = started.send(());
            run_unattended();
        });
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        spawned
    };
    if let Err(error) = spawned {
        die(&format!("cannot start the device's thread: {error}"));
    }
    // A starting thread maps memory, and MPI libraries rewrite the code of `mmap` and `munmap` just
    // after they open a device. It cannot start at all while a library is being loaded.
    let _ = has_started.recv_timeout(START_PATIENCE);
    Lock::new(Adapter {
        device,
        events: Events::default(),
        family: SETTINGS.family,
        fatal_to_poll: Vec::new(),
        post_calls: 0,
        requests_until_break: SETTINGS.requests_per_break,
        started: Instant::now(),
    })
}

impl Adapter {
    /// Calls a verb of the model, and passes on the events and violations that it caused.
    #[inline(always)]
    pub fn call<T>(
        &mut self,
        verb: impl FnOnce(&mut Model) -> Result<T, Error>,
    ) -> Result<T, Errno> {
        use device_model::Violation::{ReceiveQueueOverflow, SendQueueOverflow, StillInUse};
        let result = verb(&mut self.device);
        self.publish();
        result.map_err(|error| match error {
            Error::Unsupported => libc::EOPNOTSUPP,
            Error::Exhausted | Error::Violation(SendQueueOverflow(_) | ReceiveQueueOverflow) => {
                libc::ENOMEM
            }
            Error::Violation(StillInUse) => libc::EBUSY,
            Error::TooLarge | Error::Violation(_) => libc::EINVAL,
        })
    }

    #[inline]
    fn publish(&mut self) {
        if self.device.has_news() {
            self.publish_news();
        }
    }

    #[cold]
    fn publish_news(&mut self) {
        while let Some(event) = self.device.next_event() {
            self.events.raise(event);
        }
        for violation in self.device.take_violations() {
            say(format_args!("violation: {violation:?}"));
        }
    }

    /// Runs the device on behalf of a program that polls.
    #[inline]
    pub fn poll(&mut self) {
        POLLS.store(POLLS.load(Relaxed).wrapping_add(1), Relaxed);
        self.run();
    }

    /// Takes a batch of packets and steps once. Returns whether any packet came.
    #[inline]
    fn run(&mut self) -> bool {
        let mut packets = 0;
        while packets < PACKETS_PER_POLL {
            // SAFETY: the inbox is this process's, and `self` is held under the lock.
            if !unsafe { NODE.inbox.pop(|header, payload| self.device.receive(header, payload)) } {
                break;
            }
            packets += 1;
        }
        if self.device.has_work() {
            self.device.step();
        }
        self.publish();
        packets > 0
    }

    fn tick(&mut self) {
        self.device.wire_mut().forget_the_dead();
        // A peer's last acknowledgements must be read before its absence counts against it.
        self.run();
        self.device.tick(self.started.elapsed().as_nanos() as u64);
        self.publish();
    }
}

/// A panic here must end the process, as one inside a verb does, and `extern "C"` sees to that.
extern "C" fn run_unattended() {
    let (mut last_tick, mut short_naps) = (Instant::now(), 0u32);
    loop {
        let polls = POLLS.load(Relaxed);
        thread::sleep(if short_naps > 0 { SHORT_NAP } else { IDLE_NAP });
        short_naps = short_naps.saturating_sub(1);
        let is_driven = || POLLS.load(Relaxed).wrapping_sub(polls) >= DRIVING_POLLS;
        while !is_driven()
            && let Some(mut adapter) = ADAPTER.try_lock()
        {
            let received = adapter.run();
            if received || adapter.device.has_work() {
                short_naps = SHORT_NAPS;
            }
            if !received {
                break;
            }
        }
        if last_tick.elapsed() >= TICK_INTERVAL
            && let Some(mut adapter) = ADAPTER.try_lock()
        {
            adapter.tick();
            last_tick = Instant::now();
        }
    }
}

/// Sends the acknowledgements that hardware would have sent long ago, and leaves the fabric.
extern "C" fn finish() {
    if OWNER.load(Relaxed) != process::id() {
        return;
    }
    let begun = Instant::now();
    let mut statistics = None;
    // `exit` may have been called by a signal handler that interrupted a verb.
    while begun.elapsed() < EXIT_PATIENCE {
        if let Some(mut adapter) = ADAPTER.try_lock() {
            adapter.tick();
            statistics = Some((*adapter.device.counters(), adapter.post_calls));
            if !adapter.device.has_work() {
                break;
            }
        }
        thread::sleep(SHORT_NAP);
    }
    NODE.leave();
    if let Some((counters, post_calls)) = statistics.filter(|_| SETTINGS.prints_statistics) {
        print_statistics(&counters, post_calls);
    }
}

fn print_statistics(counters: &Counters, post_calls: u64) {
    let fields = [
        ("pid", process::id().into()),
        ("post_calls", post_calls),
        ("work_requests", counters.work_requests),
        ("sends", counters.sends),
        ("writes", counters.writes),
        ("reads", counters.reads),
        ("atomics", counters.atomics),
        ("inline_requests", counters.inline_requests),
        ("bytes", counters.bytes),
        ("send_completions", counters.send_completions),
        ("receive_completions", counters.receive_completions),
        ("receiver_not_ready", counters.receiver_not_ready),
        ("qps_created", counters.qps_created),
        ("registrations", counters.registrations),
        ("peak_registered_bytes", counters.peak_registered_bytes),
    ];
    say(format_args!("{}", fields.map(|(name, value)| format!("{name}={value}")).join(" ")));
}
