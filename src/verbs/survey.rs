//! The verdict on each of the host's ports, with one reason and one remedy for each that is unused.

use thiserror::Error;

use super::host::memlock_limit_bytes;
use super::quirks::PortQuirk;
use crate::protocol::fabric::{Capabilities, MAX_RAILS};
use crate::protocol::fault::{DeviceError, RAISE_MEMLOCK};

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Every port, in the order in which the host lists them.
    pub ports: Vec<Finding>,
    /// The names in [`Options::interfaces`](super::Options::interfaces) that match nothing.
    pub unmatched: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Finding {
    /// Such as `mlx5_0:1`, or `mlx5_0` for a device whose ports could not be listed.
    pub name: String,
    pub netdev: Option<String>,
    pub verdict: Result<Capabilities, Unusable>,
    /// Whether it was up, and the options allowed it.
    pub was_candidate: bool,
    /// Empty for a port that is not used.
    pub quirks: Vec<PortQuirk>,
}

/// Why a port is not used.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum Unusable {
    #[error("the device has no reliable connected queue pairs")]
    Unreliable,
    #[error("the link is down")]
    Down,
    #[error("the link is up, but no subnet manager has configured it")]
    Unmanaged,
    #[error("it has no IP address, or only a link-local one")]
    NoAddress,
    #[error("its GID table is empty")]
    NoGid,
    #[error("its IP address leads rdma_cm to another device")]
    SharedAddress,
    #[error("btl_verbs_if_include does not name it")]
    NotIncluded,
    #[error("btl_verbs_if_exclude names it")]
    Excluded,
    #[error("it has no address within btl_verbs_ipaddr_include")]
    OutsideSubnets,
    #[error("its addresses are all within btl_verbs_ipaddr_exclude")]
    InsideExcludedSubnets,
    #[error("btl_verbs_gid_index is {0}, and that entry of its GID table is empty")]
    NoSuchGid(u8),
    #[error("btl_verbs_pkey is {0:#06x}, and it is not in that partition")]
    NoSuchPartition(u16),
    #[error("it needs {0}, which btl_verbs_cpc_include or btl_verbs_cpc_exclude rules out")]
    NoMethod(&'static str),
    #[error("btl_verbs_max_btls is {0}, and better ports come first")]
    BeyondMaxPorts(usize),
    #[error("a process uses at most {MAX_RAILS} ports, and better ones come first")]
    Surplus,
    #[error("{error}, with locked memory limited to {limit_bytes} bytes")]
    Memlock { error: DeviceError, limit_bytes: usize },
    #[error(transparent)]
    Device(DeviceError),
}

impl Unusable {
    /// What is most likely to make the port usable.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Unreliable => "Use another of Open MPI's transports for this device.",
            Self::Down => "Check the cable and the switch, and that the network device is up.",
            Self::Unmanaged => "Start a subnet manager, such as opensm, on the fabric.",
            Self::NoAddress | Self::NoGid => {
                "Give the port's network device an IP address, in the ranks' network namespace."
            }
            Self::SharedAddress => "Keep one RDMA device on each network device.",
            Self::NotIncluded => "Add the port to btl_verbs_if_include, or unset that.",
            Self::Excluded => "Take the port out of btl_verbs_if_exclude.",
            Self::OutsideSubnets => "Add the port's subnet to btl_verbs_ipaddr_include.",
            Self::InsideExcludedSubnets => "Take its subnet out of btl_verbs_ipaddr_exclude.",
            Self::NoSuchGid(_) => "Unset btl_verbs_gid_index: each process then finds its own.",
            Self::NoSuchPartition(_) => {
                "Correct btl_verbs_pkey, or have the subnet manager add the port to the partition."
            }
            Self::NoMethod(_) => "Unset btl_verbs_cpc_include and btl_verbs_cpc_exclude.",
            Self::BeyondMaxPorts(_) => "Raise btl_verbs_max_btls, or unset it.",
            Self::Surplus => "Choose the ports with btl_verbs_if_include.",
            Self::Memlock { .. } => RAISE_MEMLOCK,
            Self::Device(DeviceError { errno: libc::EADDRINUSE, .. }) => {
                "Listen on another port, or end the program that holds this one."
            }
            Self::Device(error) if error.is_shortage() => {
                "Check `ulimit -n`, the job's RDMA cgroup, and the device's limits with `ibv_devinfo -v`."
            }
            Self::Device(_) => {
                "Check that this user may open the files in /dev/infiniband, that the rdma_ucm \
                 module is loaded, and the kernel's log."
            }
        }
    }

    /// The parameter that removed the port, without its prefix, if one did.
    pub fn setting(&self) -> Option<&'static str> {
        match self {
            Self::NotIncluded => Some("if_include"),
            Self::Excluded => Some("if_exclude"),
            Self::OutsideSubnets => Some("ipaddr_include"),
            Self::InsideExcludedSubnets => Some("ipaddr_exclude"),
            Self::NoSuchGid(_) => Some("gid_index"),
            Self::NoSuchPartition(_) => Some("pkey"),
            Self::NoMethod(_) => Some("cpc_include"),
            Self::BeyondMaxPorts(_) => Some("max_btls"),
            _ => None,
        }
    }

    /// Whether a call failed, unless on a device that a container or a batch system withholds.
    pub fn is_failure(&self) -> bool {
        use libc::{EACCES, ENOENT, EPERM};
        match *self {
            Self::Device(DeviceError { call, errno }) => {
                !matches!((call, errno), ("ibv_open_device", EACCES | ENOENT | EPERM))
            }
            _ => matches!(self, Self::Memlock { .. }),
        }
    }

    fn blame(error: DeviceError, memlock_limit_bytes: Option<usize>) -> Self {
        let pins = matches!(error.call, "ibv_reg_mr" | "ibv_create_cq" | "ibv_create_qp");
        // The kernel answers EPERM when the limit is zero.
        let refused = matches!(error.errno, libc::ENOMEM | libc::EPERM);
        match memlock_limit_bytes {
            Some(limit_bytes) if pins && refused => Self::Memlock { error, limit_bytes },
            _ => Self::Device(error),
        }
    }
}

impl From<DeviceError> for Unusable {
    fn from(error: DeviceError) -> Self {
        Self::blame(error, memlock_limit_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memlock_is_blamed_only_for_refused_pinning_under_a_limit() {
        let error = DeviceError { call: "ibv_reg_mr", errno: libc::ENOMEM };
        assert_eq!(Unusable::blame(error, Some(9)), Unusable::Memlock { error, limit_bytes: 9 });
        assert_eq!(Unusable::blame(error, None), Unusable::Device(error));
        for other in [
            DeviceError { errno: libc::EINVAL, ..error },
            DeviceError { call: "ibv_open_device", errno: libc::EPERM },
        ] {
            assert_eq!(Unusable::blame(other, Some(9)), Unusable::Device(other));
        }
    }

    #[test]
    fn a_withheld_device_and_a_dead_link_are_no_failures() {
        let fails = |call, errno| Unusable::Device(DeviceError { call, errno }).is_failure();
        assert!(fails("rdma_listen", libc::EPERM) && fails("ibv_open_device", libc::EMFILE));
        assert!(!fails("ibv_open_device", libc::EPERM) && !Unusable::Down.is_failure());
    }
}
