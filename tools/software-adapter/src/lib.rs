//! A model of an InfiniBand adapter, preloaded in front of libibverbs. See
//! `docs/software-adapter.md`.
//!
//! Each process runs one [`device_model::Device`] on its own memory, and trades packets with the
//! others through a file of shared memory each. The device works whenever a completion queue is
//! polled, and on a thread of its own otherwise.
//!
//! # Safety
//!
//! Every exported function has the contract of the function that it replaces: its pointers are
//! valid, and the objects that it is given came from this library and have not been destroyed.

mod adapter;
mod data_path;
mod discovery;
mod events;
mod families;
mod faults;
mod inbox;
mod memory;
mod queue_pairs;
mod resources;
mod settings;
mod wire;

use std::ffi::c_int;
use std::io::Write;

/// An `errno` value.
type Errno = c_int;

/// The C structures of verbs, for which all zeros is a valid value.
fn zeroed<T>() -> T {
    // SAFETY: callers name only C structures of integers, raw pointers and optional functions.
    unsafe { std::mem::zeroed() }
}

/// Prints a line in one write, so that the lines of several processes do not mix.
fn say(message: std::fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("software-adapter: {message}\n").as_bytes());
}

fn set_errno(errno: Errno) {
    // SAFETY: the C library returns the address of this thread's errno.
    unsafe { *libc::__errno_location() = errno };
}

/// For the verbs that return an error number.
fn error_number(result: Result<(), Errno>) -> c_int {
    result.inspect_err(|&errno| set_errno(errno)).err().unwrap_or(0)
}

/// For the verbs that fail with -1.
fn zero_or_minus_one(result: Result<(), Errno>) -> c_int {
    -c_int::from(error_number(result) != 0)
}

/// For the verbs that fail with null.
fn pointer_or_null<T>(result: Result<*mut T, Errno>) -> *mut T {
    result.inspect_err(|&errno| set_errno(errno)).unwrap_or_default()
}

fn allocate<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(object))
}

/// Frees an object and reports success.
///
/// # Safety
/// `object` came from [`allocate`], and nothing uses it afterwards.
unsafe fn release<T>(object: *mut T) -> c_int {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(object) });
    0
}
