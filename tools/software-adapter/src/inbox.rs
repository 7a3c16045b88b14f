//! A process's inbox: one ring of packets in a shared file, which every sender writes.
//!
//! One ring for all keeps an idle poll at one load, however many peers there are. A slot belongs
//! to the sender that holds `writer` until its `stamp` is stored, and then to the owner until
//! `head` passes it. The owner holds a record lock on the file for as long as it lives.

use std::cell::UnsafeCell;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use device_model::{Header, MAX_MTU_BYTES};

const SLOTS: u64 = 256;
const NOBODY: u64 = 0;

/// Gives a field a cache line and its prefetched neighbour to itself.
#[repr(C, align(128))]
struct Padded<T>(T);

#[repr(C, align(64))]
struct Body([u8; MAX_MTU_BYTES]);

/// The payload starts on the second cache line, so no size of small message is favoured.
#[repr(C, align(128))]
struct Slot {
    /// One more than the position of the packet in it. Nothing needs clearing.
    stamp: AtomicU64,
    header: UnsafeCell<Header>,
    body: UnsafeCell<Body>,
}

#[repr(C)]
struct Senders {
    writer: AtomicU64,
    tail: AtomicU64,
    /// A past value of `head`, which spares senders the owner's cache line.
    known_head: AtomicU64,
}

#[repr(C)]
struct Ring {
    senders: Padded<Senders>,
    head: Padded<AtomicU64>,
    slots: [Slot; SLOTS as usize],
}

pub struct Inbox {
    file: File,
    ring: NonNull<Ring>,
}

// SAFETY: the mapping belongs to no thread, and its atomics say who may touch each slot.
unsafe impl Send for Inbox {}
// SAFETY: as above.
unsafe impl Sync for Inbox {}

fn lock_whole_file(file: &File, command: libc::c_int) -> io::Result<libc::flock> {
    let mut lock = libc::flock { l_type: libc::F_WRLCK as _, ..crate::zeroed() };
    // SAFETY: the lock commands take one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Inbox {
    /// Creates this process's own. It must not open the file again: closing would drop the lock.
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::create_new(path)?;
        // Reserving the pages makes a full tmpfs an error now rather than a SIGBUS later.
        // SAFETY: the descriptor is open.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, size_of::<Ring>() as _) } {
            0 => lock_whole_file(&file, libc::F_SETLK).and_then(|_| Self::map(file)),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    /// Opens another process's.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        if file.metadata()?.len() != size_of::<Ring>() as u64 {
            return Err(io::ErrorKind::NotFound.into());
        }
        Self::map(file)
    }

    fn map(file: File) -> io::Result<Self> {
        let (rights, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        let flags = libc::MAP_SHARED | libc::MAP_POPULATE;
        // SAFETY: a new mapping, of a file that has this length.
        let address =
            unsafe { libc::mmap(ptr::null_mut(), size_of::<Ring>(), rights, flags, fd, 0) };
        let ring = NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED);
        Ok(Self { ring: ring.ok_or_else(io::Error::last_os_error)?, file })
    }

    fn ring(&self) -> &Ring {
        // SAFETY: mapped until drop; zeros are a valid ring, and every field is a cell.
        unsafe { self.ring.as_ref() }
    }

    fn slot(&self, position: u64) -> &Slot {
        &self.ring().slots[(position % SLOTS) as usize]
    }

    /// Whether the other process that owns this inbox still runs.
    pub fn is_owned(&self) -> bool {
        lock_whole_file(&self.file, libc::F_GETLK)
            .is_ok_and(|lock| lock.l_type != libc::F_UNLCK as _)
    }

    /// Adds a packet from `sender`, which is not zero. Fails if the ring is full or being written.
    #[inline]
    pub fn push(&self, sender: u16, header: &Header, fill: impl FnOnce(&mut [u8])) -> bool {
        let Senders { writer, tail, known_head } = &self.ring().senders.0;
        if writer.compare_exchange(NOBODY, sender.into(), Acquire, Relaxed).is_err() {
            return false;
        }
        let position = tail.load(Relaxed);
        if position - known_head.load(Relaxed) >= SLOTS {
            // Pairs with the release in `pop`.
            known_head.store(self.ring().head.0.load(Acquire), Relaxed);
        }
        let has_room = position - known_head.load(Relaxed) < SLOTS;
        if has_room {
            let slot = self.slot(position);
            // SAFETY: the owner has left this slot, and `writer` keeps other senders out.
            let (body, slot_header) = unsafe { (&mut *slot.body.get(), &mut *slot.header.get()) };
            fill(&mut body.0[..header.length.into()]);
            *slot_header = *header;
            // Pairs with the acquire in `pop`.
            slot.stamp.store(position + 1, Release);
            tail.store(position + 1, Relaxed);
        }
        writer.store(NOBODY, Release);
        has_room
    }

    /// Hands the oldest packet to `take`, if there is one.
    ///
    /// # Safety
    /// This is the process's own inbox, and no other thread is in this function.
    #[inline]
    pub unsafe fn pop(&self, take: impl FnOnce(&Header, &[u8])) -> bool {
        let head = &self.ring().head.0;
        let position = head.load(Relaxed);
        let slot = self.slot(position);
        if slot.stamp.load(Acquire) != position + 1 {
            return false;
        }
        // SAFETY: the stamp says that a sender filled the slot, and none returns before `head` moves.
        let (header, body) = unsafe { (&*slot.header.get(), &*slot.body.get()) };
        take(header, &body.0[..header.length.into()]);
        head.store(position + 1, Release);
        true
    }

    /// Frees the ring if a sender died while writing it. Only the owner calls this.
    pub fn recover(&self, mut is_alive: impl FnMut(u16) -> bool) {
        let Senders { writer, tail, .. } = &self.ring().senders.0;
        let sender = writer.load(Acquire);
        // The second look shows that it had not let go before it died.
        if sender != NOBODY && !is_alive(sender as u16) && writer.load(Acquire) == sender {
            let position = tail.load(Relaxed);
            if self.slot(position).stamp.load(Acquire) == position + 1 {
                tail.store(position + 1, Relaxed);
            }
            writer.store(NOBODY, Release);
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`, and no borrow of it is left.
        unsafe { libc::munmap(self.ring.as_ptr().cast(), size_of::<Ring>()) };
    }
}
