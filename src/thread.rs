//! The plug-in's own threads.

use std::ffi::{CStr, c_void};
use std::{io, mem::ManuallyDrop, ptr};

use nix::sys::signal::{SigSet, SigmaskHow};

/// It is not a `std::thread`, which takes the loader's lock to start, and so would hang a library
/// that uses MPI while it is being loaded. Dropping it waits for the thread to end.
pub struct Thread(libc::pthread_t);

impl Thread {
    /// Runs `body` with every signal blocked, so that the program's signals go on reaching its own
    /// threads. The thread frees nothing until `body` has returned. The name has at most 15 bytes.
    pub fn spawn<F: FnOnce() + Send + 'static>(name: &CStr, body: F) -> io::Result<Self> {
        extern "C" fn main<F: FnOnce()>(body: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` gave up the box.
            let mut body = unsafe { Box::from_raw(body.cast::<Option<F>>()) };
            body.take().into_iter().for_each(|body| body());
            ptr::null_mut()
        }
        let body = Box::into_raw(Box::new(Some(body)));
        let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let mut id = 0;
        // SAFETY: `main` takes this argument.
        let status = unsafe { libc::pthread_create(&mut id, ptr::null(), main::<F>, body.cast()) };
        before.thread_set_mask().expect("the mask was in force before");
        if status != 0 {
            // SAFETY: no thread has taken the box.
            drop(unsafe { Box::from_raw(body) });
            return Err(io::Error::from_raw_os_error(status));
        }
        // SAFETY: the thread has not been joined, and the name is a C string.
        unsafe { libc::pthread_setname_np(id, name.as_ptr()) };
        Ok(Self(id))
    }

    /// Lets the thread run on, with nothing waiting for it.
    pub fn detach(self) {
        // SAFETY: the thread was started, and now nobody will join it.
        unsafe { libc::pthread_detach(ManuallyDrop::new(self).0) };
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: the thread was started, and only its owner joins it.
        unsafe { libc::pthread_join(self.0, ptr::null_mut()) };
    }
}
