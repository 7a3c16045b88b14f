//! A mutex on a futex. The standard one checks for a panic twice in each use, which doubles its
//! cost, and `parking_lot`'s takes the loader's lock the first time that a thread waits.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const FREE: u32 = 0;
const HELD: u32 = 1;
/// Held, and another thread may be asleep on it.
const CONTENDED: u32 = 2;

/// Most holders are done sooner than a thread can go to sleep.
const SPINS: usize = 100;

#[derive(Default)]
pub struct Lock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that has the guard reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { state: AtomicU32::new(FREE), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if !take(&self.state) {
            wait(&self.state);
        }
        Guard(self, PhantomData)
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if !take(&self.state) {
            std::hint::cold_path();
            return None;
        }
        Some(Guard(self, PhantomData))
    }
}

#[inline(always)]
fn take(state: &AtomicU32) -> bool {
    state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
}

#[cold]
fn wait(state: &AtomicU32) {
    for _ in 0..SPINS {
        std::hint::spin_loop();
        if state.load(Relaxed) == FREE && take(state) {
            return;
        }
    }
    while state.swap(CONTENDED, Acquire) != FREE {
        futex(state, libc::FUTEX_WAIT, CONTENDED);
    }
}

/// It cannot unwind, so a guard's users need no code for that.
#[cold]
extern "C" fn futex(state: &AtomicU32, operation: i32, value: u32) {
    let (operation, forever) =
        (operation | libc::FUTEX_PRIVATE_FLAG, ptr::null::<libc::timespec>());
    // SAFETY: the word is live, and the kernel only compares it.
    unsafe { libc::syscall(libc::SYS_futex, state.as_ptr(), operation, value, forever) };
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.state.swap(FREE, Release) == CONTENDED {
            futex(&self.0.state, libc::FUTEX_WAKE, 1);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard has the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard has the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn threads_take_turns_though_a_holder_gives_up_its_core() {
        let count = Lock::new(0);
        let add = || {
            let mut count = count.lock();
            let before = *count;
            if before % 64 == 0 {
                thread::yield_now();
            }
            *count = before + 1;
        };
        thread::scope(|scope| {
            (0..8).for_each(|_| _ = scope.spawn(|| (0..20_000).for_each(|_| add())))
        });
        let held = count.try_lock().expect("it is free");
        assert_eq!((*held, count.try_lock().is_none()), (160_000, true));
    }
}
