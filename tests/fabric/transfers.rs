//! Moving data over a connection.

use std::iter;
use std::time::Duration;

use mca_btl_verbs::protocol::fabric::{Memory as _, *};
use mca_btl_verbs::protocol::fault::Status;
use mca_btl_verbs::protocol::wire::Bytes;
use mca_btl_verbs::protocol::wire::modex::Link;
use mca_btl_verbs::verbs::{Memory, Options, Registration, Rights};

use crate::pair::*;

const NO_RIGHTS: Rights =
    Rights { local_write: false, remote_read: false, remote_write: false, remote_atomic: false };

/// An application's memory, registered on every rail of one end.
pub struct Window {
    registration: Registration,
    pub memory: Memory,
    address: *mut u8,
    bytes: usize,
}

impl Window {
    /// The words are leaked, so that nothing can outlive them.
    pub fn new(end: &End, words: Vec<u64>, rights: Rights) -> Self {
        let words = words.leak();
        Self::over(end, words.as_mut_ptr().cast(), size_of_val(words), rights)
    }

    fn read_only(end: &End, constant: &'static [u8]) -> Self {
        let rights = Rights { remote_read: true, ..NO_RIGHTS };
        Self::over(end, constant.as_ptr().cast_mut(), constant.len(), rights)
    }

    fn over(end: &End, address: *mut u8, bytes: usize, rights: Rights) -> Self {
        // SAFETY: the memory lasts for ever, and is reached only through this window.
        unsafe {
            let registration = end.verbs.registrar().register(address, bytes, rights).unwrap();
            let memory = Memory::new(address, bytes, registration.local_keys());
            Self { registration, memory, address, bytes }
        }
    }

    pub fn remote(&self, rail: usize) -> Remote {
        Remote { address: self.address as u64, key: self.registration.remote_keys()[rail] }
    }

    pub fn all(&self) -> Data<'_, mca_btl_verbs::verbs::Verbs> {
        Data::Memory { memory: &self.memory, range: 0..self.bytes, inline: false }
    }

    pub fn words(&self) -> Vec<u64> {
        let first = self.address.cast::<u64>();
        // SAFETY: only windows made of words are read, and the index is inside.
        (0..self.bytes / 8).map(|index| unsafe { first.add(index).read_volatile() }).collect()
    }
}

pub fn sends_of_every_form_arrive_in_order(options: Options) {
    // More receives than one list holds.
    const COUNT: usize = 60;
    const OFFSET: usize = 6;
    static TEXT: [u8; 9000] = [7; 9000];
    let mut pair = Pair::open(&options);
    let [mut active, passive] = pair.connect(OWN);
    let [sender, receiver] = &mut pair.ends;
    let inbox = receiver.buffers(COUNT, 9024, Access::Local);
    passive.data.post_receives(OFFSET, (0..).zip(&inbox)).unwrap();
    let mut source = sender.buffers(1, 9024, Access::Local).remove(0);
    source.write(0, &TEXT);
    let constant = Window::read_only(sender, &TEXT);
    let inline_bytes = sender.capabilities().max_inline_bytes;
    assert!((64..=options.max_inline_bytes).contains(&inline_bytes), "{inline_bytes}");

    let lengths: Vec<usize> = (0..COUNT).map(|id| [1, 9000, 100 + id, id][id % 4]).collect();
    let lengths = [&lengths[1..], &[inline_bytes]].concat();
    for (id, &bytes) in lengths.iter().enumerate() {
        let (signaled, on_stack) = (id == COUNT - 1, vec![7; bytes]);
        let data = match bytes {
            _ if signaled => Data::Inline(&on_stack),
            9000 => Data::Buffer(&source, 0..bytes),
            _ => Data::Memory { memory: &constant.memory, range: 0..bytes, inline: bytes < 64 },
        };
        let request = WorkRequest { id: id as u64, signaled, operation: Operation::Send, data };
        match id {
            10..50 => active.data.chain(request).unwrap(),
            50 => active.data.chain(request).and_then(|()| active.data.post_chain()).unwrap(),
            _ => active.data.post(request).unwrap(),
        }
    }
    let number = passive.data.number();
    for (id, &bytes) in lengths.iter().enumerate() {
        let found = pair.completion(PASSIVE);
        assert_eq!(
            (found.id, found.queue_pair, found.result),
            (id as u64, number, Ok(bytes as u32))
        );
        let wanted = [&[0; OFFSET], &TEXT[..bytes], &[0]].concat();
        assert_eq!(contents(&inbox[id], wanted.len()), wanted);
    }
    assert_eq!(pair.completion(ACTIVE).id, COUNT as u64 - 1);
}

pub fn writes_and_reads_move_registered_memory(options: Options) {
    const WORDS: u64 = 1 << 15;
    let mut pair = Pair::open(&options);
    let [active, _passive] = pair.connect(OWN);
    let [here, there] = &mut pair.ends;
    let zeroes = || vec![0; WORDS as usize];
    let source = Window::new(here, (0..WORDS).collect(), NO_RIGHTS);
    let echo = Window::new(here, zeroes(), Rights { local_write: true, ..NO_RIGHTS });
    let shared = Rights { remote_read: true, remote_write: true, ..NO_RIGHTS };
    let target = Window::new(there, zeroes(), shared);
    let constant = Window::read_only(there, b"from a read-only page");
    let slab = here.buffers(1, 64, Access::Local);

    pair.complete(&active, Operation::Write(target.remote(0)), source.all());
    pair.complete(&active, Operation::Read(target.remote(0)), echo.all());
    assert!(target.words() == source.words() && echo.words() == source.words());
    pair.complete(
        &active,
        Operation::Read(constant.remote(0).plus(7)),
        Data::Buffer(&slab[0], 0..9),
    );
    assert_eq!(contents(&slab[0], 10), b"read-only\0");
}

pub fn a_wrong_key_fails_the_request(options: Options) {
    let mut pair = Pair::open(&options);
    let [active, _passive] = pair.connect(OWN);
    let near = pair.ends[ACTIVE].buffers(1, 64, Access::Local);
    let private = pair.ends[PASSIVE].buffers(1, 64, Access::Local);
    let read = Operation::Read(Remote { key: 0, ..private[0].remote() });
    pair.ends[ACTIVE].request(&active, read, Data::Buffer(&near[0], 0..8));
    let status = pair.completion(ACTIVE).result.unwrap_err();
    // On iWARP the peer ends the connection, which may merely flush the request.
    assert!(status == Status::RemoteAccess || pair.ends[ACTIVE].port().link == Link::Iwarp);
}

pub fn the_service_queue_wakes_the_waiter_each_time(options: Options) {
    let mut pair = Pair::open(&options);
    let [active, passive] = pair.connect(Receives::Own { depth: 3, cq: CqKind::Service });
    let [sender, server] = &mut pair.ends;
    let inbox = server.buffers(3, 64, Access::Local);
    server.receive_into(&passive.data, &inbox);
    let waiter = server.verbs.waiter();
    for id in 0..3 {
        // Other tests' devices come and go, and their uevents wake it too.
        while waiter.wait(Some(Duration::from_millis(5))) {
            assert!(server.verbs.next_event().is_none());
        }
        sender.request(&active, Operation::Send, Data::Inline(b"serve"));
        let event = iter::repeat_with(|| waiter.wait(Some(PATIENCE)))
            .take_while(|&has_woken| has_woken)
            .find_map(|_| server.verbs.next_event());
        assert_eq!(describe(&event.unwrap()), "service 0");
        assert_eq!(server.cq(CqKind::Service).poll(), Some(1));
        assert_eq!(
            (
                server.cq(CqKind::Service).completion(0).id,
                server.cq(CqKind::Service).completion(0).result
            ),
            (id, Ok(5))
        );
        assert!(server.verbs.next_event().is_none());
    }
    server.verbs.host().wake_helper();
    waiter.wait(None);
    assert!(server.verbs.next_event().is_none());
}

pub fn software_atomics_end_with_their_registration(options: Options) {
    let end = End::open(&options);
    let counter = Window::new(&end, vec![0, 40], Rights { remote_atomic: true, ..NO_RIGHTS });
    let result = Window::new(&end, vec![0], Rights { remote_write: true, ..NO_RIGHTS });
    let (word, add) = (counter.remote(0).plus(8), Atomic::FetchAdd(2));
    assert_eq!(end.verbs.host().apply_atomic(0, word, add), Some(40));
    assert_eq!(end.verbs.host().apply_atomic(0, word.plus(8), add), None);
    assert_eq!(end.verbs.host().apply_atomic(0, result.remote(0), add), None);
    result.memory.store(40);
    assert_eq!((counter.words(), result.words()), (vec![0, 42], vec![40]));
    drop(counter);
    assert_eq!(end.verbs.host().apply_atomic(0, word, add), None);
}

pub fn device_atomics_return_the_old_value(options: Options) {
    let mut pair = Pair::open(&options);
    assert!(pair.ends[PASSIVE].capabilities().atomics);
    let [active, _passive] = pair.connect(OWN);
    let old = Window::new(&pair.ends[ACTIVE], vec![0], Rights { local_write: true, ..NO_RIGHTS });
    let rights = Rights { remote_atomic: true, ..NO_RIGHTS };
    let counter = Window::new(&pair.ends[PASSIVE], vec![40], rights);
    for (atomic, before, after) in [
        (Atomic::FetchAdd(2), 40, 42),
        (Atomic::CompareSwap { compare: 41, swap: 7 }, 42, 42),
        (Atomic::CompareSwap { compare: 42, swap: 7 }, 42, 7),
    ] {
        pair.complete(&active, Operation::Atomic(counter.remote(0), atomic), old.all());
        assert_eq!((old.words(), counter.words()), (vec![before], vec![after]));
    }
}

pub fn a_shared_queue_makes_senders_wait_and_drains(options: Options) {
    let mut pair = Pair::open(&options);
    assert!(pair.ends[PASSIVE].capabilities().max_shared_depth >= DEPTH);
    let shared = pair.ends[PASSIVE].verbs.create_srq(0, DEPTH).unwrap();
    let [active, mut passive] = pair.connect(Receives::Shared(&shared));
    pair.ends[ACTIVE].request(&active, Operation::Send, Data::Inline(b"early"));
    // Far longer than any finite number of retries would last.
    std::thread::sleep(Duration::from_millis(300));
    let inbox = pair.ends[PASSIVE].buffers(2, 64, Access::Local);
    pair.ends[PASSIVE].receive_into(&shared, &inbox);
    let found = pair.completion(PASSIVE);
    assert_eq!((found.queue_pair, found.result), (passive.data.number(), Ok(5)));
    assert!(pair.completion(ACTIVE).result.is_ok());

    pair.ends[PASSIVE].verbs.disconnect(&mut passive, &step(50));
    assert_eq!(describe(&pair.event(PASSIVE)), "last WQE of 2");
}
