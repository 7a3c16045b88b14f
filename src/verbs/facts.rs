//! What a device says about one of its ports, as plain data for `choice` to judge.

use std::mem;
use std::net::Ipv6Addr;

use rdma_sys::*;

use super::device::Device;
use super::sys::{self, _ibv_query_gid_ex};
use crate::protocol::fault::DeviceError;
use crate::protocol::wire::modex::Link;

#[derive(Clone, Debug)]
pub struct PortFacts {
    pub device_name: String,
    pub number: u8,
    pub link: Link,
    pub state: ibv_port_state::Type,
    pub lid: u16,
    pub mtu_bytes: u32,
    pub max_request_bytes: u32,
    pub megabits: u32,
    /// Whether even packets within the subnet need a global route header.
    pub needs_global_route: bool,
    /// The entries that are in use, which may be far apart.
    pub gids: Vec<Gid>,
    /// The partition table, or its first entry if no other is wanted.
    pub pkeys: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub value: Ipv6Addr,
    pub roce_v2: bool,
    /// 0 for none.
    pub netdev_index: u32,
}

impl PortFacts {
    pub fn query(device: &Device, number: u8, all_pkeys: bool) -> Result<Self, DeviceError> {
        let port = device.query_port(number)?;
        let link = match port.link_layer {
            _ if device.iwarp => Link::Iwarp,
            sys::IBV_LINK_LAYER_ETHERNET => Link::Roce,
            _ => Link::InfiniBand,
        };
        // An address handle has 8 bits for the index, however long the table is.
        let gid_indexes = (0..=u8::MAX).take(port.gid_tbl_len as usize);
        let pkey_count = if all_pkeys { port.pkey_tbl_len } else { port.pkey_tbl_len.min(1) };
        Ok(Self {
            device_name: device.name.clone(),
            number,
            link,
            state: port.state,
            lid: port.lid,
            mtu_bytes: sys::mtu_bytes(port.active_mtu),
            max_request_bytes: port.max_msg_sz,
            megabits: megabits(port.active_width, port.active_speed),
            needs_global_route: port.flags & sys::IBV_QPF_GRH_REQUIRED != 0,
            gids: gid_indexes.filter_map(|index| query_gid(device, number, index)).collect(),
            pkeys: (0..pkey_count).map(|index| query_pkey(device, number, index)).collect(),
        })
    }

    /// Such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device_name, self.number)
    }
}

/// `None` for an entry that is empty, or that belongs to another network namespace.
fn query_gid(device: &Device, port: u8, index: u8) -> Option<Gid> {
    // SAFETY: an entry holds only numbers, the context is open, and that is the entry's size.
    unsafe {
        let mut entry: ibv_gid_entry = mem::zeroed();
        let bytes = size_of_val(&entry);
        let status =
            _ibv_query_gid_ex(device.context(), port.into(), index.into(), &mut entry, 0, bytes);
        (status == 0).then(|| Gid {
            index,
            value: entry.gid.raw.into(),
            roce_v2: entry.gid_type == IBV_GID_TYPE_ROCE_V2,
            netdev_index: entry.ndev_ifindex,
        })
    }
}

/// 0, which is no partition, for an entry that cannot be read.
fn query_pkey(device: &Device, port: u8, index: u16) -> u16 {
    let mut pkey = 0;
    // SAFETY: the context is open, and `pkey` is writable.
    unsafe { ibv_query_pkey(device.context(), port, index.into(), &mut pkey) };
    u16::from_be(pkey)
}

/// A link's data rate. A code that is newer than this table counts as the fastest in it.
fn megabits(width_code: u8, speed_code: u8) -> u32 {
    let lanes = match width_code {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    let lane_megabits = match speed_code {
        0 | 1 => 2_000,
        2 => 4_000,
        4 => 8_000,
        8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        _ => 100_000,
    };
    lanes * lane_megabits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_links_rate_is_its_lanes_times_their_speed() {
        assert_eq!(megabits(2, 4), 32_000);
        assert_eq!(megabits(2, 32), 100_000);
        assert_eq!(megabits(16, 64), 100_000);
        assert_eq!(megabits(2, 128), 400_000);
    }
}
