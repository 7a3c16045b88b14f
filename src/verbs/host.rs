//! What the kernel says about this host and process: network devices, CPUs and limits.

use std::ffi::{CStr, c_char};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::LazyLock;
use std::{fs, iter, mem, ptr};

use nix::sched::sched_getaffinity;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{Pid, SysconfVar, sysconf};

use super::options::Subnet;

/// A network device in this process's network namespace.
#[derive(Clone, Debug, Default)]
pub struct Netdev {
    pub name: String,
    pub index: u32,
    pub mtu_bytes: Option<u32>,
    /// 6 bytes on Ethernet, and 20 on IPoIB.
    pub hardware_address: Vec<u8>,
    /// The partition of an IPoIB device.
    pub pkey: Option<u16>,
    pub addresses: Vec<Subnet>,
}

/// nix would cut the hardware address of an IPoIB device to 6 bytes.
pub fn netdevs() -> Vec<Netdev> {
    let mut list = ptr::null_mut();
    // SAFETY: `list` is writable.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Vec::new();
    }
    let mut netdevs: Vec<Netdev> = Vec::new();
    // SAFETY: the entries last until the list is freed.
    let entry_at = |entry: *mut libc::ifaddrs| unsafe { entry.as_ref() };
    for entry in iter::successors(entry_at(list), |entry| entry_at(entry.ifa_next)) {
        // SAFETY: every entry has a name.
        let label = unsafe { CStr::from_ptr(entry.ifa_name) }.to_string_lossy();
        // A second IPv4 address may be labelled `eth0:1`.
        let name = label.split(':').next().unwrap_or_default();
        let position = netdevs.iter().position(|netdev| netdev.name == name).unwrap_or_else(|| {
            netdevs.push(Netdev { name: name.to_owned(), ..Netdev::default() });
            netdevs.len() - 1
        });
        // SAFETY: the entry came from `getifaddrs`.
        unsafe { netdevs[position].learn(entry) };
    }
    // SAFETY: nothing borrows from the list any more.
    unsafe { libc::freeifaddrs(list) };
    if let Ok(socket) = UnixDatagram::unbound() {
        netdevs.iter_mut().for_each(|netdev| netdev.mtu_bytes = mtu_bytes(&socket, &netdev.name));
    }
    netdevs
}

impl Netdev {
    /// # Safety
    ///
    /// `entry` is in a live list from `getifaddrs`.
    unsafe fn learn(&mut self, entry: &libc::ifaddrs) {
        // SAFETY: each address is null or as long as its family demands. A link's address is
        // `sll_halen` bytes long, even where that overruns the declared field.
        unsafe {
            if let (Some(address), Some(mask)) = (ip(entry.ifa_addr), ip(entry.ifa_netmask)) {
                let prefix_bits = match mask {
                    IpAddr::V4(mask) => mask.to_bits().leading_ones(),
                    IpAddr::V6(mask) => mask.to_bits().leading_ones(),
                };
                self.addresses.push(Subnet { address, prefix_bits: prefix_bits as u8 });
            } else if family(entry.ifa_addr) == libc::AF_PACKET {
                let link = entry.ifa_addr.cast::<libc::sockaddr_ll>();
                let bytes = (&raw const (*link).sll_addr).cast::<u8>();
                self.index = (*link).sll_ifindex as u32;
                self.hardware_address =
                    std::slice::from_raw_parts(bytes, (*link).sll_halen.into()).to_vec();
                if (*link).sll_hatype == libc::ARPHRD_INFINIBAND {
                    self.pkey = ipoib_pkey(&self.name);
                }
            }
        }
    }
}

/// Asks through a socket, since sysfs may show another network namespace.
fn mtu_bytes(socket: &UnixDatagram, name: &str) -> Option<u32> {
    // SAFETY: the request holds only numbers and a pointer.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as c_char);
    // SAFETY: the request is writable, and success fills in that member of its union.
    unsafe {
        let status = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU, &mut request);
        (status == 0).then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}

fn ipoib_pkey(name: &str) -> Option<u16> {
    let text = fs::read_to_string(Path::new("/sys/class/net").join(name).join("pkey")).ok()?;
    u16::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
}

/// # Safety
///
/// `address` is null or a socket address.
unsafe fn family(address: *const libc::sockaddr) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { address.as_ref() }.map_or(libc::AF_UNSPEC, |address| address.sa_family.into())
}

/// # Safety
///
/// `address` is null or a socket address.
unsafe fn ip(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the family says which structure it is.
    unsafe {
        match family(address) {
            libc::AF_INET => {
                let bits = (*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr;
                Some(Ipv4Addr::from_bits(u32::from_be(bits)).into())
            }
            libc::AF_INET6 => {
                Some((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

/// The kernel driver of the device's PCI function, or nothing if it has none.
pub fn pci_driver(device_sysfs: &Path) -> String {
    let link = fs::read_link(device_sysfs.join("device/driver")).unwrap_or_default();
    link.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether this thread may run on a CPU beside the device. A device that does not say is near.
pub fn is_near(device_sysfs: &Path) -> bool {
    let Ok(local_cpus) = fs::read_to_string(device_sysfs.join("device/local_cpus")) else {
        return true;
    };
    let Ok(allowed) = sched_getaffinity(Pid::from_raw(0)) else { return true };
    cpus_in_mask(&local_cpus).any(|cpu| allowed.is_set(cpu) == Ok(true))
}

/// The CPUs, ascending, in a mask as sysfs prints it.
fn cpus_in_mask(mask: &str) -> impl Iterator<Item = usize> {
    let digits = mask.chars().rev().filter_map(|digit| digit.to_digit(16));
    let bits = digits.flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1 == 1));
    bits.enumerate().filter_map(|(cpu, set)| set.then_some(cpu))
}

/// The size of a page, which is the unit in which the kernel pins and counts memory.
pub fn page_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        sysconf(SysconfVar::PAGE_SIZE).ok().flatten().expect("Linux always knows it") as usize
    });
    *BYTES
}

/// What `ulimit -l` says, or `None` for no limit.
pub fn ulimit_bytes() -> Option<usize> {
    let (bytes, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (bytes != RLIM_INFINITY).then_some(bytes as usize)
}

/// The limit that binds this process.
pub fn memlock_limit_bytes() -> Option<usize> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    ulimit_bytes().filter(|_| {
        !is_exempt_from_memlock(&read("/proc/self/status"), &read("/proc/self/uid_map"))
    })
}

/// The kernel waives the limit for CAP_IPC_LOCK, but not for a user namespace's copy of it.
fn is_exempt_from_memlock(status: &str, uid_map: &str) -> bool {
    const CAP_IPC_LOCK: u32 = 14;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = effective.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    effective.is_some_and(|mask| mask >> CAP_IPC_LOCK & 1 == 1)
        && uid_map.split_whitespace().eq(["0", "0", "4294967295"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hosts_own_capability_waives_memlock() {
        let (host, namespace) = ("   0   0 4294967295\n", "   0   1000   1\n");
        assert!(is_exempt_from_memlock("CapPrm:\t0\nCapEff:\t0000000000004000\n", host));
        assert!(!is_exempt_from_memlock("CapEff:\t00000000a80425fb\n", host));
        assert!(!is_exempt_from_memlock("CapEff:\t000001ffffffffff\n", namespace));
    }

    #[test]
    fn a_cpu_mask_is_read_from_its_low_end() {
        assert_eq!(cpus_in_mask("03,80000005\n").collect::<Vec<_>>(), [0, 2, 31, 32, 33]);
    }

    #[test]
    fn the_loopback_device_is_listed_with_its_index_and_subnet() {
        let loopback = netdevs().into_iter().find(|netdev| netdev.name == "lo").unwrap();
        assert_eq!((loopback.index, loopback.hardware_address), (1, vec![0; 6]));
        assert!(loopback.addresses.contains(&"127.0.0.1/8".parse().unwrap()));
    }
}
