//! The C libraries' ways of reporting failure, and what rdma-sys lacks or wrote by hand.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;

use memoffset::offset_of;
use rdma_sys::{
    ibv_ah_attr, ibv_async_event, ibv_context, ibv_gid_entry, ibv_global_route, ibv_mtu,
    ibv_port_attr, ibv_qp_attr, ibv_send_wr, ibv_wc, rdma_cm_event, rdma_cm_id,
};
use static_assertions::{assert_eq_align, assert_eq_size, const_assert_eq};

use crate::protocol::fault::DeviceError;

pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub const IBV_QPF_GRH_REQUIRED: u8 = 1;
pub const RDMA_OPTION_ID: c_int = 0;
pub const RDMA_OPTION_ID_TOS: c_int = 0;

unsafe extern "C" {
    /// What the header's inline `ibv_query_gid_ex` calls.
    pub fn _ibv_query_gid_ex(
        context: *mut ibv_context,
        port: u32,
        index: u32,
        entry: *mut ibv_gid_entry,
        flags: u32,
        entry_bytes: usize,
    ) -> c_int;
}

/// `ibv_async_event` with a plain number for its type. rdma-sys has a Rust enum there, which an
/// event from a newer kernel would make invalid.
#[repr(C)]
pub struct RawAsyncEvent {
    pub element: *mut c_void,
    pub event_type: u32,
}
assert_eq_size!(RawAsyncEvent, ibv_async_event);
assert_eq_align!(RawAsyncEvent, ibv_async_event);

/// Holds a structure to the size and offsets that the C header gives it on 64-bit Linux.
macro_rules! assert_layout {
    ($type:ident, $bytes:literal $(, $field:ident: $offset:literal)*) => {
        const_assert_eq!(size_of::<$type>(), $bytes);
        $(const_assert_eq!(offset_of!($type, $field), $offset);)*
    };
}
assert_layout!(RawAsyncEvent, 16, event_type: 8);
assert_layout!(ibv_send_wr, 128, next: 8, sg_list: 16, num_sge: 24, opcode: 28, send_flags: 32, wr: 40);
assert_layout!(ibv_wc, 48, status: 8, byte_len: 20, qp_num: 28, src_qp: 32);
assert_layout!(ibv_global_route, 24, sgid_index: 20, hop_limit: 21, traffic_class: 22);
assert_layout!(ibv_ah_attr, 32, dlid: 24, sl: 26, is_global: 29, port_num: 30);
assert_layout!(ibv_qp_attr, 144, ah_attr: 56, pkey_index: 120, timeout: 130);
assert_layout!(ibv_gid_entry, 32, gid_type: 24, ndev_ifindex: 28);
assert_layout!(rdma_cm_event, 80, event: 16, status: 20, param: 24);
assert_layout!(rdma_cm_id, 416, context: 16, port_num: 348);
// Later headers lengthen this one.
const_assert_eq!(offset_of!(ibv_port_attr, link_layer), 46);
const_assert_eq!(offset_of!(ibv_port_attr, flags), 47);

/// The failure that `errno` describes. Some providers fail without setting it.
#[cold]
pub fn last_error(call: &'static str) -> DeviceError {
    let errno = io::Error::last_os_error().raw_os_error().filter(|&errno| errno != 0);
    DeviceError { call, errno: errno.unwrap_or(libc::EIO) }
}

/// Judges a call that returns 0, or else an error number, its negative, or -1 with `errno` set.
#[inline]
pub fn check(call: &'static str, status: c_int) -> Result<(), DeviceError> {
    match status {
        0 => Ok(()),
        -1 => Err(last_error(call)),
        _ => Err(DeviceError { call, errno: status.saturating_abs() }),
    }
}

/// Judges a call that returns an object, or else null with `errno` set.
pub fn created<T>(call: &'static str, object: *mut T) -> Result<*mut T, DeviceError> {
    if object.is_null() { Err(last_error(call)) } else { Ok(object) }
}

/// # Safety
///
/// `text` is a string literal in one of the C libraries.
pub unsafe fn literal(text: *const c_char) -> &'static str {
    // SAFETY: a literal is terminated, and lasts as long as the library that we link to.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap_or("unknown")
}

pub fn mtu_bytes(code: ibv_mtu::Type) -> u32 {
    128 << code.clamp(ibv_mtu::IBV_MTU_256, ibv_mtu::IBV_MTU_4096)
}

/// The code of the largest MTU that does not exceed `bytes`, or else of the smallest.
pub fn mtu_code(bytes: u32) -> ibv_mtu::Type {
    bytes.clamp(256, 4096).ilog2() - 7
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_mtu_rounds_down_to_one_that_verbs_has() {
        let rounded = [0, 256, 1023, 1024, 1500, 9000].map(|bytes| mtu_bytes(mtu_code(bytes)));
        assert_eq!(rounded, [256, 256, 512, 1024, 1024, 4096]);
        assert_eq!(mtu_code(1024), ibv_mtu::IBV_MTU_1024);
    }

    #[test]
    fn an_error_number_is_read_with_either_sign() {
        let error = Err(DeviceError { call: "ibv_post_send", errno: libc::ENOMEM });
        assert_eq!(check("ibv_post_send", libc::ENOMEM), error);
        assert_eq!(check("ibv_post_send", -libc::ENOMEM), error);
    }
}
