//! Hears from the kernel's uevents that a device is being removed.
//!
//! A driver that cannot take a device away from its users, such as rxe or siw, waits for them instead.
//! Verbs raises no event for that, and rdma_cm may raise its own only once the wait is over.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::sys::socket::*;

/// The kernel's own multicast group, as opposed to udev's.
const KERNEL_GROUP: u32 = 1;

pub struct Removals(OwnedFd);

impl Removals {
    /// `None` where a sandbox forbids it.
    pub fn open() -> Option<Self> {
        let (flags, protocol) =
            (SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, SockProtocol::NetlinkKObjectUEvent);
        let socket = socket(AddressFamily::Netlink, SockType::Datagram, flags, protocol).ok()?;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, KERNEL_GROUP)).ok().map(|()| Self(socket))
    }

    pub fn event_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Takes one uevent, and gives the name of the character device if it is about the end of one.
    pub fn next(&self) -> Option<String> {
        let mut uevent = [0u8; 1024];
        let bytes = recv(self.event_fd(), &mut uevent, MsgFlags::empty()).ok()?;
        removed_device(&uevent[..bytes]).map(String::from)
    }
}

fn removed_device(uevent: &[u8]) -> Option<&str> {
    let summary = str::from_utf8(uevent.split(|&byte| byte == 0).next()?).ok()?;
    Some(summary.strip_prefix("remove@")?.rsplit_once("/infiniband_verbs/")?.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_removal_of_a_verbs_device_counts() {
        let path = "/devices/virtual/infiniband_verbs/uverbs10";
        let uevent = |action| format!("{action}@{path}\0ACTION={action}\0DEVPATH={path}\0");
        assert_eq!(removed_device(uevent("remove").as_bytes()), Some("uverbs10"));
        assert_eq!(removed_device(uevent("add").as_bytes()), None);
        assert_eq!(removed_device(b"remove@/devices/virtual/net/net0\0"), None);
    }
}
