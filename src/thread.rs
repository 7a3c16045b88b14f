//! The plug-in's own threads. None is a `std::thread`, which takes the loader's lock to start, and so
//! would hang a library that uses MPI while it is being loaded.

use std::ffi::{CStr, c_int, c_void};
use std::{io, mem::MaybeUninit, ptr, slice};

use nix::sys::signal::{SigSet, SigmaskHow};

/// The default follows `ulimit -s`, which can be too little for one thread or too much for hundreds.
const STACK_BYTES: usize = 2 << 20;

/// Dropping it waits for the thread to end.
pub struct Thread(libc::pthread_t);

impl Thread {
    /// The thread frees nothing until `body` has returned. The name has at most 15 bytes.
    pub fn spawn(name: &CStr, body: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let id = create(libc::PTHREAD_CREATE_JOINABLE, body)?;
        // SAFETY: the thread has not been joined, and the name is a C string.
        unsafe { libc::pthread_setname_np(id, name.as_ptr()) };
        Ok(Self(id))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: the thread was started, and only its owner joins it.
        unsafe { libc::pthread_join(self.0, ptr::null_mut()) };
    }
}

/// Starts a thread that nothing waits for.
pub fn spawn_detached(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    create(libc::PTHREAD_CREATE_DETACHED, body).map(drop)
}

/// glibc takes the program's thread-local data out of a thread's stack. This is at least that much.
fn thread_local_bytes() -> usize {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, sum: *mut c_void) -> c_int {
        // SAFETY: the loader passes a loaded object's program headers, and the pointer to `sum`.
        let (headers, sum) = unsafe {
            let headers = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (headers, &mut *sum.cast::<u64>())
        };
        let segments = headers.iter().filter(|header| header.p_type == libc::PT_TLS);
        *sum += segments.map(|segment| segment.p_memsz + segment.p_align).sum::<u64>();
        0
    }
    let mut sum = 0_u64;
    // SAFETY: `add` takes this argument. The lock of this call is not held while a library starts.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut sum).cast()) };
    sum as usize
}

/// Runs `body` with every signal blocked, so that the program's signals go on reaching its own threads.
fn create<F: FnOnce() + Send + 'static>(
    detach_state: c_int,
    body: F,
) -> io::Result<libc::pthread_t> {
    extern "C" fn main<F: FnOnce()>(body: *mut c_void) -> *mut c_void {
        // SAFETY: `create` gave up the box.
        let mut body = unsafe { Box::from_raw(body.cast::<Option<F>>()) };
        body.take().into_iter().for_each(|body| body());
        ptr::null_mut()
    }
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let body = Box::into_raw(Box::new(Some(body)));
    let (mut id, mut attributes) = (0, MaybeUninit::uninit());
    // SAFETY: the first call initializes the attributes, and on Linux none fails to take these values.
    // `main` takes this argument.
    let status = unsafe {
        let attributes = attributes.as_mut_ptr();
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setdetachstate(attributes, detach_state);
        libc::pthread_attr_setstacksize(attributes, STACK_BYTES + thread_local_bytes());
        let status = libc::pthread_create(&mut id, attributes, main::<F>, body.cast());
        libc::pthread_attr_destroy(attributes);
        status
    };
    before.thread_set_mask().expect("the mask was in force before");
    if status != 0 {
        // SAFETY: no thread has taken the box.
        drop(unsafe { Box::from_raw(body) });
        return Err(io::Error::from_raw_os_error(status));
    }
    Ok(id)
}
