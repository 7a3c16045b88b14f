//! What a registration is for.

use super::sys;
use crate::rcache::{Access, Charge};

/// Who is registering, as the rights that are asked for show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// ob1, for the peer to get. It copies if it is refused.
    Send,
    /// ob1, to get into. It copies if it is refused.
    Receive,
    /// ob1, for the peer to put into.
    ReceiveByPut,
    PutOrigin,
    GetOrigin,
    /// A window, or osc/rdma's state or staging buffer for one.
    Window,
}

impl Purpose {
    pub fn of(flags: u32) -> Self {
        use sys::MCA_RCACHE_ACCESS_LOCAL_WRITE as LOCAL_WRITE;
        use sys::MCA_RCACHE_ACCESS_REMOTE_WRITE as REMOTE_WRITE;
        match flags & sys::MCA_RCACHE_ACCESS_ANY {
            0 => Self::PutOrigin,
            sys::MCA_RCACHE_ACCESS_REMOTE_READ => Self::Send,
            REMOTE_WRITE => Self::ReceiveByPut,
            LOCAL_WRITE => Self::GetOrigin,
            rights if rights == LOCAL_WRITE | REMOTE_WRITE => Self::Receive,
            _ => Self::Window,
        }
    }

    pub fn access_and_charge(self) -> (Access, Charge) {
        match self {
            Self::Send => (Access::Read, Charge::Strict),
            Self::Receive | Self::ReceiveByPut => (Access::Write, Charge::Strict),
            Self::PutOrigin => (Access::Read, Charge::Overdraft),
            Self::GetOrigin => (Access::Write, Charge::Overdraft),
            Self::Window => (Access::Atomic, Charge::Exempt),
        }
    }
}
