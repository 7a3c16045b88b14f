//! A process's memory, and registered pieces of it that know when a device or a reader has them.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::ops::Range;
use std::rc::Rc;

use device_model::{Access, Region, Sge};
use mca_btl_verbs::protocol::fabric::{self, MAX_RAILS, Remote};
use mca_btl_verbs::protocol::fault::DeviceError;
use mca_btl_verbs::protocol::wire::Bytes;
use rustc_hash::FxHashMap;

use super::heap::Scope;
use super::host::{Health, Host, refusal};

/// An address is a block's number, which is never used again, and then an offset.
const OFFSET_BITS: u32 = 32;

/// Bytes that devices and the transport share.
struct Block(Box<UnsafeCell<[u8]>>);

impl Block {
    fn new(bytes: usize) -> Self {
        let zeroes = Box::into_raw(vec![0u8; bytes].into_boxed_slice());
        // SAFETY: a cell has the layout of its contents.
        Self(unsafe { Box::from_raw(zeroes as *mut UnsafeCell<[u8]>) })
    }

    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.0.get().len(), "outside the block");
        self.0.get().cast::<u8>().wrapping_add(range.start)
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        let from = self.at(&(offset..offset + into.len()));
        // SAFETY: the range is inside the block, and there is one thread.
        unsafe { from.copy_to(into.as_mut_ptr(), into.len()) }
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        let to = self.at(&(offset..offset + bytes.len()));
        // SAFETY: the range is inside the block, and there is one thread.
        unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) }
    }
}

#[derive(Clone, Default)]
pub struct AddressSpace(Rc<RefCell<FxHashMap<u32, Rc<Block>>>>);

impl device_model::Memory for AddressSpace {
    fn read(&self, address: u64, into: &mut [u8]) {
        self.0.borrow()[&((address >> OFFSET_BITS) as u32)].read(address as u32 as usize, into);
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        self.0.borrow()[&((address >> OFFSET_BITS) as u32)].write(address as u32 as usize, bytes);
    }
}

/// The process's memory, as one device reaches it.
pub struct Bus {
    pub space: AddressSpace,
    pub health: Rc<Cell<Health>>,
}

impl device_model::Memory for Bus {
    fn read(&self, address: u64, into: &mut [u8]) {
        self.space.read(address, into);
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        let placed = match self.health.get() {
            Health::Good => bytes.len(),
            Health::Failing { bytes: left } => {
                self.health.set(Health::Failing { bytes: left.saturating_sub(bytes.len()) });
                left.min(bytes.len())
            }
            Health::Dead => 0,
        };
        self.space.write(address, &bytes[..placed]);
    }
}

/// A registered block.
pub struct Area {
    host: Rc<Host>,
    block: Rc<Block>,
    pub address: u64,
    /// Whether a device may write it while it is being read.
    is_shared: bool,
    pub keys: [Option<u32>; MAX_RAILS],
}

impl Area {
    pub fn new(
        host: &Rc<Host>,
        rails: Range<usize>,
        bytes: usize,
        access: Access,
    ) -> Result<Self, DeviceError> {
        let number = host.network.borrow_mut().next_serial() as u32;
        let (block, address) = (Rc::new(Block::new(bytes)), u64::from(number) << OFFSET_BITS);
        host.space.0.borrow_mut().insert(number, Rc::clone(&block));
        let is_shared = access.allows(Access::REMOTE_WRITE);
        let mut area =
            Self { host: Rc::clone(host), block, address, is_shared, keys: [None; MAX_RAILS] };
        for rail in rails.filter(|&rail| !host.rail(rail).is_released) {
            let region = Region::new(address, bytes as u64, access);
            let key = host.rail(rail).device.register(region).map_err(refusal("ibv_reg_mr"))?;
            area.keys[rail] = Some(key);
        }
        Ok(area)
    }

    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.block.0.get().len()];
        self.block.read(0, &mut bytes);
        bytes
    }

    pub fn word(&self, offset: usize) -> u64 {
        let mut word = [0; 8];
        self.block.read(offset, &mut word);
        u64::from_ne_bytes(word)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.block.write(offset, bytes);
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        let _scope = Scope::simulator();
        for (rail, key) in self.keys.iter().enumerate() {
            if let Some(key) = key {
                _ = self.host.rail(rail).device.deregister(*key);
            }
        }
        self.host.space.0.borrow_mut().remove(&((self.address >> OFFSET_BITS) as u32));
    }
}

/// One count on a buffer, for as long as a request or a reader has it.
pub struct Lease(Rc<Cell<usize>>);

impl Lease {
    fn new(count: &Rc<Cell<usize>>) -> Self {
        count.set(count.get() + 1);
        Self(Rc::clone(count))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

/// A piece of an area. It serves both for the transport's buffers and for the application's.
pub struct Piece {
    pub area: Rc<Area>,
    span: Range<usize>,
    requests: Rc<Cell<usize>>,
    readers: Rc<Cell<usize>>,
}

impl Piece {
    pub fn new(area: &Rc<Area>, span: Range<usize>) -> Self {
        Self { area: Rc::clone(area), span, requests: Rc::default(), readers: Rc::default() }
    }

    fn locate(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.start <= range.end && range.end <= self.span.len(), "outside the buffer");
        self.span.start + range.start..self.span.start + range.end
    }

    /// Hands a range to a device.
    pub fn post(&self, rail: usize, range: Range<usize>) -> (Sge, Lease) {
        assert_eq!(self.readers.get(), 0, "a buffer was posted while it was being read");
        let range = self.locate(range);
        let sge = Sge {
            address: self.area.address + range.start as u64,
            length: range.len() as u32,
            key: self.area.keys[rail].expect("a buffer is used on its own rail"),
        };
        (sge, Lease::new(&self.requests))
    }

    pub fn is_posted(&self) -> bool {
        self.requests.get() > 0
    }

    pub fn copy(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.area.block.read(self.locate(range).start, &mut bytes);
        bytes
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        // A process that is ending reads nothing more.
        if self.is_posted() || (self.readers.get() > 0 && self.area.host.is_listening.get()) {
            self.area.host.complain("a buffer was freed while a device or a reader had it");
        }
    }
}

pub struct View {
    block: Rc<Block>,
    range: Range<usize>,
    _lease: Lease,
}

impl View {
    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.range.len()];
        self.block.read(self.range.start, &mut bytes);
        bytes
    }
}

/// A piece of the application's.
#[derive(Clone)]
pub struct Registered(pub Rc<Piece>);

impl fabric::Memory for Registered {
    fn store(&self, value: u64) {
        self.0.area.write(0, &value.to_ne_bytes());
    }
}

impl Bytes for Piece {
    fn read(&self, offset: usize, into: &mut [u8]) {
        assert!(!self.is_posted() || self.area.is_shared, "a buffer was read while it was posted");
        self.area.host.count(|work| work.buffer_reads += 1);
        self.area.block.read(self.locate(offset..offset + into.len()).start, into);
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert!(!self.is_posted(), "a buffer was written while it was posted");
        self.area.block.write(self.locate(offset..offset + bytes.len()).start, bytes);
    }

    fn zero(&mut self, range: Range<usize>) {
        let _scope = Scope::simulator();
        self.write(range.start, &vec![0; range.len()]);
    }
}

impl fabric::Buffer for Piece {
    type View = View;

    fn capacity(&self) -> usize {
        self.span.len()
    }

    fn view(&self, range: Range<usize>) -> View {
        let range = self.locate(range);
        assert_eq!(range.start % 8, 0, "a message is not aligned");
        View { block: Rc::clone(&self.area.block), range, _lease: Lease::new(&self.readers) }
    }

    fn remote(&self) -> Remote {
        let key = self.area.keys.iter().flatten().next().expect("an area has a key");
        Remote { address: self.area.address + self.span.start as u64, key: *key }
    }
}
