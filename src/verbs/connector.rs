//! Makes a request in a thread of its own, for a driver on which that can block. One dead link then
//! holds up no other.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use zerocopy::{IntoBytes, transmute};

use crate::{protocol::fault::DeviceError, thread};

/// Each keeps a queue pair until TCP gives up, which is long after the transport has.
const MAX_THREADS: usize = 256;

/// A request that succeeds is heard of through rdma_cm, and one that fails through a pipe.
pub struct Connector {
    failures: Arc<(PipeReader, PipeWriter)>,
}

fn device_error(call: &'static str) -> impl Fn(io::Error) -> DeviceError {
    move |error| DeviceError { call, errno: error.raw_os_error().unwrap_or(libc::EIO) }
}

impl Connector {
    pub fn new() -> Result<Self, DeviceError> {
        Ok(Self { failures: Arc::new(io::pipe().map_err(device_error("pipe"))?) })
    }

    /// It must be made non-blocking.
    pub fn event_fd(&self) -> RawFd {
        self.failures.0.as_raw_fd()
    }

    /// Nothing waits for the thread, which keeps what it needs.
    pub fn start(
        &self,
        key: usize,
        connect: impl FnOnce() -> Result<(), DeviceError> + Send + 'static,
    ) -> Result<(), DeviceError> {
        if Arc::strong_count(&self.failures) > MAX_THREADS {
            return Err(DeviceError { call: "rdma_connect", errno: libc::EAGAIN });
        }
        let failures = Arc::clone(&self.failures);
        let run = move || {
            if let Err(error) = connect() {
                // The pipe's reader is kept open too, and a write this short is never split.
                _ = (&failures.1).write_all([key, error.errno as usize].as_bytes());
            }
        };
        thread::spawn_detached(run).map_err(device_error("pthread_create"))
    }

    pub fn next_failure(&self) -> Option<(usize, DeviceError)> {
        let mut bytes = [0; size_of::<[usize; 2]>()];
        (&self.failures.0).read_exact(&mut bytes).ok()?;
        let [key, errno]: [usize; 2] = transmute!(bytes);
        Some((key, DeviceError { call: "rdma_connect", errno: errno as i32 }))
    }
}
