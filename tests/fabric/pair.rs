//! Two fabrics in one process, and the steps that connect them.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use mca_btl_verbs::protocol::card::{Method, Port};
use mca_btl_verbs::protocol::fabric::*;
use mca_btl_verbs::verbs::{self, Caller, Options, QueuePair, Verbs};

pub const PATIENCE: Duration = Duration::from_secs(20);
pub const DEPTH: usize = 64;
pub const OWN: Receives<Verbs> = Receives::Own { depth: DEPTH, channel: Channel::Main };

pub const ACTIVE: usize = 0;
pub const PASSIVE: usize = 1;

/// A handshake step in which every byte matters.
pub fn step(first: u8) -> HandshakeBytes {
    std::array::from_fn(|index| first.wrapping_add(index as u8))
}

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

pub fn describe(signal: &Signal<Verbs>) -> String {
    match signal {
        Signal::Handshake { bytes, .. } => format!("handshake {}", bytes[0]),
        Signal::Established { tag } => format!("established {tag}"),
        Signal::Disconnected { tag } => format!("disconnected {tag}"),
        Signal::Broken { tag, fault } => format!("broken {tag}: {fault}"),
        Signal::Drained { tag } => format!("drained {tag}"),
        Signal::Service { rail } => format!("service {rail}"),
        Signal::RailLost { rail, fault } => format!("lost {rail}: {fault}"),
    }
}

pub struct End {
    pub verbs: Verbs,
    /// The rail that every step uses.
    pub rail: usize,
    pub signals: VecDeque<Signal<Verbs>>,
    completions: VecDeque<Completion>,
}

impl End {
    pub fn open(options: &Options) -> Self {
        let (verbs, survey) = Verbs::open(options);
        let mut verbs = verbs.unwrap_or_else(|| panic!("no usable port: {survey:?}"));
        for rail in 0..verbs.rails().len() {
            verbs.open_channel(rail, Channel::Main, 1024).unwrap();
            verbs.open_channel(rail, Channel::Service, DEPTH).unwrap();
        }
        Self { verbs, rail: 0, signals: VecDeque::new(), completions: VecDeque::new() }
    }

    pub fn capabilities(&self) -> &Capabilities {
        &self.verbs.rails()[self.rail]
    }

    pub fn port(&self) -> Port {
        self.capabilities().port
    }

    pub fn queue_pair(&mut self, tag: u32, receives: Receives<Verbs>) -> QueuePair {
        let inline_bytes = self.capabilities().max_inline_bytes;
        let spec =
            QueuePairSpec { rail: self.rail, tag, send_depth: DEPTH, inline_bytes, receives };
        self.verbs.create_queue_pair(spec).unwrap_or_else(|error| panic!("tag {tag}: {error}"))
    }

    pub fn buffers(&mut self, count: usize, bytes: usize, access: Access) -> Vec<verbs::Buffer> {
        self.verbs.allocate(self.rail, count, bytes, access).unwrap()
    }

    pub fn receive_into(&mut self, target: Receiver<Verbs>, buffers: &[verbs::Buffer]) {
        self.verbs.post_receives(target, 0, (0..).zip(buffers)).unwrap();
    }

    /// Posts and submits one signaled request.
    pub fn request(&mut self, queue_pair: &QueuePair, operation: Operation, data: Data<Verbs>) {
        self.verbs
            .post(queue_pair, Request { id: u64::MAX, signaled: true, operation, data })
            .unwrap();
        self.verbs.submit(queue_pair).unwrap();
    }

    fn collect(&mut self) {
        while let Some(signal) = self.verbs.next_signal() {
            self.signals.push_back(signal);
        }
        let count = self.verbs.poll(self.rail, Channel::Main).unwrap();
        self.completions.extend((0..count).map(|index| self.verbs.completion(index)));
    }
}

pub struct Pair {
    pub ends: [End; 2],
}

impl Pair {
    pub fn open(options: &Options) -> Self {
        Self { ends: [End::open(options), End::open(options)] }
    }

    pub fn collect(&mut self) {
        self.ends.iter_mut().for_each(End::collect);
    }

    pub fn signal(&mut self, end: usize) -> Signal<Verbs> {
        eventually("a signal", || {
            self.collect();
            self.ends[end].signals.pop_front()
        })
    }

    pub fn completion(&mut self, end: usize) -> Completion {
        eventually("a completion", || {
            self.collect();
            self.ends[end].completions.pop_front()
        })
    }

    pub fn expect_step(&mut self, end: usize, wanted: HandshakeBytes) -> Option<Caller> {
        match self.signal(end) {
            Signal::Handshake { rail, caller, bytes } => {
                assert_eq!((rail, bytes), (self.ends[end].rail, wanted));
                caller
            }
            other => panic!("wanted handshake {}, got {}", wanted[0], describe(&other)),
        }
    }

    /// What the end of a connection that did not act hears: a step by udcm, an event by rdmacm.
    pub fn expect_notice(&mut self, end: usize, step: HandshakeBytes, event: &str) {
        match self.ends[end].port().method {
            Method::Udcm => drop(self.expect_step(end, step)),
            Method::Rdmacm => assert_eq!(describe(&self.signal(end)), event),
        }
    }

    /// Starts to connect a new queue pair with tag 1.
    pub fn dial(&mut self, to: &Port) -> QueuePair {
        let active = &mut self.ends[ACTIVE];
        let mut queue_pair = active.queue_pair(1, OWN);
        active.verbs.dial(&mut queue_pair, to, &step(10)).unwrap();
        queue_pair
    }

    pub fn terms(&self, end: usize, remote: &QueuePair) -> Terms {
        let psns = [0xff_fffe, 0x12_3456];
        let mtu_bytes = self.ends.iter().map(|end| end.port().mtu_bytes.get()).min().unwrap();
        Terms {
            remote_number: self.ends[end].verbs.number(remote),
            local_psn: psns[end],
            remote_psn: psns[1 - end],
            mtu_bytes: mtu_bytes.into(),
            read_depth: self.ends[end].capabilities().read_depth,
        }
    }

    /// Connects tag 1 at the active end to tag 2 at the passive one.
    pub fn connect(&mut self, receives: Receives<Verbs>) -> [QueuePair; 2] {
        let mut active = self.dial(&self.ends[PASSIVE].port());
        let caller = self.expect_step(PASSIVE, step(10)).expect("a request has a caller");
        let mut passive = self.ends[PASSIVE].queue_pair(2, receives);
        let terms = self.terms(PASSIVE, &active);
        self.ends[PASSIVE].verbs.answer(&mut passive, caller, &terms, &step(20)).unwrap();
        self.expect_step(ACTIVE, step(20));
        let terms = self.terms(ACTIVE, &passive);
        self.ends[ACTIVE].verbs.confirm(&mut active, &terms, &step(30)).unwrap();
        self.expect_notice(PASSIVE, step(30), "established 2");
        [active, passive]
    }

    /// Makes one request at the active end, and waits for it to succeed.
    pub fn complete(&mut self, queue_pair: &QueuePair, operation: Operation, data: Data<Verbs>) {
        self.ends[ACTIVE].request(queue_pair, operation, data);
        let completion = self.completion(ACTIVE);
        assert_eq!((completion.id, completion.result.err()), (u64::MAX, None), "{operation:?}");
    }

    /// Proves a connection with one message.
    pub fn greet(&mut self, [active, passive]: &[QueuePair; 2]) {
        let buffers = self.ends[PASSIVE].buffers(1, 64, Access::Local);
        self.ends[PASSIVE].receive_into(Receiver::Own(passive), &buffers);
        self.complete(active, Operation::Send, Data::Inline(b"hello"));
        assert_eq!(self.completion(PASSIVE).result, Ok(5));
        assert_eq!(contents(&buffers[0], 5), b"hello");
    }
}

pub fn contents(buffer: &verbs::Buffer, bytes: usize) -> Vec<u8> {
    let mut copy = vec![0; bytes];
    buffer.read(0, &mut copy);
    copy
}
