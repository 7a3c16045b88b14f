//! The fabric: a directory with an inbox for each process. Node `n` has the LIDs `2n` and `2n + 1`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::path::PathBuf;
use std::sync::LazyLock;

use device_model::{Header, Lid, Wire};

use crate::inbox::Inbox;
use crate::settings::{SETTINGS, die};

const LIDS_PER_NODE: u16 = 2;
/// Unicast LIDs end at 0xbfff.
const MAX_NODES: u64 = 0xc000 / LIDS_PER_NODE as u64 - 1;

/// This process's place on the fabric.
pub struct Node {
    number: u16,
    pub inbox: Inbox,
}

pub static NODE: LazyLock<Node> = LazyLock::new(|| {
    Node::join().unwrap_or_else(|error| {
        die(&format!("cannot use SOFTWARE_ADAPTER_DIR {}: {error}", SETTINGS.directory.display()))
    })
});

fn inbox_path(node: u16) -> PathBuf {
    SETTINGS.directory.join(format!("node-{node}"))
}

impl Node {
    /// Takes the next number, so that packets for a process that has ended reach no newcomer.
    fn join() -> io::Result<Self> {
        // openib looks for this under the sysfs path before it asks for devices.
        fs::create_dir_all(SETTINGS.directory.join("class/infiniband"))?;
        let mut tally =
            File::options().append(true).create(true).open(SETTINGS.directory.join("tally"))?;
        for _ in 0..MAX_NODES {
            tally.write_all(b"|")?;
            let number = ((tally.stream_position()? - 1) % MAX_NODES + 1) as u16;
            match Inbox::create(&inbox_path(number)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                inbox => return Ok(Self { number, inbox: inbox? }),
            }
        }
        Err(io::Error::other("every LID is taken"))
    }

    pub fn first_lid(&self) -> Lid {
        self.number * LIDS_PER_NODE
    }

    pub fn leave(&self) {
        let _ = fs::remove_file(inbox_path(self.number));
    }
}

/// The inboxes of the peers that this process has written to, by node.
#[derive(Default)]
pub struct SharedMemoryWire {
    peers: Vec<Option<Inbox>>,
}

impl SharedMemoryWire {
    #[inline(always)]
    fn inbox(&mut self, node: u16) -> Option<&Inbox> {
        if node == NODE.number {
            return Some(&NODE.inbox);
        }
        if !matches!(self.peers.get(usize::from(node)), Some(Some(_))) {
            self.open(node);
        }
        self.peers[usize::from(node)].as_ref()
    }

    #[cold]
    fn open(&mut self, node: u16) {
        self.peers.resize_with(self.peers.len().max(usize::from(node) + 1), || None);
        match Inbox::open(&inbox_path(node)) {
            Ok(inbox) => self.peers[usize::from(node)] = Some(inbox),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => die(&format!("cannot open {}: {error}", inbox_path(node).display())),
        }
    }

    /// Lets go of peers that have ended, and clears up after those that were killed.
    pub fn forget_the_dead(&mut self) {
        NODE.inbox
            .recover(|node| node == NODE.number || self.inbox(node).is_some_and(Inbox::is_owned));
        for (node, peer) in self.peers.iter_mut().enumerate() {
            if peer.take_if(|inbox| !inbox.is_owned()).is_some() {
                let _ = fs::remove_file(inbox_path(node as u16));
            }
        }
    }
}

impl Wire for SharedMemoryWire {
    #[inline]
    fn transmit(&mut self, header: &Header, fill: impl FnOnce(&mut [u8])) -> bool {
        match self.inbox(header.destination / LIDS_PER_NODE) {
            Some(inbox) => inbox.push(NODE.number, header, fill),
            None => {
                fill(&mut vec![0; header.length.into()]);
                true
            }
        }
    }

    fn is_reachable(&mut self, lid: Lid) -> bool {
        self.inbox(lid / LIDS_PER_NODE).is_some()
    }
}
