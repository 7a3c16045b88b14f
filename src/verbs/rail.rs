//! A port in use, and the attributes that it gives to every queue pair, however that connects.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::{ibv_access_flags, ibv_ah_attr, ibv_gid, ibv_global_route};

use super::device::Device;
use super::facts::{Gid, PortFacts};
use super::options::Options;
use super::queue_pair::Change;
use super::quirks::Corrected;
use super::sys::mtu_code;
use crate::protocol::fabric::QpAttributes;
use crate::protocol::wire::modex::{Link, Port};

/// Verbs' code for retrying without end. A shared queue may be empty for as long as its owner
/// computes, and credits keep any other queue from being empty at all.
pub const ENDLESS_RNR_RETRY: u8 = 7;

/// Linux's default for IP, and enough for any routed fabric.
const HOP_LIMIT: u8 = 64;

pub struct Rail {
    pub index: usize,
    pub device: Arc<Device>,
    pub port: Port,
    /// An address that is removed and added again may come back in another place.
    pub gid_index: AtomicU8,
    pub is_roce_v2: bool,
    pub pkey_index: u16,
    /// The scope of a link-local address.
    pub netdev_index: u32,
    pub needs_global_route: bool,
    pub read_depth: u8,
    pub corrected: Corrected,
    pub options: Options,
}

impl Rail {
    pub fn is_active(&self) -> bool {
        use rdma_sys::ibv_port_state::{IBV_PORT_ACTIVE, IBV_PORT_ACTIVE_DEFER};
        let port = self.device.query_port(self.port.number);
        port.is_ok_and(|port| matches!(port.state, IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER))
    }

    pub fn find_gid_again(&self) {
        let facts = PortFacts::query(&self.device, self.port.number, false);
        let is_ours =
            |gid: &Gid| (gid.value.octets(), gid.roce_v2) == (self.port.gid, self.is_roce_v2);
        let found = facts.into_iter().flat_map(|facts| facts.gids).filter(is_ours);
        // Two VLANs of one port can have the same link-local address.
        let best = found.min_by_key(|gid| gid.netdev_index != self.netdev_index);
        best.inspect(|gid| self.gid_index.store(gid.index, Relaxed));
    }

    /// The route to a port, for a method that has no rdma_cm to find one.
    pub fn route(&self, gid: [u8; 16], lid: u16) -> ibv_ah_attr {
        let global = self.port.link != Link::InfiniBand
            || self.needs_global_route
            || self.options.traffic_class.is_some();
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: gid },
                flow_label: 0,
                sgid_index: self.gid_index.load(Relaxed),
                hop_limit: HOP_LIMIT,
                traffic_class: self.options.traffic_class.unwrap_or(0),
            },
            dlid: lid,
            sl: self.options.service_level.unwrap_or(0),
            src_path_bits: 0,
            static_rate: 0,
            is_global: global.into(),
            port_num: self.port.number,
        }
    }

    /// Lets a new reliable queue pair take receives.
    pub fn initialize(&self) -> Change {
        let mut access = ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        access |= ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        if self.device.has_atomics() {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC;
        }
        let mut change = Change::to(IBV_QPS_INIT);
        change.attributes.qp_access_flags = access.0;
        change.attributes.port_num = self.port.number;
        change.mask |= Mask::IBV_QP_ACCESS_FLAGS | Mask::IBV_QP_PORT;
        if self.port.link != Link::Iwarp {
            change.attributes.pkey_index = self.pkey_index;
            change.mask |= Mask::IBV_QP_PKEY_INDEX;
        }
        change
    }

    /// Lets a queue pair receive from its peer at the end of `route`. Settings overrule the route.
    pub fn ready_to_receive(&self, mut route: ibv_ah_attr, attributes: &QpAttributes) -> Change {
        route.sl = self.options.service_level.unwrap_or(route.sl);
        route.grh.traffic_class = self.options.traffic_class.unwrap_or(route.grh.traffic_class);
        // rdma_cm picks among the GIDs of one address by a host-wide default.
        route.grh.sgid_index = self.options.gid_index.unwrap_or(route.grh.sgid_index);
        let mut change = Change::to(IBV_QPS_RTR);
        change.attributes.ah_attr = route;
        change.attributes.path_mtu = mtu_code(attributes.mtu_bytes);
        change.attributes.dest_qp_num = attributes.remote_number;
        change.attributes.rq_psn = attributes.remote_psn;
        change.attributes.max_dest_rd_atomic = attributes.read_depth;
        change.attributes.min_rnr_timer = self.options.min_rnr_timer;
        change.mask |= Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        change
    }

    pub fn ready_to_send(&self, attributes: &QpAttributes) -> Change {
        let mut change = Change::to(IBV_QPS_RTS);
        change.attributes.sq_psn = attributes.local_psn;
        change.attributes.timeout = self.options.timeout_exponent;
        change.attributes.retry_cnt = self.options.retry_count;
        change.attributes.rnr_retry = ENDLESS_RNR_RETRY;
        change.attributes.max_rd_atomic = attributes.read_depth;
        change.mask |= Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        change
    }
}
