//! The plug-in's own threads. None is a `std::thread`, which takes the loader's lock to start, and so
//! would hang a library that uses MPI while it is being loaded.

use std::ffi::{CStr, c_void};
use std::{io, mem::MaybeUninit, ptr};

use nix::sys::signal::{SigSet, SigmaskHow};

/// There can be hundreds of detached threads, and the default is `ulimit -s`, which some sites set high.
const DETACHED_STACK_BYTES: usize = 2 << 20;

/// Dropping it waits for the thread to end.
pub struct Thread(libc::pthread_t);

impl Thread {
    /// The thread frees nothing until `body` has returned. The name has at most 15 bytes.
    pub fn spawn(name: &CStr, body: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let id = create(None, body)?;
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
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: the first call initializes the attributes, and on Linux none fails with these values.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setdetachstate(attributes.as_mut_ptr(), libc::PTHREAD_CREATE_DETACHED);
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), DETACHED_STACK_BYTES);
        let outcome = create(Some(attributes.assume_init_ref()), body);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        outcome.map(drop)
    }
}

/// Runs `body` with every signal blocked, so that the program's signals go on reaching its own threads.
fn create<F: FnOnce() + Send + 'static>(
    attributes: Option<&libc::pthread_attr_t>,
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
    let (mut id, attributes) = (0, attributes.map_or(ptr::null(), ptr::from_ref));
    // SAFETY: `main` takes this argument.
    let status = unsafe { libc::pthread_create(&mut id, attributes, main::<F>, body.cast()) };
    before.thread_set_mask().expect("the mask was in force before");
    if status != 0 {
        // SAFETY: no thread has taken the box.
        drop(unsafe { Box::from_raw(body) });
        return Err(io::Error::from_raw_os_error(status));
    }
    Ok(id)
}
