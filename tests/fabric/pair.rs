//! Two fabrics in one process, and the steps that connect them.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::thread;
use std::time::{Duration, Instant};

use mca_btl_verbs::protocol::fabric::*;
use mca_btl_verbs::protocol::wire::Bytes;
use mca_btl_verbs::protocol::wire::modex::{Method, Port};
use mca_btl_verbs::verbs::{self, Connection, Options, ReplyTo, Verbs};

pub const PATIENCE: Duration = Duration::from_secs(20);
pub const DEPTH: usize = 64;
pub const OWN: Receives<Verbs> = Receives::Own { depth: DEPTH, cq: CqKind::Main };

pub const ACTIVE: usize = 0;
pub const PASSIVE: usize = 1;

/// A handshake step in which every byte matters.
pub fn step(first: u8) -> PrivateData {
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

pub fn describe(event: &AsyncEvent<Verbs>) -> String {
    match event {
        AsyncEvent::Handshake { data: bytes, .. } => format!("handshake {}", bytes[0]),
        AsyncEvent::Established { context } => format!("established {context}"),
        AsyncEvent::Disconnected { context } => format!("disconnected {context}"),
        AsyncEvent::Broken { context, fault } => format!("broken {context}: {fault}"),
        AsyncEvent::LastWqeReached { context } => format!("last WQE of {context}"),
        AsyncEvent::Service { rail } => format!("service {rail}"),
        AsyncEvent::PortChanged { rail } => format!("port {rail}"),
        AsyncEvent::RailLost { rail, fault } => format!("lost {rail}: {fault}"),
    }
}

/// Both handles on a queue pair. It stands for the connection.
pub struct Qp {
    pub data: verbs::QueuePair,
    connection: Connection,
}

impl Deref for Qp {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl DerefMut for Qp {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }
}

pub struct End {
    pub verbs: Verbs,
    /// The rail that every step uses.
    pub rail: usize,
    pub events: VecDeque<AsyncEvent<Verbs>>,
    completions: VecDeque<Completion>,
    /// By rail and kind.
    cqs: Vec<[verbs::Cq; 2]>,
}

impl End {
    pub fn open(options: &Options) -> Self {
        let (verbs, survey) = Verbs::open(options);
        let mut verbs = verbs.unwrap_or_else(|| panic!("no usable port: {survey:?}"));
        let sizes = [(CqKind::Main, 1024), (CqKind::Service, DEPTH)];
        let cqs = (0..verbs.rails().len())
            .map(|rail| sizes.map(|(kind, entries)| verbs.create_cq(rail, kind, entries).unwrap()))
            .collect();
        Self { verbs, rail: 0, events: VecDeque::new(), completions: VecDeque::new(), cqs }
    }

    pub fn cq(&mut self, kind: CqKind) -> &mut verbs::Cq {
        &mut self.cqs[self.rail][kind as usize]
    }

    pub fn capabilities(&self) -> &Capabilities {
        &self.verbs.rails()[self.rail]
    }

    pub fn port(&self) -> Port {
        self.capabilities().port
    }

    pub fn queue_pair(&mut self, context: u64, receives: Receives<Verbs>) -> Qp {
        let inline_bytes = self.capabilities().max_inline_bytes;
        let spec = QpSpec { rail: self.rail, context, send_depth: DEPTH, inline_bytes, receives };
        let (data, connection) =
            self.verbs.create_qp(spec).unwrap_or_else(|error| panic!("{context}: {error}"));
        Qp { data, connection }
    }

    pub fn buffers(&mut self, count: usize, bytes: usize, access: Access) -> Vec<verbs::Buffer> {
        self.verbs.allocate(self.rail, count, bytes, access).unwrap()
    }

    pub fn receive_into(
        &mut self,
        target: &impl ReceiveQueue<verbs::Buffer>,
        buffers: &[verbs::Buffer],
    ) {
        target.post_receives(0, (0..).zip(buffers)).unwrap();
    }

    /// Posts one signaled request.
    pub fn request(&mut self, queue_pair: &Qp, operation: Operation, data: Data<Verbs>) {
        queue_pair
            .data
            .post(WorkRequest { id: u64::MAX, signaled: true, operation, data })
            .unwrap();
    }

    fn collect(&mut self) {
        while let Some(event) = self.verbs.next_event() {
            self.events.push_back(event);
        }
        let cq = &mut self.cqs[self.rail][CqKind::Main as usize];
        self.completions.extend((0..cq.poll().unwrap()).map(|index| cq.completion(index)));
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

    pub fn event(&mut self, end: usize) -> AsyncEvent<Verbs> {
        eventually("an event", || {
            self.collect();
            self.ends[end].events.pop_front()
        })
    }

    pub fn completion(&mut self, end: usize) -> Completion {
        eventually("a completion", || {
            self.collect();
            self.ends[end].completions.pop_front()
        })
    }

    pub fn expect_step(&mut self, end: usize, wanted: PrivateData) -> Option<ReplyTo> {
        match self.event(end) {
            AsyncEvent::Handshake { rail, reply_to, data: bytes } => {
                assert_eq!((rail, bytes), (self.ends[end].rail, wanted));
                reply_to
            }
            other => panic!("wanted handshake {}, got {}", wanted[0], describe(&other)),
        }
    }

    /// What the end of a connection that did not act hears: a step by udcm, an event by rdmacm.
    pub fn expect_notice(&mut self, end: usize, step: PrivateData, event: &str) {
        match self.ends[end].port().method {
            Method::Udcm => drop(self.expect_step(end, step)),
            Method::Rdmacm => assert_eq!(describe(&self.event(end)), event),
        }
    }

    /// Starts to connect a new queue pair with context 1.
    pub fn request_connection(&mut self, to: &Port) -> Qp {
        let active = &mut self.ends[ACTIVE];
        let mut queue_pair = active.queue_pair(1, OWN);
        active.verbs.connect(&mut queue_pair, to, &step(10)).unwrap();
        queue_pair
    }

    pub fn attributes(&self, end: usize, remote: &Qp) -> QpAttributes {
        let psns = [0xff_fffe, 0x12_3456];
        let mtu_bytes = self.ends.iter().map(|end| end.port().mtu_bytes.get()).min().unwrap();
        QpAttributes {
            remote_number: remote.data.number(),
            local_psn: psns[end],
            remote_psn: psns[1 - end],
            mtu_bytes: mtu_bytes.into(),
            read_depth: self.ends[end].capabilities().read_depth,
        }
    }

    /// Connects context 1 at the active end to context 2 at the passive one.
    pub fn connect(&mut self, receives: Receives<Verbs>) -> [Qp; 2] {
        let mut active = self.request_connection(&self.ends[PASSIVE].port());
        let reply_to = self.expect_step(PASSIVE, step(10)).expect("a request can be answered");
        let mut passive = self.ends[PASSIVE].queue_pair(2, receives);
        let attributes = self.attributes(PASSIVE, &active);
        self.ends[PASSIVE].verbs.accept(&mut passive, reply_to, &attributes, &step(20)).unwrap();
        self.expect_step(ACTIVE, step(20));
        let attributes = self.attributes(ACTIVE, &passive);
        self.ends[ACTIVE].verbs.establish(&mut active, &attributes, &step(30)).unwrap();
        self.expect_notice(PASSIVE, step(30), "established 2");
        [active, passive]
    }

    /// Makes one request at the active end, and waits for it to succeed.
    pub fn complete(&mut self, queue_pair: &Qp, operation: Operation, data: Data<Verbs>) {
        self.ends[ACTIVE].request(queue_pair, operation, data);
        let completion = self.completion(ACTIVE);
        assert_eq!((completion.id, completion.result.err()), (u64::MAX, None), "{operation:?}");
    }

    /// Proves a connection with one message.
    pub fn greet(&mut self, [active, passive]: &[Qp; 2]) {
        let buffers = self.ends[PASSIVE].buffers(1, 64, Access::Local);
        self.ends[PASSIVE].receive_into(&passive.data, &buffers);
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
