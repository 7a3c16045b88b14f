//! Finding, opening and describing the device.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::io::ErrorKind;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::LazyLock;
use std::{fs, ptr};

use device_model::Lid;
use rdma_sys::{
    ibv_atomic_cap, ibv_context, ibv_context_ops, ibv_device, ibv_device_attr, ibv_gid,
    ibv_gid_entry, ibv_mtu, ibv_node_type, ibv_port_attr, ibv_port_state, ibv_transport_type,
};

use crate::events::create_event_fd;
use crate::families::Fault;
use crate::settings::{SETTINGS, die};
use crate::wire::NODE;
use crate::{Errno, adapter, allocate, data_path, error_number, pointer_or_null, release};
use crate::{zero_or_minus_one, zeroed};

const NAME: &CStr = c"soft0";
const DEVICE_FILE: &CStr = c"/dev/infiniband/soft0";
const GUID_BASE: u64 = 0x0200_0000_0000_0000;
const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
/// The default partition and one more.
pub const PKEYS: [u16; 2] = [0xffff, 0x8108];
const GID_TYPE_IB: u32 = 0;
const LINK_LAYER_INFINIBAND: u8 = 1;
const PHYSICAL_LINK_UP: u8 = 5;
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u8 = 32;

#[repr(C)]
struct PaddedDevice {
    device: ibv_device,
    /// Vendors' libraries look past the end for a pointer that marks a device as theirs.
    padding: [usize; 32],
}

static DEVICE: LazyLock<PaddedDevice> = LazyLock::new(|| {
    let device = ibv_device {
        node_type: ibv_node_type::IBV_NODE_CA,
        transport_type: ibv_transport_type::IBV_TRANSPORT_IB,
        name: c_text(NAME),
        dev_name: c_text(NAME),
        ibdev_path: c_text(&describe_in_sysfs()),
        ..zeroed()
    };
    PaddedDevice { device, padding: [0; 32] }
});

/// Makes the device's directory in the sysfs that the fabric's directory stands in for, with the
/// link that names its driver.
fn describe_in_sysfs() -> CString {
    let family = SETTINGS.family;
    let directory = SETTINGS.directory.join("devices").join(family.name);
    let made = fs::create_dir_all(directory.join("device")).and_then(|()| {
        let driver = Path::new("../../../bus/pci/drivers").join(family.pci_driver);
        symlink(driver, directory.join("device/driver"))
    });
    match made {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => die(&format!(
            "cannot use SOFTWARE_ADAPTER_DIR {}: {error}",
            SETTINGS.directory.display()
        )),
        _ => CString::new(directory.as_os_str().as_bytes()).expect("the environment has no NUL"),
    }
}

/// Cut short if need be, and terminated.
fn c_text<const N: usize>(text: &CStr) -> [c_char; N] {
    std::array::from_fn(|index| {
        text.to_bytes().get(index).filter(|_| index < N - 1).map_or(0, |&byte| byte as c_char)
    })
}

/// Checks a port's number and counts it from zero.
pub fn port_index(port: impl Into<u32>) -> Result<u8, Errno> {
    let index = port.into().wrapping_sub(1);
    if index < SETTINGS.ports.into() { Ok(index as u8) } else { Err(libc::EINVAL) }
}

fn lid(port: impl Into<u32>) -> Result<Lid, Errno> {
    Ok(NODE.first_lid() + Lid::from(port_index(port)?))
}

fn guid(lid: Lid) -> u64 {
    GUID_BASE | u64::from(lid)
}

/// A port's only GID.
fn gid_entry(port: u32, index: u32) -> Result<ibv_gid_entry, Errno> {
    let raw = (u128::from(LINK_LOCAL_PREFIX) << 64 | u128::from(guid(lid(port)?))).to_be_bytes();
    let entry =
        ibv_gid_entry { gid: ibv_gid { raw }, port_num: port, gid_type: GID_TYPE_IB, ..zeroed() };
    if index == 0 { Ok(entry) } else { Err(libc::EINVAL) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *const ibv_device {
    if let Some(count) = count {
        *count = 1;
    }
    allocate([(&raw const *DEVICE).cast::<ibv_device>(), ptr::null()]).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut [*const ibv_device; 2]) {
    // SAFETY: the crate's contract.
    unsafe { release(list) };
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(_: *mut ibv_device) -> *const c_char {
    NAME.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: *mut ibv_device) -> u64 {
    guid(NODE.first_lid()).to_be()
}

/// The kernel has no index for it.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    static PATH: LazyLock<CString> = LazyLock::new(|| {
        CString::new(SETTINGS.directory.as_os_str().as_bytes()).expect("the environment has no NUL")
    });
    drop(adapter::lock());
    PATH.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    drop(adapter::lock());
    let ops = ibv_context_ops {
        poll_cq: Some(data_path::poll_cq),
        req_notify_cq: Some(data_path::req_notify_cq),
        post_send: Some(data_path::post_send),
        post_recv: Some(data_path::post_recv),
        post_srq_recv: Some(data_path::post_srq_recv),
        ..zeroed()
    };
    // With `abi_compat` null, the header's inline functions fall back to the plain verbs.
    pointer_or_null(create_event_fd().map(|async_fd| {
        allocate(ibv_context { device, ops, cmd_fd: -1, async_fd, num_comp_vectors: 1, ..zeroed() })
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the crate's contract; the context owns the descriptor.
    unsafe {
        let async_fd = (*context).async_fd;
        adapter::lock().events.close(async_fd);
        libc::close(async_fd);
        release(context)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(_: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
    let profile = &SETTINGS.profile;
    let (depth, sges) = (profile.max_queue_depth as c_int, profile.max_sges as c_int);
    let (objects, reads) = (profile.max_qps as c_int, c_int::from(profile.max_reads));
    let node_guid = guid(NODE.first_lid()).to_be();
    let atomic_cap = if profile.atomics {
        ibv_atomic_cap::IBV_ATOMIC_HCA
    } else {
        ibv_atomic_cap::IBV_ATOMIC_NONE
    };
    let attributes = ibv_device_attr {
        fw_ver: c_text(c"software"),
        node_guid,
        sys_image_guid: node_guid,
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: SETTINGS.family.vendor_id,
        vendor_part_id: SETTINGS.family.part_id,
        device_cap_flags: rdma_sys::ibv_device_cap_flags::IBV_DEVICE_RC_RNR_NAK_GEN.0,
        max_qp: objects,
        max_qp_wr: depth,
        max_sge: sges,
        max_sge_rd: sges,
        max_cq: objects,
        max_cqe: profile.max_cq_depth as c_int,
        max_mr: profile.max_regions as c_int,
        max_pd: objects,
        max_qp_rd_atom: reads,
        max_res_rd_atom: reads * objects,
        max_qp_init_rd_atom: reads,
        atomic_cap,
        max_ah: c_int::MAX,
        max_srq: if profile.srq { objects } else { 0 },
        max_srq_wr: if profile.srq { depth } else { 0 },
        max_srq_sge: sges,
        max_pkeys: PKEYS.len() as u16,
        phys_port_cnt: SETTINGS.ports,
        ..zeroed()
    };
    // SAFETY: the crate's contract.
    unsafe { out.write(attributes) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(_: *mut ibv_context, port: u8, out: *mut u8) -> c_int {
    let hides_limit = SETTINGS.family.has(Fault::NoMessageLimit);
    error_number(lid(port).map(|lid| {
        let attributes = ibv_port_attr {
            state: ibv_port_state::IBV_PORT_ACTIVE,
            max_mtu: ibv_mtu::IBV_MTU_4096,
            active_mtu: ibv_mtu::IBV_MTU_4096,
            gid_tbl_len: 1,
            max_msg_sz: if hides_limit { 0 } else { SETTINGS.profile.max_message_bytes },
            pkey_tbl_len: PKEYS.len() as u16,
            lid,
            sm_lid: 1,
            max_vl_num: 1,
            active_width: WIDTH_4X,
            active_speed: SPEED_EDR,
            phys_state: PHYSICAL_LINK_UP,
            link_layer: LINK_LAYER_INFINIBAND,
            ..zeroed()
        };
        // SAFETY: this symbol takes the old form of the structure, which ends before `flags`.
        unsafe { out.copy_from((&raw const attributes).cast(), offset_of!(ibv_port_attr, flags)) };
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    _: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut ibv_gid,
) -> c_int {
    // SAFETY: the crate's contract.
    zero_or_minus_one(
        gid_entry(port.into(), index as u32).map(|entry| unsafe { out.write(entry.gid) }),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid_type(
    _: *mut ibv_context,
    port: u8,
    index: c_uint,
    out: *mut u32,
) -> c_int {
    // SAFETY: the crate's contract.
    zero_or_minus_one(
        gid_entry(port.into(), index).map(|entry| unsafe { out.write(entry.gid_type) }),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    _: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    _flags: u32,
    _entry_bytes: usize,
) -> c_int {
    // SAFETY: the crate's contract.
    error_number(gid_entry(port, index).map(|entry| unsafe { out.write(entry) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    _: *mut ibv_context,
    out: *mut ibv_gid_entry,
    max_entries: usize,
    _flags: u32,
    entry_bytes: usize,
) -> isize {
    if max_entries < SETTINGS.ports.into() {
        return -libc::EINVAL as isize;
    }
    let entries = (1..=SETTINGS.ports).flat_map(|port| gid_entry(port.into(), 0));
    for (index, entry) in entries.enumerate() {
        // SAFETY: the caller has room for `max_entries` of this size.
        unsafe { out.byte_add(index * entry_bytes).write(entry) };
    }
    SETTINGS.ports.into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    _: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    let pkey = port_index(port).and(PKEYS.get(index as usize).ok_or(libc::EINVAL));
    // SAFETY: the crate's contract.
    zero_or_minus_one(pkey.map(|pkey| unsafe { out.write(pkey.to_be()) }))
}

/// No page is pinned, so `fork` needs no preparation.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_uint {
    rdma_sys::IBV_FORK_UNNEEDED
}

/// No page is pinned, so the locked-memory limit does not bind, and programs are told so. With
/// `MAX_REGISTERED_BYTES` standing in for the kernel's check, they see the real limit.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrlimit(
    resource: libc::__rlimit_resource_t,
    limit: *mut libc::rlimit,
) -> c_int {
    // SAFETY: the caller's pointer, and a null new limit changes nothing.
    let status = unsafe { libc::prlimit(0, resource, std::ptr::null(), limit) };
    if status == 0 && resource == libc::RLIMIT_MEMLOCK && !crate::settings::limits_registration() {
        let none = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the caller's pointer.
        unsafe { limit.write(none) };
    }
    status
}

/// Features that programs probe for, and whose real functions would misread our objects.
macro_rules! unsupported {
    ($($name:ident)* => $type:ty = $failure:expr) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            crate::set_errno(libc::EOPNOTSUPP);
            $failure
        }
    )*};
}

unsupported!(efadv_query_device ibv_query_ece ibv_set_ece ibv_query_port_speed => c_int = libc::EOPNOTSUPP);
unsupported!(ibv_attach_mcast ibv_detach_mcast => c_int = libc::EOPNOTSUPP);
unsupported!(ibv_reg_dmabuf_mr ibv_qp_to_qp_ex ibv_create_ah_from_wc => *mut c_void = ptr::null_mut());

/// UCX skips a device unless its file is a character device that it may use.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn stand_in(path: *const c_char) -> *const c_char {
    // SAFETY: the caller's promise.
    let is_ours = !path.is_null() && unsafe { CStr::from_ptr(path) } == DEVICE_FILE;
    if is_ours { c"/dev/null".as_ptr() } else { path }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: the contract of `stat`.
    unsafe { libc::fstatat(libc::AT_FDCWD, stand_in(path), out, 0) }
}

/// What `stat` is in programs built against a C library older than 2.33.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(_version: c_int, path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: the contract of `stat`.
    unsafe { libc::fstatat(libc::AT_FDCWD, stand_in(path), out, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the contract of `access`.
    unsafe { libc::faccessat(libc::AT_FDCWD, stand_in(path), mode, 0) }
}
